"""What a compiled kernel needs of an SM, read from its machine code (SASS)."""

import re
from functools import cache
from typing import Any

from benchmark.common.absent_gpu import read_cubin, resources
from benchmark.common.output import Json


@cache
def describe(kernel: Any) -> Json:
    needs = resources(kernel)
    in_loop = hot_loop_spill_bytes(read_cubin(kernel, "nvdisasm", "-c")) if needs["spilled_bytes"] else 0
    return {
        "warps": kernel.metadata.num_warps,
        **needs,
        "hot_loop_spill_bytes": in_loop,
        "shared_bytes": kernel.metadata.shared,
    }


def hot_loop_spill_bytes(sass: str) -> int:
    """The most bytes that one turn of a hot loop loads from a thread's stack, or stores there.

    The hot loops are the innermost of those that use the tensor cores, or of all if none does.
    """
    code: list[str] = []
    labels: dict[str, int] = {}
    loops: list[range] = []
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(.*?);", sass, re.MULTILINE):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        if (branch := re.search(r"\bBRA\b.*(\.L_x_\d+)", instruction)) and branch[1] in labels:
            loops.append(range(labels[branch[1]], len(code)))
    loops = [loop for loop in loops if any("MMA" in code[place] for place in loop)] or loops
    hot = [loop for loop in loops if not any(o != loop and o.start in loop and o.stop <= loop.stop for o in loops)]
    return max((sum(_stack_bytes(code[place]) for place in loop) for loop in hot), default=0)


def _stack_bytes(instruction: str) -> int:
    if not (access := re.search(r"\b(?:LDL|STL)\b\S*", instruction)):
        return 0
    bits = re.search(r"\d+", access[0])
    return int(bits[0]) // 8 if bits else 4
