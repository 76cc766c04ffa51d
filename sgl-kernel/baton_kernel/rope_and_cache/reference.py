"""QK norm, RoPE and the KV cache write for GQA, in torch."""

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
    qk, v = heads.split_with_sizes([heads.shape[1] - kv_heads, kv_heads], dim=1)
    sizes = [qk.shape[1] - kv_heads, kv_heads]
    if q_norm is not None or k_norm is not None:
        parts = zip(qk.split_with_sizes(sizes, dim=1), (q_norm, k_norm), strict=True)
        qk = torch.cat([part if norm is None else rms_norm(part, norm, eps) for part, norm in parts], dim=1)
    q, k = rotate(qk, cos_sin.index_select(0, positions)).split_with_sizes(sizes, dim=1)
    write_slots(slots, (k_cache, k), (v_cache, v))
    return q


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to `heads` [tokens, heads, dim], given each token's cosines and sines."""
    tokens, count, dim = heads.shape
    if (width := angles.shape[1]) < dim:
        return torch.cat((rotate(heads[..., :width], angles), heads[..., width:]), dim=-1)
    cos, sin = angles.view(tokens, 1, 2, width // 2).split_with_sizes([1, 1], dim=2)
    halves = heads.view(tokens, count, 2, width // 2)
    turned = halves * cos
    (first, second), (new_first, new_second) = (pair.split_with_sizes([1, 1], dim=2) for pair in (halves, turned))
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    return turned.view(tokens, count, dim).to(heads.dtype)


def write_slots(slots: Tensor, *writes: tuple[Tensor, Tensor]) -> None:
    """Stores tokens in their KV cache slots. Each write is a cache, and [tokens, heads, dim] for it."""
    page_size, places = writes[0][0].shape[2], slots.cpu().numpy()  # numpy is far quicker on so few numbers
    written = None if places.min(initial=0) >= 0 else torch.from_numpy(places >= 0)
    blocks, offsets = map(torch.from_numpy, divmod(places[places >= 0], page_size))
    for cache, heads in writes:
        heads = heads if written is None else heads[written]
        if cache.dtype != heads.dtype:
            largest = torch.finfo(cache.dtype).max
            heads = heads.clamp(-largest, largest).to(cache.dtype)
        cache[blocks, :, offsets] = heads
