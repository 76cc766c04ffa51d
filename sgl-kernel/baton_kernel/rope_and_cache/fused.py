"""QK norm, RoPE and the KV cache write for GQA, in one Triton kernel."""

import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import apply_gain, inverse_root
from baton_kernel.cache_access import slot_offset, store_in_cache
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.pdl import await_inputs, pdl_options

_TILE_ELEMENTS = 1024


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
    _, kv_heads, page_size, head_dim = k_cache.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // head_dim
    q_heads = heads - 2 * kv_heads
    q = qkv.new_empty((tokens, q_heads, head_dim))
    block_dim = next_power_of_2(head_dim)
    block_heads = max(1, _TILE_ELEMENTS // block_dim)
    _rope_and_cache[(cdiv(tokens * heads, block_heads),)](
        qkv,
        positions,
        cos_sin,
        q_norm,
        k_norm,
        kernel_view(k_cache),
        kernel_view(v_cache),
        slots,
        q,
        tokens,
        eps,
        qkv.stride(0),
        cos_sin.stride(0),
        *k_cache.stride()[:3],
        Q_HEADS=q_heads,
        KV_HEADS=kv_heads,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        HALF=cos_sin.shape[1] // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
        **pdl_options(),
    )
    return q


@jit("positions", "slots", "tokens")
def _rope_and_cache(
    qkv: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    q: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    qkv_stride: tl.tensor,
    cos_sin_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row of the tile is one head of one token, be it Q, K or V, so no head count wastes lanes."""
    await_inputs(PDL)
    heads: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    row = (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    token = (row // heads).to(tl.int64)
    head = (row % heads).to(tl.int64)
    is_q = head < Q_HEADS
    is_v = head >= Q_HEADS + KV_HEADS
    is_k = ~is_q & ~is_v
    column = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (token < tokens) & (column < HEAD_DIM)
    # Each element is loaded a second time, from the L1 cache, beside the one that it is rotated with.
    partner_column, turns = (column + HALF) % (2 * HALF), inside & ~is_v & (column < 2 * HALF)

    position = tl.load(positions + token, token < tokens, other=0).to(tl.int64)
    slot = tl.load(slots + token, token < tokens, other=-1)
    source = qkv + token * qkv_stride + head * HEAD_DIM
    own, partner = tl.load(source + column, inside, other=0.0), tl.load(source + partner_column, turns, other=0.0)
    angles = cos_sin + position * cos_sin_stride + column % HALF
    cos, sin = tl.load(angles, turns, other=1.0), tl.load(angles + HALF, turns, other=0.0)

    cached = inside & (slot >= 0)
    in_cache = slot_offset(slot, block_stride, slot_stride, PAGE_SIZE) + column
    store_in_cache(v_cache + in_cache + (head - Q_HEADS - KV_HEADS) * head_stride, own, cached & is_v)

    inverse_rms = inverse_root(tl.sum(own.to(tl.float32) * own.to(tl.float32), 1) / HEAD_DIM + eps)[:, None]
    if q_norm is not None:
        own = _normalise(own, inverse_rms, q_norm + column, inside & is_q)
        partner = _normalise(partner, inverse_rms, q_norm + partner_column, turns & is_q)
    if k_norm is not None:
        own = _normalise(own, inverse_rms, k_norm + column, inside & is_k)
        partner = _normalise(partner, inverse_rms, k_norm + partner_column, turns & is_k)
    rotated = (own.to(tl.float32) * cos + partner.to(tl.float32) * tl.where(column < HALF, -sin, sin)).to(own.dtype)
    tl.store(q + (token * Q_HEADS + head) * HEAD_DIM + column, rotated, inside & is_q)
    store_in_cache(k_cache + in_cache + (head - Q_HEADS) * head_stride, rotated, cached & is_k)


@jit()
def _normalise(x: tl.tensor, inverse_rms: tl.tensor, gains: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    gain = tl.load(tl.broadcast_to(gains, x.shape), chosen, other=0.0)
    return tl.where(chosen, apply_gain(x.to(tl.float32) * inverse_rms, gain, x.dtype), x)
