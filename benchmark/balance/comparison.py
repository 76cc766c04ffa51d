"""Searches for the highest rate of each way to run the simulated fleet, and shows them side by side."""

import gc
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmark.balance import cost_model
from benchmark.balance.simulated import Experiment, Outcome, Setup
from benchmark.balance.workloads import Workload
from benchmark.common.output import Json, print_table

FIXED, UNIFIED = "best fixed split", "unified workers"
UNREFUSING, BALANCED = "balanced, refusing none", "balanced"
_CHUNKS = (128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)
_OVERLOAD = 1.5


class Found(NamedTuple):
    """The result of one search."""

    setup: Setup
    per_s: float
    outcome: Outcome
    overloaded: Outcome | None


def run(workloads: Sequence[Workload], workers: int, scale: int, jobs: int, plot: Path | None) -> Json:
    experiments = [Experiment(workload, workers, scale) for workload in workloads]
    with ProcessPoolExecutor(jobs) as pool:
        fleets = FIXED, UNIFIED, UNREFUSING, BALANCED
        searches = [{fleet: pool.submit(_search, each, fleet) for fleet in fleets} for each in experiments]
        found = [{fleet: search.result() for fleet, search in own.items()} for own in searches]
    print(
        f"{workers} workers of Llama-3.1-70B on two H100s, with {scale} tokens in a simulated one: {cost_model.SUMMARY}"
    )
    results = {workload.name: _report(workload, own) for workload, own in zip(workloads, found, strict=True)}
    if plot is not None:
        _plot(workloads, found, workers, plot)
    return results


def _search(experiment: Experiment, fleet: str) -> Found:
    gc.set_threshold(50_000)  # collections would take a fifth of the time
    prefills, ideal_per_s = experiment.ideal()
    if fleet == FIXED:
        setups, first = [Setup(count) for count in range(1, experiment.workers)], prefills - 1
    elif fleet == UNIFIED:
        setups, first = [Setup(mixed_chunk_tokens=tokens) for tokens in _CHUNKS], _CHUNKS.index(384)
    else:  # it is told nothing of the workload
        setups, first = [Setup(experiment.workers // 2, balances=True, refuses=fleet == BALANCED)], 0
    setup, per_s, outcome = experiment.best(setups, first, 0.85 * ideal_per_s)
    return Found(setup, per_s, outcome, experiment.replay(setup, _OVERLOAD * per_s) if setup.refuses else None)


def _report(workload: Workload, found: dict[str, Found]) -> Json:
    count, targets = len(workload.requests), workload.targets
    rows = [
        {
            "fleet": fleet,
            "requests_per_s": per_s,
            "of_best_fixed": per_s / found[FIXED].per_s,
            "first_prefills": setup.prefills,
            "chunk": setup.mixed_chunk_tokens,
            **{name: getattr(outcome, name) / count for name in ("met", "refused", "spilled")},
            "role_changes": outcome.role_changes,
        }
        for fleet, (setup, per_s, outcome, _) in found.items()
    ]
    print_table(
        f"{workload.name}: {count:,} requests, within {targets.ttft_s:g} s and {targets.tpot_s * 1e3:g} ms", rows
    )
    overloaded = found[BALANCED].overloaded
    assert overloaded is not None
    overload = {"refused": overloaded.refused / count, "others_met": overloaded.met / (count - overloaded.refused)}
    shares = f"{overload['refused']:.1%}, and {overload['others_met']:.1%} of the others meet both targets"
    print(f"At {_OVERLOAD} times its rate, the balanced fleet refuses {shares}")
    return {"rows": rows, "overload": overload}


def _plot(workloads: Sequence[Workload], found: Sequence[dict[str, Found]], workers: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(workloads) + 1.5, 5), layout="constrained")
    columns = figure.subplots(2, len(workloads), squeeze=False, sharey="row").T
    for workload, own, (rates, roles) in zip(workloads, found, columns, strict=True):
        bars = rates.barh(list(own), [each.per_s for each in own.values()], color=["#999999"] * 2 + ["#0072b2"] * 2)
        rates.bar_label(bars, [f" {each.per_s / own[FIXED].per_s:.2f}x" for each in own.values()])
        rates.set(title=workload.name, xlabel="requests a second at which 95% meet both targets")
        rates.xaxis.label.set_fontsize(9)
        rates.margins(x=0.2)
        roles.step(*zip(*own[BALANCED].outcome.prefills, strict=True), where="post", color="#0072b2", label=BALANCED)
        roles.axhline(own[FIXED].setup.prefills, color="#999999", linestyle="--", label=FIXED)
        roles.set(xlabel="seconds", ylim=(0, workers))
        for axes in (rates, roles):
            axes.spines[["top", "right"]].set_visible(False)
    columns[0][1].set_ylabel("prefill workers")
    columns[0][1].legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=100)
