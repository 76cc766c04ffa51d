"""The experts of an MoE layer on the masked layout, which DeepEP's low-latency mode delivers, in torch."""

from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.run_experts.reference import Matrices, result_dtype, run_expert


def run_masked_experts(
    x: Tensor | Fp8,
    counts: Tensor,
    gate_up: Matrices,
    down: Matrices,
    load: float,
    epilogue: ExpertEpilogue = PLAIN_EXPERTS,
) -> Tensor:
    """Returns [experts, room, hidden]: each expert's output for the first `counts` (int32) rows of its matrix in `x`.

    No other row is read, and the others of the result may hold anything. The values of `x` are contiguous. All else is
    as in `run_experts`.
    """
    out = counts.new_empty(x.shape, dtype=result_dtype(x, gate_up))
    for expert, count in enumerate(counts.tolist()):
        if count:
            out[expert, :count] = run_expert(x[expert], slice(count), expert, gate_up, down, epilogue, out.dtype)
    return out
