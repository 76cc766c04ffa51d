"""Set-up of a Baton process: its exit status, its name, its end with its parent, its GC and its file limit."""

import ctypes
import gc
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec

from baton.utils.cgroups import cpu_quota, read_lines
from baton.utils.errors import StartupError

CPUS = Path("/sys/devices/system/cpu")

_CANNOT_RUN, _INTERRUPTED = 2, 130  # exit statuses
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_LIBC = ctypes.CDLL(None)  # loaded now, as a child that has just been forked may not load anything
_OBJECTS_BETWEEN_FULL_COLLECTIONS = 6_000_000
_LARGE_HEAP_OBJECTS = 1_500_000  # a full collection then takes a tenth of a second or more
_MAX_DELAY_S = 120  # it may be garbage that makes the heap large

P = ParamSpec("P")


def command(main: Callable[P, int]) -> Callable[P, int]:
    """Wraps a `main`, so that a `StartupError` ends it with one line and status 2, and Ctrl-C with no traceback."""

    @wraps(main)
    def run(*args: P.args, **kwargs: P.kwargs) -> int:
        try:
            return main(*args, **kwargs)
        except StartupError as error:
            return report_failure(error)
        except KeyboardInterrupt:
            return _INTERRUPTED

    return run


def report_failure(error: StartupError) -> int:
    print(f"error: {error}", file=sys.stderr)
    return _CANNOT_RUN


def signal_when_parent_dies(number: signal.Signals) -> None:
    """Asks the kernel, where it can, to send this process the signal however its parent ends."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, number)


def name_process(name: str) -> None:
    """Sets the name that `top` and `ps -e` show, since forked processes all have their parent's command line."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_NAME, name.encode())


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def threads_for(share: float) -> int:
    """The threads for a share of this process's physical cores. Beyond a quota, all would be stopped in turns."""
    siblings = {cpu: read_lines(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in usable_cores()}
    cores = len({lines[0] if lines else cpu for cpu, lines in siblings.items()})
    return max(1, int(share * min(cores, cpu_quota()) + 1e-6))


def shorten_gc_pauses(young_objects: int) -> None:
    """Tunes the garbage collector of a process that streams, once it has started. A collection holds up every stream.

    The middle generation is collected every other time, so that only a full collection walks more than twice
    `young_objects`. That one is put off for a while if the heap is large, as it is during a flood of requests.
    """
    usual, at_start = _OBJECTS_BETWEEN_FULL_COLLECTIONS // (2 * young_objects), sys.getallocatedblocks()
    put_off_at_s = math.inf

    def after_collection(phase: str, details: dict[str, int]) -> None:
        nonlocal put_off_at_s
        if phase == "stop" and details["generation"]:
            count = gc.get_count()[2]
            is_large = count >= usual and sys.getallocatedblocks() - at_start > _LARGE_HEAP_OBJECTS
            put_off_at_s = min(put_off_at_s, time.monotonic()) if is_large else math.inf
            waits = is_large and time.monotonic() < put_off_at_s + _MAX_DELAY_S
            gc.set_threshold(young_objects, 0, count + 1 if waits else usual)

    gc.freeze()
    gc.set_threshold(young_objects, 0, usual)
    gc.callbacks.append(after_collection)


def allow_many_connections() -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # some systems have a hard limit that they do not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
