"""The SwiGLU activation, in torch."""

from torch import Tensor
from torch.nn.functional import silu


def silu_and_mul(x: Tensor) -> Tensor:
    """Returns silu(gate) * up, where each row of `x` is a gate followed by an up projection."""
    gate, up = x.chunk(2, dim=-1)
    return silu(gate).mul_(up)
