"""The experts of an MoE layer, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from baton_kernel.fp8 import Fp8
from baton_kernel.packed import Packed
from baton_kernel.prologue_epilogue import PLAIN_EXPERTS, ExpertEpilogue
from baton_kernel.quantized import Quantized

Matrices = Tensor | Fp8 | Quantized | Packed


def run_experts(
    x: Tensor | Fp8,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrices,
    down: Matrices,
    load: float = 0,
    epilogue: ExpertEpilogue = PLAIN_EXPERTS,
) -> Tensor:
    """Returns [tokens, hidden]: the sum over a token's choices of weight * down(silu(gate(x)) * up(x)).

    `ids` (int32 or int64) and `weights` are [tokens, top_k]. A negative id adds nothing whatever its weight, and a
    token with no other kind gives zeros whatever its row of `x` holds. `load` is the number of tokens that an
    expert can expect, and decides only the speed.

    `gate_up` is [experts, 2 * inner, hidden] with the gate's rows first, and `down` is [experts, hidden, inner]. Both
    may have any form. In FP8, `inner` is a multiple of `gate_up.block[0]`, and an implementation may quantize the
    activations too. A quantized `x` has blocks of (1, 128), and scales with any strides.
    """
    dtype = result_dtype(x, gate_up)
    chosen, order = ids.flatten().sort(stable=True)
    experts, counts = (found.tolist() for found in torch.unique_consecutive(chosen, return_counts=True))
    tokens_of, weights_of = torch.split(order // ids.shape[1], counts), torch.split(weights.flatten()[order], counts)
    out = torch.zeros(x.shape, dtype=torch.float32, device=ids.device)
    for expert, tokens, shares in zip(experts, tokens_of, weights_of, strict=True):
        if expert >= 0:
            result = run_expert(x, tokens, expert, gate_up, down, epilogue, dtype)
            out.index_add_(0, tokens, result.float().mul_(shares[:, None]))
    return out.to(dtype)


def run_expert(
    x: Tensor | Fp8,
    rows: Tensor | slice,
    expert: int,
    gate_up: Matrices,
    down: Matrices,
    epilogue: ExpertEpilogue,
    dtype: torch.dtype,
) -> Tensor:
    def gemm(stack: Matrices, bias: Tensor | None, columns: Tensor) -> Tensor:
        # With the weights on the left, a CPU multiplies a few rows up to twice as fast.
        product = _plain(stack[expert], dtype) @ columns
        return product if bias is None else product.add_(bias[expert, :, None])

    taken = Fp8(x.values[rows], x.scales[rows], x.block) if isinstance(x, Fp8) else x[rows]
    gate, up = gemm(gate_up, epilogue.gate_up_bias, _plain(taken, dtype).T).chunk(2)
    if epilogue.swiglu is None:
        return gemm(down, epilogue.down_bias, silu(gate).mul_(up)).T
    limit, alpha, up_offset = epilogue.swiglu
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gemm(down, epilogue.down_bias, gate * (alpha * gate).sigmoid() * (up + up_offset)).T


def result_dtype(x: Tensor | Fp8, gate_up: Matrices) -> torch.dtype:
    return next((operand.dtype for operand in (x, gate_up) if isinstance(operand, Tensor)), torch.bfloat16)


def _plain(matrix: Matrices, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize(dtype)
