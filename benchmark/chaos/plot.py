"""The plot of a chaos run: faults, latencies, throughput and memory over time."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmark.chaos.faults import KINDS
from benchmark.chaos.record import RunRecord
from benchmark.chaos.summary import STALL_LIMIT_MS
from benchmark.chaos.waits import sort_waits
from benchmark.common.output import Json

_PART_STYLES = {"front end": "--", "engine": ":", "rank": "-"}
_ROLE_COLORS = {"prefill": "#009e73", "decode": "#d55e00", "gateway": "#222222"}
_KIND_MARKERS = dict(zip(KINDS, "Xosv*D", strict=True))
_HEALTHY_COLOR = "#0072b2"


def plot(record: RunRecord, summary: Json, path: Path) -> None:
    figures = summary["figures"]
    figure = Figure(figsize=(11, 7), layout="constrained")
    faults, waits, tokens, memory = figure.subplots(4, sharex=True, height_ratios=(1.1, 3, 1.2, 1.8))
    figure.suptitle(
        f"{figures['faults']} faults in {figures['requests']:,} requests: {figures['failed_requests']} failed, "
        f"{figures['wrong_tokens']} wrong tokens, {figures['blocks_held']} blocks held at the end"
    )
    _draw_faults(faults, record)
    _draw_waits(waits, record, figures)
    _draw_tokens(tokens, record)
    _draw_memory(memory, record)
    for axes in (waits, tokens):
        for fault in record.faults:
            axes.axvspan(fault.at_s, fault.recovered_s, color=_ROLE_COLORS[fault.role], alpha=0.08, linewidth=0)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    memory.set(xlabel="seconds", xlim=(0, record.duration_s))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def _draw_faults(axes: Axes, record: RunRecord) -> None:
    workers = sorted({info.server for info in record.memory} - {"gateway"})
    for fault in record.faults:
        row, color = workers.index(fault.worker), _ROLE_COLORS[fault.role]
        axes.hlines(row, fault.at_s, fault.recovered_s, color=color, linewidth=3, alpha=0.4)
        axes.plot(fault.at_s, row, _KIND_MARKERS[fault.kind], color=color)
    axes.set_yticks(range(len(workers)), workers)
    axes.set_ylim(-0.6, len(workers) - 0.4)
    keys = [Line2D([], [], color="gray", linestyle="", marker=_KIND_MARKERS[kind], label=kind) for kind in KINDS]
    _legend(axes, [*keys, Line2D([], [], color="gray", linewidth=3, alpha=0.4, label="out of service")])


def _draw_waits(axes: Axes, record: RunRecord, figures: Json) -> None:
    waits = sort_waits(record)
    worst_ms = np.full(int(record.duration_s) + 1, np.nan)
    for wait in waits.healthy:
        worst_ms[int(wait.began_s)] = np.fmax(worst_ms[int(wait.began_s)], wait.length_ms)
    first, victim = (np.array(part).reshape(-1, 2).T for part in (waits.first_token, waits.victim))
    step_ms = figures["usual_step_ms"] or 0
    axes.plot(*first, ".", color="#aaaaaa", markersize=2.5, label="first token")
    axes.plot(*victim, "^", color=_ROLE_COLORS["decode"], markersize=5, label="gap of a stream that\nlost its worker")
    middles_s = np.arange(len(worst_ms)) + 0.5
    axes.plot(middles_s, worst_ms, color=_HEALTHY_COLOR, label="each second's worst gap\non healthy workers")
    limit_ms = step_ms + STALL_LIMIT_MS
    axes.axhline(limit_ms, color=_HEALTHY_COLOR, linestyle="--", label=f"its limit: step + {STALL_LIMIT_MS} ms")
    axes.axhline(step_ms, color=_HEALTHY_COLOR, linestyle=":", label=f"usual step: {step_ms:.0f} ms")
    axes.set(yscale="log", ylabel="wait (ms)")
    axes.yaxis.set_major_formatter("{x:,.0f}")
    _legend(axes, list(axes.lines))


def _draw_tokens(axes: Axes, record: RunRecord) -> None:
    arrivals_s = [arrival_s for stream in record.streams for arrival_s in stream.arrivals_s]
    axes.stairs(*np.histogram(arrivals_s, np.arange(int(record.duration_s) + 1)), color=_HEALTHY_COLOR, baseline=None)
    axes.set(ylabel="tokens/s", ylim=(0, None))


def _draw_memory(axes: Axes, record: RunRecord) -> None:
    keys: dict[str, Line2D] = {}
    for info, samples in record.memory.items():
        role = info.server.partition("-")[0]
        label = role if role == "gateway" else f"{role} {info.part}s"
        style = "-" if role == "gateway" else _PART_STYLES[info.part]
        (keys[label],) = axes.plot(*np.array(samples).T, style, color=_ROLE_COLORS[role], linewidth=1, label=label)
    axes.set(ylabel="resident (MiB)", ylim=(0, axes.get_ylim()[1] * 1.1))
    _legend(axes, list(keys.values()))


def _legend(axes: Axes, keys: list[Line2D]) -> None:
    axes.legend(handles=keys, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
