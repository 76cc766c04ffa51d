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
    cosines, then its sines; if it is shorter than a head, only the head's first dimensions are rotated. A slot is
    `block * page_size + offset`, and a negative one writes nothing. An FP8 cache saturates.
    """
    _, kv_heads, _, head_dim = k_cache.shape
    heads = torch.unflatten(qkv, 1, (-1, head_dim))
    q, k, v = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
    if q_norm is not None:
        q = rms_norm(q, q_norm, eps)
    if k_norm is not None:
        k = rms_norm(k, k_norm, eps)
    angles = cos_sin[positions, None]
    write_slots(k_cache, slots, rotate(k, angles))
    write_slots(v_cache, slots, v)
    return rotate(q, angles)


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = heads.float().split_with_sizes([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1).to(heads.dtype)


def write_slots(cache: Tensor, slots: Tensor, heads: Tensor) -> None:
    written = slots >= 0
    if not written.all():
        heads, slots = heads[written], slots[written]
    if cache.dtype != heads.dtype:
        largest = torch.finfo(cache.dtype).max
        heads = heads.clamp(-largest, largest).to(cache.dtype)
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = heads
