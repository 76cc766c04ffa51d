"""The NVFP4 GEMM on cuBLAS, for many tokens, which it takes in NVFP4 too. Baton's own takes all other calls.

cuBLAS reads the weight's codes where they lie. It wants scales in tiles of 128 rows by 4 groups, so each call copies
them, at an eighth of the codes' size. Each token has a factor of its own, so that none saturates or affects another.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel import fp8
from baton_kernel.fp8_casts import kernel_view, to_fp8, widen
from baton_kernel.launch import cdiv, jit
from baton_kernel.limits import limits_of
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.quantized import Quantized
from baton_kernel.quantized_linear import fused

MIN_TOKENS = 256
_GROUP, _TILE_ROWS, _TILE_GROUPS = 16, 128, 4
_BLOCK = 1024
_E2M1_MAX, _E4M3_MAX, _MIN_PEAK = tl.constexpr(6.0), tl.constexpr(fp8.E4M3_MAX), tl.constexpr(fp8.MIN_PEAK)


def suits(device: torch.device) -> bool:
    return device.type == "cuda" and limits_of(device).target in ("sm_100", "sm_120")


def takes(x: Tensor, weight: Quantized) -> bool:
    rows, depth = weight.shape
    has_whole_tiles = weight.group_size == _GROUP and rows % _TILE_ROWS == depth % (_TILE_GROUPS * _GROUP) == 0
    return weight.takes_fp4_tokens and has_whole_tiles and x.itemsize == 2 and len(x) >= MIN_TOKENS


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    if not takes(x, weight):
        return fused.quantized_linear(x, weight, bias)
    (rows, depth), padded = weight.shape, cdiv(len(x), _TILE_ROWS) * _TILE_ROWS
    codes, factors = x.new_empty((padded, depth // 2), dtype=torch.uint8), x.new_empty(padded, dtype=torch.float32)
    scales = weight.scales.new_empty(padded * depth // _GROUP)
    _quantize_to_nvfp4[(padded,)](
        x, x.stride(0), len(x), codes, kernel_view(scales), factors, DEPTH=depth, BLOCK=_BLOCK, **pdl_options()
    )
    tiled = weight.scales.view(torch.int32).view(rows // _TILE_ROWS, 4, 32, -1).permute(0, 3, 2, 1).flatten()
    operands = codes.view(torch.float4_e2m1fn_x2), weight.values.view(torch.float4_e2m1fn_x2).T
    # Without the factors, the sums are too large for fp16.
    sums = torch._scaled_mm(*operands, scales, tiled.view(scales.dtype), out_dtype=torch.bfloat16)
    out = sums[: len(x)].view(x.dtype)
    _apply_factors[(len(x), cdiv(rows, _BLOCK))](
        sums, factors, weight.factors, bias, out, OUTPUTS=rows, BLOCK=_BLOCK, **pdl_options()
    )
    return out


@jit("tokens")
def _quantize_to_nvfp4(
    x: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Rounds one token, or zeroes a row of padding. A NaN makes its factor infinite, and so its result NaN."""
    await_inputs(PDL)
    token, peaks = tl.program_id(0).to(tl.int64), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, DEPTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        found = tl.load(x + token * stride + column, (column < DEPTH) & (token < tokens), other=0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.where(found == found, tl.abs(found), float("inf")))
    factor = tl.maximum(tl.max(peaks), _MIN_PEAK) / (_E2M1_MAX * _E4M3_MAX)
    tl.store(factors + token, factor)

    # A tile has 32 lines of 16 bytes. A line holds four groups of each of four rows that are 32 apart.
    own_scales = scales + token // 128 * (128 * DEPTH // 16) + token % 32 * 16 + token % 128 // 32 * 4
    for start in range(0, DEPTH, BLOCK):
        column, group = start + tl.arange(0, BLOCK), start // 16 + tl.arange(0, BLOCK // 16)
        found = tl.load(x + token * stride + column, (column < DEPTH) & (token < tokens), other=0.0).to(tl.float32)
        grouped = found.reshape(BLOCK // 16, 16)
        scale = to_fp8(tl.max(tl.abs(grouped), 1) / (_E2M1_MAX * factor), scales.dtype.element_ty)
        tl.store(own_scales + group // 4 * 512 + group % 4, scale, group < DEPTH // 16)
        step = widen(scale) * factor
        even, odd = _to_e2m1(grouped * (1 / tl.where(step > 0, step, 1.0))[:, None]).reshape(BLOCK // 2, 2).split()
        byte = start // 2 + tl.arange(0, BLOCK // 2)
        tl.store(codes + token * (DEPTH // 2) + byte, (even | odd << 4).to(tl.uint8), byte < DEPTH // 2)


@jit()
def _to_e2m1(x: tl.tensor) -> tl.tensor:
    """The code of the nearest value: the number of midpoints below it, with ties to even, and the sign."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return code + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(x < 0, 8, 0)


@jit()
def _apply_factors(
    sums: tl.tensor,
    token_factors: tl.tensor,
    row_factors: tl.tensor,
    bias: tl.tensor | None,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < OUTPUTS
    result = tl.load(sums + token * OUTPUTS + column, inside).to(tl.float32) * tl.load(row_factors + column, inside)
    result *= tl.load(token_factors + token)
    if bias is not None:
        result += tl.load(bias + column, inside).to(tl.float32)
    tl.store(out + token * OUTPUTS + column, result.to(out.dtype.element_ty), inside)
