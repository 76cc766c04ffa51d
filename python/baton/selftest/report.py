"""The selftest's report, and its table."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace


class Status(StrEnum):
    """The result of one check."""

    PASS = "pass"
    FAIL = "FAIL"
    ABSENT = "absent"  # it is not installed, or not for this device


class Hardware(Struct, frozen=True):
    """A device's measured peak bandwidth and throughput."""

    device: str
    is_gpu: bool
    bytes_per_s: float  # read and written together
    operations_per_s: float


class Speed(Struct, frozen=True):
    """The time that one call took, and the work that it had to do."""

    seconds: float
    size_bytes: int  # the least that it must read and write
    operations: int = 0

    def floor_s(self, hardware: Hardware) -> float:
        return max(self.size_bytes / hardware.bytes_per_s, self.operations / hardware.operations_per_s)


class Row(Struct, frozen=True):
    """One check of one implementation: a line of the table."""

    check: str
    implementation: str
    status: Status
    note: str = ""
    speed: Speed | None = None
    error: float | None = None  # the largest against the reference, as a share of its tolerance


class SelftestReport(Struct):
    """The whole result of a selftest, as `--json` writes it."""

    versions: dict[str, str]
    models: list[str]
    hardware: Hardware | None = None
    rows: list[Row] = []
    seconds: float = 0
    passed: bool = False


def merged(rows: Iterable[Row], hardware: Hardware | None) -> list[Row]:
    """One row for what several models have checked: a failure if any, and the speed of the largest call."""
    alike: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        alike.setdefault((row.check, row.implementation), []).append(row)
    return [_merge(group, hardware) for group in alike.values()]


def _merge(rows: Sequence[Row], hardware: Hardware | None) -> Row:
    if failure := next((row for row in rows if row.status is Status.FAIL), None):
        return failure
    speeds = [row.speed for row in rows if row.speed]
    speed = max(speeds, key=lambda speed: speed.floor_s(hardware), default=None) if hardware else None
    return replace(rows[0], speed=speed, error=max((row.error for row in rows if row.error is not None), default=None))


def table(report: SelftestReport) -> str:
    lines = [("Check", "With", "Result", "Speed", "Limit", "Share", "")]
    lines += [(r.check, r.implementation, r.status, *_speed(r.speed, report.hardware), r.note) for r in report.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = str.ljust, str.ljust, str.ljust, str.rjust, str.rjust, str.rjust, str.ljust
    cells = (zip(aligns, line, widths, strict=True) for line in lines)
    return "\n".join("  ".join(align(cell, width) for align, cell, width in line).rstrip() for line in cells)


def _speed(speed: Speed | None, hardware: Hardware | None) -> tuple[str, str, str]:
    """The speed, limit and share cells of a row, in the unit of whichever bounds the call: memory or arithmetic."""
    if speed is None or hardware is None:
        return "", "", ""
    share = speed.floor_s(hardware) / speed.seconds
    if speed.operations / hardware.operations_per_s > speed.size_bytes / hardware.bytes_per_s:
        scale, unit = (1e12, "TFLOP/s") if hardware.is_gpu else (1e9, "GFLOP/s")
        limit = hardware.operations_per_s / scale
    else:
        limit, unit = hardware.bytes_per_s / 1e9, "GB/s"
    return f"{_rounded(share * limit)} {unit}", _rounded(limit), f"{share:.0%}"


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
