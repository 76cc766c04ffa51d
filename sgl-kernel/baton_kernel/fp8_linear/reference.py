"""The block-scaled FP8 GEMM, in torch."""

from torch import Tensor
from torch.nn.functional import linear

from baton_kernel.add_rms_norm.reference import add_rms_norm
from baton_kernel.fp8 import Fp8
from baton_kernel.prologue_epilogue import RmsNorm


def fp8_linear(
    x: Tensor, weight: Fp8, bias: Tensor | None, norm: RmsNorm | None = None, residual: Tensor | None = None
) -> Tensor:
    """Returns x @ weight.T + bias in the dtype of `x` [tokens, K]. The blocks of `weight` are 32, 64 or 128 wide.

    With a `norm`, `x` first goes through `add_rms_norm`, which adds it to `residual`. An implementation may quantize
    the GEMM's input too, with a scale for each token and each block's columns.
    """
    if norm is not None:
        x, _ = add_rms_norm(x, residual, *norm)
    return linear(x, weight.dequantize(x.dtype), bias)
