"""The block-scaled FP8 GEMM, in torch."""

from torch import Tensor
from torch.nn.functional import linear

from baton_kernel.add_rms_norm.reference import add_rms_norm
from baton_kernel.fp8 import Fp8
from baton_kernel.gelu_and_mul.reference import gelu_and_mul
from baton_kernel.prologue_epilogue import Prologue, RmsNorm
from baton_kernel.silu_and_mul.reference import silu_and_mul

# One stream and its drafts keep their 16 bits. Widening the weights for them takes a third longer than FP8 arithmetic.
MAX_UNQUANTIZED_TOKENS = 4


def fp8_linear(
    x: Tensor, weight: Fp8, bias: Tensor | None, prologue: Prologue = None, residual: Tensor | None = None
) -> Tensor:
    """Returns x @ weight.T + bias in the dtype of `x` [tokens, K]. The blocks of `weight` are 32, 64 or 128 wide.

    `x` first goes through the `prologue`: `add_rms_norm`, which adds it to `residual`, or an activation, for which it
    is twice as wide. An implementation may quantize the GEMM's input too, with a scale for each token and each block.
    """
    if isinstance(prologue, RmsNorm):
        x, _ = add_rms_norm(x, residual, *prologue)
    elif prologue is not None:
        x = silu_and_mul(x) if prologue == "silu" else gelu_and_mul(x)
    return linear(x, weight.dequantize(x.dtype), bias)
