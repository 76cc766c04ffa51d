"""The experts on the masked layout, in Triton. Its work follows the counts, and not the size of the buffer."""

from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.grouped_gemm import Stack, choose_tiles, grouped_gemm, operand_for
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.run_experts.reference import result_dtype


def run_masked_experts(
    x: Tensor | Fp8, counts: Tensor, gate_up: Stack, down: Stack, load: float, epilogue: ExpertEpilogue = PLAIN_EXPERTS
) -> Tensor:
    (experts, hidden, inner), room, dtype = down.shape, x.shape[1], result_dtype(x, gate_up)
    first, second = choose_tiles(x, gate_up, down, load)
    activated, out = (counts.new_empty((experts, room, width), dtype=dtype) for width in (inner, hidden))
    grouped_gemm(
        operand_for(gate_up, x, counts), gate_up, activated, counts, first, True, epilogue.gate_up_bias, epilogue.swiglu
    )
    grouped_gemm(operand_for(down, activated, counts), down, out, counts, second, False, epilogue.down_bias)
    return out
