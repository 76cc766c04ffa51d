"""MLA's absorbed path, in torch."""

import torch
from torch import Tensor

from baton_kernel.decode_attention.reference import decode_attention


def latent_decode(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    firsts: Tensor | None = None,
) -> Tensor:
    """`decode_attention` where all heads share one key, a token's whole entry, and one value, its latent.

    The queries come as `q_latent` [batch, heads, rank] and `q_rope` [batch, heads, rope], and the cache is
    [blocks, 1, page_size, rank + rope]. Returns [batch, heads, rank].
    """
    q = torch.cat((q_latent, q_rope), dim=-1)
    return decode_attention(q, cache, cache, table, rows, lengths, scale, None, firsts)[..., : q_latent.shape[2]]
