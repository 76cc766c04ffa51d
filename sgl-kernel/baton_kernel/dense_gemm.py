"""The dense GEMM for quantized weights, in Triton.

One with too few tiles to fill the GPU is split along its depth (split-K), and the program that finishes a tile last
adds its parts, in a fixed order.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.fitting import fitted
from baton_kernel.fp8 import Fp8
from baton_kernel.launch import cdiv, jit, sm_count
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.quantized import Quantized
from baton_kernel.quantized_tile import quantized_arguments, scales_of
from baton_kernel.tile import Tile
from baton_kernel.tile_gemm import gemm_tile, prefetch_rows, tile_options, tile_rows, values_of

_PROGRAMS_PER_SM = 2
_MAX_SPLITS = 8
_MAX_SPLIT_TILES = 512
# This many tiles of tokens take the same weights at the same time, and so find them in the L2 cache.
_BAND_TILES = tl.constexpr(16)


def dense_gemm(
    x: Tensor | Fp8, weight: Fp8 | Quantized, bias: Tensor | None, out: Tensor, tile: Tile, min_split_steps: int = 4
) -> Tensor:
    """Fills and returns `out`. For an FP8 weight, the tile is as deep as a block is wide."""
    (tokens, outputs), depth = out.shape, weight.shape[1]
    if tokens == 0:
        return out
    tiles = cdiv(tokens, tile.tokens) * cdiv(outputs, tile.rows)
    wanted_splits = min(_PROGRAMS_PER_SM * sm_count(out.device), _MAX_SPLIT_TILES) // tiles
    splits = max(1, min(wanted_splits, depth // (tile.depth * min_split_steps), _MAX_SPLITS))
    _dense_gemm[(tiles, splits)](
        values_of(x),
        x.scales if isinstance(x, Fp8) else None,
        values_of(weight),
        scales_of(weight),
        bias,
        out,
        out.new_empty((splits if splits > 1 else 0, tokens, outputs), dtype=torch.float32),
        _finished_splits(out.device),
        tokens,
        values_of(x).stride(0),
        weight.values.stride(0),
        weight.scales.stride(0),
        OUTPUTS=outputs,
        DEPTH=depth,
        W_BLOCK=weight.block[0] if isinstance(weight, Fp8) else None,
        **quantized_arguments(weight),
        **tile_options(tile, out.device),
        **pdl_options(),
    )
    return out


@cache
def _finished_splits(device: torch.device) -> Tensor:
    """A counter for each tile. Every launch leaves them at zero, and all GEMMs run on one stream at a time."""
    return torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device=device)


@fitted({"STAGES": 4}, {"STAGES": 2}, {"STAGES": 1})
@jit("w_scales", "tokens", "w_scale_stride")
def _dense_gemm(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    parts: tl.tensor,
    finished: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    w_stride: tl.tensor,
    w_scale_stride: tl.tensor,
    w_zeros: tl.tensor | None,
    w_factors: tl.tensor | None,
    w_groups: tl.tensor | None,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    W_BLOCK: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    steps: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    tiles_across: tl.constexpr = (OUTPUTS + BLOCK_ROWS - 1) // BLOCK_ROWS
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    down, across = tl.swizzle2d(
        tile // tiles_across, tile % tiles_across, tl.cdiv(tokens, BLOCK_TOKENS), tiles_across, _BAND_TILES
    )
    start, stop = split * steps // splits, (split + 1) * steps // splits
    if PDL and CODE is None and BLOCK_TOKENS < 64:
        prefetch_rows(w, w_stride, tile_rows(across * BLOCK_ROWS, OUTPUTS, 1, BLOCK_ROWS), start * BLOCK_DEPTH, DEPTH)

    await_inputs(PDL)
    token = down.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    source = tl.minimum(token, tokens - 1)
    total = gemm_tile(
        x + source * x_stride, None if x_scales is None else x_scales + source, tokens, w, w_stride, w_scales,
        w_scale_stride, across * BLOCK_ROWS, start, stop,
        OUTPUTS, DEPTH, BLOCK_DEPTH, W_BLOCK, False, BLOCK_ROWS, BLOCK_DEPTH, STAGES,
        w_zeros, w_factors, w_groups, CODE, GROUP,
    )  # fmt: skip

    output = (across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[None, :]
    places, inside = token[:, None] * OUTPUTS + output, (token < tokens)[:, None] & (output < OUTPUTS)
    if splits == 1:
        _store(total, bias, output, out + places, inside, OUTPUTS)
    else:
        tl.store(parts + split * tokens * OUTPUTS + places, total, inside)
        tl.debug_barrier()  # one thread counts, so the stores of all must come before it
        if tl.atomic_add(finished + tile, 1, sem="acq_rel") == splits - 1:
            tl.store(finished + tile, 0)
            summed = tl.zeros(total.shape, tl.float32)
            at_once: tl.constexpr = 4 if BLOCK_TOKENS < 64 else 1  # as the registers allow
            for first in range(0, splits, at_once):
                for part in tl.static_range(at_once):
                    found = parts + (first + part) * tokens * OUTPUTS + places
                    summed += tl.load(found, inside & (first + part < splits), other=0.0, cache_modifier=".cg")
            _store(summed, bias, output, out + places, inside, OUTPUTS)


@jit()
def _store(
    total: tl.tensor,
    bias: tl.tensor | None,
    output: tl.tensor,
    places: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS).to(tl.float32)
    tl.store(places, total.to(places.dtype.element_ty), inside)
