"""Timing for autotuning, as a decode step runs: in a CUDA graph, with a cold L2 cache, and alone on the GPU."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from baton.device.platforms import CudaPlatform, Launch, Platform

logger = logging.getLogger(__name__)

POLL_S = 0.02
_REPLAYS = 7
_FLUSH_BYTES = 256 << 20
_LONGEST_TIMING_S = 60


class GraphTimer:
    """Times a function's launches by replaying a CUDA graph of them."""

    def __init__(self, platform: CudaPlatform) -> None:
        self._platform = platform
        self._capture = platform.graph_capture()
        self._other_data = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device=platform.device)

    def __call__(self, launch: Launch) -> float:
        """The best of several replays, in seconds: whatever else uses the GPU can only slow one down."""
        replay = self._capture(launch)
        return min(self._replay_s(replay) for _ in range(_REPLAYS))

    def _replay_s(self, replay: Launch) -> float:
        # Reading leaves the cache nothing to write back, and keeps the device busy while the host launches the graph.
        self._other_data.sum()
        return self._platform.elapsed_s(replay)


def shared_timing_lock(platform: Platform) -> AbstractContextManager[bool]:
    """Holds the GPU's timing lock shared during start-up work, so that no other worker autotunes beside it."""
    return _lock(platform, fcntl.LOCK_SH, _LONGEST_TIMING_S)  # that worker may be frozen


def try_timing(platform: Platform, wait_s: float = 0) -> AbstractContextManager[bool]:
    """Tries to take the GPU's timing lock exclusively. It gives False if another worker is starting on this GPU."""
    return _lock(platform, fcntl.LOCK_EX, wait_s)


@contextmanager
def _lock(platform: Platform, kind: int, wait_s: float) -> Iterator[bool]:
    """Tries for `wait_s` to take a file lock on the GPU, which the system frees if this process dies."""
    with ExitStack() as stack:
        is_held = True
        try:
            if isinstance(platform, CudaPlatform):
                path = Path(tempfile.gettempdir(), f"baton-timing-{os.getuid()}-{platform.uuid}.lock")
                file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, file)
                is_held = _flock(file, kind, wait_s)
        except OSError as error:
            logger.warning("Kernels are timed without a lock, so another worker may disturb that: %s", error)
        yield is_held


def _flock(file: int, kind: int, wait_s: float) -> bool:
    deadline_s = time.monotonic() + wait_s
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline_s:
            return False
        time.sleep(POLL_S)
