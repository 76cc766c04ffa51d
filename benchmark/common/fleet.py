"""A fleet of real cores behind the real router, on a simulated clock. Only the devices and the network are made up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any, cast

from baton.core.config import SchedulerConfig, Targets
from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import Dial, Effect, LinkUp, PeerEvent, Read, ReadDone, Received, Send
from baton.core.handoff.protocol import VERSION
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.tier_calls import CopyBlocks, TierDone, TierResult
from baton.core.messages import Abort, Output, Prefill, Submit, Suspend
from baton.core.plan import Plan, StepResult
from baton.server import relay
from baton.server.gateway import balancer, migration
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.server.gateway.router import Router
from baton.server.prefix_index import CacheEvents
from baton.server.types import ModelCard, Peering
from baton.utils.modes import Mode

_MESSAGE_S = 2e-4
_TEXT_FORMAT = relay.TextFormat(b"", b"")


@dataclass(frozen=True)
class Hardware:
    """The cost model of one worker."""

    layout: KVCacheLayout
    step_s: Callable[[Plan], float]
    bytes_per_s: float  # of a copy to or from host memory, and of a read from a peer


class Fleet:
    """Workers, their gateway, and the clock."""

    def __init__(
        self,
        hardware: Hardware,
        config: SchedulerConfig,
        modes: Sequence[Mode],
        has_peers: bool,
        targets: Targets | None = None,
        reports_tokens: bool = True,
    ) -> None:
        """Without `reports_tokens` it is faster, but sinks get only some outputs, and no stream can migrate."""
        self.now_s = 0.0
        self.fallbacks = 0  # of failed hand-offs
        self.hardware, self.reports_tokens = hardware, reports_tokens
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self.registry = WorkerRegistry(cast(Any, None), 1, "", lambda: self.now_s)
        self.workers = [
            _Worker(self, config, mode, port, has_peers, targets is not None) for port, mode in enumerate(modes, 1)
        ]
        self.registry.workers = {worker.remote.id: worker.remote for worker in self.workers}
        self.registry._tasks = {worker.remote: cast(Any, None) for worker in self.workers}
        self.router = Router(self.registry, None, targets).view(None, _TEXT_FORMAT)
        self._repeating = 0
        if reports_tokens:
            self.every(relay.HEARTBEAT_S, self._beat)
            self.every(migration.PERIOD_S, lambda: self.router.migrator.tick(self.now_s))
            self.every(balancer.PERIOD_S, self._balance)

    def at(self, time_s: float, call: Callable[[], None]) -> None:
        heappush(self._agenda, (time_s, next(self._order), call))

    def every(self, period_s: float, call: Callable[[], None]) -> None:
        def repeat() -> None:
            self.at(self.now_s + period_s, repeat)
            call()

        self._repeating += 1
        self.at(self.now_s + period_s, repeat)

    def run(self, is_over: Callable[[], bool] = lambda: False) -> None:
        while len(self._agenda) > self._repeating and not is_over():
            self.now_s, _, call = heappop(self._agenda)
            call()

    def _beat(self) -> None:
        for worker in self.workers:
            if worker.remote.reported_s <= self.now_s - relay.HEARTBEAT_S:
                worker.report([], {})

    def _balance(self) -> None:
        for remote, role in self.router.balancer.tick() if self.router.balancer else ():
            self.workers[remote.bootstrap_port - 1].switch_role(role)


class _Worker:
    """One worker's core, in a loop like the engine's, with the gateway's record of it."""

    def __init__(
        self, fleet: Fleet, config: SchedulerConfig, mode: Mode, port: int, has_peers: bool, can_switch: bool
    ) -> None:
        self._fleet, self._layout, self._port = fleet, fleet.hardware.layout, port
        self.core = DataParallelController(self._layout, config)
        role = Mode.PREFILL if mode is Mode.PREFILL else Mode.DECODE
        self.remote = remote = RemoteWorker(f"http://worker:{port}", role, port, fleet.registry.clock)
        card = ModelCard("", "", "", "", (), config.vocab_size, config.context_length, (), {})
        peering = Peering(self._layout.page_size, False, port * has_peers, can_switch, config.attention_tokens)
        remote.greeting = relay.Greeting(card, _TEXT_FORMAT, {}, self.core.weights, mode, port, b"", VERSION, peering)
        remote._outbox = cast(Any, self)
        self._links: dict[str, tuple[_Worker, str]] = {}  # each with its other end
        self._steps_end_s = self._copies_end_s = self._alarm_s = 0.0
        self.switch_role(mode)

    def put_nowait(self, request: relay.Request) -> None:
        """Stands for the queue of the gateway's connection."""
        if isinstance(request, Submit | Prefill | Abort | Suspend):
            self.post(request)

    def switch_role(self, mode: Mode) -> None:
        self.mode = mode
        self.core.switch_role(mode is Mode.DECODE)
        self.report([], {})

    def report(self, outputs: list[Output], events: CacheEvents) -> None:
        state = self.core.loads()[0], True, False, False, self.core.weights, False
        self.remote.take(relay.LoadReport(outputs, {}, *state, events, self.mode is Mode.PREFILL))

    def post(
        self, event: Submit | Prefill | Abort | Suspend | PeerEvent | TierDone, delay_s: float = _MESSAGE_S
    ) -> None:
        self._fleet.at(self._fleet.now_s + delay_s, partial(self._turn, partial(self.core.handle, event)))

    def _turn(self, handle: Callable[[], None] = lambda: None) -> None:
        fleet, core = self._fleet, self.core
        core.tick(fleet.now_s)
        handle()
        for step in iter(core.plan, None):
            self._launch(step[0])
        outbox = core.take_outbox()
        fleet.fallbacks += sum(failure.fell_back for failure in outbox.failures)
        for effect in outbox.effects:
            self._apply(effect)
        for call in outbox.tier_calls:
            assert isinstance(call.command, CopyBlocks)
            copy_s = len(call.command.host_blocks) * self._layout.block_bytes / fleet.hardware.bytes_per_s
            self._copies_end_s = max(self._copies_end_s, fleet.now_s) + copy_s
            self.post(TierDone(0, call.id, TierResult()), self._copies_end_s - fleet.now_s)
        outputs, events = core.take_outputs(), core.take_cache_events()
        if events or (outputs if fleet.reports_tokens else any(output.report or output.finish for output in outputs)):
            self.report(outputs, events)
        if (deadline_s := core.deadline_s) is not None and not fleet.now_s < self._alarm_s <= deadline_s:
            self._alarm_s = deadline_s
            fleet.at(deadline_s, self._turn)

    def _launch(self, plan: Plan) -> None:
        self._steps_end_s = max(self._steps_end_s, self._fleet.now_s) + self._fleet.hardware.step_s(plan)
        samples = sum(span.samples for span in plan.spans)
        finish = partial(self.core.process_result, {0: StepResult([(0,)] * samples, [b""] * samples)})
        self._fleet.at(self._steps_end_s, partial(self._turn, finish))

    def _apply(self, effect: Effect) -> None:
        if isinstance(effect, Dial):
            peer, far_link = self._fleet.workers[effect.port - 1], f"{self._port}/{effect.link}"
            self._links[effect.link], peer._links[far_link] = (peer, far_link), (self, effect.link)
            peer.post(LinkUp(far_link, incoming=True))
            self.post(LinkUp(effect.link))
        elif isinstance(effect, Send):
            peer, far_link = self._links[effect.link]
            peer.post(Received(far_link, effect.message))
        else:
            assert isinstance(effect, Read)
            size_bytes = sum(len(extent.blocks) for extent in effect.targets) * self._layout.block_bytes
            self.post(ReadDone(effect.id, size_bytes), _MESSAGE_S + size_bytes / self._fleet.hardware.bytes_per_s)
