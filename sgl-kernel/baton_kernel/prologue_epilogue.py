"""The prologue (a norm) and the epilogue (a gated activation) that can be fused into a GEMM."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu"]  # the epilogue: activation(gate) * up, over the two halves of the outputs


class RmsNorm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float
