"""The GeGLU activation, in Triton."""

from torch import Tensor

from baton_kernel.gated import activate_and_mul


def gelu_and_mul(x: Tensor) -> Tensor:
    return activate_and_mul(x, gelu=True)
