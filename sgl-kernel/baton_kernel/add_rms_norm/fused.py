"""Fused residual add and RMSNorm, in Triton."""

import triton.language as tl
from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import kernel_view, quantize_rows
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

_MIN_TILE_ELEMENTS = 1024


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    add_rms_norm_into(normed := x.new_empty(x.shape), x, residual, weight, eps)
    return normed, x if residual is None else residual


def add_rms_norm_into(out: Tensor | Fp8, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> None:
    """Writes the norm to the first rows of `out`, quantized if that is."""
    tokens, hidden = x.shape
    summed, group = x if residual is None else residual, out.block[1] if isinstance(out, Fp8) else None
    block_hidden = max(next_power_of_2(hidden), group or 1)
    block_tokens = max(1, _MIN_TILE_ELEMENTS // block_hidden)
    _add_rms_norm[(cdiv(tokens, block_tokens),)](
        x,
        summed,
        weight,
        *((kernel_view(out.values), out.scales, *out.scales.stride()) if isinstance(out, Fp8) else (out, None, 0, 0)),
        tokens,
        x.stride(0),
        summed.stride(0),
        eps,
        ADD=residual is not None,
        HIDDEN=hidden,
        GROUP=group,
        BLOCK_TOKENS=block_tokens,
        BLOCK_HIDDEN=block_hidden,
        num_warps=min(16, max(4, block_hidden // 512)),
        **pdl_options(),
    )


@jit("scale_stride", "scale_step", "tokens")
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor | None,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    ADD: tl.constexpr,
    HIDDEN: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HIDDEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    dtype = x.dtype.element_ty
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    column = tl.arange(0, BLOCK_HIDDEN)[None, :]
    inside = (token < tokens) & (column < HIDDEN)

    gain = tl.load(weight + column, column < HIDDEN, other=0.0)
    summed = tl.load(x + token * x_stride + column, inside, other=0.0)
    if ADD:
        target = residual + token * residual_stride + column
        summed = (summed.to(tl.float32) + tl.load(target, inside, other=0.0).to(tl.float32)).to(dtype)
        tl.store(target, summed, inside)

    wide = summed.to(tl.float32)
    # The order of the sum differs between the variants of this kernel, so it has more bits than the result.
    squares = (wide * wide).to(tl.float64 if dtype == tl.float32 else tl.float32)
    inverse_rms = inverse_root(tl.sum(squares, 1).to(tl.float32) / HIDDEN + eps)[:, None]
    result = apply_gain(wide * inverse_rms, gain, dtype)
    if scales is not None:
        groups: tl.constexpr = BLOCK_HIDDEN // GROUP
        by_group = result.to(tl.float32).reshape(BLOCK_TOKENS * groups, GROUP)
        rounded, scale = quantize_rows(by_group, normed.dtype.element_ty)
        result, group = rounded.reshape(BLOCK_TOKENS, BLOCK_HIDDEN), tl.arange(0, groups).to(tl.int64)[None, :]
        places = scales + token * scale_stride + group * scale_step
        tl.store(places, scale.reshape(BLOCK_TOKENS, groups), (token < tokens) & (group * GROUP < HIDDEN))
    tl.store(normed + token * HIDDEN + column, result, inside)


@jit()
def apply_gain(normalised: tl.tensor, gain: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Applies RMSNorm's weight, rounding as the reference does."""
    return (normalised.to(gain.dtype).to(tl.float32) * gain.to(tl.float32)).to(dtype)


@jit()
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """1 / sqrt(squares), or NaN if they have overflowed. Zero would turn the row into zeros, and hide that."""
    return tl.where(squares < float("inf"), tl.rsqrt(squares), float("nan"))
