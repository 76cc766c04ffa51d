"""The fused MoE, in Triton: a sort, two grouped GEMMs that give each choice a row, and a sum of each token's rows."""

import triton.language as tl
from torch import Tensor

from baton_kernel.expert_sort import Sorted, sort_choices
from baton_kernel.fp8 import Fp8
from baton_kernel.grouped_gemm import Stack, choose_tiles, grouped_gemm, operand_for
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.run_experts.reference import result_dtype

_SUMMED_COLUMNS = 1024


def run_experts(
    x: Tensor | Fp8,
    ids: Tensor,
    weights: Tensor,
    gate_up: Stack,
    down: Stack,
    load: float,
    epilogue: ExpertEpilogue = PLAIN_EXPERTS,
) -> Tensor:
    (experts, hidden, inner), dtype = down.shape, result_dtype(x, gate_up)
    if not len(ids):
        return ids.new_empty((0, hidden), dtype=dtype)
    first, second = choose_tiles(x, gate_up, down, load)
    order = sort_choices(ids.contiguous(), experts, first.tokens)
    activated, rows = (ids.new_empty((ids.numel(), width), dtype=dtype) for width in (inner, hidden))
    grouped_gemm(
        operand_for(gate_up, x, None), gate_up, activated, order, first, True, epilogue.gate_up_bias, epilogue.swiglu
    )
    grouped_gemm(operand_for(down, activated, order.ends[-1:]), down, rows, order, second, False, epilogue.down_bias)
    return sum_choices(rows, order, weights)


def sum_choices(rows: Tensor, order: Sorted, weights: Tensor) -> Tensor:
    """Weighs and adds each token's rows, in the order of its choices."""
    (tokens, top_k), hidden = weights.shape, rows.shape[1]
    out = rows.new_empty((tokens, hidden))
    block = min(_SUMMED_COLUMNS, next_power_of_2(hidden))
    _sum_choices[(tokens, cdiv(hidden, block))](
        rows, order.rows, weights, weights.stride(0), out, TOP_K=top_k, HIDDEN=hidden, BLOCK=block, **pdl_options()
    )
    return out


@jit("weights", "weights_stride")
def _sum_choices(
    rows: tl.tensor,
    choice_rows: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        row = tl.load(choice_rows + token * TOP_K + rank).to(tl.int64)
        weight = tl.load(weights + token * weights_stride + rank, row >= 0, other=0.0).to(tl.float32)
        total += weight * tl.load(rows + row * HIDDEN + column, (column < HIDDEN) & (row >= 0), other=0.0).to(
            tl.float32
        )
    tl.store(out + token * HIDDEN + column, total.to(out.dtype.element_ty), column < HIDDEN)
