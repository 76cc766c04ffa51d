"""The whole of one DP rank's logic behind one door: events go in; plans, outputs and effects come out."""

from collections import deque
from typing import NamedTuple

from baton.core.config import CoreConfig, cost
from baton.core.handoff.events import Cause, HangUp, Journal, LinkDown, LinkUp, PeerEvent, ReadDone, Received, Send
from baton.core.handoff.protocol import Paused, ProtocolError
from baton.core.handoff.receiver import Importer
from baton.core.handoff.sender import Exporter
from baton.core.kv_cache.layout import Layout
from baton.core.kv_cache.radix_cache import Tokens
from baton.core.messages import Abort, Bootstrap, Counters, Load, NoPeer, Output, Prefill, Submit, Weights
from baton.core.plan import Plan, StepResult
from baton.core.request import Request, Stage
from baton.core.scheduler import Admission, Scheduler

Event = Submit | Prefill | Abort | StepResult | PeerEvent


class Burden(NamedTuple):
    """What a rank would have to do with one more request. Less is better, field by field."""

    rows_short: int  # the samples that would wait for a row
    lacks_blocks: bool
    cost: float  # of the prompts to compute, and the tokens that replies will attend to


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
        self._open_samples = 0
        self._decode_links: set[str] = set()

    @property
    def deadline_s(self) -> float | None:
        """When it needs a tick even if nothing happens."""
        return self.scheduler.now_s if self.importer.needs_tick else self.exporter.deadline_s

    @property
    def is_busy(self) -> bool:
        return bool(self._samples or self.exporter.wanted or self.exporter.unwanted)

    @property
    def is_replying(self) -> bool:
        """A prompt that is still being fetched does not count: it may wait for a peer, and can start again."""
        scheduler = self.scheduler
        waits = scheduler.totals[Stage.QUEUED].replies or scheduler.totals[Stage.READY].replies
        return bool(waits) or not all(request.is_for_peer for request in scheduler.running)

    @property
    def cost_in_flight(self) -> float:
        """Of the prompt tokens that it has planned, and that have yet to be computed."""
        prompts = (r for r in self.scheduler.running if r.computed < r.prefix_length)
        return sum(cost(r.computed, r.scheduled, self.scheduler.config) for r in prompts)

    def burden_with(self, prompt: list[int], salt: str, source: Bootstrap | NoPeer | None = None) -> Burden:
        scheduler, cache, limit = self.scheduler, self.scheduler.cache, len(prompt) - 1
        hit = cache.radix.match(self.importer.namespace(source, salt), Tokens(prompt), limit, limit)
        cached = len(hit.entries[0]) * cache.layout.page_size
        context = sum(totals.reply_tokens for totals in scheduler.totals.values())
        context += sum(request.length for request in scheduler.running if not request.is_for_peer)
        queued = scheduler.totals[Stage.QUEUED]
        spare = cache.pool.available - scheduler.headroom_blocks() - queued.blocks - queued.headroom_blocks
        return Burden(
            rows_short=max(0, self._open_samples + 1 - scheduler.config.max_running),
            lacks_blocks=cache.blocks_for(len(prompt)) - len(hit.entries[0]) > spare,
            cost=scheduler.backlog + cost(cached, len(prompt), scheduler.config) + context,
        )

    def tick(self, now_s: float) -> None:
        self.scheduler.now_s = now_s
        self.exporter.expire()
        self.importer.tick()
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
                if self.is_paused:
                    self._tell_pause(link)
            case LinkUp(link):
                self.importer.link_up(link, event.shares_draft, event.is_trusted)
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
                self._open_samples -= 1
                if not samples:
                    del self._samples[output.id]
        return outputs

    def take_journal(self) -> Journal:
        return self._journal.take()

    def drain(self) -> None:
        self.exporter.draining = True
        self.importer.drain()
        self._follow()

    def pause(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            for link in sorted(self._decode_links):
                self._tell_pause(link)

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
        queued = scheduler.totals[Stage.QUEUED]
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.queued) + len(scheduler.ready) + self.importer.open_imports,
            waiting_tokens=queued.tokens,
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
            importing_tokens=scheduler.totals[Stage.FETCHING].tokens,
            retracted=queued.retracted,
            paused=self._open_samples if self.is_paused else 0,
        )

    def _submit(self, submit: Submit) -> None:
        """The first sample gets the prompt's cache, by whatever means, and the others share it."""
        samples = self._samples[submit.id] = {s: self.scheduler.create(submit, s) for s in submit.samples}
        self._open_samples += len(samples)
        leader, *followers = samples.values()
        leader.followers = deque(followers) if followers else None
        self.scheduler.start(leader)

    def _abort(self, abort: Abort) -> None:
        self.exporter.abort(abort.id)
        samples = self._samples.get(abort.id, {})
        for sample in reversed(samples) if abort.sample is None else samples.keys() & {abort.sample}:
            self.scheduler.finish(samples[sample], abort.reason)

    def _tell_pause(self, link: str) -> None:
        """One link serves all ranks, which pause together."""
        if self.dp_rank == 0:
            self._journal.effects.append(Send(link, Paused(self.is_paused)))

    def _receive(self, received: Received) -> None:
        try:
            if received.link not in self._decode_links:
                self.importer.receive(received.link, received.message)
            elif isinstance(received.message, Paused):
                raise ProtocolError("a decode worker cannot send Paused")
            else:
                self.exporter.receive(received.link, received.message)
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
