"""The block-scaled FP8 GEMM, in Triton.

A few tokens stay as they are, and the weights are widened to meet them. More are quantized, for FP8 tensor cores, on a
device that has them. A GEMM with too few tiles to fill the GPU is split along its depth (split-K), and a second kernel
adds the parts.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.fitting import fitted
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import is_native_fp8
from baton_kernel.launch import cdiv, jit, sm_count
from baton_kernel.quantize_tokens.fused import quantize_tokens
from baton_kernel.tile_gemm import few_tokens_tile, gemm_tile, many_tokens_tile, tile_options, values_of

MAX_UNQUANTIZED_TOKENS = 16
_PROGRAMS_PER_SM = 2
_MIN_SPLIT_STEPS = 4
_MAX_SPLITS = 8
_MERGED_ELEMENTS = 512
# This many tiles of tokens take the same weights at the same time, and so find them in the L2 cache.
_BAND_TILES = tl.constexpr(16)


def fp8_linear(x: Tensor, weight: Fp8, bias: Tensor | None) -> Tensor:
    tokens, (outputs, depth), group = x.shape[0], weight.shape, weight.block[1]
    out = x.new_empty((tokens, outputs))
    if tokens == 0:
        return out
    few = tokens <= MAX_UNQUANTIZED_TOKENS
    tile = few_tokens_tile(group) if few else many_tokens_tile(group, x.device)
    operand = quantize_tokens(x, group) if not few and is_native_fp8(weight.values) else x
    tiles = cdiv(tokens, tile.tokens) * cdiv(outputs, tile.rows)
    wanted_splits = _PROGRAMS_PER_SM * sm_count(x.device) // tiles
    splits = max(1, min(wanted_splits, depth // (group * _MIN_SPLIT_STEPS), _MAX_SPLITS))
    parts = x.new_empty((splits if splits > 1 else 0, tokens, outputs), dtype=torch.float32)
    _fp8_gemm[(tiles, splits)](
        values_of(operand),
        operand.scales if isinstance(operand, Fp8) else None,
        values_of(weight),
        weight.scales,
        bias,
        out,
        parts,
        tokens,
        values_of(operand).stride(0),
        weight.values.stride(0),
        weight.scales.stride(0),
        OUTPUTS=outputs,
        DEPTH=depth,
        W_BLOCK=weight.block[0],
        **tile_options(tile, x.device),
    )
    # Launched even with one split, so that any first call compiles both kernels.
    _add_splits[(tokens if splits > 1 else 0, cdiv(outputs, _MERGED_ELEMENTS))](
        parts, bias, out, splits, OUTPUTS=outputs, MAX_SPLITS=_MAX_SPLITS, BLOCK_OUTPUTS=_MERGED_ELEMENTS
    )
    return out


@fitted({"STAGES": 4}, {"STAGES": 2}, {"STAGES": 1})
@jit("w_scales", "tokens", "w_scale_stride")
def _fp8_gemm(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    w: tl.tensor,
    w_scales: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    w_stride: tl.tensor,
    w_scale_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    W_BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    steps: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    tiles_across: tl.constexpr = (OUTPUTS + BLOCK_ROWS - 1) // BLOCK_ROWS
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    down, across = tl.swizzle2d(
        tile // tiles_across, tile % tiles_across, tl.cdiv(tokens, BLOCK_TOKENS), tiles_across, _BAND_TILES
    )
    token = down.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    token_scales = None if x_scales is None else x_scales + token * steps
    total = gemm_tile(
        x + token * x_stride, token_scales, 1, token < tokens, w, w_stride, w_scales, w_scale_stride,
        across * BLOCK_ROWS, split * steps // splits, (split + 1) * steps // splits,
        OUTPUTS, DEPTH, BLOCK_DEPTH, W_BLOCK, False, BLOCK_ROWS, BLOCK_DEPTH, STAGES,
    )  # fmt: skip

    output = (across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[None, :]
    inside = (token < tokens)[:, None] & (output < OUTPUTS)
    if splits > 1:
        tl.store(parts + (split * tokens + token[:, None]) * OUTPUTS + output, total, inside)
    else:
        if bias is not None:
            total += tl.load(bias + output, output < OUTPUTS).to(tl.float32)
        tl.store(out + token[:, None] * OUTPUTS + output, total.to(out.dtype.element_ty), inside)


@jit("splits")
def _add_splits(
    parts: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
) -> None:
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    inside = output < OUTPUTS
    split = tl.arange(0, MAX_SPLITS)[:, None]
    found = parts + (split * tokens + token) * OUTPUTS + output[None, :]
    total = tl.sum(tl.load(found, (split < splits) & inside[None, :], other=0.0), 0)
    if bias is not None:
        total += tl.load(bias + output, inside).to(tl.float32)
    tl.store(out + token * OUTPUTS + output, total.to(out.dtype.element_ty), inside)
