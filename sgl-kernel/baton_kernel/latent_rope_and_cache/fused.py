"""MLA's RoPE, latent norm and KV cache write, in one Triton kernel."""

import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import apply_gain, inverse_root
from baton_kernel.cache_access import slot_offset, store_in_cache
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options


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
    tokens, heads, head_dim = q.shape
    rank, rope_dim = norm.shape[0], cos_sin.shape[1]
    _latent_rope_and_cache[(tokens,)](
        q,
        kv,
        positions,
        cos_sin,
        norm,
        kernel_view(cache),
        slots,
        eps,
        *q.stride()[:2],
        kv.stride(0),
        cos_sin.stride(0),
        cache.stride(0),
        cache.stride(2),
        INTERLEAVED=interleaved,
        HEADS=heads,
        PAGE_SIZE=cache.shape[2],
        NOPE_DIM=head_dim - rope_dim,
        RANK=rank,
        HALF=rope_dim // 2,
        BLOCK_HEADS=next_power_of_2(heads),
        BLOCK_RANK=next_power_of_2(rank),
        BLOCK_HALF=next_power_of_2(rope_dim // 2),
        num_warps=2 if heads <= 32 else 4,
        **pdl_options(),
    )
    return q


@jit("positions", "slots")
def _latent_rope_and_cache(
    q: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    norm: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    kv_stride: tl.tensor,
    cos_sin_stride: tl.tensor,
    block_stride: tl.tensor,
    slot_stride: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # What follows may be another library's kernel, which need not expect the cache to be changing.
    await_inputs(PDL, ADMIT_NEXT=False)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    source, entry = kv + token * kv_stride, cache + slot_offset(slot, block_stride, slot_stride, PAGE_SIZE)
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * cos_sin_stride + pair
    cos, sin = tl.load(angles, pair < HALF, other=0.0), tl.load(angles + HALF, pair < HALF, other=0.0)

    column = tl.arange(0, BLOCK_RANK)
    latent = tl.load(source + column, column < RANK, other=0.0).to(tl.float32)
    inverse_rms = inverse_root(tl.sum(latent * latent, 0) / RANK + eps)
    normed = apply_gain(latent * inverse_rms, tl.load(norm + column, column < RANK, other=0.0), kv.dtype.element_ty)
    store_in_cache(entry + column, normed, (column < RANK) & (slot >= 0))
    _rotate(source + RANK, entry + RANK, slot >= 0, cos, sin, INTERLEAVED, HALF)

    head = tl.arange(0, BLOCK_HEADS)[:, None]
    tails = q + token * q_stride + head * q_head_stride + NOPE_DIM
    _rotate(tails, tails, head < HEADS, cos, sin, INTERLEAVED, HALF)


@jit()
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    chosen: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Rotates the chosen rows of `source` into `target`, which may be the same."""
    dtype = source.dtype.element_ty
    if INTERLEAVED:
        column = tl.arange(0, 2 * cos.shape[1])[None, :]
        inside = chosen & (column < 2 * HALF)
        row = tl.load(source + column, inside, other=0.0).to(tl.float32)
        first, second = tl.split(tl.reshape(row, (row.shape[0], cos.shape[1], 2)))
        rotated = tl.interleave(first * cos - second * sin, second * cos + first * sin)
        store_in_cache(target + column, rotated.to(dtype), inside)
    else:
        column = tl.arange(0, cos.shape[1])[None, :]
        inside = chosen & (column < HALF)
        first = tl.load(source + column, inside, other=0.0).to(tl.float32)
        second = tl.load(source + HALF + column, inside, other=0.0).to(tl.float32)
        store_in_cache(target + column, (first * cos - second * sin).to(dtype), inside)
        store_in_cache(target + HALF + column, (second * cos + first * sin).to(dtype), inside)
