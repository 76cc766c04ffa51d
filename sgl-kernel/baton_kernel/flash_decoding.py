"""Flash-decoding (split-KV): a sequence is cut into splits that run side by side, and a second kernel merges them."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

_MERGE_TILE_ELEMENTS = 8192
_MERGE_SLICES = 8


class Partials(NamedTuple):
    """The attention results of each split, before they are merged."""

    results: Tensor  # [splits, heads, dim]
    log_totals: Tensor  # [splits, heads]: the base-2 logarithm of each softmax's denominator
    runs: Tensor  # [batch, 2]: each sequence's first split, and how many it has


def empty_partials(out: Tensor, splits: int) -> Partials:
    """Allocates the partial results of `splits` splits, counted over all sequences."""
    batch, heads, dim = out.shape
    return Partials(
        out.new_empty((splits, heads, dim), dtype=torch.float32),
        out.new_empty((splits, heads), dtype=torch.float32),
        out.new_empty((batch, 2), dtype=torch.int32),
    )


def merge_splits(partials: Partials, out: Tensor) -> None:
    """Merges each head's splits. Where they are many, several programs each take a slice of the head."""
    batch, heads, dim = out.shape
    block_dim = max(_MERGE_SLICES, next_power_of_2(dim))
    block_splits = min(32, _MERGE_TILE_ELEMENTS // block_dim)
    slices = _MERGE_SLICES if len(partials.results) > batch * block_splits else 1
    _merge_splits[(heads, batch, slices)](
        *partials, out, dim, block_dim, block_splits, _MERGE_SLICES,
        num_warps=2 if block_dim <= 128 else 4, **pdl_options(),
    )  # fmt: skip


@jit()
def split_length(keys: tl.tensor, splits: tl.tensor, BLOCK_KEYS: tl.constexpr) -> tl.tensor:
    """The keys in each split. They are whole tiles, so a short sequence leaves its last splits unused."""
    return tl.maximum(tl.cdiv(keys, splits * BLOCK_KEYS), 1) * BLOCK_KEYS


@jit()
def record_run(runs: tl.tensor, sequence: tl.tensor, first: tl.tensor, used: tl.tensor) -> None:
    tl.store(runs + 2 * sequence, first)
    tl.store(runs + 2 * sequence + 1, used)


@jit()
def _merge_splits(
    results: tl.tensor,
    log_totals: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    head, heads, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    first, used = tl.load(runs + 2 * sequence).to(tl.int64), tl.load(runs + 2 * sequence + 1)
    if used <= 1:  # An only split wrote the output itself.
        return

    # Both tiles are in one kernel, so that no batch size compiles another.
    row, target = first * heads + head, out + (sequence * heads + head) * DIM
    if tl.num_programs(2) == 1:
        _merge_slice(results, log_totals, row, used, target, DIM, BLOCK_DIM, BLOCK_SPLITS)
    else:
        _merge_slice(results, log_totals, row, used, target, DIM, BLOCK_DIM // SLICES, BLOCK_SPLITS * SLICES)


@jit()
def _merge_slice(
    results: tl.tensor,
    log_totals: tl.tensor,
    first_row: tl.tensor,
    used: tl.tensor,
    target: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    dim = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    weighted, peak, total = tl.zeros((BLOCK_DIM,), tl.float32), -float("inf"), 0.0
    for tile_start in range(0, used, BLOCK_SPLITS):
        split = tile_start + tl.arange(0, BLOCK_SPLITS)
        row = first_row + split * tl.num_programs(0)
        log_total = tl.load(log_totals + row, split < used, other=-float("inf"))
        result = tl.load(results + row[:, None] * DIM + dim, (split < used)[:, None] & (dim < DIM), other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_total, 0))
        share, decay = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay + tl.sum(result * share[:, None], 0)
        peak, total = new_peak, total * decay + tl.sum(share, 0)
    tl.store(target + dim, (weighted / total).to(target.dtype.element_ty), dim < DIM)
