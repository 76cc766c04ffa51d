"""The engine client: the front end's handle on its engine process. It imports no torch."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count

from baton.config.server_args import ServerArgs
from baton.core.kv_cache.events import CacheEvent
from baton.core.messages import (
    Abort,
    Finish,
    FinishReason,
    Load,
    Output,
    Prefill,
    Sink,
    Submit,
    Suspend,
    Weights,
    total,
)
from baton.core.shared_params import SharedParamsSender
from baton.engine import messages
from baton.engine.launch import ChildProcesses, spawn_children
from baton.utils.admin_messages import AdminRequest, ChangeWeights, Flush, Pause, PauseMode
from baton.utils.errors import RequestError, StartupError
from baton.utils.rpc import receive_frame, send_at_once, send_frame

_UNHEALTHY_AFTER_S = 20.0
_WATCHDOG_TICKS = 10
_CAUSE_S = 0.05  # if a lost rank is our own child, its exit status says more
_MIGRATION_S = 0.5  # both ends of a migration stay this long, so that its stream has somewhere to go


class EngineClient:
    """Sends requests to the engine, and delivers its outputs. Every sample gets one last output, also if it dies."""

    def __init__(self, children: ChildProcesses, commands: asyncio.StreamWriter, watchdog_timeout_s: float) -> None:
        self.loads = [Load()]  # for each DP rank
        self.weights = Weights()
        self.is_paused = False
        self.on_update: Callable[[messages.Update], None] = lambda update: None
        self.on_cache_events: list[Callable[[dict[int, list[CacheEvent]]], None]] = []
        self.on_public_events: Callable[[dict[int, list[CacheEvent]]], None] = lambda events: None
        self.on_state_change: set[Callable[[], None]] = set()  # called when the weights change, or a pause does
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._watchdog_timeout_s = watchdog_timeout_s
        self._stalled_s = 0.0  # how long it has had work and finished no step
        self._silent_s = 0.0  # how long it has had work and it or a rank has been silent; a step silences neither
        self._open: dict[int, tuple[Sink, set[int]]] = {}
        self._moved_s = -_MIGRATION_S
        self._updates: set[asyncio.Future[str | None]] = set()
        self._calls: dict[int, asyncio.Future[str | None]] = {}  # each gets its error, or None if the engine has died
        self._call_ids = count()
        self._sharer = SharedParamsSender()
        self._started: asyncio.Future[messages.EngineReady | messages.EngineFailed] = (
            asyncio.get_running_loop().create_future()
        )
        self._children = children
        self._commands = commands

    @classmethod
    @asynccontextmanager
    async def spawn(cls, args: ServerArgs) -> AsyncIterator["EngineClient"]:
        async with spawn_children(args) as children:
            replies, commands = await asyncio.open_unix_connection(sock=children.engine_socket)
            send_at_once(commands)
            client = cls(children, commands, args.watchdog_timeout)
            tasks = [asyncio.create_task(work) for work in (client._listen(replies), client._watch(), client._wait())]
            try:
                yield client
            finally:
                client._fail("The worker is shutting down.")
                for task in tasks:
                    task.cancel()
                commands.transport.abort()

    async def start(self, start: messages.Start) -> messages.EngineReady:
        self._children.start(start)
        if isinstance(started := await self._started, messages.EngineFailed):
            raise StartupError(started.message)
        await self.flush_cache()  # its answer proves that commands arrive
        shutil.rmtree(self._children.folder)  # every socket is connected
        self.loads = started.loads
        return started

    @property
    def load(self) -> Load:
        return total(self.loads)

    @property
    def weight_version(self) -> str:
        return self.weights.version

    @property
    def refusal(self) -> str | None:
        return self.failure.result() if self.failure.done() else None

    @property
    def is_healthy(self) -> bool:
        return not self.failure.done() and self._stalled_s < _UNHEALTHY_AFTER_S

    @property
    def is_updating(self) -> bool:
        """Whether its weights are about to change, so that what arrives now will run under the new ones."""
        return bool(self._updates)

    @property
    def is_frozen(self) -> bool:
        return self._silent_s >= _UNHEALTHY_AFTER_S

    @property
    def is_busy(self) -> bool:
        is_awaited = time.monotonic() < self._moved_s + _MIGRATION_S
        return bool(self._open or self._calls or self.load.unwanted or self.load.sending or is_awaited)

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        self._open[request.id] = sink, set(request.samples)
        if self.failure.done():
            asyncio.get_running_loop().call_soon(self._fail, self.failure.result())
        else:
            for command in self._sharer.pack(request):
                self._send(command)

    def abort(self, abort: Abort) -> None:
        if abort.id in self._open:
            self._send(abort)

    def suspend(self, suspend: Suspend) -> None:
        if suspend.id in self._open:
            self._send(suspend)

    def drain(self) -> None:
        self._send(messages.Drain())

    async def flush_cache(self) -> bool:
        return await self._call(Flush()) == ""

    async def call_admin(self, request: AdminRequest) -> None:
        """Raises RequestError if the request was not carried out. One that is cancelled here still is."""
        if request == Pause(PauseMode.ABORT) or (isinstance(request, ChangeWeights) and request.aborts):
            for id in self._open:
                self._send(Abort(id))
        if (error := await self._call(request)) is None:
            raise RequestError(self.failure.result(), status=503)
        if error:
            raise RequestError(error)

    async def _call(self, request: AdminRequest) -> str | None:
        if self.failure.done():
            return None
        id = next(self._call_ids)
        self._calls[id] = asyncio.get_running_loop().create_future()
        if isinstance(request, ChangeWeights):
            self._updates.add(self._calls[id])
            self._calls[id].add_done_callback(self._updates.discard)
        self._send(messages.AdminCall(id, request))
        return await asyncio.shield(self._calls[id])

    def _send(self, command: messages.Command) -> None:
        if not self.failure.done():
            send_frame(self._commands, command)

    async def _listen(self, replies: asyncio.StreamReader) -> None:
        try:
            while not self.failure.done():
                try:
                    reply = messages.REPLIES.decode(await receive_frame(replies))
                except (EOFError, OSError):
                    return  # the engine has died, and `_wait` will say how
                if isinstance(reply, messages.Update):
                    self._on_update(reply)
                elif isinstance(reply, messages.AdminResult):
                    if (outcome := self._calls.pop(reply.id, None)) is not None:
                        outcome.set_result(reply.error)
                elif isinstance(reply, messages.EngineFailed):
                    await asyncio.sleep(_CAUSE_S)
                    self._fail(reply.message)
                else:
                    self._started.set_result(reply)
                await asyncio.sleep(0)  # a backlog of updates must not starve the streams that they feed
        except Exception as error:
            self._fail(f"The front end has failed: {error!r}.")
            raise

    def _on_update(self, update: messages.Update) -> None:
        if self.failure.done():
            return
        if (self.weights, self.is_paused) != (update.weights, update.is_paused):
            for notify in self.on_state_change:
                notify()
        self.loads, self.weights, self.is_paused = update.loads, update.weights, update.is_paused
        if update.ranks_answer:
            self._silent_s = 0.0
        if update.progressed:
            self._stalled_s = 0.0
        self.on_update(update)
        for tell in self.on_cache_events if update.cache_events else ():
            tell(update.cache_events)
        self.on_public_events(update.public_events)
        for output in update.outputs:
            self._deliver(output)

    def _deliver(self, output: Output) -> None:
        sink, samples = self._open[output.id]
        if output.finish is not None:
            samples.remove(output.sample)
            if output.finish.reason is FinishReason.MOVED:
                self._moved_s = time.monotonic()
            if not samples:
                del self._open[output.id]
                for command in self._sharer.release(output.id):
                    self._send(command)
        sink(output)

    async def _watch(self) -> None:
        """The watchdog. It counts its own ticks, not seconds: a worker that was stopped as a whole is not stuck."""
        tick_s = min(1.0, self._watchdog_timeout_s / _WATCHDOG_TICKS)
        while self._stalled_s <= self._watchdog_timeout_s:
            await asyncio.sleep(tick_s)
            self._stalled_s = self._stalled_s + tick_s if self.is_busy else 0.0
            self._silent_s = self._silent_s + tick_s if self.is_busy else 0.0
        self._fail(f"The engine has made no progress for {self._watchdog_timeout_s:g} s (--watchdog-timeout).")

    async def _wait(self) -> None:
        self._fail(await self._children.first_death())

    def _fail(self, message: str) -> None:
        if not self.failure.done():
            self.failure.set_result(message)
        if not self._started.done():
            self._started.set_result(messages.EngineFailed(message))
        for id, (_, samples) in list(self._open.items()):
            for sample in sorted(samples):
                self._deliver(Output(id, sample, finish=Finish(FinishReason.ERROR, message=self.failure.result())))
        while self._calls:
            self._calls.popitem()[1].set_result(None)
