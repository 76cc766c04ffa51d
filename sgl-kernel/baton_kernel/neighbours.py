"""What may come before and after a matrix product, in the same kernel."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu"]  # of the first half of the outputs, which then multiplies the second


class RmsNorm(NamedTuple):
    weight: Tensor
    eps: float
