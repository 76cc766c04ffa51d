"""The gated RMSNorm of a gated delta net, in torch."""

from torch import Tensor
from torch.nn.functional import silu

from baton_kernel.add_rms_norm.reference import rms_norm


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The norm of each head of `x` [tokens, heads, dim], times the SiLU of `gate` [tokens, heads * dim].

    The heads share `weight` [dim]. The result has the shape of `gate`.
    """
    return silu(gate.float()).mul_(rms_norm(x, weight, eps).flatten(1)).to(x.dtype)
