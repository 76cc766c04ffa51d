"""How a matrix product is cut up among programs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """The share of a product that a program holds at once."""

    tokens: int
    rows: int  # of the weights
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may use
