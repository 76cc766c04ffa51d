"""Sandboxed subprocesses for work that a client or a model's files can make endless. Both ends are here.

Such work cannot be interrupted in a thread. Here it ends only a child, which enforces its own limits of time and
memory, and leaves when its input closes.
"""

import asyncio
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from enum import Enum, auto
from typing import IO, BinaryIO, Generic, TypeVar, cast

import msgspec
from msgspec import Struct

from baton.utils.errors import RequestError
from baton.utils.rpc import encode_frame, read_frame

MAX_CHILDREN = 4
_SLOW_S = 0.05  # a task that takes longer has more children started for those that wait
_GRACE_S = 0.25  # a task that nobody awaits may run this long, as a new child would cost more
_IDLE_S = 60.0  # after which all children but one leave

T = TypeVar("T")
AnswerT = TypeVar("AnswerT", bound=Struct)
Child = subprocess.Popen[bytes]


class LimitExceeded(Enum):
    """The limit that ended a child in the middle of a task."""

    TIME = auto()
    MEMORY = auto()  # or stack


_LIMIT_OF_STATUS = {
    -signal.SIGPROF: LimitExceeded.TIME,
    **dict.fromkeys((-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT), LimitExceeded.MEMORY),
}


class _Started(Struct):
    """A child's first message."""


class SubprocessPool(Generic[AnswerT]):
    """A pool of `python -m module`. Each child has a thread here, and takes tasks in turn once it is ready."""

    def __init__(self, module: str, setup: Struct, answer: type[AnswerT], purpose: str) -> None:
        self._module = module
        self._setup = setup
        self._answer = answer
        self._purpose = purpose
        self._changed = threading.Condition()  # guards all below
        self._waiting: OrderedDict[Future[AnswerT | LimitExceeded], Struct] = OrderedDict()
        self._threads: dict[threading.Thread, Child | None] = {}
        self._starting = 0
        self._is_closed = False

    async def ask(self, task: Struct) -> AnswerT | LimitExceeded:
        """Runs a task in a child. Cancelling the call drops the task, be that waiting or running."""
        future: Future[AnswerT | LimitExceeded] = Future()
        with self._changed:
            if self._is_closed:
                raise self._failure()
            self._waiting[future] = task
            self._changed.notify()
            if not self._threads:
                self._grow()
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._changed:
                self._waiting.pop(future, None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            threads = dict(self._threads)
            while self._waiting:
                self._settle(self._waiting.popitem()[0], None)
        for child in filter(None, threads.values()):
            child.kill()
        for thread in threads:
            thread.join()

    def _grow(self) -> None:
        with self._changed:
            while len(self._waiting) > self._starting and len(self._threads) < MAX_CHILDREN:
                thread = threading.Thread(target=self._keep_child, name=self._module, daemon=True)
                thread.start()
                self._threads[thread] = None
                self._starting += 1

    def _keep_child(self) -> None:
        """Starts a child and feeds it tasks. The task that it leaves unanswered gets the cause of its end."""
        future, is_ready = None, False
        try:
            is_ready = (child := self._start_child()) is not None
            while child is not None and (taken := self._take(child)) is not None:
                future = taken[0]
                if (answer := self._run(child, *taken)) is None:
                    break
                self._settle(future, answer)
                future = taken = answer = None  # they may be large, and the next task far off
        finally:
            exceeded = self._end_child()
            with self._changed:
                del self._threads[threading.current_thread()]
                if not (is_ready or self._threads) and self._waiting:  # so that failed starts come to an end
                    future, _ = self._waiting.popitem(last=False)
                if future is not None:
                    self._settle(future, exceeded)
                if is_ready or not self._threads:
                    self._grow()

    def _start_child(self) -> Child | None:
        """Returns the child once it is ready, or None if it fails to start."""
        try:
            # A session of its own spares it the Ctrl-C that only drains the server.
            command = (sys.executable, "-m", self._module)
            child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            assert child.stdin is not None and child.stdout is not None
            with self._changed:
                self._threads[threading.current_thread()] = child
                if self._is_closed:
                    return None
            _send(child.stdin, self._setup)
            return None if _receive(child.stdout, _Started) is None else child
        except OSError:
            return None
        finally:
            with self._changed:
                self._starting -= 1

    def _end_child(self) -> LimitExceeded | None:
        if (child := self._threads[threading.current_thread()]) is None:
            return None
        child.kill()  # one that is already exiting keeps its status
        child.communicate()
        return _LIMIT_OF_STATUS.get(child.returncode)

    def _take(self, child: Child) -> tuple[Future[AnswerT | LimitExceeded], Struct] | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._waiting or self._is_closed, _IDLE_S):
                if next(iter(self._threads)) is not threading.current_thread():
                    return None
            return None if self._is_closed or child.poll() is not None else self._waiting.popitem(last=False)

    def _run(self, child: Child, future: Future[AnswerT | LimitExceeded], task: Struct) -> AnswerT | None:
        assert child.stdin is not None and child.stdout is not None
        try:
            _send(child.stdin, task)
        except BrokenPipeError:
            return None
        output, until_s = select.poll(), time.monotonic() + _GRACE_S
        output.register(child.stdout, select.POLLIN)
        while not output.poll(_SLOW_S * 1000):
            if future.cancelled() and time.monotonic() > until_s:
                return None
            self._grow()
        return _receive(child.stdout, self._answer)

    def _settle(self, future: Future[AnswerT | LimitExceeded], outcome: AnswerT | LimitExceeded | None) -> None:
        with suppress(InvalidStateError):  # it is cancelled
            if outcome is None:
                future.set_exception(self._failure())
            else:
                future.set_result(outcome)

    def _failure(self) -> RequestError:
        return RequestError(f"The process that {self._purpose} has failed; try again.", status=503)


def enter_sandbox(setup: type[T], memory_bytes: int) -> T:
    """Sets the child's resource limits, and returns the setup that its parent sends."""
    for limit, maximum in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, memory_bytes)):
        soft, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (maximum if soft == resource.RLIM_INFINITY else min(soft, maximum), hard))
    return _receive(sys.stdin.buffer, setup) or sys.exit()


def answer_tasks(kind: type[T], answer: Callable[[T], Struct], limit_s: float) -> None:
    """The child's loop. `limit_s` is processor time for one task, so a busy machine refuses no more."""
    _send(sys.stdout.buffer, _Started())
    while (task := _receive(sys.stdin.buffer, kind)) is not None:
        signal.setitimer(signal.ITIMER_PROF, limit_s)  # its signal ends the process
        result = answer(task)
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(sys.stdout.buffer, result)


def _send(pipe: IO[bytes], message: Struct) -> None:
    pipe.write(encode_frame(message))
    pipe.flush()


def _receive(pipe: IO[bytes], kind: type[T]) -> T | None:
    """Returns the next message, or None once the other side has gone."""
    with suppress(EOFError):
        return msgspec.msgpack.decode(read_frame(cast(BinaryIO, pipe)), type=kind)
    return None
