"""The causal conv1d for decode and draft verification, in torch."""

from torch import Tensor

from baton_kernel.causal_conv.reference import convolve_sequences
from baton_kernel.runs import find_runs


def causal_conv_runs(
    x: Tensor, weight: Tensor, pool: Tensor, table: Tensor, offsets: Tensor, rows: Tensor, longest: int, keeps_all: bool
) -> Tensor:
    """`causal_conv` for short sequences, given as `baton_kernel.runs` describes."""
    run_rows, starts = find_runs(rows)
    kept_ends = starts[1:] if keeps_all else starts[:-1] + 1
    return convolve_sequences(x, weight, pool, table, offsets, run_rows, starts, kept_ends)
