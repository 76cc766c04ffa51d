import triton.language as tl
from torch import Tensor

from baton_kernel.launch import ceil_div, jit, next_power_of_2

_TILE_PAIRS = 1024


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
    block_half = next_power_of_2(head_dim // 2)
    block_heads = max(1, _TILE_PAIRS // block_half)
    _rope_and_cache[(ceil_div(tokens * heads, block_heads),)](
        qkv,
        positions,
        cos_sin,
        q_norm,
        k_norm,
        k_cache,
        v_cache,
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
        HALF=head_dim // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=block_half,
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
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """A row of the tile is one head of one token, be it Q, K or V, so no head count wastes lanes."""
    heads: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    row = (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    token = (row // heads).to(tl.int64)
    head = (row % heads).to(tl.int64)
    is_q = head < Q_HEADS
    is_v = head >= Q_HEADS + KV_HEADS
    is_k = ~is_q & ~is_v
    column = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (token < tokens) & (column < HALF)

    position = tl.load(positions + token, token < tokens, other=0)
    slot = tl.load(slots + token, token < tokens, other=-1)
    source = qkv + token * qkv_stride + head * (2 * HALF) + column
    first = tl.load(source, inside, other=0.0)
    second = tl.load(source + HALF, inside, other=0.0)
    angles = cos_sin + position * cos_sin_stride + column
    cos = tl.load(angles, inside & ~is_v, other=0.0)
    sin = tl.load(angles + HALF, inside & ~is_v, other=0.0)

    cached = inside & (slot >= 0)
    in_cache = slot // PAGE_SIZE * block_stride + slot % PAGE_SIZE * slot_stride + column
    _store_halves(v_cache + in_cache + (head - Q_HEADS - KV_HEADS) * head_stride, first, second, cached & is_v, HALF)

    if q_norm is not None:
        first, second = _normalise(first, second, q_norm, is_q, column, eps, HALF)
    if k_norm is not None:
        first, second = _normalise(first, second, k_norm, is_k, column, eps, HALF)
    first, second = first.to(tl.float32), second.to(tl.float32)
    first, second = first * cos - second * sin, second * cos + first * sin
    _store_halves(q + (token * Q_HEADS + head) * (2 * HALF) + column, first, second, inside & is_q, HALF)
    _store_halves(k_cache + in_cache + (head - Q_HEADS) * head_stride, first, second, cached & is_k, HALF)


@jit()
def _normalise(
    first: tl.tensor,
    second: tl.tensor,
    weight: tl.tensor,
    chosen: tl.tensor,
    column: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies an RMS norm to the chosen rows, given and returned as their two halves."""
    dtype = first.dtype
    wide_first, wide_second = first.to(tl.float32), second.to(tl.float32)
    mean_square = tl.sum(wide_first * wide_first + wide_second * wide_second, 1) / (2 * HALF)
    inverse_rms = tl.rsqrt(mean_square + eps)[:, None]
    gain_first = tl.load(weight + column, column < HALF, other=0.0).to(tl.float32)
    gain_second = tl.load(weight + HALF + column, column < HALF, other=0.0).to(tl.float32)
    normed_first = ((wide_first * inverse_rms).to(dtype).to(tl.float32) * gain_first).to(dtype)
    normed_second = ((wide_second * inverse_rms).to(dtype).to(tl.float32) * gain_second).to(dtype)
    return tl.where(chosen, normed_first, first), tl.where(chosen, normed_second, second)


@jit()
def _store_halves(target: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(target, first.to(target.dtype.element_ty), mask)
    tl.store(target + HALF, second.to(target.dtype.element_ty), mask)
