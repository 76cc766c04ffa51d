"""Flash-decoding over a paged KV cache, in Triton. The query heads of a GQA group are the rows of a tile."""

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import cast_for_cache
from baton_kernel.fitting import fitted
from baton_kernel.flash_decoding import empty_partials, merge_splits, record_run, split_length
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, attend, empty_softmax, with_sinks
from baton_kernel.pdl import await_inputs, pdl_options

# Sequences have no more splits than this, unless they are too few to give each SM two programs.
_MAX_SPLITS = 32
# About five waves of the three that an SM holds at once, so that sequences of unequal length even out.
_PROGRAMS_PER_SM = 16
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
    block_keys = max(MIN_DOT_SIZE, min(64, _KEY_TILE_BYTES // (block_dim * q.element_size())))
    max_tiles = cdiv(window or table.shape[1] * page_size, block_keys)
    sms, unsplit = sm_count(q.device), batch * kv_heads
    splits = min(max_tiles, max(_MAX_SPLITS, 2 * sms // unsplit), cdiv(_PROGRAMS_PER_SM * sms, unsplit))
    partials = empty_partials(out, batch * splits)
    # Adjacent sequences run the same split side by side, so those of one row find its pages in the L2 cache.
    _attend_split[(kv_heads, batch, splits)](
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
        # The table and the pages it names each take two stages, which double-buffers K and V.
        num_stages=5 if q.element_size() == 2 else 1,
        **pdl_options(),
    )
    if splits > 1:
        merge_splits(partials, out)
    return out


@fitted({"BLOCK_KEYS": 32}, {"num_stages": 3}, {"BLOCK_KEYS": 16, "num_stages": 1})
@jit("table", "rows", "lengths", "firsts", "table_stride")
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
    await_inputs(PDL)
    kv_head, sequence, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + sequence).to(tl.int32)
    blocks = table + tl.load(rows + sequence) * table_stride
    seen = length if firsts is None else length - tl.load(firsts + sequence).to(tl.int32)
    if WINDOW is not None:
        seen = tl.minimum(seen, WINDOW)
    keys = split_length(seen, splits, BLOCK_KEYS)
    used = tl.cdiv(seen, keys)
    if split == 0 and kv_head == 0:
        record_run(runs, sequence, sequence * splits, used)
    if split >= used:
        return
    start = length - seen + split * keys
    stop = tl.minimum(start + keys, length)

    member = tl.arange(0, BLOCK_GROUP)
    head = kv_head * GROUP + member
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (member < GROUP)[:, None] & (dim < HEAD_DIM)
    queries = tl.load(q + sequence * q_stride + head[:, None] * q_head_stride + dim, inside, other=0.0)
    queries = cast_for_cache(queries, k_cache)
    k_head, v_head = k_cache + kv_head * head_stride, v_cache + kv_head * head_stride
    aligned: tl.constexpr = firsts is None and WINDOW is None
    weighted, peak, total = empty_softmax(BLOCK_GROUP, BLOCK_DIM)
    if sinks is not None:
        peak, total = with_sinks(peak, total, sinks + head, (member < GROUP) & (split == 0))
    weighted, peak, total = attend(
        queries, weighted, peak, total, k_head, v_head, blocks, start, stop, stop - 1,
        scale_log2, block_stride, SLOT_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, aligned, WINDOW=None, MASKED=True,
    )  # fmt: skip

    result, heads = weighted / total[:, None], tl.num_programs(0) * GROUP
    if used == 1:
        tl.store(out + (sequence * heads + head)[:, None] * HEAD_DIM + dim, result.to(out.dtype.element_ty), inside)
    else:
        row = (sequence * splits + split) * heads + head
        tl.store(results + row[:, None] * HEAD_DIM + dim, result, inside)
        tl.store(log_totals + row, peak + tl.log2(total), member < GROUP)
