"""A GEMM with a norm prologue and an activation epilogue, in torch."""

from torch import Tensor
from torch.nn.functional import linear

from baton_kernel.add_rms_norm.reference import add_rms_norm
from baton_kernel.fp8 import Fp8
from baton_kernel.gelu_and_mul.reference import gelu_and_mul
from baton_kernel.prologue_epilogue import Activation, RmsNorm
from baton_kernel.silu_and_mul.reference import silu_and_mul
from baton_kernel.tile import Tile


def project(
    x: Tensor,
    residual: Tensor | None,
    norm: RmsNorm | None,
    weight: Tensor | Fp8,
    bias: Tensor | None,
    activation: Activation | None,
    tile: Tile,
) -> tuple[Tensor, Tensor | None]:
    """A GEMM for a few tokens `x` [tokens, K], with `add_rms_norm` as its prologue and an activation as its epilogue.

    Returns the result and the residual stream: with a norm the sum, which may have overwritten `residual`, and without
    one `residual` as it was. `tile` is one of `tiles_for` that many tokens, and changes only the order of additions.
    Each step is rounded to the dtype of `x`. Because of PDL, the kernel launched just before must write no weights.
    """
    if norm is not None:
        x, residual = add_rms_norm(x, residual, *norm)
    x = linear(x, weight.dequantize(x.dtype) if isinstance(weight, Fp8) else weight, bias)
    if activation is not None:
        x = silu_and_mul(x) if activation == "silu" else gelu_and_mul(x)
    return x, residual
