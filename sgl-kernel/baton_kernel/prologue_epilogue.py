"""The prologue (a norm) and the epilogue (a gated activation) that can be fused into a GEMM."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu"]  # activation(gate) * up, over the two halves of a GEMM's outputs


class RmsNorm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


Prologue = RmsNorm | Activation | None  # of an FP8 GEMM, whose input the same kernel then quantizes
