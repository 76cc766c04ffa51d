"""A child process for work that a client or a model's files can make endless: both ends of it.

Such work cannot be interrupted in a thread. Here it ends only the child, which enforces its own limits of time and
memory, and leaves when its input closes.
"""

import asyncio
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from typing import IO, Generic, TypeVar

import msgspec
from msgspec import Struct

from baton.errors import RequestError

_LENGTH_BYTES = 4

T = TypeVar("T")
AnswerT = TypeVar("AnswerT", bound=Struct)


class Excess(Enum):
    TIME = auto()
    MEMORY = auto()  # or stack


class Confined(Generic[AnswerT]):
    """Runs `python -m module` from the first task on, and gives it one task at a time."""

    def __init__(self, module: str, setup: Struct, answer: type[AnswerT], purpose: str) -> None:
        self._module = module
        self._setup = setup
        self._answer = answer
        self._purpose = purpose
        self._thread = ThreadPoolExecutor(1, module)
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, task: Struct) -> asyncio.Future[AnswerT | Excess]:
        return asyncio.get_running_loop().run_in_executor(self._thread, self._run, task)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    def _run(self, task: Struct) -> AnswerT | Excess:
        with suppress(BrokenPipeError):
            process = self._live_process()
            assert process.stdin is not None and process.stdout is not None
            _send(process.stdin, task)
            if (answer := _receive(process.stdout, self._answer)) is not None:
                return answer
        match -self._end_process():
            case signal.SIGPROF:
                return Excess.TIME
            case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
                return Excess.MEMORY
        raise RequestError(f"The process that {self._purpose} has failed; try again.", status=503)

    def _live_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            # A session of its own spares it the Ctrl-C that only drains the server.
            self._process = subprocess.Popen(
                (sys.executable, "-m", self._module),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            assert self._process.stdin is not None
            _send(self._process.stdin, self._setup)
        return self._process

    def _end_process(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()
        return process.returncode


def confine(setup: type[T], memory_bytes: int) -> T:
    """Begins the child, and returns its setup."""
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory_bytes)):
        soft, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (most if soft == resource.RLIM_INFINITY else min(soft, most), hard))
    return _receive(sys.stdin.buffer, setup) or sys.exit()


def answer_tasks(kind: type[T], answer: Callable[[T], Struct], limit_s: float) -> None:
    """The limit is of processor time for one task, so a busy machine refuses no more than an idle one."""
    while (task := _receive(sys.stdin.buffer, kind)) is not None:
        signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal ends the process
        result = answer(task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(sys.stdout.buffer, result)


def _send(pipe: IO[bytes], message: Struct) -> None:
    data = msgspec.msgpack.encode(message)
    pipe.write(len(data).to_bytes(_LENGTH_BYTES) + data)
    pipe.flush()


def _receive(pipe: IO[bytes], kind: type[T]) -> T | None:
    """None once the other side has gone."""
    length = int.from_bytes(pipe.read(_LENGTH_BYTES))
    data = pipe.read(length)
    return msgspec.msgpack.decode(data, type=kind) if 0 < length == len(data) else None
