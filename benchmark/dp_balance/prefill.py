"""A prefill worker's real core, on a simulated clock."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from baton.core.config import SchedulerConfig
from baton.core.data_parallel import DataParallelController, Step
from baton.core.handoff.events import PeerEvent
from baton.core.kv_cache.layout import CacheField, KVCacheGroup, KVCacheLayout
from baton.core.kv_cache.tier_calls import TierDone
from baton.core.messages import Abort, Prefill, Submit, Suspend
from baton.core.plan import StepResult
from baton.core.tokens import packed
from benchmark.common.output import Json
from benchmark.dp_balance import cost_model
from benchmark.dp_balance.cost_model import RANKS

LAYOUT = KVCacheLayout(64, (KVCacheGroup("full", (CacheField("latent", tuple(range(61)), (0,), 1, 1152),)),))
_MEDIAN_TOKENS, _SHORTEST, _LONGEST = 2000, 64, 32_768
MIXED = f"log-normal lengths (median {_MEDIAN_TOKENS:,}, sigma 1, from {_SHORTEST} to {_LONGEST:,})"


class Arrival(NamedTuple):
    """The arrival time and the length of one prompt."""

    time_s: float
    length: int


class RoundRobin(DataParallelController):
    """The baseline: ranks take prompts in turn, and each runs as many tokens as a step may have."""

    def handle(self, event: Submit | Prefill | Abort | Suspend | PeerEvent | TierDone) -> None:
        assert isinstance(event, Prefill)
        super().handle(replace(event, dp_rank=event.id % RANKS))

    def plan(self) -> Step | None:
        plans = [rank.plan() for rank in self.ranks]
        if not any(plans):
            return None
        return {rank.dp_rank: plan or rank.scheduler.plan_idle(0) for rank, plan in zip(self.ranks, plans, strict=True)}

    def process_result(self, results: dict[int, StepResult]) -> None:
        for dp_rank, result in results.items():
            self.ranks[dp_rank].handle(result)


def mixed_load(rng: Random, prompts: int, share: float) -> list[Arrival]:
    """Prompts of mixed lengths, at `share` of the rate that is possible if steps are free and no rank waits."""
    lengths = [min(_LONGEST, max(_SHORTEST, round(_MEDIAN_TOKENS * rng.lognormvariate(0, 1)))) for _ in range(prompts)]
    return _at_rate(rng, lengths, share / fmean(map(cost_model.min_s, lengths)))


def reference_load(rng: Random) -> list[Arrival]:
    return _at_rate(rng, [400] * 100, 100)


def _at_rate(rng: Random, lengths: list[int], per_s: float) -> list[Arrival]:
    return list(map(Arrival, accumulate(rng.expovariate(per_s) for _ in lengths), lengths))


class PrefillSimulation:
    """Runs loads against the cost model, each on a fresh worker, and keeps totals over all of them."""

    def __init__(self, kind: type[DataParallelController], config: SchedulerConfig) -> None:
        self._kind, self._config = kind, config
        self._ttfts_s: list[float] = []
        self._elapsed_s = self._lost_s = 0.0
        self._steps = self._tokens = 0

    def serve(self, arrivals: Sequence[Arrival]) -> None:
        core = self._kind(LAYOUT, self._config, RANKS)
        unsent, ends_s, now_s = deque(enumerate(arrivals)), deque[float](), 0.0
        while unsent or ends_s:
            next_arrival_s = unsent[0][1].time_s if unsent else math.inf
            now_s = min(next_arrival_s, ends_s[0] if ends_s else math.inf)
            core.tick(now_s)
            if now_s == next_arrival_s:
                id, arrival = unsent.popleft()
                core.handle(Prefill(id, packed([id] * arrival.length), room=id))
            else:
                ends_s.popleft()
                core.process_result(dict.fromkeys(range(RANKS), StepResult([], [])))
            for step in iter(core.plan, None):
                ends_s.append((ends_s[-1] if ends_s else now_s) + self._take(step))
            self._ttfts_s += [now_s - arrivals[output.id].time_s for output in core.take_outputs()]
        self._elapsed_s += now_s

    def results(self) -> Json:
        return {
            "prompts": len(self._ttfts_s),
            "tokens": self._tokens,
            "steps": self._steps,
            "lost_s": self._lost_s,
            "lost_share": self._lost_s / self._elapsed_s,
            "tokens_per_s": self._tokens / self._elapsed_s,
            "ttft_mean_ms": 1e3 * fmean(self._ttfts_s),
            "ttft_p50_ms": 1e3 * float(np.median(self._ttfts_s)),
            "ttft_p99_ms": 1e3 * float(np.percentile(self._ttfts_s, 99)),
        }

    def _take(self, step: Step) -> float:
        duration_s, lost_s = cost_model.step_s([plan.spans for plan in step.values()])
        self._steps += 1
        self._tokens += sum(span.length for plan in step.values() for span in plan.spans)
        self._lost_s += lost_s
        return duration_s
