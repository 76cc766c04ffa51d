"""Output of results, as printed tables and as JSON files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MIB = 2**20


def print_table(title: str, rows: Sequence[Json]) -> None:
    """The keys of the first row are the columns."""
    lines = [list(rows[0]), *([_cell(row[column]) for column in rows[0]] for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    print(f"\n{title}")
    for name, *cells in lines:
        print(name.ljust(first), *map(str.rjust, cells, others), sep="  ", flush=True)


def write_json(path: Path, results: Json) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
