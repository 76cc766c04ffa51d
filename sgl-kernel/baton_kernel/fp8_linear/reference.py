"""The block-scaled FP8 GEMM, in torch."""

from torch import Tensor
from torch.nn.functional import linear

from baton_kernel.fp8 import Fp8


def fp8_linear(x: Tensor, weight: Fp8, bias: Tensor | None) -> Tensor:
    """Returns x @ weight.T + bias in the dtype of `x` [tokens, K]. The blocks of `weight` are 32, 64 or 128 wide.

    An implementation may quantize `x` too, with a scale for each token and each block's columns.
    """
    return linear(x, weight.dequantize(x.dtype), bias)
