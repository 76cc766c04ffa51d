"""The engine core: one DP rank's scheduler and hand-offs. Events go in; plans, outputs and effects come out."""

from collections import deque
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from baton.core.config import SchedulerConfig
from baton.core.cost_model import prefill_cost
from baton.core.handoff.events import Cause, HangUp, LinkDown, LinkUp, Outbox, PeerEvent, ReadDone, Received, Send
from baton.core.handoff.links import Links
from baton.core.handoff.protocol import Ask, Cancel, LeaseMessage, Paused, ProtocolError
from baton.core.handoff.receiver import KVReceiver
from baton.core.handoff.sender import KVSender
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.radix_cache import TreeNode
from baton.core.kv_cache.tier_calls import TierCalls, TierDone
from baton.core.load import backlog, cost_in_flight, room_wait_s, short_blocks, uncomputed_cost
from baton.core.messages import (
    Abort,
    Bootstrap,
    Counters,
    FinishReason,
    Load,
    NoPeer,
    Output,
    Prefill,
    Submit,
    Suspend,
    Weights,
)
from baton.core.plan import Plan, StepResult
from baton.core.request import Request, Status
from baton.core.scheduler import Scheduler
from baton.core.sources.peers import Lender, PeerSource
from baton.core.sources.tiers import HostSource, StoreSource
from baton.core.step_times import StepTimes
from baton.core.tokens import TokenIds, Tokens

Event = Submit | Prefill | Abort | Suspend | StepResult | PeerEvent | TierDone
OTHER_WEIGHTS = "This worker's weights have changed, and a stream cannot go on under others."


class PlacementCost(NamedTuple):
    """What a DP rank would have to do with one more request. Less is better, field by field."""

    rows_short: int  # the samples that would wait for a row
    cost: float  # of the prompts to compute, and the tokens that replies will attend to


class RankTotals(NamedTuple):
    """A DP rank's running totals, by which requests are placed from another process."""

    free_rows: int  # less the samples that wait for one
    cost: float  # as in `PlacementCost`
    spare_blocks: int  # beyond what the queued requests need


class EngineCore:
    """One DP rank's scheduler and both ends of its hand-offs. It does no I/O, so the simulator runs it unchanged."""

    def __init__(
        self, layout: KVCacheLayout, config: SchedulerConfig, dp_rank: int = 0, is_in_lockstep: bool = False
    ) -> None:
        self.dp_rank, self._is_in_lockstep = dp_rank, is_in_lockstep
        self._calls = TierCalls(dp_rank)
        self.scheduler = Scheduler(layout, config, self._calls)
        self.is_paused = False  # it plans nothing and admits nobody, but still answers its peers
        self.times = StepTimes()
        self._ended_replies = self._reply_tokens = 0
        self._migrated: set[int] = set()  # the ids of open requests that began elsewhere
        self._outbox = Outbox()
        self.sender = KVSender(self.scheduler, self._outbox, dp_rank)
        numbers = count(dp_rank, config.dp_ranks)  # of links, leases and reads; no two ranks use the same
        self.links = Links(self._outbox, numbers, dp_rank)
        self.receiver = KVReceiver(self.scheduler, self._outbox, numbers, self.links)
        self.lender = Lender(self.scheduler, self._outbox, dp_rank)
        self.peers = PeerSource(self.scheduler, self._outbox, numbers, self.links)
        cache, prefetcher = self.scheduler.cache, self.scheduler.prefetcher
        prefetcher.sources += [StoreSource(cache, prefetcher, self._calls)] if config.has_store else []
        prefetcher.sources += [HostSource(cache, prefetcher), self.peers]
        self._samples: dict[int, dict[int, Request]] = {}
        self._open_samples = 0
        self._incoming_links: set[str] = set()

    @property
    def deadline_s(self) -> float | None:
        """The time at which it needs a tick even if nothing happens."""
        is_due = self.receiver.needs_tick or self.scheduler.fetch_budget <= 0
        deadlines_s = self.sender.deadline_s, self.scheduler.prefetcher.deadline_s
        return self.scheduler.now_s if is_due else min((s for s in deadlines_s if s is not None), default=None)

    @property
    def is_busy(self) -> bool:
        return bool(self._samples or self.sender.wanted or self.sender.unwanted)

    @property
    def has_incoming_links(self) -> bool:
        return bool(self._incoming_links)

    @property
    def is_reading(self) -> bool:
        """Whether anything but a step may still read or write the KV pool."""
        is_local = self.scheduler.cache.host.is_copying or self.peers.is_asking
        return self.receiver.is_reading or is_local or bool(self.lender.leases)

    @property
    def is_replying(self) -> bool:
        """Whether any reply is under way.

        One whose prompt is still being fetched can start again, and does not count, unless it has migrated here.
        """
        scheduler = self.scheduler
        waits = any(
            scheduler.queues.totals[status].replies for status in (Status.QUEUED, Status.PREFETCHING, Status.READY)
        )
        return waits or bool(self._migrated) or not all(request.is_for_peer for request in scheduler.queues.running)

    def totals(self) -> RankTotals:
        scheduler, queued = self.scheduler, self.scheduler.queues.totals[Status.QUEUED]
        context = scheduler.queues.context_tokens + sum(
            [totals.reply_tokens for totals in scheduler.queues.totals.values()]
        )
        spare = scheduler.cache.pool.available - queued.blocks - queued.headroom_blocks
        # Ranks in lockstep all wait for the steps in flight, whichever has the work.
        cost = backlog(scheduler) + context + (0 if self._is_in_lockstep else cost_in_flight(scheduler))
        return RankTotals(scheduler.config.max_running - self._open_samples, cost, spare)

    def placement_cost(self, prompt: TokenIds, salt: str, source: Bootstrap | NoPeer | None = None) -> PlacementCost:
        scheduler, path, totals = self.scheduler, self._path(prompt, salt, source), self.totals()
        cached = scheduler.cache.radix.reach(path, len(prompt) - 1) if path else 0
        cost = totals.cost + prefill_cost(cached, len(prompt), scheduler.config)
        return PlacementCost(max(0, 1 - totals.free_rows), cost)

    def has_blocks_for(self, prompt: TokenIds, salt: str, source: Bootstrap | NoPeer | None = None) -> bool:
        """Whether a prompt would fit beside the requests that are here, with their headroom."""
        cache, queued = self.scheduler.cache, self.scheduler.queues.totals[Status.QUEUED]
        present = cache.radix.present(self._path(prompt, salt, source), on_host_too=False)
        needed = cache.blocks_for(len(prompt)) - cache.layout.resumable_pages(present, len(prompt) - 1)
        spare = cache.pool.available - queued.blocks - queued.headroom_blocks - needed
        return spare >= 0 and spare >= self.scheduler.headroom_blocks()  # only the latter looks at every stream

    def _path(self, prompt: TokenIds, salt: str, source: Bootstrap | NoPeer | None) -> list[TreeNode]:
        return self.scheduler.cache.radix.path(self.receiver.namespace(source, salt), Tokens(prompt), len(prompt) - 1)

    def tick(self, now_s: float) -> None:
        self.scheduler.tick(now_s)
        self.sender.expire()
        self.receiver.tick()
        self._follow()

    def handle(self, event: Event) -> None:
        match event:
            case StepResult():
                self.scheduler.process_result(event)
            case Submit():
                self._submit(event)
            case Prefill():
                self.sender.start_optimistic(event)
            case Abort():
                self._abort(event)
            case Suspend(id, sample, room) if sample in self._samples.get(id, ()):
                self._suspend(self._samples[id][sample], room)
            case LinkUp(link, incoming=True):
                self._incoming_links.add(link)
                if self.is_paused:
                    self._tell_pause(link)
            case LinkUp() if (peer := self.links.up(event)) is not None:
                self.receiver.link_up(peer)
                self.peers.link_up(peer)
            case LinkDown():
                self._link_down(event)
            case Received():
                self._receive(event)
            case ReadDone(id):
                (self.peers if id in self.peers.reads else self.receiver).read_done(event)
            case TierDone():
                self._calls.done(event)
        self._follow()

    def plan(self, cost_budget: float | None = None, proposes: int | None = None) -> Plan | None:
        """Returns the next step; call it after events until it returns None. By default it proposes the most drafts."""
        proposes = self.scheduler.config.drafting.max_drafts if proposes is None else proposes
        while not self.is_paused:
            plan = self.scheduler.plan(cost_budget, proposes)
            if plan is None and self._may_be_deadlocked() and self._give_way():
                self._follow()
                continue
            # Following may make more runnable: a request whose prompt is all cached needs no hand-off.
            if not self._follow() or plan is not None:
                return plan
        return None

    def take_outputs(self) -> list[Output]:
        outputs, self.scheduler.outputs = self.scheduler.outputs, []
        for output in outputs:
            self._reply_tokens += len(output.tokens)
            if output.finish is not None and (samples := self._samples.get(output.id)) is not None:
                request = samples.pop(output.sample)
                self._ended_replies += request.length > request.prompt_length
                self._open_samples -= 1
                if not samples:
                    del self._samples[output.id]
                    self._migrated.discard(output.id)
        return outputs

    def take_outbox(self) -> Outbox:
        outbox = self._outbox.take()
        outbox.tier_calls, outbox.prefetches = self._calls.take()
        return outbox

    def has_read(self, id: int) -> bool:
        return self.receiver.has_read(id) or id in self.peers.reads

    def has_lease(self, link: str, lease: int) -> bool:
        return self.sender.has_lease(link, lease) or (link, lease) in self.lender.leases

    def drain(self) -> None:
        self.sender.draining = True
        self.receiver.drain()
        self._follow()

    def pause(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            for link in sorted(self._incoming_links):
                self._tell_pause(link)

    def switch_role(self, is_decode: bool) -> None:
        """Every core has both ends of a hand-off, so a role only decides how gently it treats running streams."""
        self.scheduler.config = replace(self.scheduler.config, is_decode_worker=is_decode)

    def flush_cache(self) -> bool:
        """Empties the prefix cache, unless something is in progress that would fill it again."""
        if self.is_busy and not self.is_paused:
            return False
        self.scheduler.cache.flush()
        return True

    # The next three need a pause, and no plan in flight.

    def retract(self) -> None:
        """Preempts every reply. Each computes or fetches its cache again after the pause."""
        self.receiver.restart("the decode worker has paused")
        for request in [request for request in self.scheduler.queues.admitted() if not request.is_for_peer]:
            self.scheduler.preempt(request)
        self._follow()

    def release_cache(self) -> None:
        """Lets go of every block, except those that a read, a copy or a lease on cached pages still pins."""
        self.retract()
        self.sender.revoke("the prefill worker has released its cache")
        self._follow()
        self.scheduler.cache.flush()

    def change_weights(self, weights: Weights) -> None:
        """Flushes what the old weights have made.

        A reply that has kept its cache goes on with it, but never shares it.
        """
        self.receiver.restart("the decode worker's weights have changed")
        self.sender.revoke("the prefill worker's weights have changed")
        self._follow()
        self.scheduler.cache.flush()
        self.scheduler.cache.radix.weights = weights

    def counters(self) -> Counters:
        cache = self.scheduler.cache
        self.scheduler.counters.evicted_tokens = cache.layout.tokens_in(cache.pool.evictions)
        return self.scheduler.counters

    def load(self) -> Load:
        scheduler, cache = self.scheduler, self.scheduler.cache
        queued, prefetching = scheduler.queues.totals[Status.QUEUED], scheduler.queues.totals[Status.PREFETCHING]
        host, costs = cache.radix.host_pool, scheduler.prefetcher.costs
        return Load(
            running=len(scheduler.queues.running),
            waiting=len(scheduler.queues.queued)
            + len(scheduler.queues.prefetching)
            + len(scheduler.queues.ready)
            + self.receiver.open_receives,
            waiting_tokens=queued.tokens + prefetching.tokens,
            used_tokens=cache.layout.tokens_in(cache.pool.held),
            evictable_tokens=cache.layout.tokens_in(cache.pool.evictable),
            total_tokens=cache.layout.tokens_in(cache.pool.capacity),
            max_running=scheduler.config.max_running,
            unwanted=self.sender.unwanted,
            sending=self.sender.wanted,
            awaiting_blocks=self.receiver.open_receives - len(scheduler.queues.fetching),
            receiving=len(scheduler.queues.fetching),
            quarantined_tokens=cache.layout.tokens_in(self.receiver.quarantined_blocks),
            quarantined=self.receiver.quarantined,
            receiving_tokens=scheduler.queues.totals[Status.FETCHING].tokens,
            retracted=queued.retracted + prefetching.retracted,
            paused=self._open_samples if self.is_paused else 0,
            prefetching=prefetching.requests,
            lent_tokens=cache.layout.tokens_in(self.lender.lent_blocks),
            host_used_tokens=cache.layout.tokens_in(host.capacity - host.free),
            host_total_tokens=cache.layout.tokens_in(host.capacity),
            timed_tokens=costs.timed_tokens,
            timed_s=costs.timed_s,
            short_tokens=cache.layout.tokens_in(short_blocks(scheduler)),
            dp_ranks=1,
            replies=self._open_samples,
            room_wait_s=room_wait_s(scheduler),
            max_streams=scheduler.max_streams,
            ended_replies=self._ended_replies,
            reply_tokens=self._reply_tokens,
            backlog=uncomputed_cost(scheduler),
            cost_per_s=self.times.cost_per_s,
            prefill_busy_s=self.times.prefill_busy_s,
            decode_busy_s=self.times.decode_busy_s,
            gap_s=self.times.gap_s if scheduler.tpots_s else 0.0,
            least_gap_s=self.times.least_gap_s,
        )

    def _may_be_deadlocked(self) -> bool:
        """Whether a peer waits for blocks here, for its prompt or for its suspended stream, and no step frees any."""
        queues, has_tried = self.scheduler.queues, self.scheduler.fetch_budget > 0
        is_prompt_awaited = self.sender.wanted and (queues.queued or queues.running)
        firsts = (queue[0] for queue in queues.queued_receives.values())
        swaps_streams = queues.held and has_tried and not queues.fetching and any(r.is_migrating for r in firsts)
        return bool(is_prompt_awaited or swaps_streams) and all(r.chunk_end <= r.computed for r in queues.running)

    def _give_way(self) -> bool:
        """Takes blocks from a suspended stream, or from a hand-off to this worker.

        After a change of roles, or if two workers swap streams, either may in turn wait for blocks on that peer.
        """
        scheduler = self.scheduler
        if not scheduler.queues.held:
            return self.receiver.give_way()
        return not (scheduler.in_flight or scheduler.cache.host.is_offloading) and self.sender.give_way()

    def _submit(self, submit: Submit) -> None:
        """Creates a request's samples.

        The first gets the prompt's cache, by whatever means, and the others fork from it.
        """
        samples = self._samples[submit.id] = {s: self.scheduler.create(submit, s) for s in submit.samples}
        self._open_samples += len(samples)
        if submit.weights not in (None, self.scheduler.weights):  # an update has overtaken it
            for sample in samples.values():
                self.scheduler.finish(sample, FinishReason.ERROR, OTHER_WEIGHTS)
            return
        if submit.weights is not None:
            self._migrated.add(submit.id)
        parent, *pending_forks = samples.values()
        parent.pending_forks = deque(pending_forks) if pending_forks else None
        self.scheduler.start(parent)
        for holder in submit.holders if submit.only_prefetches else ():  # even with no page to copy, the link is needed
            self.links.dial(holder.host, holder.port, is_direct=True)

    def _abort(self, abort: Abort) -> None:
        self.sender.abort(abort.id)
        samples = self._samples.get(abort.id, {})
        for sample in reversed(samples) if abort.sample is None else samples.keys() & {abort.sample}:
            self.scheduler.finish(samples[sample], abort.reason)

    def _suspend(self, request: Request, room: int) -> None:
        if not request.is_for_peer:  # unless it has been suspended in this turn
            self.scheduler.suspend(request, room)

    def _tell_pause(self, link: str) -> None:
        """Tells a decode worker of a pause. One link serves all DP ranks, which pause together."""
        if self.dp_rank == 0:
            self._outbox.effects.append(Send(link, Paused(self.is_paused)))

    def _receive(self, received: Received) -> None:
        link, message = received.link, received.message
        try:
            if link not in self._incoming_links:
                if (peer := self.links.by_name.get(link)) is not None:
                    self.receiver.receive(peer, message)
                    self.peers.receive(peer, message)
            elif isinstance(message, Paused):
                raise ProtocolError("a decode worker cannot send Paused")
            else:
                (self.lender if self._is_for_lender(link, message) else self.sender).receive(link, message)
        except ProtocolError as error:
            self._outbox.effects.append(HangUp(link, str(error)))
            self._link_down(LinkDown(link, Cause.PEER_LOST, str(error)))

    def _is_for_lender(self, link: str, message: LeaseMessage) -> bool:
        has_no_room = isinstance(message, Ask) or (isinstance(message, Cancel) and message.room is None)
        return (link, message.lease) in self.lender.leases or (has_no_room and not self.has_lease(link, message.lease))

    def _link_down(self, down: LinkDown) -> None:
        self._incoming_links.discard(down.link)
        self.sender.link_down(down.link, down.detail)
        self.lender.link_down(down.link)
        if (peer := self.links.down(down.link)) is not None:
            self.receiver.link_down(peer, down)
            self.peers.link_down(peer, down)

    def _follow(self) -> bool:
        moved = self.scheduler.moved
        any_moved = bool(moved)
        while moved:
            request = moved.popleft()
            (self.sender if request.is_for_peer else self.receiver).follow(request)
        return any_moved
