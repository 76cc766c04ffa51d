"""The work that grows with DeepEP's buffer, found by comparing one step under two sizes of it."""

import ast
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

from benchmark.census.recorder import Launch
from benchmark.census.traffic import size_bytes

_RANGES = {"range", "tl.range", "tl.static_range", "tl.arange"}


def growing(launches: Sequence[Launch], with_larger_buffer: Sequence[Launch]) -> list[Launch]:
    """The launches that have no equal under the larger buffer. DeepEP's own are left out."""
    equals, found = Counter(map(_work, with_larger_buffer)), []
    for launch in launches:
        equals[work := _work(launch)] -= 1
        if equals[work] < 0 and launch.kind != "collective":
            found.append(launch)
    return found


def _work(launch: Launch) -> Hashable:
    """An operator's work shows in its operands. A kernel may skip most of those, so its grid and loops decide."""
    if launch.kind != "triton":
        return launch.layer, launch.name, *map(size_bytes, launch.operands)
    bounds = (launch.arguments.get(name) for name in _names_in_ranges(launch.function))
    return launch.layer, launch.name, launch.grid, *(bound for bound in bounds if isinstance(bound, int))


@cache
def _names_in_ranges(function: Any) -> list[str]:
    calls = (node for node in ast.walk(function.parse()) if isinstance(node, ast.Call))
    ranges = (call for call in calls if ast.unparse(call.func) in _RANGES)
    return [node.id for call in ranges for node in ast.walk(call) if isinstance(node, ast.Name)]
