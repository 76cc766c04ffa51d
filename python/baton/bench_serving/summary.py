"""The statistics of a benchmark run. A failed request counts only as a failure, and never meets the SLOs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from baton.bench_serving.client import RequestOutcome
from baton.bench_serving.load import Run
from baton.bench_serving.traces import TraceRequest, unbounded_hits

Json = dict[str, Any]

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2e_latency": "End-to-end latency",
}
_PERCENTILES = {"median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_STATISTICS = ("mean", *_PERCENTILES)


def latencies_ms(outcome: RequestOutcome) -> dict[str, list[float]]:
    """Returns the latencies of a successful request. A reply that came in one event has no TPOT or ITL."""
    times_ms = [(arrival_s - outcome.sent_s) * 1e3 for arrival_s in outcome.arrivals_s]
    has_later_tokens = len(times_ms) > 1 and outcome.output_tokens > 1
    return {
        "ttft": times_ms[:1],
        "tpot": [(times_ms[-1] - times_ms[0]) / (outcome.output_tokens - 1)] if has_later_tokens else [],
        "itl": [later - earlier for earlier, later in pairwise(times_ms)],
        "e2e_latency": times_ms[-1:],
    }


def pooled_ms(outcomes: Iterable[RequestOutcome]) -> dict[str, list[float]]:
    each = [latencies_ms(outcome) for outcome in outcomes if not outcome.failure]
    return {name: [value for latencies in each for value in latencies[name]] for name in LATENCIES}


def latency_figures(outcomes: Iterable[RequestOutcome]) -> Json:
    figures: Json = {}
    for name, values in pooled_ms(outcomes).items():
        found = [np.mean(values), *np.percentile(values, list(_PERCENTILES.values()))] if values else []
        numbers = dict(zip(_STATISTICS, map(float, found), strict=False))
        figures |= {f"{statistic}_{name}_ms": numbers.get(statistic) for statistic in _STATISTICS}
    return figures


def summarize(run: Run, slo_ms: Mapping[str, float], trace: Sequence[TraceRequest] = ()) -> Json:
    """Returns throughput, goodput and latency statistics. `slo_ms` has limits for some keys of LATENCIES."""
    outcomes = run.outcomes
    completed = [outcome for outcome in outcomes if not outcome.failure]
    inputs = [outcome.input_tokens for outcome in completed]
    input_tokens = None if None in inputs else sum(filter(None, inputs))
    output_tokens = sum(outcome.output_tokens for outcome in completed)
    cached_tokens = sum(outcome.cached_tokens for outcome in completed)
    good = sum(_meets(outcome, slo_ms) for outcome in completed)
    return {
        "duration": run.duration_s,
        "completed": len(completed),
        "failed": len(outcomes) - len(completed),
        "failures": _failures(outcomes),
        "total_input_tokens": input_tokens,
        "total_cached_tokens": cached_tokens,
        "cached_tokens_by_source": _by_source(completed),
        "cache_hit_rate": cached_tokens / input_tokens if input_tokens else None,
        "unbounded_cache_hit_rate": _unbounded_hit_rate(trace, outcomes),
        "total_output_tokens": output_tokens,
        "request_throughput": len(completed) / run.duration_s,
        "input_throughput": input_tokens and input_tokens / run.duration_s,
        "output_throughput": output_tokens / run.duration_s,
        "slo_ms": dict(slo_ms),
        "goodput": good / run.duration_s,
        "slo_attainment": good / len(outcomes),
        **latency_figures(completed),
    }


def _by_source(outcomes: Iterable[RequestOutcome]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for outcome in outcomes:
        totals.update(outcome.cached_by_source)
    return dict(totals)


def _unbounded_hit_rate(trace: Sequence[TraceRequest], outcomes: Sequence[RequestOutcome]) -> float | None:
    """The hit rate of a cache that keeps every prompt of a trace. As in the server's, failures take no part."""
    served = [request for request, outcome in zip(trace, outcomes, strict=False) if not outcome.failure]
    return sum(unbounded_hits(served)) / sum(request.input_tokens for request in served) if served else None


def details(run: Run) -> list[Json]:
    return [
        {
            "conversation": number,
            "sent_s": outcome.sent_s - run.began_s,
            "arrivals_s": [arrival_s - run.began_s for arrival_s in outcome.arrivals_s],
            **{name: value for name, value in vars(outcome).items() if not name.endswith("_s")},
        }
        for number, conversation in enumerate(run.conversations)
        for outcome in conversation
    ]


def _meets(outcome: RequestOutcome, slo_ms: Mapping[str, float]) -> bool:
    latencies = latencies_ms(outcome)
    return all(value <= limit for name, limit in slo_ms.items() for value in latencies[name])


def _failures(outcomes: Sequence[RequestOutcome]) -> Json:
    counts = Counter(outcome.failure for outcome in outcomes)
    firsts = {outcome.failure: outcome.detail for outcome in reversed(outcomes)}
    return {kind.value: {"count": count, "first": firsts[kind]} for kind, count in counts.most_common() if kind}


def as_text(figures: Json) -> str:
    def number(name: str, form: str = ",.1f") -> str:
        return "-" if figures[name] is None else format(figures[name], form)

    limits = ", ".join(f"{name} <= {limit:g} ms" for name, limit in figures["slo_ms"].items())
    lines = [
        f"Requests       {figures['completed']:,} completed and {figures['failed']:,} failed in {number('duration')} s",
        f"Tokens         {number('total_input_tokens', ',')} in ({number('total_cached_tokens', ',')} cached), "
        f"{number('total_output_tokens', ',')} out",
        f"Throughput     {number('request_throughput', ',.2f')} requests/s, "
        f"{number('input_throughput')} tokens/s in, {number('output_throughput')} out",
    ]
    if figures["unbounded_cache_hit_rate"] is not None:
        rates = number("cache_hit_rate", ".1%"), number("unbounded_cache_hit_rate", ".1%")
        lines += ["Hit rate       {} of input tokens; an unbounded cache would get {}".format(*rates)]
    if sources := figures["cached_tokens_by_source"]:
        lines += ["Cached in      " + ", ".join(f"{source} {tokens:,}" for source, tokens in sources.items())]
    if limits:
        attainment = number("slo_attainment", ".1%")
        lines += [f"Goodput        {number('goodput', ',.2f')} requests/s: {attainment} had {limits}"]
    lines += ["", "Milliseconds".ljust(22) + "".join(statistic.rjust(11) for statistic in _STATISTICS)]
    for name, title in LATENCIES.items():
        lines += [title.ljust(22) + "".join(number(f"{statistic}_{name}_ms").rjust(11) for statistic in _STATISTICS)]
    failures = [
        f"{of['count']:,} failed as {kind}; the first: {of['first']}" for kind, of in figures["failures"].items()
    ]
    return "\n".join([*lines, "", *failures]).rstrip()
