"""MLA's RoPE, latent norm and KV cache write, in torch."""

import torch
from torch import Tensor

from baton_kernel.add_rms_norm.reference import rms_norm
from baton_kernel.rope_and_cache.reference import rotate, write_slots


def latent_rope_and_cache(
    q: Tensor,
    kv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norm: Tensor,
    eps: float,
    interleaved: bool,
    cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """Rotates the end of each head of `q` [tokens, heads, nope + rope] in place, fills the cache, and returns `q`.

    A row of `kv` holds a token's latent, then the key that its heads share. The latent is normalised and the key is
    rotated on their way to `cache` [blocks, 1, page_size, rank + rope]. `cos_sin` and `slots` are as in
    `rope_and_cache`. If `interleaved`, adjacent dimensions are rotated together, and stay in place.
    """
    rank, rope_dim = len(norm), cos_sin.shape[1]
    angles, turn = cos_sin[positions], _rotate_interleaved if interleaved else rotate
    latent, key = kv[:, None, :rank], kv[:, None, rank:]
    write_slots(slots, (cache, torch.cat((rms_norm(latent, norm, eps), turn(key, angles)), dim=-1)))
    q[..., -rope_dim:] = turn(q[..., -rope_dim:], angles)
    return q


def _rotate_interleaved(heads: Tensor, angles: Tensor) -> Tensor:
    halves = rotate(torch.cat((heads[..., 0::2], heads[..., 1::2]), dim=-1), angles)
    return torch.stack(halves.chunk(2, dim=-1), dim=-1).flatten(-2)
