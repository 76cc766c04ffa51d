"""The SwiGLU activation, in Triton."""

from torch import Tensor

from baton_kernel.gated import activate_and_mul


def silu_and_mul(x: Tensor) -> Tensor:
    return activate_and_mul(x, gelu=False)
