"""The main loop of the dense and the grouped GEMMs, for operands that are each plain or FP8, and for 4-bit weights."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import kernel_view, to_fp16, widen
from baton_kernel.launch import jit, register_cap
from baton_kernel.limits import limits_of
from baton_kernel.pdl import PREFETCH_BYTES, prefetch
from baton_kernel.quantized import Quantized
from baton_kernel.quantized_tile import load_quantized
from baton_kernel.tile import Tile

# An H100's wgmma takes rows in 64s and columns in 8s, so a tile with fewer tokens puts the weights on the left.
_WGMMA_ROWS = tl.constexpr(64)
_PREFETCHES = tl.constexpr(1024)


def few_tokens_tile(depth: int, rows: int = 64, stages: int = 6) -> Tile:
    """A tile for a memory-bound GEMM: narrow, so that every SM has programs, and with many loads in flight."""
    return Tile(16, rows, depth, 4, stages)


def many_tokens_tile(depth: int, weight: Tensor | Fp8 | Quantized) -> Tile:
    """A tile for a compute-bound GEMM.

    With these registers an H100's SM holds three, so the tensor cores work for one while another applies its scales.
    Without wgmma, the operands pass through registers too, and would spill. So would the many scales of weights that
    have one for each channel, or act-order.
    """
    has_many_scales = weight.block[0] == 1 if isinstance(weight, Fp8) else getattr(weight, "groups", None) is not None
    is_capped = limits_of(values_of(weight).device).target == "sm_90" and not has_many_scales
    return Tile(64, 128, depth, 4, 3, registers=168 if is_capped else None)


def tile_options(tile: Tile, device: torch.device) -> dict[str, int | None]:
    shape = {"BLOCK_TOKENS": tile.tokens, "BLOCK_ROWS": tile.rows, "BLOCK_DEPTH": tile.depth}
    return {**shape, "STAGES": tile.stages, "num_warps": tile.warps, **register_cap(device, tile.registers)}


def values_of(operand: Tensor | Fp8 | Quantized) -> Tensor:
    """An operand's values without its scales, as a kernel takes them."""
    return operand if isinstance(operand, Tensor) else kernel_view(operand.values)


@jit()
def gemm_tile(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    x_scale_step: tl.tensor,
    w: tl.tensor,
    w_stride: tl.tensor,
    w_scales: tl.tensor | None,
    w_scale_stride: tl.tensor,
    first_output: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    X_GROUP: tl.constexpr,
    W_BLOCK: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    w_zeros: tl.tensor | None = None,
    w_factors: tl.tensor | None = None,
    w_groups: tl.tensor | None = None,
    CODE: tl.constexpr = None,
    GROUP: tl.constexpr = None,
) -> tl.tensor:
    """Returns fp32 [tokens, BLOCK_ROWS]: the part of x @ w.T that lies in steps [start, stop) of BLOCK_DEPTH.

    `x` and `x_scales` point to each token's row. Where a tile has tokens to spare, they repeat a row, so that no load
    needs a mask. The blocks of a quantized `x` are (1, X_GROUP), and those of `w` are (W_BLOCK, BLOCK_DEPTH). A GATED
    `w` has 2 * OUTPUTS rows, and the result's columns alternate between its halves, which leaves an output's gate and
    up in one thread. Columns past OUTPUTS hold junk. With a CODE, `w` is `Quantized`, and `x` is plain.
    """
    tokens: tl.constexpr = x.shape[0]
    flipped: tl.constexpr = tokens < _WGMMA_ROWS
    is_fp8: tl.constexpr = w_scales is not None and CODE is None
    halves: tl.constexpr = 2 if GATED else 1
    row = tile_rows(first_output, OUTPUTS, halves, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_DEPTH)[None, :]
    wide_row = row.to(tl.int64)[:, None]
    x_tile, w_tile = x[:, None] + column, w + wide_row * w_stride + column

    total = tl.zeros((BLOCK_ROWS, tokens) if flipped else (tokens, BLOCK_ROWS), tl.float32)
    # Stages that are named here prefetch the scales too.
    for step in tl.range(start, stop, num_stages=STAGES):
        offset = step * BLOCK_DEPTH
        inside = column < DEPTH - offset
        xs = tl.load(x_tile + offset) if DEPTH % BLOCK_DEPTH == 0 else tl.load(x_tile + offset, inside, other=0.0)
        if CODE is not None:
            zeros = None if w_zeros is None else w_zeros + wide_row * w_scale_stride
            ws = load_quantized(
                w + wide_row * (DEPTH // 2), w_scales + wide_row * w_scale_stride, zeros, w_groups, offset,
                DEPTH, CODE, GROUP, BLOCK_DEPTH,
            ).to(xs.dtype)  # fmt: skip
        else:
            ws = tl.load(w_tile + offset) if DEPTH % BLOCK_DEPTH == 0 else tl.load(w_tile + offset, inside, other=0.0)
        if x_scales is None:
            ws = widen(ws).to(xs.dtype) if is_fp8 else ws
        else:
            token_scales = tl.load(x_scales + offset // X_GROUP * x_scale_step)[:, None]
            if w_scales is None:
                xs = (widen(xs) * token_scales).to(ws.dtype)
            elif xs.dtype == tl.uint8 or ws.dtype == tl.uint8:
                xs, ws = to_fp16(xs), to_fp16(ws)
        left, right = (ws, xs) if flipped else (xs, ws)

        if not is_fp8:
            total = tl.dot(left, right.T, total, input_precision="ieee")
        else:
            scales = _row_scales(
                w_scales + step, w_scale_stride, row, first_output, OUTPUTS, W_BLOCK, halves,
                SHARED=not flipped and W_BLOCK % (BLOCK_ROWS // halves) == 0,
            )[None, :]  # fmt: skip
            if x_scales is not None:
                scales = scales * token_scales
            total += tl.dot(left, right.T, input_precision="ieee") * (scales.T if flipped else scales)
    result = total.T if flipped else total
    if w_factors is not None:
        result *= tl.load(w_factors + row)[None, :]
    return result


@jit()
def tile_rows(first_output: tl.tensor, OUTPUTS: tl.constexpr, HALVES: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """The rows of the weights in a tile, from each half in turn. Past the last output they repeat it."""
    place = tl.arange(0, ROWS)
    return tl.minimum(first_output + place // HALVES, OUTPUTS - 1) + place % HALVES * OUTPUTS


@jit()
def prefetch_rows(w: tl.tensor, w_stride: tl.tensor, row: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr) -> None:
    """Prefetches a tile's first columns from `first` on, which a program can do while it waits for its input."""
    apart: tl.constexpr = PREFETCH_BYTES * 8 // w.dtype.element_ty.primitive_bitwidth
    column = tl.minimum(first + tl.arange(0, _PREFETCHES // row.shape[0]) * apart, DEPTH - 1)
    prefetch(w + row.to(tl.int64)[:, None] * w_stride + column[None, :])


@jit()
def _row_scales(
    scales: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    first_output: tl.tensor,
    OUTPUTS: tl.constexpr,
    W_BLOCK: tl.constexpr,
    HALVES: tl.constexpr,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """Where the tile's outputs lie in one block, a thread needs a scale for each half and not for each column."""
    if SHARED:
        first = tl.load(scales + first_output // W_BLOCK * stride)
        second = tl.load(scales + (first_output + (HALVES - 1) * OUTPUTS) // W_BLOCK * stride)
        found = tl.where(tl.arange(0, row.shape[0]) % HALVES == 0, first, second)
    else:
        found = tl.load(scales + row // W_BLOCK * stride)
    return found
