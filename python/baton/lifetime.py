"""Ties a process to its parent."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)  # loaded now, as a child that has just been forked may not load anything


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Asks the kernel, where it can, to send this process the signal however its parent ends."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, number)
