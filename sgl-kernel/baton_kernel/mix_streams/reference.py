"""The mixing of residual streams by hyper-connections, in torch."""

import torch
from torch import Tensor


def mix_streams(x: Tensor, weights: Tensor, term: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
    """Mixes the streams `x` [tokens, streams * hidden] by fp32 `weights` [tokens, streams, outputs].

    Returns [tokens, outputs * hidden]. A sublayer's `term` [tokens, hidden] joins each output by its fp32 `gains`.
    """
    mixed = weights.mT @ torch.unflatten(x.float(), 1, (weights.shape[1], -1))
    if term is not None and gains is not None:
        mixed.addcmul_(gains[:, :, None], term[:, None])
    return mixed.flatten(1).to(x.dtype)
