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

    def options(self) -> dict[str, int | None]:
        shape = {"BLOCK_TOKENS": self.tokens, "BLOCK_ROWS": self.rows, "BLOCK_DEPTH": self.depth}
        return {**shape, "STAGES": self.stages, "num_warps": self.warps, "maxnreg": self.registers}
