"""DP ranks that take every step together, because they share experts. A team may be a single rank."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from baton.core.balance import common_allowance
from baton.core.config import CoreConfig
from baton.core.dp_rank import DpRank
from baton.core.plan import Plan, StepResult, Together
from baton.core.speculation import DraftPolicy


class Team:
    def __init__(self, ranks: Sequence[DpRank], config: CoreConfig) -> None:
        self._ranks = ranks
        self._config = config
        self._drafts = DraftPolicy(config.drafting)
        self._in_flight: deque[list[Plan]] = deque()
        self._busy_since_s = 0.0  # when the device began the oldest step in flight

    def plan(self) -> list[Plan] | None:
        """One for each rank, empty if need be."""
        ranks, is_alone = self._ranks, len(self._ranks) == 1
        streams = -(-max(len(rank.scheduler.running) for rank in ranks) // self._config.stages)
        proposes = self._drafts.choose(streams)
        if self._config.max_step_tokens is not None and streams:
            proposes = min(proposes, self._config.max_step_tokens // streams - 1)
        allowance = None if is_alone else common_allowance([rank.scheduler.backlog for rank in ranks], self._config)
        planned = [rank.plan(allowance, proposes) for rank in ranks]
        if not any(planned):
            return None
        plans = [plan or rank.scheduler.stand_by(proposes) for rank, plan in zip(ranks, planned, strict=True)]
        if not self._in_flight:
            self._busy_since_s = ranks[0].scheduler.now_s
        self._in_flight.append(plans)
        if is_alone:
            return plans
        together = Together.of(plans)
        return [replace(plan, together=together) for plan in plans]

    def retire(self, results: Sequence[StepResult]) -> None:
        plans, now_s = self._in_flight.popleft(), self._ranks[0].scheduler.now_s
        if self._config.drafting.most:
            self._drafts.observe(plans, results, now_s - self._busy_since_s)
        self._busy_since_s = now_s
        for rank, result in zip(self._ranks, results, strict=True):
            rank.handle(result)
