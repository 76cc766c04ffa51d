"""Workers that start on one device take turns at timing, or each would measure the other."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


@contextmanager
def device_lock(device: torch.device, wait_seconds: float) -> Iterator[bool]:
    """Gives False if another process kept it for so long. The system frees that of a process that dies."""
    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device.type
    with ExitStack() as stack:
        try:
            path = Path(tempfile.gettempdir(), f"baton-timing-{os.getuid()}-{name}.lock")
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, file)
            may_time = _acquire(file, time.monotonic() + wait_seconds)
        except OSError as error:
            logger.warning("Kernels are timed without a lock, so another worker may disturb that: %s", error)
            may_time = True
        yield may_time


def _acquire(file: int, deadline: float) -> bool:
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
