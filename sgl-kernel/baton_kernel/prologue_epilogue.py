"""The prologue (a norm) and the epilogue (a gated activation) that can be fused into a GEMM."""

from typing import Literal, NamedTuple

from torch import Tensor

Activation = Literal["silu", "gelu"]  # activation(gate) * up, over the two halves of a GEMM's outputs


class RmsNorm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


class ClampedSwiglu(NamedTuple):
    """The activation g * sigmoid(alpha * g) * (u + up_offset), where g is at most `limit`, and so is the size of u."""

    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0


class ExpertEpilogue(NamedTuple):
    """What follows each of the experts' two GEMMs, if that is more than SwiGLU. A bias is [experts, rows]."""

    swiglu: ClampedSwiglu | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


PLAIN_EXPERTS = ExpertEpilogue()

Prologue = RmsNorm | Activation | None  # of an FP8 GEMM, whose input the same kernel then quantizes
