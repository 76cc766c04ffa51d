"""Per-token-group FP8 quantization of activations, in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.fp8_casts import kernel_view, quantize_rows
from baton_kernel.gated import gate_with
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.limits import limits_of
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.prologue_epilogue import Activation

_MAX_COLUMNS = 8192
_COLUMNS_PER_WARP = 1024
_PROGRAMS_PER_SM = 16


def quantize_tokens(x: Tensor, group: int) -> Fp8:
    values = x.new_empty(x.shape, dtype=limits_of(x.device).fp8_dtype)
    scales = x.new_empty((len(x), cdiv(x.shape[1], group)), dtype=torch.float32)
    return quantize_into(Fp8(values, scales, (1, group)), x)


def empty_operand(like: Tensor, shape: tuple[int, ...], group: int) -> Fp8:
    """Room for a GEMM's quantized tokens [..., tokens, width], with column-major scales as vendors' GEMMs need."""
    *stack, tokens, width = shape
    scales = like.new_empty((*stack, cdiv(width, group), tokens), dtype=torch.float32).mT
    return Fp8(like.new_empty(shape, dtype=limits_of(like.device).fp8_dtype), scales, (1, group))


def quantize_into(out: Fp8, x: Tensor, counts: Tensor | None = None, activation: Activation | None = None) -> Fp8:
    """Quantizes `x` [tokens, width] into `out`, or of a stack only the first `counts` rows of each matrix.

    With an `activation`, `x` is twice as wide as `out`, and goes through that first.
    """
    (tokens, width), group, groups = out.shape[-2:], out.block[1], out.scales.shape[-1]
    block_groups = min(next_power_of_2(groups), cdiv(_MAX_COLUMNS, group))
    matrices = 1 if counts is None else len(counts)
    # A stack is mostly empty, so its programs loop over the rows that are there.
    programs = len(x) if counts is None else cdiv(_PROGRAMS_PER_SM * sm_count(x.device), matrices)
    _quantize[(programs, cdiv(groups, block_groups), matrices)](
        x,
        counts,
        kernel_view(out.values),
        out.scales,
        tokens,
        x.stride(-2),
        *out.scales.stride()[-2:],
        WIDTH=width,
        GROUP=group,
        ACTIVATION=activation,
        BLOCK_GROUPS=block_groups,
        num_warps=cdiv(block_groups * group, _COLUMNS_PER_WARP),
        **pdl_options(),
    )
    return out


@jit("counts", "tokens", "scale_stride", "scale_step")
def _quantize(
    x: tl.tensor,
    counts: tl.tensor | None,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    groups: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    first_row = tl.program_id(2).to(tl.int64) * tokens
    scales += first_row * groups + group.to(tl.int64) * scale_step
    count = tl.num_programs(0) if counts is None else tl.load(counts + tl.program_id(2))
    for token in range(tl.program_id(0), count, tl.num_programs(0)):
        row = first_row + token
        found = tl.load(x + row * x_stride + column, column < WIDTH, other=0.0)
        if ACTIVATION is not None:
            up = tl.load(x + row * x_stride + WIDTH + column, column < WIDTH, other=0.0)
            found = gate_with(found, up, ACTIVATION == "gelu")
        rounded, scale = quantize_rows(found.to(tl.float32), values.dtype.element_ty)
        tl.store(values + row * WIDTH + column, rounded, column < WIDTH)
        tl.store(scales + (row - first_row) * scale_stride, scale, group < groups)
