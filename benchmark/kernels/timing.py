"""Timing of kernels on their device, and that device's copy bandwidth."""

import statistics
import time
from collections.abc import Callable

import torch

_WARM_UP_CALLS = 2
_CALLS_PER_GRAPH = 10
_ROUNDS = 9
# Far more than the caches hold.
_COPY_BYTES = {"cuda": 2**30, "cpu": 2**26}


def device_time_s(fn: Callable[[], object], device: torch.device | str) -> float:
    """The median time of one call. On a GPU the calls are replayed from a CUDA graph, so the host's share is left out.

    Calls follow each other at once: to keep its data out of the cache, `fn` must go through more than the cache holds.
    """
    device = torch.device(device)
    for _ in range(_WARM_UP_CALLS):
        fn()
    if device.type != "cuda":
        return statistics.median(_host_time_s(fn) for _ in range(_ROUNDS))
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(_CALLS_PER_GRAPH):
                fn()
        return statistics.median(_replay_time_s(graph) for _ in range(_ROUNDS)) / _CALLS_PER_GRAPH


def copy_bandwidth(device: torch.device | str) -> float:
    """Bytes read plus bytes written each second by one large copy."""
    size_bytes = _COPY_BYTES[torch.device(device).type]
    source, target = torch.ones(2, size_bytes // 4, dtype=torch.float32, device=device)
    # In a graph, `copy_` would become a memcpy node, which may run on the slower copy engines. This is a kernel.
    return 2 * size_bytes / device_time_s(lambda: torch.neg(source, out=target), device)


def _host_time_s(fn: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    fn()
    return time.perf_counter() - start_s


def _replay_time_s(graph: torch.cuda.CUDAGraph) -> float:
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    graph.replay()  # Keeps the device busy while the timed replay is launched.
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3
