"""The weights of manifold-constrained hyper-connections (mHC), which mix several residual streams, in torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton_kernel.add_rms_norm.reference import inverse_root


class HyperConnection(NamedTuple):
    """The fp32 parameters of a hyper-connection. One that only reads the streams has just the first of each part."""

    weight: Tensor  # [streams + streams + streams ** 2, streams * hidden]
    bias: Tensor
    scales: Tensor  # one for each part
    streams: int
    norm_eps: float
    eps: float
    iterations: int


def stream_weights(x: Tensor, connection: HyperConnection) -> Tensor:
    """Returns fp32 [tokens, len(weight)] for the streams `x` [tokens, streams * hidden].

    Its parts are each stream's share in a sublayer's input, the gain of that sublayer's output in each stream, and the
    matrix [from, to] that mixes the streams, which Sinkhorn's iterations make doubly stochastic.
    """
    weight, bias, scales, streams, norm_eps, eps, iterations = connection
    wide = x.float()
    projected = wide @ weight.T * inverse_root(wide.square().mean(1, keepdim=True) + norm_eps)
    shares = (projected[:, :streams] * scales[0] + bias[:streams]).sigmoid() + eps
    if len(weight) == streams:
        return shares
    gains = 2 * (projected[:, streams : 2 * streams] * scales[1] + bias[streams : 2 * streams]).sigmoid()
    mixing = (
        torch.unflatten(projected[:, 2 * streams :] * scales[2] + bias[2 * streams :], 1, (streams, -1)).softmax(2)
        + eps
    )
    for dim in (1, *(2, 1) * (iterations - 1)):
        mixing /= mixing.sum(dim, keepdim=True) + eps
    return torch.cat((shares, gains, mixing.flatten(1)), dim=1)
