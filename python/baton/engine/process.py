"""The engine's process: `python -m baton.engine.process SOCKET_FOLDER`, started by EngineClient."""

import logging
import os
import shutil
import signal
import sys
from threading import Thread
from typing import TYPE_CHECKING, NoReturn

import msgspec
import zmq

from baton.engine import wire
from baton.errors import StartupError
from baton.lifetime import signal_when_parent_dies
from baton.logs import configure_logging

if TYPE_CHECKING:
    from baton.engine.loop import Inbox


def _exit_with_parent(folder: str) -> NoReturn:
    """Standard input is a pipe from the parent, and ends with it however it dies."""
    while os.read(0, 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _receive_commands(commands: zmq.Socket[bytes], inbox: "Inbox") -> None:
    try:
        while True:
            inbox.put(wire.COMMANDS.decode(commands.recv()))
    except Exception as error:
        inbox.put(error)


def _run(folder: str) -> None:
    replies, commands = wire.open_sockets(zmq.Context(), folder, "replies", "commands")
    # Torch loads while the front end is still finding the model and reading its tokenizer.
    from baton.engine.loop import Inbox
    from baton.engine.startup import start_engine

    start = msgspec.msgpack.decode(commands.recv(), type=wire.Start)
    configure_logging(start.args.log_level, start.args.log_name)
    inbox = Inbox()
    try:
        loop, ready = start_engine(start, inbox, lambda update: replies.send(wire.encode(update)))
    except StartupError as error:
        replies.send(wire.encode(wire.Failed(str(error))))
        _exit_with_parent(folder)
    Thread(target=_receive_commands, args=(commands, inbox), name="baton-commands", daemon=True).start()
    replies.send(wire.encode(ready))
    loop.run()


def main() -> NoReturn:
    folder = sys.argv[1]
    # By default OpenMP's threads spin for milliseconds between operators. If another process needs one of their
    # cores, as a second worker does, that makes a step some 25 times slower. A short spin is as fast on a quiet host.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # A supervisor may signal every process of a worker. The front end decides when the engine stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGCONT)  # even if stopped, it must get to see that
    Thread(target=_exit_with_parent, args=(folder,), name="baton-parent", daemon=True).start()
    try:
        _run(folder)
    except Exception:
        logging.getLogger("baton").exception("The engine has failed")
    os._exit(1)  # other threads may be inside a device or a transport, and never return


if __name__ == "__main__":
    main()
