"""The broker: carries messages between a worker's front ends, its schedulers and the peers that read from it.

The core's `Coordinator` says where each goes. Outputs pass through as the bytes that a scheduler has encoded, so the
broker's work grows with the requests and the schedulers, and not with the tokens.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Raw

from baton.config.server_args import ServerArgs
from baton.core.coordinator import Coordinator, Routed
from baton.core.handoff.events import HangUp, PeerEvent, ReadDone, Send
from baton.core.lockstep import Agreement, Proposal
from baton.core.messages import Abort, Submit, Weights
from baton.core.shared_params import SharedParams
from baton.disaggregation.manager import HandoffManager
from baton.engine.messages import Delivery, Drain, Reply
from baton.engine.rank_group import SILENT_RANK, RankHeartbeat
from baton.engine.scheduler_messages import FromScheduler, Report, Request
from baton.engine.step_loop import heartbeat_s
from baton.utils.rpc import encode
from baton.utils.tasks import spawn

T = TypeVar("T")

_DELIVERY_INTERVAL_S = 0.002  # for each scheduler after the first; the end of a common step is passed on at once


class SchedulerHandle(Protocol):
    """A scheduler in this process, or the connection to one in another. It gets its messages in order."""

    def tell(self, message: Any, /) -> None: ...

    def call(self, message: Any, answer: type[T], /) -> asyncio.Future[T]: ...


class Broker:
    """Makes a worker's schedulers look like one engine to each of its front ends, and to its peers."""

    def __init__(
        self,
        args: ServerArgs,
        coordinator: Coordinator,
        schedulers: Sequence[SchedulerHandle],
        front_ends: Sequence[Callable[[Reply], None]],
        weights: Weights,
    ) -> None:
        self.schedulers = schedulers
        self.manager = HandoffManager()  # of the links that peers have dialled
        # Admin requests set these, and the front ends learn them with the next statuses.
        self.weights, self.is_paused, self.updates, self.admin_requests = weights, False, 0, 0
        self._coordinator, self._front_ends = coordinator, front_ends
        self._shared: dict[int, tuple[SharedParams, set[int]]] = {}  # by key, with the schedulers that have them
        self._loop = asyncio.get_running_loop()
        self._interval_s, self._heartbeat_s = _DELIVERY_INTERVAL_S * (len(schedulers) - 1), heartbeat_s(args)
        self._due_s = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._outputs: dict[int, list[Raw]] = {}  # by front end
        self._statuses: list[Raw] = []
        self._observations: list[Raw] = []
        self._launched_steps = [0] * len(schedulers)
        self._stepping: set[int] = set()
        self._awaited: set[int] = set()  # each must finish a step before the worker has made progress again
        self._progressed = False
        self._silent: set[int] = set()  # those with a rank that does not answer
        self._waits: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._heartbeat = RankHeartbeat(schedulers, args.disaggregation_peer_timeout)
        spawn(self._heartbeat.watch(self._needs_heartbeats, lambda: self.manager.hang_up(SILENT_RANK)))
        spawn(self._beat())

    @property
    def launched_steps(self) -> int:
        return max(self._launched_steps)

    @property
    def is_stepping(self) -> bool:
        return bool(self._stepping)

    def until(self, condition: Callable[[], bool]) -> asyncio.Future[None]:
        """Ends once a condition on the two properties above holds."""
        self._waits[met := self._loop.create_future()] = condition
        self._end_waits()
        return met

    def take(self, command: Request) -> None:
        """Accepts a front end's command. Shared parameters go only to the schedulers whose requests need them."""
        match command:
            case SharedParams(key, None):
                self._tell(sorted(self._shared.pop(key)[1]), command)
            case SharedParams(key):
                self._shared[key] = command, set()
            case Drain():
                self._tell(range(len(self.schedulers)), command)
            case Submit(shared=int(key)):
                (scheduler,), (shared, holders) = self._route(command), self._shared[key]
                if scheduler not in holders:
                    holders.add(scheduler)
                    self.schedulers[scheduler].tell(shared)
                self.schedulers[scheduler].tell(command)
            case _:
                self._tell(self._route(command), command)

    def abort_all(self) -> None:
        for id in list(self._coordinator.requests):
            self.take(Abort(id))

    def post(self, event: PeerEvent) -> None:
        """Accepts an event of a link that a peer has dialled."""
        assert not isinstance(event, ReadDone)
        self._tell(self._route(event), event)

    def receive(self, scheduler: int, message: FromScheduler) -> None:
        self._coordinator.tick(time.monotonic())
        match message:
            case Proposal():
                members, answer = self._coordinator.propose(scheduler, message)
                self._tell(members, answer)
                if isinstance(answer, Agreement) and self._outputs:  # so all have reported the last step
                    self.deliver()
            case Report():
                self._take_report(scheduler, message)
            case Send():
                self._coordinator.note_sent(message)
                self.manager.apply(message)
            case HangUp():
                self.manager.apply(message)

    def deliver(self) -> None:
        """Tells every front end all that has been reported. Only the first counts what the engine has observed."""
        if self._timer is not None:
            self._timer.cancel()
        statuses, observations, progressed = self._statuses, self._observations, self._progressed
        self._statuses, self._observations, self._progressed, self._timer = [], [], False, None
        self._due_s = time.monotonic() + self._interval_s
        ranks_answer = not (self._silent or self._heartbeat.is_lost)
        state = progressed, ranks_answer, self.weights, self.is_paused, self.updates > 0
        for number, send in enumerate(self._front_ends):
            own = self._outputs.pop(number, [])
            send(Delivery(own, statuses, [] if number else observations, *state))

    def _take_report(self, scheduler: int, report: Report) -> None:
        self._coordinator.note_ended(report.ended)
        self._coordinator.note_totals(scheduler, report.totals, report.arrivals)
        self._statuses.append(report.status)
        self._observations.append(report.observations)
        self._note_health(scheduler, report)
        for number, outputs in report.outputs.items():
            self._outputs.setdefault(number, []).append(outputs)
        # A write for each scheduler and each front end would cost more than all else.
        if (wait_s := self._due_s - time.monotonic()) <= 0:
            self.deliver()
        elif self._timer is None:
            self._timer = self._loop.call_later(wait_s, self.deliver)
        self._launched_steps[scheduler] = report.launched_steps
        self._end_waits()

    def _note_health(self, scheduler: int, report: Report) -> None:
        """One scheduler's progress must not hide another that is stuck."""
        (self._stepping.add if report.is_stepping else self._stepping.discard)(scheduler)
        (self._silent.discard if report.ranks_answer else self._silent.add)(scheduler)
        if not report.ranks_answer:
            self.manager.hang_up(SILENT_RANK)
        if report.progressed:
            self._awaited.discard(scheduler)
            if not (self._awaited or self._silent or self._heartbeat.is_lost):
                self._progressed, self._awaited = True, set(self._stepping)

    def _end_waits(self) -> None:
        for met, condition in list(self._waits.items()):
            if not met.done() and condition():
                met.set_result(None)
            if met.done():
                del self._waits[met]

    def _route(self, event: Routed) -> Sequence[int]:
        self._coordinator.tick(time.monotonic())
        return self._coordinator.route(event)

    def _tell(self, schedulers: Sequence[int], message: object) -> None:
        encoded = Raw(encode(message)) if len(schedulers) > 1 else message
        for number in schedulers:
            self.schedulers[number].tell(encoded)

    def _needs_heartbeats(self) -> bool:
        return bool(self._coordinator.requests or self.admin_requests or self.manager.has_links)

    async def _beat(self) -> None:
        """Keeps the watchdog hearing that the engine is alive, while an admin request takes its time."""
        while True:
            await asyncio.sleep(self._heartbeat_s)
            if self.admin_requests:
                self._progressed |= not (self._stepping or self._silent or self._heartbeat.is_lost)
                self.deliver()
