"""The block-scaled FP8 GEMM, in Triton.

A few tokens stay as they are, and the weights are widened to meet them. More are quantized, for FP8 tensor cores, on a
device that has them. A GEMM with too few tiles to fill the GPU is split along its depth (split-K), and the program that
finishes a tile last adds its parts, in a fixed order.
"""

from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import add_rms_norm, add_rms_norm_into
from baton_kernel.fitting import fitted
from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import is_native_fp8
from baton_kernel.fp8_linear.reference import MAX_UNQUANTIZED_TOKENS
from baton_kernel.gated import activate_and_mul
from baton_kernel.launch import cdiv, jit, sm_count
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.prologue_epilogue import Prologue, RmsNorm
from baton_kernel.quantize_tokens.fused import empty_operand, quantize_into
from baton_kernel.tile_gemm import few_tokens_tile, gemm_tile, many_tokens_tile, tile_options, values_of

_PROGRAMS_PER_SM = 2
_MIN_SPLIT_STEPS = 4
_MAX_SPLITS = 8
_MAX_SPLIT_TILES = 512
# This many tiles of tokens take the same weights at the same time, and so find them in the L2 cache.
_BAND_TILES = tl.constexpr(16)


def fp8_linear(
    x: Tensor, weight: Fp8, bias: Tensor | None, prologue: Prologue = None, residual: Tensor | None = None
) -> Tensor:
    tokens, (outputs, depth), group = x.shape[0], weight.shape, weight.block[1]
    out = x.new_empty((tokens, outputs))
    if tokens == 0:
        return out
    few = tokens <= MAX_UNQUANTIZED_TOKENS
    operand: Tensor | Fp8 = x
    if not few and is_native_fp8(weight.values):
        operand = quantized_input(x, tokens, weight, prologue, residual)
    elif isinstance(prologue, RmsNorm):
        operand, _ = add_rms_norm(x, residual, *prologue)
    elif prologue is not None:
        operand = activate_and_mul(x, gelu=prologue == "gelu")
    tile = few_tokens_tile(group) if few else many_tokens_tile(group, x.device)
    tiles = cdiv(tokens, tile.tokens) * cdiv(outputs, tile.rows)
    wanted_splits = min(_PROGRAMS_PER_SM * sm_count(x.device), _MAX_SPLIT_TILES) // tiles
    splits = max(1, min(wanted_splits, depth // (group * _MIN_SPLIT_STEPS), _MAX_SPLITS))
    _fp8_gemm[(tiles, splits)](
        values_of(operand),
        operand.scales if isinstance(operand, Fp8) else None,
        values_of(weight),
        weight.scales,
        bias,
        out,
        x.new_empty((splits if splits > 1 else 0, tokens, outputs), dtype=torch.float32),
        _finished_splits(x.device),
        tokens,
        values_of(operand).stride(0),
        weight.values.stride(0),
        weight.scales.stride(0),
        OUTPUTS=outputs,
        DEPTH=depth,
        W_BLOCK=weight.block[0],
        **tile_options(tile, x.device),
        **pdl_options(),
    )
    return out


def quantized_input(x: Tensor, rows: int, weight: Fp8, prologue: Prologue, residual: Tensor | None) -> Fp8:
    """The GEMM's input in the first of so many `rows`. One kernel gives it, whatever the prologue."""
    out = empty_operand(x, (rows, weight.shape[1]), weight.block[1])
    if not isinstance(prologue, RmsNorm):
        return quantize_into(out, x, activation=prologue)
    add_rms_norm_into(out, x, residual, *prologue)
    return out


@cache
def _finished_splits(device: torch.device) -> Tensor:
    """A counter for each tile. Every launch leaves them at zero, and all GEMMs run on one stream at a time."""
    return torch.zeros(_MAX_SPLIT_TILES, dtype=torch.int32, device=device)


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
    finished: tl.tensor,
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
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    steps: tl.constexpr = (DEPTH + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    tiles_across: tl.constexpr = (OUTPUTS + BLOCK_ROWS - 1) // BLOCK_ROWS
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    down, across = tl.swizzle2d(
        tile // tiles_across, tile % tiles_across, tl.cdiv(tokens, BLOCK_TOKENS), tiles_across, _BAND_TILES
    )
    token = down.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    source = tl.minimum(token, tokens - 1)
    total = gemm_tile(
        x + source * x_stride, None if x_scales is None else x_scales + source, tokens, w, w_stride, w_scales,
        w_scale_stride, across * BLOCK_ROWS, split * steps // splits, (split + 1) * steps // splits,
        OUTPUTS, DEPTH, BLOCK_DEPTH, W_BLOCK, False, BLOCK_ROWS, BLOCK_DEPTH, STAGES,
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
            for part in range(splits):
                summed += tl.load(parts + part * tokens * OUTPUTS + places, inside, other=0.0, cache_modifier=".cg")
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
