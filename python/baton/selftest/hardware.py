"""Measures a device's peak memory bandwidth and GEMM throughput, which are the selftest's roofline."""

import time
from collections.abc import Callable

import torch

from baton.device.platforms import Platform
from baton.layers.linear import Linear
from baton.selftest.report import Hardware

_MIB = 1 << 20
_ROUNDS = 15
_CALLS_PER_ROUND = 4


def measure(platform: Platform, dtype: torch.dtype, is_quick: bool = False) -> Hardware:
    """Times a large copy, sum and GEMM. `is_quick` is for a CPU, and may then measure its caches."""
    device = platform.device
    size_bytes, side = (1024 * _MIB, 8192) if platform.is_gpu else (32 * _MIB, 512) if is_quick else (256 * _MIB, 1024)
    source, target = torch.ones(2, size_bytes // 4, dtype=torch.float32, device=device)
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    (packed := Linear(right)).pack()  # on some CPUs oneDNN is twice as fast as torch's own GEMM
    copy_bytes_per_s = 2 * size_bytes / best_s(platform, lambda: target.copy_(source))
    gemm_s = min(best_s(platform, lambda: left @ right.T), best_s(platform, lambda: packed(left)))
    return Hardware(
        device=platform.description + ("" if platform.is_gpu else f", {torch.get_num_threads()} threads"),
        is_gpu=platform.is_gpu,
        bytes_per_s=max(copy_bytes_per_s, size_bytes / best_s(platform, source.sum)),
        operations_per_s=2 * side**3 / gemm_s,
    )


def best_s(platform: Platform, call: Callable[[], object], rounds: int = _ROUNDS) -> float:
    def round_s() -> float:
        platform.synchronize()
        began_s = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            call()
        platform.synchronize()
        return time.perf_counter() - began_s

    return min(round_s() for _ in range(rounds)) / _CALLS_PER_ROUND
