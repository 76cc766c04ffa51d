"""The tile configuration of a GEMM kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """The part of a GEMM that one program holds at once (M, N and K), and its launch options."""

    tokens: int
    rows: int  # of the weights
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may use
