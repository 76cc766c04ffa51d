"""The GeGLU activation, in torch."""

from torch import Tensor
from torch.nn.functional import gelu


def gelu_and_mul(x: Tensor) -> Tensor:
    """Returns gelu(gate) * up, by the tanh approximation. Each row of `x` is a gate followed by an up projection."""
    gate, up = x.chunk(2, dim=-1)
    return gelu(gate, approximate="tanh").mul_(up)
