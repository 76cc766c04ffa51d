"""The summary of a chaos run: its figures, and the targets that it missed."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict

from benchmark.chaos.faults import LOSSES
from benchmark.chaos.record import RunRecord
from benchmark.chaos.reference import ReplayDiff
from benchmark.chaos.waits import Wait, sort_waits
from benchmark.common.output import Json, print_table

STALL_LIMIT_MS = 250
_GROWTH_LIMIT_MIB = 16
_SETTLED_S = 60  # a shorter life is all warm-up, and says nothing about growth
_EVIDENCE = {
    "resumes": ("decode", LOSSES),
    "fallbacks": ("prefill", LOSSES),
    "migrations": ("decode", ("drain", "switch")),
    "role_changes": ("decode", ("switch",)),
}
_LIMITS = {
    "failed_requests": 0,
    "wrong_tokens": 0,
    "blocks_held": 0,
    "requests_held": 0,
    "worst_stall_ms": STALL_LIMIT_MS,
    "worst_memory_growth_mib": _GROWTH_LIMIT_MIB,
}


def summarize(record: RunRecord, diffs: Sequence[ReplayDiff]) -> Json:
    memory = [
        asdict(info) | {"growth_mib": _growth_mib(samples), "s_and_mib": [[round(s), round(m, 1)] for s, m in samples]}
        for info, samples in record.memory.items()
    ]
    growths_mib = [info["growth_mib"] for info in memory if info["growth_mib"] is not None]
    figures = _counts(record, diffs) | _latencies(record)
    figures["worst_memory_growth_mib"] = max(growths_mib, default=None)
    misses = [name for name, limit in _LIMITS.items() if (figures[name] or 0) > limit]
    # Faults that hit nothing would prove nothing.
    for name, (role, kinds) in _EVIDENCE.items():
        misses += [name] * (not figures[name] and any(f.role == role and f.kind in kinds for f in record.faults))
    misses += ["versions"] * (figures["versions"] < 2)
    return {
        "figures": figures,
        "misses": misses,
        "errors": [{"sent_s": stream.sent_s, "error": stream.error} for stream in record.streams if stream.error],
        "faults": list(map(asdict, record.faults)),
        "memory": memory,
    }


def print_summary(summary: Json) -> None:
    rows = [{"figure": name, "value": value, "limit": _LIMITS.get(name)} for name, value in summary["figures"].items()]
    print_table("Chaos run", rows)
    for failure in summary["errors"][:10]:
        print(f"The request sent at {failure['sent_s']:.1f} s failed: {failure['error']}")
    print(f"Missed: {', '.join(summary['misses'])}" if summary["misses"] else "Every target is met.")


def _counts(record: RunRecord, diffs: Sequence[ReplayDiff]) -> Json:
    return {
        "duration_s": record.duration_s,
        "requests": len(record.streams),
        "handed_off_requests": sum(stream.was_handed_off for stream in record.streams),
        "tokens": sum(len(stream.tokens) for stream in record.streams),
        "faults": len(record.faults),
        "handoffs_hit": sum(fault.handoffs_hit for fault in record.faults),
        "streams_hit": sum(fault.streams_hit for fault in record.faults),
        **record.counts,
        "versions": len({stream.version for stream in record.streams if stream.version}),
        "failed_requests": sum(stream.error is not None for stream in record.streams),
        "wrong_tokens": sum(diff.wrong_tokens for diff in diffs),
        "near_ties": sum(diff.near_ties for diff in diffs),
        "worst_logprob_error": max((diff.logprob_error for diff in diffs), default=None),
        "blocks_held": record.held["blocks"],
        "requests_held": record.held["requests"],
    }


def _latencies(record: RunRecord) -> Json:
    waits = sort_waits(record)
    step_ms = _median_ms(waits.healthy)
    calm = [wait for wait in waits.healthy if _is_calm(record, wait)]
    return {
        "usual_step_ms": step_ms,
        "worst_stall_ms": _worst_ms(waits.healthy, beyond_ms=step_ms or 0),
        "worst_stall_between_faults_ms": _worst_ms(calm, beyond_ms=step_ms or 0),  # the host's own noise
        "median_victim_gap_ms": _median_ms(waits.victim),
        "worst_victim_gap_ms": _worst_ms(waits.victim),
        "median_first_token_ms": _median_ms(waits.first_token),
        "worst_first_token_ms": _worst_ms(waits.first_token),
    }


def _is_calm(record: RunRecord, wait: Wait) -> bool:
    ended_s = wait.began_s + wait.length_ms / 1e3
    return all(ended_s < fault.at_s or wait.began_s > fault.recovered_s for fault in record.faults)


def _median_ms(waits: Sequence[Wait]) -> float | None:
    return statistics.median(wait.length_ms for wait in waits) if waits else None


def _worst_ms(waits: Sequence[Wait], beyond_ms: float = 0) -> float | None:
    return max((wait.length_ms - beyond_ms for wait in waits), default=None)


def _growth_mib(samples: Sequence[tuple[float, float]]) -> float | None:
    """Memory growth from the second quarter of a process's life to the last. The first quarter is its warm-up."""
    if samples[-1][0] - samples[0][0] < _SETTLED_S:
        return None
    sizes_mib, quarter = [size_mib for _, size_mib in samples], len(samples) // 4
    return statistics.median(sizes_mib[-quarter:]) - statistics.median(sizes_mib[quarter : 2 * quarter])
