"""The experts on DeepGEMM's masked grouped GEMM. Baton's own take the operands that it does not."""

import torch
from torch import Tensor

from baton_kernel.deep_gemm import ROW_ALIGNMENT, library, pair, suits, takes
from baton_kernel.fp8 import Fp8
from baton_kernel.grouped_gemm import SOME_TOKENS, Stack
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.quantize_tokens.fused import empty_operand, quantize_into
from baton_kernel.run_masked_experts import fused

__all__ = ["run_masked_experts", "suits"]


def run_masked_experts(
    x: Tensor | Fp8, counts: Tensor, gate_up: Stack, down: Stack, load: float, epilogue: ExpertEpilogue = PLAIN_EXPERTS
) -> Tensor:
    experts, room, _ = x.shape
    if not (isinstance(x, Fp8) and takes(x, epilogue, gate_up, down) and room % ROW_ALIGNMENT == 0):
        return fused.run_masked_experts(x, counts, gate_up, down, load, epilogue)
    # It compiles a kernel for each tile that it derives from this, so there are two values, which the warm-up reaches.
    expected_rows = SOME_TOKENS if load <= SOME_TOKENS else ROW_ALIGNMENT

    def gemm(rows: Fp8, w: Stack) -> Tensor:
        out = counts.new_empty((experts, room, w.shape[1]), dtype=torch.bfloat16)
        library().m_grouped_fp8_gemm_nt_masked(pair(rows), pair(w), out, counts, expected_rows)
        return out

    activated = empty_operand(counts, (experts, room, down.shape[2]), x.block[1])
    return gemm(quantize_into(activated, gemm(x, gate_up), counts, "silu"), down)
