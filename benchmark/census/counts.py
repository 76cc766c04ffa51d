"""The census of one shape: it runs the steps, and sums up their launches."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from unittest.mock import patch

from baton.parallel.moe.deepep import CAP_VARIABLE
from benchmark.census.doubles import H100
from benchmark.census.growth import growing
from benchmark.census.machine_code import describe
from benchmark.census.rank import MetaRank
from benchmark.census.recorder import Launch, Recorder
from benchmark.census.shapes import SHAPES, STEPS
from benchmark.census.traffic import Traffic, attended_keys, size_bytes
from benchmark.common.output import Json

# The tokens of a rank for which DeepEP's buffer has room: the default for these flags, and another to compare with.
_CAP, _LARGER_CAP = 256, 384


@dataclass(frozen=True)
class Census:
    """Takes the census of some steps, on models that are cut to their first `layers` if that is set."""

    recorder: Recorder
    steps: Sequence[str]
    layers: int | None
    traces: bool

    def of(self, shape: str) -> list[Json]:
        """Returns a record for each step."""
        rank = self._rank(shape, _CAP)
        traffic, records = Traffic(rank), []
        larger = self._rank(shape, _LARGER_CAP) if SHAPES[shape].has_deepep else None
        for name in self.steps:
            launches, host_s = rank.run(step := STEPS[name])
            record = {"shape": shape, "step": name, **_launches(launches, rank.layer_kinds), "host_s": host_s}
            record["moved_bytes"] = traffic.moved_bytes(step, launches)
            record["floor_bytes"] = traffic.floor_bytes(step, launches)
            record["attended_keys"] = attended_keys(step, launches)
            record["packed_reads"] = traffic.packed_reads(launches)
            record["kernels"] = _kernels(launches)
            if larger is not None and step.requests * step.new_tokens <= _CAP:
                record["grows_with_buffer"] = list(map(_line, _of_worst_layer(growing(launches, larger.run(step)[0]))))
            if self.traces:
                record["trace"] = list(map(_line, launches))
            records.append(record)
        return records

    def _rank(self, shape: str, cap: int) -> MetaRank:
        with patch.dict(os.environ, {CAP_VARIABLE: str(cap)}):
            return MetaRank(self.recorder, SHAPES[shape], self.layers)


def _launches(launches: Sequence[Launch], layer_kinds: dict[int, str]) -> Json:
    """The launches of the step, and of the worst layer of each kind. The host's include its replays of graphs."""
    on_device = Counter(launch.layer for launch in launches if launch.kind != "graph")
    by_host = Counter(launch.layer for launch in launches if not launch.is_in_graph)
    layers = {
        kind: {
            column: max(counts[number] for number in layer_kinds if layer_kinds[number] == kind)
            for column, counts in (("launches", on_device), ("by_host", by_host))
        }
        for kind in layer_kinds.values()
    }
    return {"launches": on_device.total(), "by_host": by_host.total(), "layers": layers}


def _kernels(launches: Iterable[Launch]) -> list[Json]:
    """A record for each Triton kernel and grid."""
    counts = Counter((each.name, each.grid, each.compiled) for each in launches if each.kind == "triton")
    return [
        {"kernel": name, "launches": count, "grid": grid, "sms": min(math.prod(grid), H100.sm_count)}
        | ({} if compiled is None else describe(compiled))
        for (name, grid, compiled), count in counts.items()
    ]


def _of_worst_layer(launches: Sequence[Launch]) -> list[Launch]:
    counts = Counter(launch.layer for launch in launches)
    return [launch for launch in launches if launch.layer == max(counts, key=counts.__getitem__)]


def _line(launch: Launch) -> Json:
    """`size` is a kernel's grid, or else the shape of the result."""
    result = launch.operands[0] if launch.operands and launch.kind != "triton" else None
    return {
        "launch": launch.name,
        "kind": launch.kind,
        "layer": launch.layer,
        "by": "graph" if launch.is_in_graph else "host",
        "size": "x".join(map(str, launch.grid if result is None else result.shape)),
        "result_bytes": None if result is None else size_bytes(result),
    }
