"""Timing for autotuning, as a decode step runs: in a CUDA graph, with a cold L2 cache, and alone on the GPU."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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


@contextmanager
def keeping_busy(platform: Platform) -> Iterator[None]:
    """Holds the GPU's timing lock shared during start-up work, so that no other worker autotunes beside it."""
    deadline_s = time.monotonic() + _LONGEST_TIMING_S  # that worker may be frozen
    while True:
        with _try_lock(platform, fcntl.LOCK_SH) as is_held:
            if is_held or time.monotonic() >= deadline_s:
                yield
                return
        time.sleep(POLL_S)


@contextmanager
def try_timing(platform: Platform) -> Iterator[bool]:
    """Tries to take the GPU's timing lock exclusively. It gives False if another worker is starting on this GPU."""
    with _try_lock(platform, fcntl.LOCK_EX) as is_held:
        yield is_held


@contextmanager
def _try_lock(platform: Platform, kind: int) -> Iterator[bool]:
    """Tries a file lock on the GPU, which the system frees if this process dies."""
    with ExitStack() as stack:
        is_held = True
        if isinstance(platform, CudaPlatform):
            try:
                path = Path(tempfile.gettempdir(), f"baton-timing-{os.getuid()}-{platform.uuid}.lock")
                file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stack.callback(os.close, file)
                fcntl.flock(file, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                is_held = False
            except OSError as error:
                logger.warning("Kernels are timed without a lock, so another worker may disturb that: %s", error)
        yield is_held
