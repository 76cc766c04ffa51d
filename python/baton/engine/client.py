"""The engine client: the front end's handle on its engine process. It imports no torch."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import count

from baton.core.kv_cache.events import CacheEvent
from baton.core.messages import (
    Abort,
    Counters,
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
from baton.engine.launch import ChildProcesses
from baton.utils.admin_messages import AdminRequest, ChangeWeights, Flush
from baton.utils.errors import RequestError, StartupError
from baton.utils.rpc import decoder, receive_frame, send_at_once, send_frame

_UNHEALTHY_AFTER_S = 20.0
_WATCHDOG_TICKS = 10
_CAUSE_S = 0.05  # if a lost rank is our own child, its exit status says more
_MIGRATION_S = 0.5  # both ends of a migration stay this long, so that its stream has somewhere to go
_OUTPUTS, _STATUSES, _OBSERVATIONS = (
    decoder(list[Output]),
    decoder(messages.SchedulerStatus),
    decoder(messages.Observations),
)


class EngineClient:
    """Sends requests to the engine, and delivers its outputs. Every sample gets one last output, also if it dies."""

    def __init__(self, commands: asyncio.StreamWriter, watchdog_timeout_s: float) -> None:
        self.loads = [Load()]  # for each DP rank
        self.counters = [Counters()]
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
        self._shared_params = SharedParamsSender()
        self._started: asyncio.Future[messages.EngineReady | messages.EngineFailed] = (
            asyncio.get_running_loop().create_future()
        )
        self._is_updating = False  # at the request of any front end
        self._commands = commands

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, engine: socket.socket, watchdog_timeout_s: float, children: ChildProcesses | None = None
    ) -> AsyncIterator["EngineClient"]:
        """The front end that has started the `children` also learns how any of them has ended."""
        replies, commands = await asyncio.open_unix_connection(sock=engine)
        send_at_once(commands)
        client = cls(commands, watchdog_timeout_s)
        tasks = [asyncio.create_task(client._watch()), listening := asyncio.create_task(client._listen(replies))]
        tasks.append(asyncio.create_task(client._wait(children, listening)))
        try:
            yield client
        finally:
            client._fail("The worker is shutting down.")
            for task in tasks:
                task.cancel()
            commands.transport.abort()

    async def started(self) -> messages.EngineReady:
        if isinstance(started := await self._started, messages.EngineFailed):
            raise StartupError(started.message)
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
        return bool(self._updates) or self._is_updating

    @property
    def is_frozen(self) -> bool:
        return self._silent_s >= _UNHEALTHY_AFTER_S

    @property
    def is_busy(self) -> bool:
        is_awaited = time.monotonic() < self._moved_s + _MIGRATION_S
        has_work = any(load.replies or load.unwanted or load.sending for load in self.loads)  # for any front end
        return bool(self._open or self._calls or has_work or is_awaited)

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        self._open[request.id] = sink, set(request.samples)
        if self.failure.done():
            asyncio.get_running_loop().call_soon(self._fail, self.failure.result())
        else:
            for command in self._shared_params.pack(request):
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
                if isinstance(reply, messages.Delivery):
                    self._on_delivery(reply)
                elif isinstance(reply, messages.AdminResult):
                    if (outcome := self._calls.pop(reply.id, None)) is not None:
                        outcome.set_result(reply.error)
                elif isinstance(reply, messages.EngineFailed):
                    await asyncio.sleep(_CAUSE_S)
                    self._fail(reply.message)
                else:
                    self.loads, self.weights = reply.loads, reply.weights
                    self.counters = [Counters() for _ in reply.loads]
                    self._started.set_result(reply)
                await asyncio.sleep(0)  # a backlog of updates must not starve the streams that they feed
        except Exception as error:
            self._fail(f"The front end has failed: {error!r}.")
            raise

    def _on_delivery(self, delivery: messages.Delivery) -> None:
        if self.failure.done():
            return
        self._on_state(delivery)
        for outputs in delivery.outputs:
            for output in _OUTPUTS.decode(outputs):
                self._deliver(output)

    def _on_state(self, state: messages.Delivery) -> None:
        if (self.weights, self.is_paused) != (state.weights, state.is_paused):
            for notify in self.on_state_change:
                notify()
        self.weights, self.is_paused, self._is_updating = state.weights, state.is_paused, state.is_updating
        if state.ranks_answer:
            self._silent_s = 0.0
        if state.progressed:
            self._stalled_s = 0.0
        self.loads, self.counters = list(self.loads), list(self.counters)  # observers keep the last ones
        for status in map(_STATUSES.decode, state.statuses):
            own = slice(status.first_dp_rank, status.first_dp_rank + len(status.loads))
            self.loads[own], self.counters[own] = status.loads, status.counters
            for listener in self.on_cache_events if status.cache_events else ():
                listener(status.cache_events)
        observations = list(map(_OBSERVATIONS.decode, state.observations))
        self.on_update(messages.Update(self.loads, self.counters, observations))
        for observed in observations:
            self.on_public_events(observed.public_events)

    def _deliver(self, output: Output) -> None:
        sink, samples = self._open[output.id]
        if output.finish is not None:
            samples.remove(output.sample)
            if output.finish.reason is FinishReason.MOVED:
                self._moved_s = time.monotonic()
            if not samples:
                del self._open[output.id]
                for command in self._shared_params.release(output.id):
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

    async def _wait(self, children: ChildProcesses | None, listening: asyncio.Task[None]) -> None:
        if children is None:
            await asyncio.wait([listening])
        self._fail(await children.first_death() if children else "The engine has gone.")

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
