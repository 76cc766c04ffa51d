"""The budget for the counts that do not depend on the host, and their targets. Lower a budget when its count falls."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmark.common.output import Json


class _Count(NamedTuple):
    """A count, and how to read its values from the record of a step."""

    name: str
    read: Callable[[Json], list[int]]
    relation: str = "<="


def _sms(kernels: str) -> _Count:
    def read(record: Json) -> list[int]:
        return [each["sms"] for each in record["kernels"] if re.search(kernels, each["kernel"])]

    return _Count(f"SMs in use by {kernels}", read, ">=")


_OF_A_LAYER = _Count("Launches of a layer", lambda r: [layer["launches"] for layer in r["layers"].values()])
_BY_HOST = _Count("Launches of a layer by the host", lambda r: [layer["by_host"] for layer in r["layers"].values()])
_OF_A_STEP_BY_HOST = _Count("Launches of a step by the host", lambda r: [r["by_host"]])
_GROWING = _Count("Launches of a layer that grow with DeepEP's buffer", lambda r: [len(r["grows_with_buffer"])])
_KEYS = _Count("Keys that a token attends to", lambda r: [r["attended_keys"]])
_PACKED_READS = _Count("Reads of a 4-bit weight", lambda r: [r["packed_reads"]])
SPILLS = _Count(
    "Bytes of spills in a hot loop", lambda r: [k["hot_loop_spill_bytes"] for k in r["kernels"] if "warps" in k]
)

# The count, patterns for its shapes and steps, its budget, and its target. The worst value decides.
_BUDGET = (
    (_BY_HOST, "llama.*|qwen3-0.6b", "prompt.*", 2, 4),
    (_BY_HOST, "deepseek-tp8", "prompt.*", 3, 4),
    (_BY_HOST, "qwen3-next-tp4", "prompt.*", 5, None),
    (_BY_HOST, "deepseek-dp8", "prompt-(512|1024|1500)", 28, None),
    (_BY_HOST, "deepseek-deepep", "prompt-(512|1024|1500)", 22, None),
    (_BY_HOST, "deepseek-dp8|deepseek-deepep", "prompt-8192", 40, None),  # all layers leave no memory for its graph
    (_OF_A_STEP_BY_HOST, ".*", "decode.*|long-stream", 8, None),
    (_OF_A_LAYER, "llama-3.1-8b|qwen3-0.6b", "decode-32", 10, None),
    (_OF_A_LAYER, "llama-3.1-8b-fp8", "decode-32", 11, None),
    (_OF_A_LAYER, "qwen3-next-tp4", "decode-32", 17, 17),
    (_OF_A_LAYER, "deepseek-tp8", "decode-32", 22, 24),
    (_OF_A_LAYER, "deepseek-dp8", "decode-32", 38, None),
    (_OF_A_LAYER, "deepseek-deepep", "decode-32", 26, 26),  # a combine sends, and later receives
    (_KEYS, "glm-5.2-nvfp4-tp8", ".*", 2048, 2048),
    (_KEYS, "deepseek-v4-flash-tp4", ".*", 128 + 512, 128 + 512),  # its window and its top-k
    (_PACKED_READS, ".*-nvfp4.*|deepseek-v4.*", "decode-(1|32)|long-stream", 1, 1),
    (_GROWING, "deepseek-deepep", "decode.*", 0, 0),
    (_sms("scan_chunks"), "qwen3-next-tp4", "prompt-8192", 128, 101),
    (_sms("_attend_split"), "qwen3-next-tp4", "long-stream", 132, 101),
    (SPILLS, ".*", ".*", 0, 0),
)


def judge(records: Sequence[Json]) -> list[Json]:
    """A row for each line of the budget. Where these records have no value for a count, both verdicts are None."""
    rows = []
    for count, shapes, steps, budget, target in _BUDGET:
        chosen = (each for each in records if re.fullmatch(shapes, each["shape"]) and re.fullmatch(steps, each["step"]))
        worst, holds = (max, operator.le) if count.relation == "<=" else (min, operator.ge)
        value = worst((value for record in chosen for value in count.read(record)), default=None)
        row: Json = {"count": count.name, "shapes": shapes, "steps": steps, "value": value}
        for column, verdict, limit in (("budget", "in_budget", budget), ("target", "meets_target", target)):
            row[column] = None if limit is None else f"{count.relation} {limit}"
            row[verdict] = None if limit is None or value is None else holds(value, limit)
        rows.append(row)
    return rows
