"""Flash-decoding: a sequence is cut into splits that run side by side, and a second kernel merges them."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.launch import jit, next_power_of_2

_MERGE_TILE_ELEMENTS = 4096


def empty_partials(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Room for each split's result, and for the base-2 logarithm of its softmax's denominator."""
    batch, heads, dim = out.shape
    partials = out.new_empty((batch, heads, splits, dim), dtype=torch.float32)
    return partials, out.new_empty((batch, heads, splits), dtype=torch.float32)


def merge_splits(
    partials: Tensor,
    log_totals: Tensor,
    lengths: Tensor,
    out: Tensor,
    window: int | None,
    least_keys: int,
    max_splits: int,
) -> None:
    batch, heads, splits, dim = partials.shape
    block_dim = min(next_power_of_2(dim), _MERGE_TILE_ELEMENTS // max_splits)
    # Launched even with one split, so that any first call compiles both kernels.
    _merge_splits[(heads, batch if splits > 1 else 0, -(-dim // block_dim))](
        partials, log_totals, lengths, out, splits, window, least_keys, max_splits, dim, block_dim, num_warps=2
    )


@jit()
def split_keys(
    length: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr, LEAST_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the keys that the query sees, and those of a split. A short sequence leaves its last splits unused."""
    seen = length if WINDOW is None else tl.minimum(length, WINDOW)
    return seen, tl.maximum(tl.cdiv(seen, splits * LEAST_KEYS), 1) * LEAST_KEYS


@jit("lengths", "splits")
def _merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    WINDOW: tl.constexpr,
    LEAST_KEYS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    sequence = tl.program_id(1).to(tl.int64)
    seen, split_length = split_keys(tl.load(lengths + sequence).to(tl.int32), splits, WINDOW, LEAST_KEYS)
    if seen <= split_length:  # Its only split wrote the output itself.
        return

    out_row = sequence * tl.num_programs(0) + tl.program_id(0)
    split = tl.arange(0, MAX_SPLITS)
    used = split * split_length < seen
    partial_row = out_row * splits + split
    dim = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    log_total = tl.load(log_totals + partial_row, used, other=-float("inf"))
    present = used[:, None] & (dim < DIM)[None, :]
    results = tl.load(partials + partial_row[:, None] * DIM + dim[None, :], present, other=0.0)
    share = tl.exp2(log_total - tl.max(log_total, 0))
    merged = tl.sum(results * share[:, None], 0) / tl.sum(share, 0)
    tl.store(out + out_row * DIM + dim, merged.to(out.dtype.element_ty), dim < DIM)
