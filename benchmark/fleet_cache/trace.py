"""The share of a trace's possible prefix hits that a simulated fleet gets, with and without tiers and peers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from baton.bench_serving.traces import TraceRequest, unbounded_hits
from baton.core.config import SchedulerConfig
from baton.core.messages import Output, SamplingParams, Source, Submit, tokens_by_source
from baton.core.plan import Plan
from baton.utils.modes import Mode
from benchmark.common.fleet import Fleet, Hardware
from benchmark.common.output import Json, print_table
from benchmark.dp_balance import cost_model
from benchmark.dp_balance.prefill import LAYOUT

WORKERS = 8
_BYTES_PER_S = 20e9  # PCIe 4, and a 200 Gb/s link
_SUMMARY = f"steps of DeepSeek-V3.1 on 8 H200s, and copies at {_BYTES_PER_S / 1e9:.0f} GB/s"
_VOCAB_SIZE, _CONTEXT_LENGTH = (cost_model.CONFIG[key] for key in ("vocab_size", "max_position_embeddings"))


@dataclass(frozen=True)
class Variant:
    """One way to run the fleet."""

    has_host_tier: bool
    has_peers: bool
    prefill_workers: int = 0


VARIANTS = {
    "device only": Variant(has_host_tier=False, has_peers=False),
    "host tier": Variant(has_host_tier=True, has_peers=False),
    "host tier and peers": Variant(has_host_tier=True, has_peers=True),
    "the same, 4 prefill and 4 decode": Variant(has_host_tier=True, has_peers=True, prefill_workers=4),
}


def run(
    requests: Sequence[TraceRequest], pool_tokens: int, host_bytes: float, names: Sequence[str], plot: Path | None
) -> Json:
    config = SchedulerConfig(pool_tokens // LAYOUT.page_size, _VOCAB_SIZE, _CONTEXT_LENGTH)
    hits = {"unbounded": unbounded_hits(requests, LAYOUT.page_size)}
    prompt_tokens, possible, rows = sum(request.input_tokens for request in requests), sum(hits["unbounded"]), []
    for name in names:
        host_blocks = int(host_bytes // LAYOUT.block_bytes) * VARIANTS[name].has_host_tier
        hits[name], sources, ttfts_s = _replay(requests, replace(config, host_blocks=host_blocks), VARIANTS[name])
        rows.append(
            {
                "fleet": name,
                "hit_rate": sum(hits[name]) / prompt_tokens,
                "of_unbounded": sum(hits[name]) / max(1, possible),
                **{f"from_{s}": sources[s] / max(1, sum(hits[name])) for s in Source if s is not Source.STORAGE},
                "ttft_mean_ms": 1e3 * float(np.mean(ttfts_s)),
            }
        )
    title = f"{len(requests):,} requests, of whose tokens an unbounded cache hits {possible / prompt_tokens:.1%}"
    print_table(f"{title}; {_SUMMARY}", rows)
    if plot is not None:
        _plot(requests, hits, plot)
    return {"unbounded_hit_rate": possible / prompt_tokens, "rows": rows}


def _step_s(plan: Plan) -> float:
    work_s = (cost_model.own_s(span.start, span.length) for span in plan.spans if span.length > 1)
    routed_s = sum(span.length for span in plan.spans) * cost_model.ROUTED_TOKEN_S
    return cost_model.STEP_S + (sum(work_s) + routed_s) / cost_model.RANKS


def _replay(
    requests: Sequence[TraceRequest], config: SchedulerConfig, variant: Variant
) -> tuple[list[int], Counter[Source], list[float]]:
    """Returns each request's cached tokens, their totals by source, and the times to first token."""
    others = Mode.DECODE if variant.prefill_workers else Mode.UNIFIED
    modes = [Mode.PREFILL if number < variant.prefill_workers else others for number in range(WORKERS)]
    simulated = Fleet(Hardware(LAYOUT, _step_s, _BYTES_PER_S), config, modes, variant.has_peers, reports_tokens=False)
    hits, sources, ttfts_s = [0] * len(requests), Counter[Source](), list[float]()

    def note(output: Output) -> None:
        if output.report is not None:
            hits[output.id] = output.report.cached_tokens
            sources.update(tokens_by_source(output.report.hits))
            ttfts_s.append(simulated.now_s - requests[output.id].arrival_s)

    def send(id: int) -> None:
        request = requests[id]
        simulated.router.open(Submit(id, request.prompt(_VOCAB_SIZE), SamplingParams(request.output_tokens)), note)

    for id, request in enumerate(requests):
        simulated.at(request.arrival_s, partial(send, id))
    simulated.run()
    assert len(ttfts_s) == len(requests), "a request was never answered"
    assert not simulated.fallbacks
    return hits, sources, ttfts_s


def _plot(requests: Sequence[TraceRequest], hits: dict[str, list[int]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, minutes = figure.subplots(), [request.arrival_s / 60 for request in requests]
    sent = np.cumsum([request.input_tokens for request in requests])
    for name, own in hits.items():
        rates, is_bound = 100 * np.cumsum(own) / sent, name == "unbounded"
        axes.plot(minutes, rates, "k--" if is_bound else "-", label=f"{name}: {rates[-1]:.1f}%")
    axes.set(xlabel="minutes of the trace", ylabel="prompt tokens that were hits so far, %", xlim=(0, minutes[-1]))
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
