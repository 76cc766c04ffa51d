"""The front end's handle on its engine process. It imports no torch."""

import asyncio
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import zmq
import zmq.asyncio

from baton.core.messages import Abort, Finish, FinishReason, Load, Output, Prefill, Sink, Submit
from baton.engine import wire
from baton.errors import StartupError

_UNHEALTHY_AFTER_S = 20.0
_WATCHDOG_TICKS = 10


class EngineClient:
    """Every sample that is opened gets exactly one last output, also if the engine dies."""

    def __init__(self, folder: str, watchdog_timeout_s: float) -> None:
        self.load = Load()
        self.on_update: Callable[[wire.Update], None] = lambda update: None
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._watchdog_timeout_s = watchdog_timeout_s
        self._stalled_s = 0.0  # how long it has had work and finished no step
        self._silent_s = 0.0  # how long it has had work and said nothing, which it does even during a step
        self._open: dict[int, tuple[Sink, set[int]]] = {}
        self._flushes: deque[asyncio.Future[bool]] = deque()
        self._started: asyncio.Future[wire.Ready | wire.Failed] = asyncio.get_running_loop().create_future()
        self._folder = folder
        self._context = zmq.Context()
        self._commands, replies = wire.open_sockets(self._context, folder, "commands", "replies")
        self._replies = zmq.asyncio.Socket.from_socket(replies)

    @classmethod
    @asynccontextmanager
    async def spawn(cls, watchdog_timeout_s: float) -> AsyncIterator["EngineClient"]:
        folder = tempfile.mkdtemp(prefix="baton-")
        client = cls(folder, watchdog_timeout_s)
        command = sys.executable, "-m", "baton.engine.process", folder
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, start_new_session=True)
        tasks = [asyncio.create_task(work) for work in (client._listen(), client._watch(), client._wait(process))]
        try:
            yield client
        finally:
            client._fail("The worker is shutting down.")
            for task in tasks:
                task.cancel()
            with suppress(ProcessLookupError):
                process.kill()  # it holds nothing that outlives it
            await process.wait()
            client._replies.close(linger=0)
            client._context.destroy(linger=0)
            shutil.rmtree(folder, ignore_errors=True)

    async def start(self, start: wire.Start) -> wire.Ready:
        self._send(start)
        if isinstance(started := await self._started, wire.Failed):
            raise StartupError(started.message)
        shutil.rmtree(self._folder)  # both sockets are connected
        self.load = started.load
        return started

    @property
    def refusal(self) -> str | None:
        return self.failure.result() if self.failure.done() else None

    @property
    def is_healthy(self) -> bool:
        return not self.failure.done() and self._stalled_s < _UNHEALTHY_AFTER_S

    @property
    def is_frozen(self) -> bool:
        return self._silent_s >= _UNHEALTHY_AFTER_S

    @property
    def is_busy(self) -> bool:
        return bool(self._open or self._flushes or self.load.unwanted or self.load.exporting)

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        self._open[request.id] = sink, set(request.samples)
        if self.failure.done():
            asyncio.get_running_loop().call_soon(self._fail, self.failure.result())
        else:
            self._send(request)

    def abort(self, abort: Abort) -> None:
        if abort.id in self._open:
            self._send(abort)

    def drain(self) -> None:
        self._send(wire.Drain())

    async def flush_cache(self) -> bool:
        if self.failure.done():
            return False
        self._flushes.append(flushed := asyncio.get_running_loop().create_future())
        self._send(wire.Flush())
        return bool(await asyncio.shield(flushed))

    def _send(self, command: wire.Command | wire.Start) -> None:
        if not self.failure.done():
            self._commands.send(wire.encode(command), zmq.NOBLOCK)

    async def _listen(self) -> None:
        try:
            while not self.failure.done():
                reply = wire.REPLIES.decode(await self._replies.recv())
                if isinstance(reply, wire.Update):
                    self._on_update(reply)
                else:
                    self._started.set_result(reply)
                await asyncio.sleep(0)  # a backlog of updates must not starve the streams that they feed
        except Exception as error:
            self._fail(f"The front end has failed: {error!r}.")
            raise

    def _on_update(self, update: wire.Update) -> None:
        if self.failure.done():
            return
        self.load, self._silent_s = update.load, 0.0
        if update.progressed:
            self._stalled_s = 0.0
        self.on_update(update)
        for output in update.outputs:
            self._deliver(output)
        for flushed in update.flushed:
            self._flushes.popleft().set_result(flushed)

    def _deliver(self, output: Output) -> None:
        sink, samples = self._open[output.id]
        if output.finish is not None:
            samples.remove(output.sample)
            if not samples:
                del self._open[output.id]
        sink(output)

    async def _watch(self) -> None:
        """Counts its own ticks, not seconds: a worker that was paused as a whole is not stuck."""
        tick_s = min(1.0, self._watchdog_timeout_s / _WATCHDOG_TICKS)
        while self._stalled_s <= self._watchdog_timeout_s:
            await asyncio.sleep(tick_s)
            self._stalled_s = self._stalled_s + tick_s if self.is_busy else 0.0
            self._silent_s = self._silent_s + tick_s if self.is_busy else 0.0
        self._fail(f"The engine has made no progress for {self._watchdog_timeout_s:g} s (--watchdog-timeout).")

    async def _wait(self, process: asyncio.subprocess.Process) -> None:
        code = await process.wait()
        self._fail(
            f"The engine process was killed by signal {-code}." if code < 0 else "The engine process has failed."
        )

    def _fail(self, message: str) -> None:
        if not self.failure.done():
            self.failure.set_result(message)
        if not self._started.done():
            self._started.set_result(wire.Failed(message))
        for id, (_, samples) in list(self._open.items()):
            for sample in sorted(samples):
                self._deliver(Output(id, sample, finish=Finish(FinishReason.ERROR, message=self.failure.result())))
        while self._flushes:
            self._flushes.popleft().set_result(False)
