"""The processor time of a step in each process of a decode worker that is kept full through hand-offs."""

import asyncio
import time
from itertools import count
from random import Random
from statistics import fmean

import psutil

from baton.core.messages import Bootstrap, FinishReason, Output, Prefill, SamplingParams, Submit, total
from baton.core.tokens import packed
from benchmark.common.output import Json
from benchmark.scale.ranks import PROMPT_TOKENS, REPLY_TOKENS, STREAMS
from benchmark.scale.worker import FreeWorker, free_worker

_PREFILL_RANKS = 16
_FILLING_STEPS = 60  # in which the first streams compute their own prompts, and every link is made


class Traffic:
    """Plays the gateway. Whenever a stream ends, a new request goes to both workers."""

    def __init__(self, prefill: FreeWorker, decode: FreeWorker) -> None:
        self.handoffs = self.fallbacks = 0
        self._prefill, self._decode = prefill, decode
        self._ids = count()

    def fill(self, streams: int) -> None:
        """The first replies are of all lengths, so that streams end at an even rate."""
        rng = Random(0)
        for _ in range(streams):
            self._send(rng.randint(1, REPLY_TOKENS), hands_off=False)

    def _send(self, reply_tokens: int, hands_off: bool) -> None:
        id, prefills, decodes = next(self._ids), self._prefill.front_ends, self._decode.front_ends
        prompt, source = packed([id]) * PROMPT_TOKENS, None
        if hands_off:
            source = Bootstrap("127.0.0.1", self._prefill.ready.manager_port or 0, id, is_direct=True)
            prefills[id % len(prefills)].open(Prefill(id, prompt, id), lambda output: None)
        decodes[id % len(decodes)].open(Submit(id, prompt, SamplingParams(reply_tokens), source=source), self._receive)

    def _receive(self, output: Output) -> None:
        if output.report is not None:
            self.handoffs += output.report.transfer is not None
            self.fallbacks += output.report.transfer is None
        if output.finish is not None and output.finish.reason is FinishReason.LENGTH:
            self._send(REPLY_TOKENS, hands_off=True)


async def measure(ranks: int, steps: int, step_s: float) -> Json:
    async with (
        free_worker("prefill", _PREFILL_RANKS, step_s) as prefill,
        free_worker("decode", ranks, step_s) as decode,
    ):
        traffic, client = Traffic(prefill, decode), decode.front_ends[0]
        processes = [psutil.Process(pid) for pid in (decode.engine, *decode.schedulers)]

        async def after(last: int) -> tuple[float, ...]:
            while (step := max(counters.steps for counters in client.counters)) < last:
                if client.failure.done():
                    raise RuntimeError(client.failure.result())
                await asyncio.sleep(step_s / 10)
            counts = step, total(client.counters).decode_tokens, traffic.handoffs, traffic.fallbacks
            return *counts, time.monotonic(), *(sum(process.cpu_times()[:2]) for process in processes)

        traffic.fill(ranks * STREAMS)
        before = await after(_FILLING_STEPS)
        spent = [new - old for new, old in zip(await after(int(before[0]) + steps), before, strict=True)]
    taken, tokens, handoffs, fallbacks, wall_s, engine_s, *schedulers_s = spent
    if fallbacks:
        raise RuntimeError(f"{fallbacks} requests were not handed off.")
    return {
        "ranks": ranks,
        "streams_per_rank": tokens / taken / ranks,
        "handoffs_per_step": handoffs / taken,
        "wall_ms": 1e3 * wall_s / taken,
        "engine_ms": 1e3 * engine_s / taken,
        "mean_scheduler_ms": 1e3 * fmean(schedulers_s or [engine_s]) / taken,
        "busiest_ms": 1e3 * max(engine_s, *schedulers_s, 0) / taken,
    }
