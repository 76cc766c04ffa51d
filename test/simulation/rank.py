"""One DP rank of a worker: its part of the real core, its stages, and what it has handed out."""

from collections import deque

from simulation.events import Mirror
from simulation.executor import Executor
from simulation.memory import Memory


class Rank:
    def __init__(self, core, layouts, config, model_groups):
        self.core = core
        self.layout, self.config = layouts[0], config
        pool = core.scheduler.cache.pool
        self.stages = [Executor(layout, config, pool, stage, model_groups) for stage, layout in enumerate(layouts)]
        self.host_memories = [Memory(layout, core.scheduler.cache.radix.host_pool) for layout in layouts]
        self.mirror = Mirror(self.layout.page_size, has_tokens=False)
        self.public_mirror = Mirror(self.layout.page_size, has_tokens=True)
        self.stage_free_at = [0.0] * len(layouts)  # ranks in lockstep go by the first one's
        self.links = set()  # those that it has dialled
        self.passed_over = {}  # for each request that could run, the plans in a row that have left it out
        # What the core has handed out and not yet been told the end of.
        self.plans = deque()
        self.reads = {}
        self.tier_calls = {}

    @property
    def allocations(self):
        return self.stages[0].memory.allocations


class Flight:
    """A plan on its way through a rank's stages."""

    def __init__(self, rank, plan):
        self.carried = None  # from one stage to the next, and at last the result
        self.plan, self._since = plan, rank.allocations
        scheduler = rank.core.scheduler
        self._salts = (
            {r.row: r.salt + scheduler.weights.digest for r in scheduler.queues.running} if plan.new_requests else None
        )
        self._stages = iter(rank.stages)

    def pass_stage(self):
        self.carried = next(self._stages).run(self.plan, self._salts, self._since, self.carried)
