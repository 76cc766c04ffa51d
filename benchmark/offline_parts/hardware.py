"""What the device can do at best. Torch is imported late, so that the other parts' processes stay free of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from common.output import MIB, Json

_ROUNDS = 15
_CALLS_PER_ROUND = 4


@dataclass(frozen=True)
class Speeds:
    device: str
    bytes_per_s: float
    operations_per_s: float


def measure(settings: Json, is_quick: bool) -> Speeds:
    """On the device and in the type that an engine with these settings used."""
    import torch

    on_cuda = settings["device"] == "cuda"
    device = torch.device("cuda", settings["base_gpu_id"]) if on_cuda else torch.device("cpu")
    wait = (lambda: torch.cuda.synchronize(device)) if on_cuda else lambda: None
    size_bytes, side = (2048 * MIB, 8192) if on_cuda else (32 * MIB, 512) if is_quick else (512 * MIB, 2048)
    source, target = torch.ones(2, size_bytes // 4, dtype=torch.float32, device=device)
    left, right = torch.randn(2, side, side, dtype=getattr(torch, settings["dtype"]), device=device)
    copy_bytes_per_s = 2 * size_bytes / _best_s(lambda: target.copy_(source), wait)
    return Speeds(
        device=torch.cuda.get_device_name(device) if on_cuda else f"{torch.get_num_threads()} CPU threads",
        bytes_per_s=max(copy_bytes_per_s, size_bytes / _best_s(source.sum, wait)),
        operations_per_s=2 * side**3 / _best_s(lambda: left @ right.T, wait),
    )


def _best_s(call: Callable[[], object], wait: Callable[[], None]) -> float:
    def round_s() -> float:
        wait()
        began_s = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            call()
        wait()
        return time.perf_counter() - began_s

    return min(round_s() for _ in range(_ROUNDS)) / _CALLS_PER_ROUND
