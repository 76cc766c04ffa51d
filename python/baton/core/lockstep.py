"""DP ranks that take every step together, also when several schedulers each have some of them.

Ranks that share experts meet in a collective in every layer. So all must run the same steps, if only with an empty
plan, and each must know how many tokens the others bring. A scheduler that has the whole group simply plans them all.
Otherwise the schedulers agree on each step through the coordinator:

    scheduler with work             coordinator                other schedulers
    plans its ranks
    Proposal ─────────────────────► Wake ────────────────────► plan their ranks, or find nothing to do
                                     ◄──────────────────────── Proposal
    launches ◄───────────────────── Agreement ───────────────► launch

That happens while the step before is on the devices, so they do not wait for it. A proposal also tells how its ranks
stand once they have planned, and the next step is sized by that. Only the number of drafts must be the same everywhere,
and the agreement names it. The other limits may be a step old, which costs at most some balance.

After a step, every scheduler proposes the next as soon as it has room for one, and needs no `Wake`. If no rank has
work, the agreement launches nothing. Each scheduler then sleeps until it has work or is woken.
"""

import math
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from baton.core.arithmetic import cdiv
from baton.core.config import SchedulerConfig
from baton.core.cost_model import common_cost_budget, prefill_cost
from baton.core.engine_core import EngineCore
from baton.core.load import backlog
from baton.core.plan import DpMetadata, Plan, SpanKind, StepResult
from baton.core.speculation import DraftPolicy


class PromptWork(Struct, frozen=True, array_like=True):
    """The prompts of a step. Ranks in lockstep all take as long as the one with the most to do."""

    tokens: int = 0  # the most of any rank that has prompts, or 0 if none has
    cost: float = 0.0  # likewise
    has_streams: bool = False  # any rank decodes beside them

    @classmethod
    def of(cls, plans: Sequence[Plan], config: SchedulerConfig) -> "PromptWork":
        prompts = [plan.spans for plan in plans if plan.spans and plan.spans[-1].kind is SpanKind.PREFILL]
        costs = (
            sum(prefill_cost(span.start, span.end, config) for span in spans if span.kind is SpanKind.PREFILL)
            for spans in prompts
        )
        return cls(
            max((sum(span.length for span in spans) for spans in prompts), default=0),
            max(costs, default=0.0),
            any(plan.spans and plan.spans[0].kind is not SpanKind.PREFILL for plan in plans),
        )


class Outlook(Struct, frozen=True, array_like=True):
    """How some DP ranks stand after planning a step, which sizes the next."""

    backlogs: tuple[float, ...] = ()  # for each rank
    decoding: int = 0  # the most requests that a rank decodes in a step
    drafts: int = 0  # the number that the scheduler of that rank would propose
    streams: int = 0  # the most on a rank
    tpot_s: float = math.inf  # the tightest target of any stream


class Proposal(Struct, frozen=True, tag=True):
    """One scheduler's part of its group's next step."""

    group: int  # its first DP rank
    retired: int  # the steps whose results it has processed
    is_expected: bool  # the others will propose too, without being woken
    metadata: DpMetadata
    prompts: PromptWork
    outlook: Outlook


class Wake(Struct, frozen=True, tag=True):
    """Asks for a proposal, as soon as the scheduler has retired as many steps as the one that has made the first."""

    group: int
    retired: int


class Agreement(Struct, frozen=True, tag=True):
    """The proposals of all of a group's schedulers, as one."""

    group: int
    metadata: DpMetadata
    prompts: PromptWork
    outlook: Outlook

    @classmethod
    def of(cls, parts: Sequence[Proposal]) -> "Agreement":
        """`parts` are in the order of their ranks."""
        metadata = DpMetadata(
            tuple(chain.from_iterable(part.metadata.tokens for part in parts)),
            all(part.metadata.is_decode for part in parts),
            tuple(chain.from_iterable(part.metadata.proposing for part in parts)),
        )
        work, outlooks = [part.prompts for part in parts], [part.outlook for part in parts]
        prompts = PromptWork(max(w.tokens for w in work), max(w.cost for w in work), any(w.has_streams for w in work))
        outlook = replace(
            max(outlooks, key=lambda outlook: outlook.decoding),
            backlogs=tuple(chain.from_iterable(outlook.backlogs for outlook in outlooks)),
            streams=max(outlook.streams for outlook in outlooks),
            tpot_s=min(outlook.tpot_s for outlook in outlooks),
        )
        return cls(parts[0].group, metadata, prompts, outlook)


class _Planned(NamedTuple):
    """The plans of one scheduler's ranks for a step. A rank without work has none."""

    plans: list[Plan | None]
    proposes: int
    budget: float  # what their prompts might have cost


class DpAttentionGroup:
    """One scheduler's part of a group of DP ranks in lockstep. It may be the whole group, and that a single rank."""

    def __init__(self, ranks: Sequence[EngineCore], config: SchedulerConfig, whole: range) -> None:
        self.ranks = ranks
        self.proposal: Proposal | None = None  # until it is taken
        self._config, self._whole = config, whole
        self._is_shared = len(ranks) < len(whole)
        self._drafts = DraftPolicy(config.drafting)
        self._in_flight: deque[tuple[list[Plan], PromptWork, float]] = deque()
        self._times = ranks[0].times
        for rank in ranks:
            rank.times = self._times
        self._busy_since_s = 0.0  # when the device began the oldest step in flight
        self._retired = self._counted_tokens = 0
        self._block_tokens = self._passes = 0.0
        self._owed_at: int | None = None  # the number of retired steps at which it must propose, with work or without
        self._proposed: _Planned | None = None  # until it is agreed
        self._agreed = Outlook((0.0,) * len(whole), drafts=config.drafting.max_drafts) if self._is_shared else Outlook()

    @property
    def has_room(self) -> bool:
        return len(self._in_flight) < self._config.depth

    @property
    def is_stepping(self) -> bool:
        return bool(self._in_flight or self._proposed) or self._owed_at is not None

    def plan(self) -> list[Plan] | None:
        """Returns a step that needs no agreement. If it needs one, it leaves a `proposal` instead."""
        if self._proposed or not (self.has_room or any(rank.scheduler.queues.has_waiting for rank in self.ranks)):
            return None
        is_early = self._owed_at is not None and self._retired < self._owed_at
        if is_early and self.has_room:
            return None  # the result that it waits for may free its streams for this step
        planned = self._plan_ranks()  # which also admits, even if there is no room for a step
        has_work = any(planned.plans)
        if not self._is_shared:
            return self._launch(planned) if has_work else None
        # Limits that it keeps for the others' streams must not outlast those.
        may_be_outdated = self._agreed.tpot_s < math.inf and not (self._in_flight or self.ranks[0].is_paused)
        if not is_early and (has_work or self._owed_at is not None or may_be_outdated):
            self._propose(planned)
        return None

    def wake(self, wake: Wake) -> None:
        if self._proposed is None:  # or else its own proposal is on its way
            self._owed_at = wake.retired

    def agree(self, agreement: Agreement) -> list[Plan] | None:
        """Returns the step that all have agreed on, unless it is empty."""
        assert self._proposed is not None
        planned, self._proposed, self._agreed = self._proposed, None, agreement.outlook
        if any(agreement.metadata.tokens):
            self._owed_at = self._retired + len(self._in_flight) + 2 - self._config.depth
            return self._launch(planned, agreement)
        if not self._in_flight:
            self._agreed = replace(self._agreed, tpot_s=math.inf)  # streams that cannot run hold up no prompt
        return None

    def process_result(self, results: Sequence[StepResult]) -> None:
        (plans, prompts, budget), now_s = self._in_flight.popleft(), self.ranks[0].scheduler.now_s
        seconds, self._busy_since_s = now_s - self._busy_since_s, now_s
        self._retired += 1
        if self._config.drafting.max_drafts and any(plan.spans for plan in plans):
            self._drafts.observe(plans, results, 0.0 if prompts.tokens else seconds)
        tokens = self._tokens_per_step(plans, results)
        if prompts.tokens:
            for rank in self.ranks:
                rank.scheduler.prefetcher.costs.observe_step(prompts.tokens, seconds)
            self._times.observe_prefill(seconds, prompts.cost, budget, prompts.has_streams)
        elif streams := max(self._streams(), self._agreed.streams):
            self._times.observe_decode(seconds, streams, tokens / min(streams, self._config.stages))
        for rank, result in zip(self.ranks, results, strict=True):
            rank.handle(result)

    def _tokens_per_step(self, plans: Sequence[Plan], results: Sequence[StepResult]) -> float:
        """What a stream gains in a step. A block comes whole after many passes, so that takes a long mean."""
        if (block := self._config.block_tokens) > 1:
            counted = sum(rank.scheduler.counters.decode_tokens for rank in self.ranks)
            kept = 1 - 1 / (4 * block)
            self._block_tokens = kept * self._block_tokens + counted - self._counted_tokens
            self._passes, self._counted_tokens = kept * self._passes + sum(len(plan.spans) for plan in plans), counted
            return (block + self._block_tokens) / (block + self._passes)
        counts = [len(own) for result in results for own in result.tokens] if plans[0].proposes else []
        return sum(counts) / len(counts) if any(counts) else 1

    def _plan_ranks(self) -> _Planned:
        ranks, proposes = self.ranks, self._agreed.drafts if self._is_shared else self._choose_drafts(self._decoding())
        cost_budget = None
        if len(self._whole) > 1:
            backlogs, first = list(self._agreed.backlogs), ranks[0].dp_rank - self._whole.start
            backlogs[first : first + len(ranks)] = self._backlogs()
            cost_budget = common_cost_budget(backlogs, self._config)
        while True:
            running, paced_budget = self._paced_streams(), self._pace(cost_budget)
            plans = [rank.plan(paced_budget, proposes) for rank in ranks]
            if paced_budget == 0 and not (any(plans) or self._in_flight) and self._agreed.tpot_s == math.inf:
                plans = [rank.plan(cost_budget, proposes) for rank in ranks]  # its streams cannot run either
            if any(plans) or running == self._paced_streams():  # or else a preemption has outdated the limits
                return _Planned(plans, proposes, math.inf if paced_budget is None else paced_budget)

    def _propose(self, planned: _Planned) -> None:
        plans, decoding = [plan or Plan() for plan in planned.plans], self._decoding()
        outlook = Outlook(self._backlogs(), decoding, self._choose_drafts(decoding), self._streams(), self._tpot_s())
        step = DpMetadata.of(plans), PromptWork.of(plans, self._config)
        self.proposal = Proposal(self._whole.start, self._retired, self._owed_at is not None, *step, outlook)
        self._proposed, self._owed_at = planned, None

    def _launch(self, planned: _Planned, agreement: Agreement | None = None) -> list[Plan]:
        own = zip(self.ranks, planned.plans, strict=True)
        plans = [plan or rank.scheduler.plan_idle(planned.proposes) for rank, plan in own]
        prompts = agreement.prompts if agreement else PromptWork.of(plans, self._config)
        if not self._in_flight:
            self._busy_since_s = self.ranks[0].scheduler.now_s
        self._in_flight.append((plans, prompts, min(planned.budget or math.inf, self._config.chunk_tokens)))
        self._times.note_plan(bool(prompts.tokens))
        if len(self._whole) == 1:
            return plans
        dp_metadata = agreement.metadata if agreement else DpMetadata.of(plans)
        return [replace(plan, dp_metadata=dp_metadata) for plan in plans]

    def _choose_drafts(self, decoding: int) -> int:
        drafts = self._drafts.choose(decoding)
        return min(drafts, self._config.max_verified_tokens // decoding - 1) if decoding else drafts

    def _pace(self, cost_budget: float | None) -> float | None:
        """Limits the streams and the prompts of a step, so that the streams of all ranks keep their targets."""
        tpot_s = min(self._tpot_s(), self._agreed.tpot_s)
        max_streams = self._config.max_running if tpot_s == math.inf else self._times.max_streams(tpot_s)
        for rank in self.ranks:
            rank.scheduler.limit_streams(max_streams)
        if tpot_s == math.inf:
            return cost_budget
        return min(self._times.prompt_budget(tpot_s), math.inf if cost_budget is None else cost_budget)

    def _paced_streams(self) -> list[tuple[int, int]]:
        schedulers = (rank.scheduler for rank in self.ranks)
        return [
            (len(each.tpots_s), len(each.queues.running)) for each in schedulers if each.tpots_s or each.withheld_rows
        ]

    def _backlogs(self) -> tuple[float, ...]:
        return tuple([backlog(rank.scheduler) for rank in self.ranks])

    def _decoding(self) -> int:
        return cdiv(max([len(rank.scheduler.queues.running) for rank in self.ranks]), self._config.stages)

    def _streams(self) -> int:
        return max([len(rank.scheduler.tpots_s) or len(rank.scheduler.queues.running) for rank in self.ranks])

    def _tpot_s(self) -> float:
        return min([min(rank.scheduler.tpots_s.values(), default=math.inf) for rank in self.ranks])
