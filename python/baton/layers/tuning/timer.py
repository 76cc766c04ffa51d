"""Times launches as a decode step runs them: in a CUDA graph, with no weights in the L2 cache."""

from collections.abc import Callable
from statistics import median

import torch

_REPLAYS = 7
_FLUSH_BYTES = 256 << 20


class GraphTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, launch: Callable[[], None]) -> float:
        """In seconds. What `launch` writes is left as the last replay wrote it."""
        graph = torch.cuda.CUDAGraph()
        other_data = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=self._device)
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            launch()  # compiles kernels and lets cuBLAS allocate, which a capture forbids
            self._stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()  # or the thread could never use the device again
            return median(_replay_seconds(graph, other_data) for _ in range(_REPLAYS))


def _replay_seconds(graph: torch.cuda.CUDAGraph, other_data: torch.Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    # Reading leaves the cache nothing to write back, and keeps the device busy while the host launches the graph.
    other_data.sum()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
