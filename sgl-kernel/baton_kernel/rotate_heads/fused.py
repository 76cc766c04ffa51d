"""A norm, RoPE and a cache write for any part of a head, in one Triton kernel."""

import triton.language as tl
from torch import Tensor

from baton_kernel.add_rms_norm.fused import inverse_root
from baton_kernel.cache_access import field_arguments, key_offsets, store_in_cache
from baton_kernel.launch import cdiv, jit, next_power_of_2
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.rotate_heads.reference import HeadNorm, Rope

_TILE_ELEMENTS = 2048


def rotate_heads(
    x: Tensor, places: Places, rope: Rope, norm: HeadNorm | None = None, target: PagedField | None = None
) -> Tensor:
    (tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    block_dim, (eps, weight, bias) = next_power_of_2(dim), norm or HeadNorm(0.0)
    block_heads = max(1, _TILE_ELEMENTS // block_dim)
    _rotate_heads[(cdiv(tokens * heads, block_heads),)](
        *(x, *x.stride()[:2], out, tokens, places.rows, places.positions, rope.cos_sin, eps, weight, bias),
        *field_arguments(target),
        HEADS=heads,
        DIM=dim,
        NORMED=0 if norm is None else dim if weight is None else len(weight),
        START=rope.start,
        HALF=rope.cos_sin.shape[1] // 2,
        INTERLEAVED=rope.interleaved,
        INVERSE=rope.is_inverse,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
        **pdl_options(),
    )
    return out


@jit("tokens", "rows", "positions", "table", "table_stride")
def _rotate_heads(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_head_stride: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    cache: tl.tensor | None,
    table: tl.tensor | None,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
    START: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # What follows may be another library's kernel, which need not expect the cache to be changing.
    await_inputs(PDL, ADMIT_NEXT=False)
    # What a row has once stays a vector: as a column, it would be loaded again for each of a thread's elements.
    row = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    token, column = row // HEADS, tl.arange(0, BLOCK_DIM)[None, :]
    is_real, place = token < tokens, column - START
    inside, turns = is_real[:, None] & (column < DIM), is_real[:, None] & (place >= 0) & (place < 2 * HALF)
    if INTERLEAVED:
        pair, is_first, other = place >> 1, place & 1 == 0, START + (place ^ 1)
    else:
        is_first = place < HALF
        pair, other = tl.where(is_first, place, place - HALF), column + tl.where(is_first, HALF, -HALF)

    # Each element is loaded a second time, from the L1 cache, beside the one that it is rotated with.
    source = x + (token * x_stride + row % HEADS * x_head_stride)[:, None]
    own = tl.load(source + column, inside, other=0.0).to(tl.float32)
    partner = tl.load(source + other, turns, other=0.0).to(tl.float32)
    if NORMED > 0:
        mean = 0.0
        if bias is not None:
            mean = tl.sum(tl.where(column < NORMED, own, 0.0), 1)[:, None] / NORMED
        centred = tl.where(column < NORMED, own - mean, 0.0)
        inverse_rms = inverse_root(tl.sum(centred * centred, 1) / NORMED + eps)[:, None]
        own = _normalise(own, column, inside & (column < NORMED), mean, inverse_rms, weight, bias)
        partner = _normalise(partner, other, turns & (other < NORMED), mean, inverse_rms, weight, bias)

    position = tl.load(positions + token, is_real, other=0)
    angles = cos_sin + (position - position % RATIO)[:, None] * (2 * HALF) + pair
    cos, sin = tl.load(angles, turns, other=1.0), tl.load(angles + HALF, turns, other=0.0)
    result = (own * cos + partner * tl.where(is_first != INVERSE, -sin, sin)).to(out.dtype.element_ty)
    tl.store(out + row[:, None] * DIM + column, result, inside)
    if cache is not None:
        ends = is_real & ((position + 1) % RATIO == 0)
        blocks = table + tl.load(rows + token, ends, other=0) * table_stride
        offset = key_offsets(blocks, position // RATIO, ends, block_stride, PAGE_SIZE, RATIO, DIM)
        store_in_cache(cache + offset[:, None] + column, result, ends[:, None] & (column < DIM))


@jit()
def _normalise(
    x: tl.tensor,
    column: tl.tensor,
    covered: tl.tensor,
    mean: tl.tensor,
    inverse_rms: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
) -> tl.tensor:
    normalised, column = (x - mean) * inverse_rms, tl.broadcast_to(column, x.shape)
    if weight is not None:
        normalised *= tl.load(weight + column, covered, other=0.0).to(tl.float32)
    if bias is not None:
        normalised += tl.load(bias + column, covered, other=0.0).to(tl.float32)
    return tl.where(covered, normalised, x)
