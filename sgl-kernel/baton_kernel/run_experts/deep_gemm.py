"""The experts on DeepGEMM's contiguous grouped GEMM, for many dispatched tokens. Baton's own take all others."""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.deep_gemm import ROW_ALIGNMENT, library, pair, suits, takes
from baton_kernel.expert_sort import Sorted, sort_choices
from baton_kernel.fp8 import Fp8
from baton_kernel.grouped_gemm import SOME_TOKENS, Stack
from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.quantize_tokens.fused import empty_operand, quantize_into
from baton_kernel.run_experts import fused

__all__ = ["run_experts", "suits"]

# It tunes its tiles for this many rows of each expert. Were that the real number, it would compile while serving.
_EXPECTED_ROWS = 1024


def run_experts(
    x: Tensor | Fp8,
    ids: Tensor,
    weights: Tensor,
    gate_up: Stack,
    down: Stack,
    load: float,
    epilogue: ExpertEpilogue = PLAIN_EXPERTS,
) -> Tensor:
    if not (isinstance(x, Fp8) and takes(x, epilogue, gate_up, down) and load > SOME_TOKENS and len(ids)):
        return fused.run_experts(x, ids, weights, gate_up, down, load, epilogue)
    order = sort_choices(ids.contiguous(), down.shape[0], ROW_ALIGNMENT, ROW_ALIGNMENT)
    gates_and_ups = _gemm(_sorted_tokens(x, order), gate_up, order)
    activated = empty_operand(ids, (len(gates_and_ups), down.shape[2]), x.block[1])
    quantize_into(activated, gates_and_ups, order.ends[-1:], "silu")
    del gates_and_ups  # the last GEMM's output is as large as the workspace allows
    return fused.sum_choices(_gemm(activated, down, order), order, weights)


def _gemm(x: Fp8, w: Stack, order: Sorted) -> Tensor:
    """The rows between two experts are never written, and reach only their own rows of the result."""
    out = order.ends.new_empty((x.shape[0], w.shape[1]), dtype=torch.bfloat16)
    library().m_grouped_fp8_gemm_nt_contiguous(
        pair(x), pair(w), out, order.ends, use_psum_layout=True, expected_m_for_psum_layout=_EXPECTED_ROWS
    )
    return out


def _sorted_tokens(x: Fp8, order: Sorted) -> Fp8:
    (tokens, width), groups = x.shape, x.scales.shape[1]
    out = empty_operand(order.rows, (len(order.tokens), width), x.block[1])
    _copy_to_rows[(len(order.rows),)](
        *(x.values.view(torch.uint8), x.values.stride(0), x.scales, *x.scales.stride(), order.rows),
        *(out.values.view(torch.uint8), out.scales, out.scales.stride(1)),
        TOP_K=len(order.rows) // tokens,
        WIDTH=width,
        GROUPS=groups,
        WHOLE=next_power_of_2(width),
        BLOCK_GROUPS=next_power_of_2(groups),
        **pdl_options(),
    )
    return out


@jit("scales", "scale_stride", "scale_step", "out_scale_step")
def _copy_to_rows(
    values: tl.tensor,
    stride: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    choice_rows: tl.tensor,
    out_values: tl.tensor,
    out_scales: tl.tensor,
    out_scale_step: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, row = tl.program_id(0).to(tl.int64) // TOP_K, tl.load(choice_rows + tl.program_id(0)).to(tl.int64)
    if row >= 0:
        column, group = tl.arange(0, WHOLE), tl.arange(0, BLOCK_GROUPS).to(tl.int64)
        found = tl.load(values + token * stride + column, column < WIDTH)
        tl.store(out_values + row * WIDTH + column, found, column < WIDTH)
        scale = tl.load(scales + token * scale_stride + group * scale_step, group < GROUPS)
        tl.store(out_scales + row + group * out_scale_step, scale, group < GROUPS)
