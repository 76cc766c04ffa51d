"""Flash-decoding over a paged KV cache, in Triton. The query heads of a GQA group are the rows of a tile."""

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import cast_for_cache, tile_blocks, tile_offsets
from baton_kernel.fitting import fitted
from baton_kernel.flash_decoding import (
    count_visible,
    empty_partials,
    locate_split,
    merge_splits,
    record_run,
    split_length,
)
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import jit, next_power_of_2, sm_count
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, attend, empty_softmax, with_sinks
from baton_kernel.pdl import PREFETCH_BYTES, await_inputs, pdl_options, prefetch

_PROGRAMS_PER_SM = 2  # that its shared memory holds
_KEY_TILE_BYTES = 16 * 1024


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None = None,
    firsts: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    batch, q_heads, head_dim = q.shape
    _, kv_heads, page_size, _ = k_cache.shape
    out = q.new_empty(q.shape) if out is None else out
    if batch == 0:
        return out
    group = q_heads // kv_heads
    block_dim = max(MIN_DOT_SIZE, next_power_of_2(head_dim))
    cache_bytes = 4 if q.element_size() == 4 else k_cache.element_size()
    # An FP8 cache is bound by the loop's instructions, so its tiles have more keys, and fewer stages.
    block_keys = max(MIN_DOT_SIZE, _KEY_TILE_BYTES // (max(block_dim, 128) * cache_bytes))
    stages = {1: 3, 2: 4, 4: 1}[cache_bytes]
    wave = max(1, _PROGRAMS_PER_SM * sm_count(q.device) // kv_heads)
    partials = empty_partials(out, wave + batch)
    _attend_split[(kv_heads, wave + batch)](
        q,
        kernel_view(k_cache),
        kernel_view(v_cache),
        table,
        rows,
        lengths,
        firsts,
        sinks,
        out,
        *partials,
        batch,
        wave,
        scale * LOG2_E,
        *q.stride()[:2],
        *k_cache.stride()[:2],
        table.stride(0),
        GROUP=group,
        SLOT_STRIDE=k_cache.stride(2),
        PAGE_SIZE=page_size,
        BLOCK_GROUP=max(MIN_DOT_SIZE, next_power_of_2(group)),
        WINDOW=window,
        HEAD_DIM=head_dim,
        BLOCK_DIM=block_dim,
        BLOCK_KEYS=block_keys,
        num_warps=4,
        num_stages=stages,
        **pdl_options(),
    )
    merge_splits(partials, out)
    return out


@fitted(
    {"num_stages": 3}, {"BLOCK_KEYS": 64}, {"BLOCK_KEYS": 32}, {"num_stages": 2}, {"BLOCK_KEYS": 16, "num_stages": 1}
)
@jit("table", "rows", "lengths", "firsts", "batch", "wave", "table_stride")
def _attend_split(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    firsts: tl.tensor | None,
    sinks: tl.tensor | None,
    out: tl.tensor,
    results: tl.tensor,
    log_totals: tl.tensor,
    runs: tl.tensor,
    batch: tl.tensor,
    wave: tl.tensor,
    scale_log2: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    GROUP: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, first, splits = locate_split(split, lengths, firsts, batch, wave, WINDOW, BLOCK_KEYS)
    length = tl.load(lengths + sequence, sequence < batch, other=0).to(tl.int32)
    blocks = table + tl.load(rows + sequence, sequence < batch, other=0) * table_stride
    seen = count_visible(lengths, firsts, sequence, batch, WINDOW)
    keys = split_length(seen, splits, BLOCK_KEYS)
    start, used = length - seen + (split - first) * keys, tl.cdiv(seen, keys)
    stop = tl.minimum(start + keys, length)
    k_head, v_head = k_cache + kv_head * head_stride, v_cache + kv_head * head_stride
    aligned: tl.constexpr = firsts is None and WINDOW is None
    if PDL and start < length:
        block = tile_blocks(blocks, start, stop, PAGE_SIZE, BLOCK_KEYS)
        apart: tl.constexpr = PREFETCH_BYTES * 8 // k_cache.dtype.element_ty.primitive_bitwidth
        columns = tl.minimum(tl.arange(0, max(1, BLOCK_DIM // apart)) * apart, HEAD_DIM - 1)[None, :]
        offset = tile_offsets(block, start, block_stride, SLOT_STRIDE, PAGE_SIZE, aligned) + columns
        prefetch(k_head + offset)
        prefetch(v_head + offset)

    await_inputs(PDL)
    if sequence < batch and split == first and kv_head == 0:
        record_run(runs, sequence, first, used)
    if start >= length:
        return
    member = tl.arange(0, BLOCK_GROUP)
    head = kv_head * GROUP + member
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (member < GROUP)[:, None] & (dim < HEAD_DIM)
    queries = tl.load(q + sequence * q_stride + head[:, None] * q_head_stride + dim, inside, other=0.0)
    queries = cast_for_cache(queries, k_cache)
    weighted, peak, total = empty_softmax(BLOCK_GROUP, BLOCK_DIM)
    if sinks is not None:
        peak, total = with_sinks(peak, total, sinks + head, (member < GROUP) & (split == first))
    weighted, peak, total = attend(
        queries, weighted, peak, total, k_head, v_head, blocks, start, stop, stop - 1,
        scale_log2, block_stride, SLOT_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, aligned, WINDOW=None, MASKED=True,
    )  # fmt: skip

    result, heads = weighted / total[:, None], tl.num_programs(0) * GROUP
    if used == 1:
        tl.store(out + (sequence * heads + head)[:, None] * HEAD_DIM + dim, result.to(out.dtype.element_ty), inside)
    else:
        row = split * heads + head
        tl.store(results + row[:, None] * HEAD_DIM + dim, result, inside)
        tl.store(log_totals + row, peak + tl.log2(total), member < GROUP)
