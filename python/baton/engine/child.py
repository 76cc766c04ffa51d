"""What the engine's process and each rank's have in common: they start on their parent's word, and end with it."""

import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn

import msgspec

from baton.engine.wire import Start
from baton.lifetime import signal_when_parent_dies
from baton.rpc import read_frame


def run_child(name: str, folder: str, main: Callable[[Callable[[], Start]], object]) -> NoReturn:
    """`main` is given the function that waits for the settings, so that it can import what it needs meanwhile."""
    # A supervisor may signal every process of a worker. The front end decides when they stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGCONT)  # even if stopped, it must get to see that
    starts: SimpleQueue[Start] = SimpleQueue()
    Thread(target=_follow_parent, args=(folder, starts), name="baton-parent", daemon=True).start()
    try:
        main(starts.get)
    except Exception as error:
        die(name, error)
    os._exit(1)


def die(name: str, error: BaseException) -> NoReturn:
    logging.getLogger("baton").error("%s has failed", name, exc_info=error)
    os._exit(1)  # other threads may be inside a device or a transport, and never return


def _follow_parent(folder: str, starts: SimpleQueue[Start]) -> NoReturn:
    """Standard input is a pipe from the parent, and ends with it however it dies."""
    try:
        while True:
            starts.put(msgspec.msgpack.decode(read_frame(sys.stdin.buffer), type=Start))
    except EOFError:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
