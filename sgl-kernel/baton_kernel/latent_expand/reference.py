"""The expansion of cached latents to each head's keys and values, for MLA's MHA path, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def latent_expand(cache: Tensor, blocks: Tensor, places: Tensor, up: Tensor, rope_at: int) -> Tensor:
    """Projects the latents at `places` in `blocks` of `cache` [blocks, 1, page_size, rank + rope] by `up`.

    `up` is [heads, nope + value, rank], and the result [keys, heads, nope + value + rope] has its type. Each head's
    projection is cut at column `rope_at`, where the rotated key that all heads share is put in.
    """
    heads, width, rank = up.shape
    entries = cache[blocks, 0, places].to(up.dtype)
    projected = linear(entries[:, :rank], up.flatten(0, 1)).view(-1, heads, width)
    k_rope = entries[:, None, rank:].expand(-1, heads, -1)
    return torch.cat((projected[..., :rope_at], k_rope, projected[..., rope_at:]), dim=2)
