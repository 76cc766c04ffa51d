"""Data parallelism: which of a worker's DP ranks gets a request, and which of them step together."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from baton.core.arithmetic import cdiv
from baton.core.config import SchedulerConfig, common_cost_budget, prefill_cost
from baton.core.engine_core import EngineCore
from baton.core.handoff.events import Outbox, PeerEvent, ReadDone, Received
from baton.core.handoff.protocol import Ask, Cancel, Message, Paused, Want
from baton.core.kv_cache.events import CacheEvent
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.tier_calls import TierDone
from baton.core.messages import Abort, Bootstrap, Load, NoPeer, Output, Prefill, Submit, Suspend, Weights
from baton.core.plan import DpMetadata, Plan, SpanKind, StepResult
from baton.core.speculation import DraftPolicy
from baton.core.tokens import TokenIds


class DpAttentionGroup:
    """DP ranks that take every step together, because they share experts. It may be a single rank."""

    def __init__(self, ranks: Sequence[EngineCore], config: SchedulerConfig) -> None:
        self._ranks = ranks
        self._config = config
        self._drafts = DraftPolicy(config.drafting)
        self._in_flight: deque[tuple[list[Plan], float]] = deque()  # with what their prompts might have cost
        self._times = ranks[0].times
        for rank in ranks:
            rank.times = self._times
        self._busy_since_s = 0.0  # when the device began the oldest step in flight

    def plan(self) -> list[Plan] | None:
        """Returns a plan for each rank, empty if need be, or None if none has work."""
        ranks, is_alone = self._ranks, len(self._ranks) == 1
        decoding = cdiv(max(len(rank.scheduler.running) for rank in ranks), self._config.stages)
        proposes = self._drafts.choose(decoding)
        if self._config.max_step_tokens is not None and decoding:
            proposes = min(proposes, self._config.max_step_tokens // decoding - 1)
        cost_budget = None if is_alone else common_cost_budget([rank.scheduler.backlog for rank in ranks], self._config)
        while True:
            running, paced_budget = self._paced_streams(), self._pace(cost_budget)
            planned = [rank.plan(paced_budget, proposes) for rank in ranks]
            if paced_budget == 0 and not any(planned) and not self._in_flight:  # its streams cannot run either
                planned = [rank.plan(cost_budget, proposes) for rank in ranks]
            if any(planned) or running == self._paced_streams():  # or else a preemption has outdated the limits
                break
        if not any(planned):
            return None
        plans = [plan or rank.scheduler.plan_idle(proposes) for rank, plan in zip(ranks, planned, strict=True)]
        if not self._in_flight:
            self._busy_since_s = ranks[0].scheduler.now_s
        self._in_flight.append((plans, min(paced_budget or math.inf, self._config.chunk_tokens)))
        self._times.note_plan(any(map(_has_prompts, plans)))
        if is_alone:
            return plans
        dp_metadata = DpMetadata.of(plans)
        return [replace(plan, dp_metadata=dp_metadata) for plan in plans]

    def process_result(self, results: Sequence[StepResult]) -> None:
        (plans, budget), now_s = self._in_flight.popleft(), self._ranks[0].scheduler.now_s
        seconds, self._busy_since_s = now_s - self._busy_since_s, now_s
        if self._config.drafting.max_drafts:
            self._drafts.observe(plans, results, seconds)
        if any(map(_has_prompts, plans)):
            self._time_prefill(plans, budget, seconds)
        elif streams := max(len(r.scheduler.tpots_s) or len(r.scheduler.running) for r in self._ranks):
            counts = [len(own) for result in results for own in result.tokens] if plans[0].proposes else []
            tokens = sum(counts) / len(counts) if any(counts) else 1
            self._times.observe_decode(seconds, streams, tokens / min(streams, self._config.stages))
        for rank, result in zip(self._ranks, results, strict=True):
            rank.handle(result)

    def _paced_streams(self) -> list[tuple[int, int]]:
        schedulers = (rank.scheduler for rank in self._ranks)
        return [(len(each.tpots_s), len(each.running)) for each in schedulers if each.tpots_s or each.withheld_rows]

    def _pace(self, cost_budget: float | None) -> float | None:
        """Limits the streams and the prompts of a step, so that the streams of all ranks keep their targets."""
        schedulers = [rank.scheduler for rank in self._ranks]
        tpot_s = min((min(each.tpots_s.values()) for each in schedulers if each.tpots_s), default=None)
        for scheduler in schedulers:
            scheduler.limit_streams(self._config.max_running if tpot_s is None else self._times.max_streams(tpot_s))
        if tpot_s is None:
            return cost_budget
        return min(self._times.prompt_budget(tpot_s), math.inf if cost_budget is None else cost_budget)

    def _time_prefill(self, plans: Sequence[Plan], budget: float, seconds: float) -> None:
        """Ranks in lockstep all take as long as the one with the most to do."""
        prompts = [plan.spans for plan in plans if _has_prompts(plan)]
        tokens = max(sum(span.length for span in spans) for spans in prompts)
        for rank in self._ranks:
            rank.scheduler.prefetcher.costs.observe_step(tokens, seconds)
        cost = max(
            sum(prefill_cost(span.start, span.end, self._config) for span in spans if span.kind is SpanKind.PREFILL)
            for spans in prompts
        )
        has_streams = any(plan.spans and plan.spans[0].kind is not SpanKind.PREFILL for plan in plans)
        self._times.observe_prefill(seconds, cost, budget, has_streams)


def _has_prompts(plan: Plan) -> bool:
    return bool(plan.spans) and plan.spans[-1].kind is SpanKind.PREFILL


Step = dict[int, Plan]  # by DP rank


class DataParallelController:
    """All of a worker's engine cores behind one interface. It routes each event to the core that it concerns."""

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig, in_lockstep: int = 1) -> None:
        """Each run of `in_lockstep` ranks shares experts, so all take every step, if only with an empty plan."""
        self.ranks = [EngineCore(layout, config, dp_rank) for dp_rank in range(config.dp_ranks)]
        self._in_lockstep = in_lockstep
        firsts = range(0, config.dp_ranks, in_lockstep)
        self._groups = {first: DpAttentionGroup(self.ranks[first : first + in_lockstep], config) for first in firsts}

    @property
    def deadline_s(self) -> float | None:
        return min((s for rank in self.ranks if (s := rank.deadline_s) is not None), default=None)

    @property
    def is_busy(self) -> bool:
        return any(rank.is_busy for rank in self.ranks)

    @property
    def is_replying(self) -> bool:
        return any(rank.is_replying for rank in self.ranks)

    @property
    def is_reading(self) -> bool:
        return any(rank.is_reading for rank in self.ranks)

    @property
    def weights(self) -> Weights:
        return self.ranks[0].scheduler.weights

    @property
    def is_paused(self) -> bool:
        return self.ranks[0].is_paused

    @is_paused.setter
    def is_paused(self, is_paused: bool) -> None:
        for rank in self.ranks:
            rank.pause(is_paused)

    def loads(self) -> list[Load]:
        return [rank.load() for rank in self.ranks]

    def tick(self, now_s: float) -> None:
        for rank in self.ranks:
            rank.tick(now_s)

    def handle(self, event: Submit | Prefill | Abort | Suspend | PeerEvent | TierDone) -> None:
        for rank in self._addressees(event) if len(self.ranks) > 1 else self.ranks:
            rank.handle(event)

    def plan(self) -> Step | None:
        """Returns one group's next step; call it after events until it returns None."""
        for first, group in self._groups.items():
            if plans := group.plan():
                return dict(enumerate(plans, first))
        return None

    def process_result(self, results: dict[int, StepResult]) -> None:
        """Applies the results of one step, once every rank has finished it."""
        self._groups[min(results)].process_result([results[dp_rank] for dp_rank in sorted(results)])

    def take_outputs(self) -> list[Output]:
        return [output for rank in self.ranks for output in rank.take_outputs()]

    def take_outbox(self) -> Outbox:
        whole = Outbox()
        for outbox in (rank.take_outbox() for rank in self.ranks):
            whole.effects += outbox.effects
            whole.failures += outbox.failures
            whole.transfers += outbox.transfers
            whole.quarantines_s += outbox.quarantines_s
            whole.tier_calls += outbox.tier_calls
            whole.prefetches += outbox.prefetches
        return whole

    def take_cache_events(self) -> dict[int, list[CacheEvent]]:
        """The events of each DP rank that has any."""
        return {rank.dp_rank: events for rank in self.ranks if (events := rank.scheduler.cache.radix.journal.take())}

    def take_public_events(self) -> dict[int, list[CacheEvent]]:
        """The same events for outside routers, with tokens and public hashes."""
        journals = ((rank.dp_rank, rank.scheduler.cache.radix.public_journal) for rank in self.ranks)
        return {dp_rank: events for dp_rank, journal in journals if (events := journal.take())}

    def drain(self) -> None:
        for rank in self.ranks:
            rank.drain()

    def switch_role(self, is_decode: bool) -> None:
        for rank in self.ranks:
            rank.switch_role(is_decode)

    def retract(self) -> None:
        for rank in self.ranks:
            rank.retract()

    def vacate(self) -> None:
        for rank in self.ranks:
            rank.vacate()

    def change_weights(self, weights: Weights) -> None:
        for rank in self.ranks:
            rank.change_weights(weights)

    def flush_cache(self) -> bool:
        is_still = self.is_paused or not self.is_busy
        return is_still and all(rank.flush_cache() for rank in self.ranks)

    def _addressees(self, event: Submit | Prefill | Abort | Suspend | PeerEvent | TierDone) -> Sequence[EngineCore]:
        match event:
            case Submit():
                return [self._choose(event.prompt, event.cache_salt, event.dp_rank, event.source)]
            case Prefill():
                return [self._host(event.room) or self._choose(event.prompt, event.cache_salt, event.dp_rank)]
            case Received(link, message):
                return [self._first(lambda rank: link in rank.links.by_name) or self._sender_for(link, message)]
            case ReadDone(id):
                return [rank for rank in self.ranks if rank.has_read(id)]
            case TierDone(dp_rank):
                return [self.ranks[dp_rank]]
        return self.ranks

    def _sender_for(self, link: str, message: Message) -> EngineCore:
        """One link serves all of a prefill worker's ranks, so its peer need not know which has a prompt."""
        if isinstance(message, Paused):
            return self.ranks[0]
        if holder := self._first(lambda rank: rank.has_lease(link, message.lease)):
            return holder
        if isinstance(message, Want):
            ahead = self._first(lambda rank: rank.sender.has_room(message.room))
            return ahead or self._choose(message.prompt, message.cache_salt, message.dp_rank)
        if isinstance(message, Ask):
            return max(self.ranks, key=lambda rank: rank.lender.reach(message))
        if isinstance(message, Cancel) and message.room is not None:
            return self._host(message.room) or self.ranks[0]
        return self._first(lambda rank: rank.sender.may_have_revoked(link, message.lease)) or self.ranks[0]

    def _host(self, room: int) -> EngineCore | None:
        ahead = self._first(lambda rank: rank.sender.has_room(room))
        return ahead or self._first(lambda rank: rank.sender.has_tombstone(room))

    def _first(self, suits: Callable[[EngineCore], bool]) -> EngineCore | None:
        return next(filter(suits, self.ranks), None)

    def _choose(
        self, prompt: TokenIds, salt: str, dp_rank: int | None, source: Bootstrap | NoPeer | None = None
    ) -> EngineCore:
        """Places a request on the rank with the least to do, this prompt included, of those that have room."""
        if dp_rank is not None and dp_rank < len(self.ranks):
            return self.ranks[dp_rank]

        costs = [rank.placement_cost(prompt, salt, source) for rank in self.ranks]
        if self._in_lockstep == 1:  # ranks in lockstep all wait for the steps in flight, whichever has the work
            costs = [own._replace(cost=own.cost + r.cost_in_flight) for own, r in zip(costs, self.ranks, strict=True)]
        order = sorted(range(len(costs)), key=costs.__getitem__)
        best = [self.ranks[number] for number in order if costs[number].rows_short == costs[order[0]].rows_short]
        return next((rank for rank in best if rank.has_blocks_for(prompt, salt, source)), best[0])
