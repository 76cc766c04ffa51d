"""DP ranks that take every step together, because they share experts. A team may be a single rank."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from baton.core.balance import common_allowance
from baton.core.config import CoreConfig
from baton.core.plan import Plan, StepResult, Together
from baton.core.speculation import DraftPolicy
from baton.core.worker import Worker


class Team:
    def __init__(self, workers: Sequence[Worker], config: CoreConfig) -> None:
        self._workers = workers
        self._config = config
        self._drafts = DraftPolicy(config.drafting)
        self._in_flight: deque[list[Plan]] = deque()
        self._busy_since_s = 0.0  # when the device began the oldest step in flight

    def plan(self) -> list[Plan] | None:
        """One for each rank, empty if need be."""
        workers, is_alone = self._workers, len(self._workers) == 1
        streams = -(-max(len(worker.scheduler.running) for worker in workers) // self._config.stages)
        proposes = self._drafts.choose(streams)
        if self._config.max_step_tokens is not None and streams:
            proposes = min(proposes, self._config.max_step_tokens // streams - 1)
        allowance = None if is_alone else common_allowance([w.scheduler.backlog for w in workers], self._config)
        planned = [worker.plan(allowance, proposes) for worker in workers]
        if not any(planned):
            return None
        plans = [plan or worker.scheduler.stand_by(proposes) for worker, plan in zip(workers, planned, strict=True)]
        if not self._in_flight:
            self._busy_since_s = workers[0].scheduler.now_s
        self._in_flight.append(plans)
        if is_alone:
            return plans
        together = Together.of(plans)
        return [replace(plan, together=together) for plan in plans]

    def retire(self, results: Sequence[StepResult]) -> None:
        plans, now_s = self._in_flight.popleft(), self._workers[0].scheduler.now_s
        if self._config.drafting.most:
            self._drafts.observe(plans, results, now_s - self._busy_since_s)
        self._busy_since_s = now_s
        for worker, result in zip(self._workers, results, strict=True):
            worker.handle(result)
