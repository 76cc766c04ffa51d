"""Settings of a long-lived process: its tie to its parent, and its garbage collector."""

import ctypes
import gc
import signal
import sys

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)  # loaded now, as a child that has just been forked may not load anything
# A step leaves a few objects in each request until the next. At the default of 700, all would be walked and grow old.
# The middle generation is collected every other time, so that it stays small. A full collection is rare.
_GC_THRESHOLDS = 50_000, 0, 60


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Asks the kernel, where it can, to send this process the signal however its parent ends."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, number)


def shorten_gc_pauses() -> None:
    """For a process that streams, once it has started: a collection holds up every stream."""
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
