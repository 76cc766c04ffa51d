"""What every command does alike."""

import ctypes
import gc
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Protocol

from baton.utils.errors import StartupError

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_LIBC = ctypes.CDLL(None)  # loaded now, as a child that has just been forked may not load anything
# A step leaves a few objects in each request until the next. At the default of 700, all would be walked and grow old.
# The middle generation is collected every other time, so that it stays small. A full collection is rare.
_GC_THRESHOLDS = 50_000, 0, 60


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Asks the kernel, where it can, to send this process the signal however its parent ends."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, number)


def name_process(name: str) -> None:
    """Sets the name that `top` and `ps -e` show. Forked processes have no command line of their own to tell them apart."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_NAME, name.encode())


def shorten_gc_pauses() -> None:
    """For a process that streams, once it has started: a collection holds up every stream."""
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)


_CANNOT_RUN, _INTERRUPTED = 2, 130


class Command(Protocol):
    def __call__(self, argv: Sequence[str] | None = None) -> int:
        """Returns the exit status."""


def command(main: Callable[[Sequence[str] | None], int]) -> Command:
    """A mistake of the user's ends it with one line, and Ctrl-C with none."""

    @wraps(main)
    def run(argv: Sequence[str] | None = None) -> int:
        try:
            return main(argv)
        except StartupError as error:
            return report_failure(error)
        except KeyboardInterrupt:
            return _INTERRUPTED

    return run


def report_failure(error: StartupError) -> int:
    print(f"error: {error}", file=sys.stderr)
    return _CANNOT_RUN


def allow_many_connections() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # some systems have a hard limit that they do not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
