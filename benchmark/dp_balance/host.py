"""The CPU time that a decode step and an arrival cost the one process that schedules all DP ranks."""

import gc
import time
from collections import deque
from statistics import fmean

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from baton.core.config import SchedulerConfig
from baton.core.data_parallel import DataParallelController, Step
from baton.core.messages import SamplingParams, Submit
from baton.core.plan import StepResult
from baton.core.tokens import packed
from baton.utils.rpc import encode
from benchmark.common.output import Json
from benchmark.dp_balance.prefill import LAYOUT

_PROMPT_TOKENS = 400
_ALL_AT_ONCE = 2**24
_ARRIVALS = 32


def measure(ranks: int, requests: int, steps: int) -> Json:
    """Times steps with `requests` on each rank, in this thread's CPU time. Sockets and hand-offs are left out."""
    longest = _PROMPT_TOKENS + LAYOUT.page_size + steps + 8
    blocks = requests * LAYOUT.blocks_for(longest)
    config = SchedulerConfig(blocks, ranks * requests + 1, longest, requests, chunk_tokens=_ALL_AT_ONCE, dp_ranks=ranks)
    core = DataParallelController(LAYOUT, config, ranks)
    for id in range(ranks * requests):
        # Their lengths differ, so that in each step some need a new page.
        prompt = [id] * (_PROMPT_TOKENS + id // ranks % LAYOUT.page_size)
        core.handle(Submit(id, packed(prompt), SamplingParams(steps + 8), dp_rank=id % ranks))
    gc.collect()
    in_flight = deque(iter(core.plan, None))
    times_ms = 1e3 * np.array([_turn(core, in_flight, requests) for _ in range(steps + 2)][2:])
    means = dict(zip(("retire_ms", "plan_ms", "encode_ms", "report_ms"), map(fmean, times_ms.T), strict=True))
    total = {"total_ms": sum(means.values()), "total_p99_ms": float(np.percentile(times_ms.sum(axis=1), 99))}
    return {"ranks": ranks, "requests_per_rank": requests, **means, **total, "place_ms": _place(core, ranks * requests)}


def _place(core: DataParallelController, first_id: int) -> float:
    """The mean time in which a new request is given to a rank."""
    prompt, began_s = packed([first_id] * _PROMPT_TOKENS), time.thread_time()
    for id in range(first_id, first_id + _ARRIVALS):
        core.handle(Submit(id, prompt, SamplingParams(1)))
    return 1e3 * (time.thread_time() - began_s) / _ARRIVALS


def _turn(core: DataParallelController, in_flight: deque[Step], requests: int) -> list[float]:
    """Does what the engine's step loop does for one step, and returns the time of each stage."""
    answer = msgpack.encode(StepResult([(1,)] * requests, [b""] * requests))
    marks = [time.thread_time()]
    core.process_result({dp_rank: msgpack.decode(answer, type=StepResult) for dp_rank in in_flight.popleft()})
    marks.append(time.thread_time())
    (step,) = iter(core.plan, None)
    marks.append(time.thread_time())
    for plan in step.values():
        encode(replace(plan, pins=()))
    marks.append(time.thread_time())
    outputs = core.take_outputs()
    msgpack.encode((outputs, [(rank.load(), rank.counters()) for rank in core.ranks]))
    marks.append(time.thread_time())
    assert len(outputs) == len(core.ranks) * requests
    in_flight.append(step)
    return list(np.diff(marks))
