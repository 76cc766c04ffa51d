"""The targets for one H100 or H200, and how each is read from the suite's results."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from benchmark.common.output import Json, print_table
from benchmark.suite.parts import LARGE, SMALL

_RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class _Unmeasured(Exception):
    """Raised when the results lack a figure that a target needs. The message says why."""


@dataclass(frozen=True)
class _Figures:
    """Access to the suite's results while one target is read."""

    results: Json
    backends: list[str] = field(default_factory=list)  # the attention back ends behind what has been read

    def of(self, part: str) -> Json:
        record = self.results["parts"].get(part)
        if record is None or record["status"] != "ok":
            raise _Unmeasured(f"{part} failed" if record and record["status"] == "failed" else f"{part} has not run")
        return dict(record["results"])

    def noting_backend(self, record: Json) -> Json:
        self.backends.append(record["attention_backend"])
        return record

    def peer(self, shape: str, name: str) -> float:
        if not (value := (figures := self.results["peers"].get(shape, {})).get(name)):
            raise _Unmeasured(f"no {name} from the peer" if figures else f"no --peer {shape}")
        return float(value)


@dataclass(frozen=True)
class _Target:
    """One performance target, and the function that reads its figure."""

    work: str
    relation: str
    goal: float
    read: Callable[[_Figures], float]


def _speed_over_peer(shape: str, name: str, figures: _Figures) -> float:
    standard = figures.of(shape)["standard"]
    figures.noting_backend(standard["settings"])
    (ours,) = [float(row["baton"]) for row in standard["rows"] if row["workload"] == name]
    theirs = figures.peer(shape, name)
    return ours / theirs if name.endswith("_tok_s") else theirs / ours


def _standard(work: str, name: str, goals: dict[str, float]) -> list[_Target]:
    return [
        _Target(f"{work}, {shape}: speed over the peer's", ">=", goal, partial(_speed_over_peer, shape, name))
        for shape, goal in goals.items()
    ]


def _worst(rows: Iterable[Json], column: str) -> float:
    return min(float(row[column]) for row in rows)


def _mla(figures: _Figures) -> float:
    rows = figures.of("deepseek-attention")["attention"]
    if any(row["speedup"] is None for row in rows):
        raise _Unmeasured("no FlashInfer")
    return _worst(rows, "speedup")


def _block_gemms(figures: _Figures) -> float:
    rows = figures.of("moe")["linear"]
    max_tokens = max(row["tokens"] for row in rows)
    return _worst((row for row in rows if row["tokens"] == max_tokens), "speedup")


def _cuda_ipc(figures: _Figures) -> float:
    transfer = figures.of("transfer")
    for row in transfer["results"]:
        if row["backend"] == "cuda_ipc":
            return float(row["scattered_gb_per_s"] / row["device_copy_gb_per_s"])
    raise _Unmeasured(transfer["unavailable"].get("cuda_ipc", "no cuda_ipc"))


def _fp8(figures: _Figures) -> float:
    fp8 = figures.of("fp8")["fp8"]
    for row in reversed(fp8["rows"]):
        figures.noting_backend(row)
    return float(fp8["speedup"])


def _idle_share(figures: _Figures) -> float:
    return max(float(row["between_launches"]) for row in figures.noting_backend(figures.of("gaps")["gaps"])["rows"])


def _start_s(caches: str, figures: _Figures) -> float:
    return float(figures.noting_backend(figures.of("start")["start"][caches])["seconds"])


def _warm_start(figures: _Figures) -> float:
    """The warm start's time over the peer's. It counts only on the back end with which the speeds were measured."""
    share = _start_s("warm", figures) / figures.peer(LARGE, "start_s")
    if figures.backends != [standard := figures.of(LARGE)["standard"]["settings"]["attention_backend"]]:
        raise _Unmeasured(f"{LARGE} ran on {standard}")
    return share


_TARGETS = (
    *_standard("Decode at batch 1", "decode_bs1_ms", {LARGE: 1.15, SMALL: 2}),
    *_standard("Decode at batch 32", "decode_bs32_ms", {LARGE: 1.1, SMALL: 1.1}),
    *_standard("Decode at batch 128", "decode_bs128_ms", {LARGE: 1.1, SMALL: 1.1}),
    *_standard("256 mixed requests", "offline_tok_s", {LARGE: 1.1, SMALL: 1.2}),
    *_standard("Prefill of 8,192", "prefill_8192_ms", {LARGE: 1.15}),
    *_standard("Prefill of 1,024", "prefill_1024_ms", {LARGE: 1.5}),
    *_standard("Prefill of 512", "prefill_512_ms", {LARGE: 1.5}),
    *_standard("Prefill of 128", "prefill_128_ms", {LARGE: 1.5}),
    _Target("FP8 weights and cache: speed over our bf16's", ">=", 1.4, _fp8),
    _Target("DeepSeek's MLA: speed over FlashInfer's", ">=", 1, _mla),
    _Target("Block-scaled GEMMs: speed over cuBLAS's in bf16", ">=", 1.3, _block_gemms),
    _Target(
        "DeepSeek's decode step: speed over its floor",
        ">=",
        0.7,
        lambda f: _worst(f.of("deepseek-step")["step"], "share_of_floor"),
    ),
    _Target("GPU idle between decode steps at batch 256: share", "<", 0.03, _idle_share),
    _Target("cuda_ipc on a fragmented pool: speed over a copy's", ">=", 0.7, _cuda_ipc),
    _Target(
        "Time to first token that a hand-off adds: share", "<", 0.1, lambda f: f.of("handoff")["handoff"]["added_share"]
    ),
    _Target("The selftest: seconds", "<", 300, lambda f: f.of("selftest")["seconds"]),
    _Target("Start with warm caches: time over the peer's", "<=", 0.5, _warm_start),
    _Target("Start with cold caches: seconds", "<", 60, partial(_start_s, "cold")),
)


def judge(results: Json) -> list[Json]:
    return [_row(target, _Figures(results)) for target in _TARGETS]


def _row(target: _Target, figures: _Figures) -> Json:
    row = {"work": target.work, "target": f"{target.relation} {target.goal:g}", **_judge(target, figures)}
    return row | {"attention": " over ".join(figures.backends) or None}


def _judge(target: _Target, figures: _Figures) -> Json:
    try:
        value = target.read(figures)
    except _Unmeasured as reason:
        return {"measured": None, "verdict": "unmeasured", "why": str(reason)}
    if figures.results["tiny"]:
        return {"measured": value, "verdict": "unmeasured", "why": "tiny shapes"}
    if value <= 0 and target.relation == ">=":  # a step's time is a difference of two, which noise can turn negative
        return {"measured": value, "verdict": "unmeasured", "why": "disturbed"}
    return {
        "measured": value,
        "verdict": "met" if _RELATIONS[target.relation](value, target.goal) else "missed",
        "why": None,
    }


def print_targets(results: Json) -> None:
    print_table(f"Targets, on {'tiny shapes' if results['tiny'] else results['host']['gpu']}", results["targets"])
