"""Plots of a benchmark run: the distribution of each latency, and latency and throughput over time."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from baton.bench_serving.load import Run
from baton.bench_serving.summary import LATENCIES, latencies_ms, pooled_ms
from baton.utils.errors import StartupError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_CURVE_POINTS = 1001
_TIME_BINS = 60


def check_can_plot(path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise StartupError("--plot needs matplotlib, which Baton's `bench` extra installs.")
    if path.suffix not in _SUFFIXES:
        raise StartupError(f"--plot {path} must end in one of {', '.join(_SUFFIXES)}.")


def plot(run: Run, slo_ms: Mapping[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 7), layout="constrained")
    panels = figure.subplot_mosaic([list(LATENCIES), ["waits", "waits", "output", "output"]])
    for name, values in pooled_ms(run.outcomes).items():
        _distribution(panels[name], LATENCIES[name], values, slo_ms.get(name))
    _waits(panels["waits"], run)
    _output(panels["output"], run)
    figure.savefig(path)


def _distribution(panel: "Axes", title: str, values_ms: list[float], limit_ms: float | None) -> None:
    panel.set(title=title, xlabel="ms", ylabel="percentile")
    if values_ms:
        percentiles = np.linspace(0, 100, _CURVE_POINTS)
        panel.plot(np.percentile(values_ms, percentiles), percentiles)
    if limit_ms is not None:
        panel.axvline(limit_ms, color="tab:red", linestyle="--", label="SLO")
        panel.legend()


def _waits(panel: "Axes", run: Run) -> None:
    completed = [(o.sent_s - run.began_s, latencies_ms(o)) for o in run.outcomes if not o.failure]
    for name, label in (("ttft", "first token"), ("itl", "longest gap")):
        points = [(sent_s, max(latencies[name])) for sent_s, latencies in completed if latencies[name]]
        panel.plot([x for x, _ in points], [y for _, y in points], ".", label=label)
    if failed_s := [outcome.sent_s - run.began_s for outcome in run.outcomes if outcome.failure]:
        panel.plot(failed_s, [0] * len(failed_s), "x", color="tab:red", label="failed")
    panel.set(title="Each request's waits", xlabel="sent at (s)", ylabel="ms")
    panel.legend()


def _output(panel: "Axes", run: Run) -> None:
    completed = [outcome for outcome in run.outcomes if not outcome.failure]
    times_s = [arrival_s - run.began_s for outcome in completed for arrival_s in outcome.arrivals_s]
    tokens = [outcome.output_tokens / len(outcome.arrivals_s) for outcome in completed for _ in outcome.arrivals_s]
    totals, edges_s = np.histogram(times_s, _TIME_BINS, (0, run.duration_s), weights=tokens)
    panel.stairs(totals / np.diff(edges_s), edges_s)
    panel.set(title="Output of completed requests", xlabel="s", ylabel="tokens/s")
