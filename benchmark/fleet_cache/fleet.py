"""A fleet of real cores behind the real router, on a simulated clock. Only the devices and the network are made up."""

from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any, cast

from baton.core.config import SchedulerConfig
from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import Dial, Effect, LinkUp, PeerEvent, Read, ReadDone, Received, Send
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.tier_calls import CopyBlocks, TierDone, TierResult
from baton.core.messages import Abort, Prefill, Submit
from baton.core.plan import Plan, StepResult
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.server.gateway.router import Router
from baton.server.relay import Greeting, LoadReport, TextFormat
from baton.server.types import ModelCard, Peering
from baton.utils.modes import Mode
from benchmark.dp_balance import cost_model

_MESSAGE_S = 2e-4
_COPY_BYTES_PER_S = _READ_BYTES_PER_S = 20e9  # PCIe 4, and a 200 Gb/s link
_TEXT_FORMAT = TextFormat(b"", b"")
SUMMARY = f"steps of DeepSeek-V3.1 on 8 H200s, and copies at {_COPY_BYTES_PER_S / 1e9:.0f} GB/s"


class Fleet:
    """Workers, their gateway, and the clock."""

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig, modes: Sequence[Mode], has_peers: bool) -> None:
        self.now_s = 0.0
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self.workers = [_Worker(self, layout, config, mode, port, has_peers) for port, mode in enumerate(modes, 1)]
        registry = WorkerRegistry(cast(Any, None), 1, "")
        registry.workers = {worker.remote.id: worker.remote for worker in self.workers}
        registry.has_had_prefill = Mode.PREFILL in modes
        self._router = Router(registry, None).for_format(_TEXT_FORMAT)

    def at(self, time_s: float, call: Callable[[], None]) -> None:
        heappush(self._agenda, (time_s, next(self._order), call))

    def open(self, submit: Submit, sink: Callable[..., None]) -> None:
        self._router.open(submit, sink)
        for worker in self.workers:
            worker.take_requests()

    def run(self) -> None:
        while self._agenda:
            self.now_s, _, call = heappop(self._agenda)
            call()


class _Worker:
    """One worker's core, in a loop like the engine's, with the gateway's record of it."""

    def __init__(
        self, fleet: Fleet, layout: KVCacheLayout, config: SchedulerConfig, mode: Mode, port: int, has_peers: bool
    ) -> None:
        self.core = DataParallelController(layout, config)
        self.remote = RemoteWorker(f"http://worker:{port}", Mode.PREFILL if mode is Mode.PREFILL else Mode.DECODE, port)
        card = ModelCard("", "", "", "", (), config.vocab_size, config.context_length, (), {})
        peering = Peering(layout.page_size, manager_port=port * has_peers)
        self.remote.greeting = Greeting(card, _TEXT_FORMAT, {}, self.core.weights, mode, port, b"", peering=peering)
        self.remote.problem = None
        self._fleet, self._layout, self._port = fleet, layout, port
        self._links: dict[str, tuple[_Worker, str]] = {}  # each with its other end
        self._steps_end_s = self._copies_end_s = self._alarm_s = 0.0

    def take_requests(self) -> None:
        while not self.remote._outbox.empty():
            request = self.remote._outbox.get_nowait()
            assert isinstance(request, Submit | Prefill | Abort)
            self.post(request)

    def post(self, event: Submit | Prefill | Abort | PeerEvent | TierDone, delay_s: float = _MESSAGE_S) -> None:
        self._fleet.at(self._fleet.now_s + delay_s, partial(self._turn, partial(self.core.handle, event)))

    def _turn(self, handle: Callable[[], None] = lambda: None) -> None:
        fleet, core = self._fleet, self.core
        core.tick(fleet.now_s)
        handle()
        for step in iter(core.plan, None):
            self._launch(step[0])
        outbox = core.take_outbox()
        assert not outbox.failures
        for effect in outbox.effects:
            self._apply(effect)
        for call in outbox.tier_calls:
            assert isinstance(call.command, CopyBlocks)
            copy_s = len(call.command.host_blocks) * self._layout.block_bytes / _COPY_BYTES_PER_S
            self._copies_end_s = max(self._copies_end_s, fleet.now_s) + copy_s
            self.post(TierDone(0, call.id, TierResult()), self._copies_end_s - fleet.now_s)
        outputs, events = core.take_outputs(), core.take_cache_events()
        if events or any(output.report or output.finish for output in outputs):  # the other tokens change no choice
            self.remote.take(LoadReport(outputs, {}, core.loads()[0], True, False, False, core.weights, False, events))
        if (deadline_s := core.deadline_s) is not None and not fleet.now_s < self._alarm_s <= deadline_s:
            self._alarm_s = deadline_s
            fleet.at(deadline_s, self._turn)

    def _launch(self, plan: Plan) -> None:
        work_s = (cost_model.own_s(span.start, span.length) for span in plan.spans if span.length > 1)
        routed_s = sum(span.length for span in plan.spans) * cost_model.ROUTED_TOKEN_S
        step_s = cost_model.STEP_S + (sum(work_s) + routed_s) / cost_model.RANKS
        self._steps_end_s = max(self._steps_end_s, self._fleet.now_s) + step_s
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
            self.post(ReadDone(effect.id, size_bytes), _MESSAGE_S + size_bytes / _READ_BYTES_PER_S)
