"""Flash attention for prefill over a paged KV cache, in Triton.

A tile's rows are the (token, query head) pairs of one GQA group, so a decode step mixed into the batch costs one tile
for each KV head.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.fitting import fitted
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, attend, empty_softmax, with_sinks
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.query_tiles import count_tiles, locate_tile


def prefill_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    scale: float,
    window: int | None = None,
    firsts: Tensor | None = None,
    out: Tensor | None = None,
    sinks: Tensor | None = None,
    block: int = 1,
) -> Tensor:
    tokens, q_heads, head_dim = q.shape
    _, kv_heads, page_size, _ = k_cache.shape
    batch, group = rows.shape[0], q_heads // kv_heads
    block_dim = max(MIN_DOT_SIZE, next_power_of_2(head_dim))
    out = q.new_empty(q.shape) if out is None else out
    _attend_tile[lambda tile: (count_tiles(tokens * group, batch, tile["BLOCK_ROWS"]) * kv_heads,)](
        q,
        kernel_view(k_cache),
        kernel_view(v_cache),
        table,
        rows,
        lengths,
        firsts,
        sinks,
        query_starts,
        out,
        batch,
        scale * LOG2_E,
        *q.stride()[:2],
        *k_cache.stride()[:2],
        table.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        SLOT_STRIDE=k_cache.stride(2),
        PAGE_SIZE=page_size,
        WINDOW=window,
        SEEN_TOGETHER=block,
        HEAD_DIM=head_dim,
        BLOCK_DIM=block_dim,
        **_tiling(block_dim, q.element_size()),
        **pdl_options(),
    )
    return out


def _tiling(block_dim: int, element_bytes: int) -> dict[str, int]:
    if element_bytes == 4:  # Exact fp32 GEMMs bypass the tensor cores and hold their operands in registers.
        return {"BLOCK_ROWS": 32, "BLOCK_KEYS": 32 if block_dim <= 64 else 16, "num_warps": 8, "num_stages": 1}
    return {"BLOCK_ROWS": 128, "BLOCK_KEYS": 64 if block_dim <= 128 else 32, "num_warps": 8, "num_stages": 3}


@fitted(
    {"num_stages": 2}, {"BLOCK_ROWS": 64, "BLOCK_KEYS": 32}, {"num_stages": 1}, {"BLOCK_ROWS": 16, "BLOCK_KEYS": 16}
)
@jit("table", "rows", "lengths", "firsts", "query_starts", "batch", "table_stride")
def _attend_tile(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    firsts: tl.tensor | None,
    sinks: tl.tensor | None,
    query_starts: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    scale_log2: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SEEN_TOGETHER: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # Late tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, (program % KV_HEADS).to(tl.int64)
    sequence, first_row = locate_tile(tile, query_starts, batch, GROUP, BLOCK_ROWS)
    query_start = tl.load(query_starts + sequence).to(tl.int32)
    query_length = tl.load(query_starts + sequence + 1).to(tl.int32) - query_start
    prefix_length = tl.load(lengths + sequence).to(tl.int32) - query_length
    blocks = table + tl.load(rows + sequence) * table_stride
    if first_row >= query_length * GROUP:
        return

    row = (first_row + tl.arange(0, BLOCK_ROWS))[:, None]
    query = row // GROUP
    token, head = (query_start + query).to(tl.int64), kv_head * GROUP + row % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (query < query_length) & (dim < HEAD_DIM)
    queries = tl.load(q + token * q_stride + head * q_head_stride + dim, inside, other=0.0)

    first_position = prefix_length + first_row // GROUP
    stop = prefix_length + tl.minimum((first_row + BLOCK_ROWS - 1) // GROUP + 1, query_length)
    position = tl.minimum(prefix_length + query, stop - 1)
    if SEEN_TOGETHER > 1:
        stop = tl.minimum(tl.cdiv(stop, SEEN_TOGETHER) * SEEN_TOGETHER, prefix_length + query_length)
        position = tl.minimum((position // SEEN_TOGETHER + 1) * SEEN_TOGETHER, stop) - 1
    k_head, v_head = k_cache + kv_head * head_stride, v_cache + kv_head * head_stride
    aligned: tl.constexpr = firsts is None and WINDOW is None
    weighted, peak, total = empty_softmax(BLOCK_ROWS, BLOCK_DIM)
    if sinks is not None:
        own_heads = kv_head * GROUP + (first_row + tl.arange(0, BLOCK_ROWS)) % GROUP
        peak, total = with_sinks(peak, total, sinks + own_heads, own_heads >= 0)
    # The whole tiles of keys from `shared` to `diagonal` are visible to every row, and need no mask.
    shared = 0 if firsts is None else tl.load(firsts + sequence).to(tl.int32)
    if WINDOW is not None:
        start = tl.maximum(first_position - WINDOW + 1, shared)
        shared = start + tl.cdiv(tl.maximum(stop - WINDOW - start, 0), BLOCK_KEYS) * BLOCK_KEYS
        weighted, peak, total = attend(
            queries, weighted, peak, total, k_head, v_head, blocks, start, tl.minimum(shared, stop), position,
            scale_log2, block_stride, SLOT_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, aligned, WINDOW, MASKED=True,
        )  # fmt: skip
    diagonal = shared + tl.maximum(first_position + 1 - shared, 0) // BLOCK_KEYS * BLOCK_KEYS
    weighted, peak, total = attend(
        queries, weighted, peak, total, k_head, v_head, blocks, shared, diagonal, position,
        scale_log2, block_stride, SLOT_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, aligned, WINDOW=None, MASKED=False,
    )  # fmt: skip
    weighted, peak, total = attend(
        queries, weighted, peak, total, k_head, v_head, blocks, diagonal, stop, position,
        scale_log2, block_stride, SLOT_STRIDE, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, aligned, WINDOW=None, MASKED=True,
    )  # fmt: skip
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + (token * (KV_HEADS * GROUP) + head) * HEAD_DIM + dim, result, inside)
