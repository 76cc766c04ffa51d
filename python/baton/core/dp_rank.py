"""The whole of one DP rank's logic behind one door: events go in; plans, outputs and effects come out."""

from baton.core.admission import Admission
from baton.core.balance import cost
from baton.core.config import CoreConfig
from baton.core.handoff.exporter import Exporter
from baton.core.handoff.importer import Importer
from baton.core.handoff.io import Cause, HangUp, LinkDown, LinkUp, PeerEvent, ReadDone, Received
from baton.core.handoff.journal import Journal
from baton.core.handoff.protocol import ProtocolError
from baton.core.layout import Layout
from baton.core.messages import Abort, Counters, Load, Output, Prefill, Submit, Weights
from baton.core.plan import Plan, StepResult
from baton.core.request import Request, Role
from baton.core.scheduler import Scheduler

Event = Submit | Prefill | Abort | StepResult | PeerEvent


class DpRank:
    def __init__(self, layout: Layout, config: CoreConfig, dp_rank: int = 0) -> None:
        self.dp_rank = dp_rank
        self.scheduler = Scheduler(layout, config)
        self.is_paused = False  # it plans nothing and admits nobody, but still answers its peers
        self._admission = Admission(self.scheduler)
        self._journal = Journal()
        self.exporter = Exporter(self.scheduler, self._journal, dp_rank)
        self.importer = Importer(self.scheduler, self._journal, dp_rank)
        self._samples: dict[int, dict[int, Request]] = {}
        self._decode_links: set[str] = set()

    @property
    def deadline_s(self) -> float | None:
        """When it needs a tick even if nothing happens."""
        return self.exporter.deadline_s

    @property
    def is_busy(self) -> bool:
        return bool(self._samples or self.exporter.wanted or self.exporter.unwanted)

    @property
    def is_replying(self) -> bool:
        """A prompt that is still being fetched does not count: it may wait for a peer, and can start again."""
        scheduler = self.scheduler
        return not all(request.is_for_peer for request in (*scheduler.queued, *scheduler.ready, *scheduler.running))

    @property
    def cost_in_flight(self) -> float:
        """Of the prompt tokens that it has planned, and that have yet to be computed."""
        prompts = (r for r in self.scheduler.running if r.computed < r.prefix_length)
        return sum(cost(r.computed, r.scheduled, self.scheduler.config) for r in prompts)

    def burden_with(self, prompt: list[int], salt: str) -> float:
        """Prompts to compute, this one among them, and the tokens that replies will attend to."""
        scheduler, limit = self.scheduler, len(prompt) - 1
        cached = len(scheduler.cache.radix.match(salt, prompt, limit, limit)[0][0]) * scheduler.cache.layout.page_size
        context = sum(len(request.tokens) for samples in self._samples.values() for request in samples.values())
        return scheduler.backlog + cost(cached, len(prompt), scheduler.config) + context

    def has_request(self, id: int) -> bool:
        return id in self._samples

    def tick(self, now_s: float) -> None:
        self.scheduler.now_s = now_s
        self.exporter.expire()
        self._follow()

    def handle(self, event: Event) -> None:
        match event:
            case StepResult():
                self.scheduler.retire(event)
            case Submit():
                self._submit(event)
            case Prefill():
                self.exporter.head_start(event)
            case Abort():
                self._abort(event)
            case LinkUp(link, incoming=True):
                self._decode_links.add(link)
            case LinkUp(link):
                self.importer.link_up(link, event.shares_draft)
            case LinkDown():
                self._link_down(event)
            case Received():
                self._receive(event)
            case ReadDone():
                self.importer.read_done(event)
        self._follow()

    def plan(self, allowance: float | None = None, proposes: int | None = None) -> Plan | None:
        """Call it after events until it gives None. Unless told otherwise, it proposes the most drafts."""
        proposes = self.scheduler.config.drafting.most if proposes is None else proposes
        while not self.is_paused:
            plan = self.scheduler.plan(allowance, proposes) if self._admission.make_room() else None
            # Following may make more runnable: an import whose prompt is all cached needs no hand-off.
            if not self._follow() or plan is not None:
                return plan
        return None

    def take_outputs(self) -> list[Output]:
        outputs, self.scheduler.outputs = self.scheduler.outputs, []
        for output in outputs:
            if output.finish is not None and (samples := self._samples.get(output.id)) is not None:
                del samples[output.sample]
                if not samples:
                    del self._samples[output.id]
        return outputs

    def take_journal(self) -> Journal:
        return self._journal.take()

    def drain(self) -> None:
        self.exporter.draining = True

    def flush_cache(self) -> bool:
        """Empties the prefix cache, unless something is in progress that would fill it again."""
        if self.is_busy and not self.is_paused:
            return False
        self.scheduler.cache.flush()
        return True

    # The next three need a pause, and no plan in flight.

    def retract(self) -> None:
        """Every reply gives up its cache, and computes or fetches it again after the pause."""
        self.importer.restart("the decode worker has paused")
        for request in [request for request in self.scheduler.holders() if not request.is_for_peer]:
            self.scheduler.displace(request)
        self._follow()

    def vacate(self) -> None:
        """Lets go of every block, except those that a read still pins."""
        self.retract()
        self.exporter.revoke("the prefill worker has released its cache")
        self._follow()
        self.scheduler.cache.flush()

    def change_weights(self, weights: Weights) -> None:
        """A reply that has kept its cache goes on with it, but nobody else ever gets what the old weights made."""
        self.importer.restart("the decode worker's weights have changed")
        self.exporter.revoke("the prefill worker's weights have changed")
        self._follow()
        self.scheduler.cache.flush()
        self.scheduler.weights = weights

    def counters(self) -> Counters:
        cache = self.scheduler.cache
        self.scheduler.counters.evicted_tokens = cache.tokens_in(cache.pool.evictions)
        return self.scheduler.counters

    def load(self) -> Load:
        scheduler, cache = self.scheduler, self.scheduler.cache
        queued = (*scheduler.queued, *scheduler.queued_imports)
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.queued) + len(scheduler.ready) + self.importer.open_imports,
            waiting_tokens=sum(len(request.tokens) for request in queued),
            used_tokens=cache.tokens_in(cache.pool.held),
            evictable_tokens=cache.tokens_in(cache.pool.evictable),
            total_tokens=cache.tokens_in(cache.pool.capacity),
            max_running=scheduler.config.max_running,
            unwanted=self.exporter.unwanted,
            exporting=self.exporter.wanted,
            awaiting_blocks=self.importer.open_imports - len(scheduler.fetching),
            importing=len(scheduler.fetching),
            quarantined_tokens=cache.tokens_in(self.importer.quarantined_blocks),
            quarantined=self.importer.quarantined,
            importing_tokens=sum(len(request.tokens) for request in scheduler.fetching),
            retracted=sum(request.retractions > 0 for request in scheduler.queued),
            paused=sum(map(len, self._samples.values())) if self.is_paused else 0,
        )

    def _submit(self, submit: Submit) -> None:
        """The first sample gets the prompt's cache, by whatever means, and the others share it."""
        self._samples[submit.id] = {s: self.scheduler.create(submit, s, Role.LOCAL) for s in submit.samples}
        leader, *followers = self._samples[submit.id].values()
        leader.followers = followers
        if submit.source is None or submit.scores_prompt:
            self.scheduler.enqueue(leader)
        else:
            leader.role = Role.IMPORT
            self.importer.start(leader, submit.source)

    def _abort(self, abort: Abort) -> None:
        self.exporter.abort(abort.id)
        for sample, request in reversed(self._samples.get(abort.id, {}).items()):
            if abort.sample in (None, sample):
                self.scheduler.finish(request, abort.reason)

    def _receive(self, received: Received) -> None:
        machine = self.exporter if received.link in self._decode_links else self.importer
        try:
            machine.receive(received.link, received.message)
        except ProtocolError as error:
            self._journal.effects.append(HangUp(received.link, str(error)))
            self._link_down(LinkDown(received.link, Cause.PEER_LOST, str(error)))

    def _link_down(self, down: LinkDown) -> None:
        self._decode_links.discard(down.link)
        self.exporter.link_down(down.link, down.detail)
        self.importer.link_down(down.link, down.cause, down.detail)

    def _follow(self) -> bool:
        moved = self.scheduler.moved
        any_moved = bool(moved)
        while moved:
            request = moved.popleft()
            (self.exporter if request.is_for_peer else self.importer).follow(request)
        return any_moved
