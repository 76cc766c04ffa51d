"""Sparse attention in Triton. A program has one token's heads as the rows of its tile, and gathers that token's keys.

Prefill and decode are alike, except that a few tokens have their keys split as in flash-decoding.
"""

import math

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import (
    cast_for_cache,
    field_arguments,
    key_offsets,
    load_cached,
    load_values,
    visible_keys,
)
from baton_kernel.fitting import fitted
from baton_kernel.flash_decoding import empty_partials, merge_splits, record_run, split_length
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.limits import limits_of
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, empty_softmax, fold, with_sinks
from baton_kernel.paged_field import Places
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.sparse_attention.reference import KeySet

_MIN_SPLIT_KEYS = 128


def sparse_attention(
    q: Tensor,
    q_rope: Tensor | None,
    places: Places,
    scale: float,
    sinks: Tensor | None,
    keys: KeySet,
    more_keys: KeySet | None = None,
) -> Tensor:
    (tokens, heads, dim), out = q.shape, q.new_empty(q.shape)
    rope_dim, is_narrow = 0 if q_rope is None else q_rope.shape[2], heads <= 16 or q.element_size() == 4
    block_heads, most = 16 if is_narrow else 64, max(each.limit for each in (keys, more_keys) if each is not None)
    splits = max(1, min(sm_count(q.device) // (tokens * cdiv(heads, block_heads)), most // _MIN_SPLIT_KEYS))
    partials = empty_partials(out, tokens * splits if splits > 1 else 0)
    _attend_sparsely[lambda tile: (tokens * cdiv(heads, tile["BLOCK_HEADS"]), splits)](
        *(q, *q.stride()[:2], q_rope, *((0, 0) if q_rope is None else q_rope.stride()[:2])),
        *(*places, scale * LOG2_E, sinks, out, *partials, *_set_arguments(keys), *_set_arguments(more_keys)),
        HEADS=heads,
        DIM=dim,
        ROPE_DIM=rope_dim,
        BLOCK_DIM=max(MIN_DOT_SIZE, next_power_of_2(dim)),
        BLOCK_ROPE=max(MIN_DOT_SIZE, next_power_of_2(rope_dim or 1)),
        BLOCK_HEADS=block_heads,
        BLOCK_KEYS=32 if q.element_size() == 2 else 16,
        # The tiles of keys that are loaded ahead. ROCm has no room for any, and takes long to compile them.
        LEAD=2 if q.element_size() == 2 and limits_of(q.device).has_ptx else 0,
        num_warps=4 if is_narrow else 8,
        **pdl_options(),
    )
    if splits > 1:
        merge_splits(partials, out)
    return out


def _set_arguments(keys: KeySet | None) -> tuple[Tensor | int | None, ...]:
    if keys is None:
        return *field_arguments(None), None, 0, None, None, 0
    return *field_arguments(keys.field), keys.chosen, keys.limit, *_hot_arguments(keys)


def _hot_arguments(keys: KeySet) -> tuple[Tensor | None, Tensor | None, int]:
    """A set's hot buffer and slots, and the alignment that every key has, in either place."""
    if (hot := keys.hot) is None:
        return None, None, 0
    cache = keys.field.cache
    strides = (elements * cache.itemsize for elements in (cache.stride(0), cache.shape[2]))
    return kernel_view(hot), keys.slots, math.gcd(16, cache.data_ptr(), hot.data_ptr(), *strides)


@fitted({"BLOCK_HEADS": 32}, {"LEAD": 1}, {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "LEAD": 0})
@jit(
    *("rows", "positions", "firsts"),
    *("table", "table_stride", "limit", "more_table", "more_table_stride", "more_limit"),
)
def _attend_sparsely(
    q: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    q_rope: tl.tensor | None,
    rope_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    scale_log2: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    results: tl.tensor,
    log_totals: tl.tensor,
    runs: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    chosen: tl.tensor | None,
    limit: tl.tensor,
    hot: tl.tensor | None,
    slots: tl.tensor | None,
    ALIGN_BYTES: tl.constexpr,
    more_cache: tl.tensor | None,
    more_table: tl.tensor | None,
    more_block_stride: tl.tensor,
    more_table_stride: tl.tensor,
    MORE_PAGE_SIZE: tl.constexpr,
    MORE_RATIO: tl.constexpr,
    more_chosen: tl.tensor | None,
    more_limit: tl.tensor,
    more_hot: tl.tensor | None,
    more_slots: tl.tensor | None,
    MORE_ALIGN_BYTES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    LEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # A token's tiles of heads run side by side, so all but the first find its keys in the L2 cache.
    head_tiles: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, split, splits = (tl.program_id(0) // head_tiles).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head = (tl.program_id(0) % head_tiles * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    dim, rope_dim, row = tl.arange(0, BLOCK_DIM)[None, :], tl.arange(0, BLOCK_ROPE)[None, :], tl.load(rows + token)
    inside = (head < HEADS)[:, None] & (dim < DIM)
    queries = tl.load(q + token * q_stride + head[:, None] * q_head_stride + dim, inside, other=0.0)
    rope_queries = None
    if q_rope is not None:
        rope_rows = q_rope + token * rope_stride + head[:, None] * rope_head_stride
        rope_queries = tl.load(rope_rows + rope_dim, (head < HEADS)[:, None] & (rope_dim < ROPE_DIM), other=0.0)
    if BLOCK_HEADS < 64:  # Triton keeps queries that it has cast in registers, where more heads have no room.
        queries = cast_for_cache(queries, cache)
        if q_rope is not None:
            rope_queries = cast_for_cache(rope_queries, cache)

    weighted, peak, total = empty_softmax(BLOCK_HEADS, BLOCK_DIM)
    if sinks is not None:
        peak, total = with_sinks(peak, total, sinks + head, (head < HEADS) & (split == 0))
    weighted, peak, total = _attend_set(
        queries, rope_queries, weighted, peak, total, token, positions, firsts, scale_log2,
        cache, table + row * table_stride, block_stride, chosen, limit, hot, slots, ALIGN_BYTES,
        PAGE_SIZE, RATIO, DIM, ROPE_DIM, BLOCK_KEYS, LEAD,
    )  # fmt: skip
    if more_cache is not None:
        weighted, peak, total = _attend_set(
            queries, rope_queries, weighted, peak, total, token, positions, firsts, scale_log2,
            more_cache, more_table + row * more_table_stride, more_block_stride, more_chosen, more_limit,
            more_hot, more_slots, MORE_ALIGN_BYTES, MORE_PAGE_SIZE, MORE_RATIO, DIM, ROPE_DIM, BLOCK_KEYS, LEAD,
        )  # fmt: skip

    result = weighted / tl.where(total == 0, 1.0, total)[:, None]  # a late split may have no keys
    if splits == 1:
        tl.store(out + (token * HEADS + head)[:, None] * DIM + dim, result.to(out.dtype.element_ty), inside)
    else:
        record_run(runs, token, token * splits, splits)
        place = (token * splits + split) * HEADS + head
        tl.store(results + place[:, None] * DIM + dim, result, inside)
        tl.store(log_totals + place, peak + tl.log2(tl.where(total == 0, 1.0, total)), head < HEADS)


@jit()
def _attend_set(
    queries: tl.tensor,
    rope_queries: tl.tensor | None,
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    token: tl.tensor,
    positions: tl.tensor,
    firsts: tl.tensor | None,
    scale_log2: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    chosen: tl.tensor | None,
    limit: tl.tensor,
    hot: tl.tensor | None,
    slots: tl.tensor | None,
    ALIGN_BYTES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    LEAD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds this split's share of a set into the running softmax. A set has at most `limit` keys for a token."""
    first, stop = visible_keys(positions, firsts, token, RATIO)
    count = tl.maximum(tl.minimum(stop - first, limit), 0)
    share = split_length(count, tl.num_programs(1), BLOCK_KEYS)
    start, dim = tl.program_id(1) * share, tl.arange(0, queries.shape[1])[None, :]
    # Triton shares the stages among the loads that depend on each other: a key's number, its block, and the key.
    stages: tl.constexpr = 1 + LEAD * (2 if chosen is None else 3)
    for done in tl.range(0, tl.minimum(share, count - start), BLOCK_KEYS, num_stages=stages, disable_licm=True):
        place = start + done + tl.arange(0, BLOCK_KEYS)
        present = place < count
        number = stop - count + place if chosen is None else tl.load(chosen + token * limit + place, present, other=0)
        offsets = key_offsets(blocks, number, present, block_stride, PAGE_SIZE, RATIO, DIM + ROPE_DIM)
        if slots is None or hot is None:
            keys = cache + offsets[:, None]
        else:  # ROCm's compiler cannot choose between pointers into two tensors, so this chooses between addresses
            slot = tl.load(slots + token * limit + place, present, other=-1).to(tl.int64)
            item_bytes: tl.constexpr = cache.dtype.element_ty.primitive_bitwidth // 8
            in_hot = hot.to(tl.int64) + slot * ((DIM + ROPE_DIM) * item_bytes)
            address = tl.where(slot < 0, cache.to(tl.int64) + offsets * item_bytes, in_hot)
            keys = tl.multiple_of(address.to(cache.dtype), ALIGN_BYTES)[:, None]
        values = load_values(keys + dim, present[:, None] & (dim < DIM), queries.dtype)
        scores = tl.dot(queries, tl.trans(values), input_precision="ieee") * scale_log2
        if rope_queries is not None:
            rope_dim = tl.arange(0, rope_queries.shape[1])[None, :]
            rest = load_cached(keys + DIM + rope_dim, present[:, None] & (rope_dim < ROPE_DIM), queries.dtype)
            scores += tl.dot(rope_queries, tl.trans(rest), input_precision="ieee") * scale_log2
        # As in `latent_decode`, the separate scaling and the branch keep 8 warps from computing each score twice.
        if start + done + BLOCK_KEYS > count:
            scores = tl.where(present[None, :], scores, -float("inf"))
        weighted, peak, total = fold(scores, values, weighted, peak, total, 1.0)
    return weighted, peak, total
