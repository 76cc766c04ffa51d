"""The workloads: public traces, and a made-up day that swings between long prompts and long replies."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.bench_serving.traces import TraceRequest, read_trace
from baton.core.config import Targets

# The mean tokens of a prompt and of its reply.
LONG_PROMPTS, LONG_REPLIES = (12_000, 150), (1000, 2000)
_SPREAD = 0.4  # of the logarithm of a length


@dataclass(frozen=True)
class Workload:
    """Requests in simulated tokens, and the targets for them. Arrivals are stretched to the rate that is tried."""

    name: str
    requests: Sequence[TraceRequest]
    targets: Targets

    def arrivals_s(self, per_s: float) -> list[float]:
        stretch = len(self.requests) / per_s / (self.requests[-1].arrival_s or 1)
        return [request.arrival_s * stretch for request in self.requests]


def from_trace(path: Path, count: int | None, scale: int, targets: Targets) -> Workload:
    format = "azure" if path.suffix == ".csv" else "mooncake"
    requests = read_trace(path, format, limit=count, input_scale=1 / scale, output_scale=1 / scale)
    return Workload(path.stem, requests, targets)


def swinging_day(count: int, scale: int, targets: Targets, seed: int = 0) -> Workload:
    """Poisson arrivals. The share of long prompts follows one period of a sine, between 5% and 95%."""
    rng, now_s, requests = random.Random(seed), 0.0, []
    for number in range(count):
        has_long_prompt = rng.random() < 0.5 + 0.45 * math.sin(2 * math.pi * number / count)
        means = LONG_PROMPTS if has_long_prompt else LONG_REPLIES
        prompt, reply = (max(1, round(mean * rng.lognormvariate(-(_SPREAD**2) / 2, _SPREAD) / scale)) for mean in means)
        requests.append(TraceRequest(now_s, prompt, reply, (number,), prompt))
        now_s += rng.expovariate(1)
    return Workload("swinging day", requests, targets)
