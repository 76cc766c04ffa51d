"""Per-token-group FP8 quantization of activations, in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import kernel_view, quantize_rows
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.limits import limits_of

_MAX_COLUMNS = 8192
_COLUMNS_PER_WARP = 1024


def quantize_tokens(x: Tensor, group: int) -> Fp8:
    return quantize_routed(x, group, None)


def quantize_routed(x: Tensor, group: int, ids: Tensor | None) -> Fp8:
    """`quantize_tokens` that neither reads nor writes a row whose `ids` [tokens, top_k] are all negative."""
    tokens, width = x.shape
    values = x.new_empty(x.shape, dtype=limits_of(x.device).fp8_dtype)
    scales = x.new_empty((tokens, cdiv(width, group)), dtype=torch.float32)
    quantize_into(out := Fp8(values, scales, (1, group)), x, ids)
    return out


def quantize_into(out: Fp8, x: Tensor, ids: Tensor | None) -> None:
    """Quantizes `x` into `out`, which may have more rows, and scales with any strides."""
    (tokens, width), group, groups = x.shape, out.block[1], out.scales.shape[1]
    block_groups = min(next_power_of_2(groups), cdiv(_MAX_COLUMNS, group))
    top_k = 1 if ids is None else ids.shape[1]
    _quantize[(tokens, cdiv(groups, block_groups))](
        x,
        ids,
        kernel_view(out.values),
        out.scales,
        x.stride(0),
        *out.scales.stride(),
        WIDTH=width,
        GROUP=group,
        TOP_K=top_k,
        BLOCK_GROUPS=block_groups,
        BLOCK_CHOICES=next_power_of_2(top_k),
        num_warps=cdiv(block_groups * group, _COLUMNS_PER_WARP),
    )


@jit("ids", "scale_stride", "scale_step")
def _quantize(
    x: tl.tensor,
    ids: tl.tensor | None,
    values: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    if ids is not None:
        choice = tl.arange(0, BLOCK_CHOICES)
        if tl.max(tl.load(ids + token * TOP_K + choice, choice < TOP_K, other=-1), 0) < 0:
            return
    groups: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    wide = tl.load(x + token * x_stride + column, column < WIDTH, other=0.0).to(tl.float32)
    rounded, scale = quantize_rows(wide, values.dtype.element_ty)
    tl.store(values + token * WIDTH + column, rounded, column < WIDTH)
    tl.store(scales + token * scale_stride + group.to(tl.int64) * scale_step, scale, group < groups)
