import torch
from torch import Tensor

from baton_kernel.add_rms_norm.reference import rms_norm


def rope_and_cache(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    """Normalises and rotates each head of Q and K, writes K and V to the cache, and returns Q [tokens, heads, dim].

    A row of `qkv` holds a token's Q heads, then its K heads, then its V heads. A row of `cos_sin` holds a position's
    cosines, then its sines. A slot is `block * page_size + offset`, and a negative one writes nothing.
    """
    _, kv_heads, page_size, head_dim = k_cache.shape
    heads = torch.unflatten(qkv, 1, (-1, head_dim))
    q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    if q_norm is not None:
        q = rms_norm(q, q_norm, eps)
    if k_norm is not None:
        k = rms_norm(k, k_norm, eps)
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    k = _rotate(k, cos, sin)

    written = slots >= 0
    if not written.all():
        k, v, slots = k[written], v[written], slots[written]
    blocks, offsets = slots // page_size, slots % page_size
    k_cache[blocks, :, offsets] = k
    v_cache[blocks, :, offsets] = v
    return _rotate(q, cos, sin)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(heads.dtype)
