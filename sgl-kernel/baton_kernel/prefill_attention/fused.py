"""Flash attention over pages.

A tile's rows are (token, query head) pairs that share one KV head, so a decode step mixed into the batch costs one
tile for each KV head. The tiles of all sequences are numbered in one run, so the grid grows with the token count, and
not with the batch size times the longest query.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, attend, empty_softmax

_SEARCH_BLOCK = tl.constexpr(256)


def prefill_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    max_query_length: int,
    scale: float,
) -> Tensor:
    tokens, q_heads, head_dim = q.shape
    _, kv_heads, page_size, _ = k_cache.shape
    batch, group = rows.shape[0], q_heads // kv_heads
    block_dim = max(MIN_DOT_SIZE, next_power_of_2(head_dim))
    tiling = _tiling(block_dim, q.element_size())
    tiles = tokens * group // tiling["BLOCK_ROWS"] + batch
    out = q.new_empty(q.shape)
    _attend_tile[(tiles * kv_heads,)](
        q,
        k_cache,
        v_cache,
        table,
        rows,
        lengths,
        query_starts,
        out,
        batch,
        scale * LOG2_E,
        *q.stride()[:2],
        *k_cache.stride()[:3],
        table.stride(0),
        KV_HEADS=kv_heads,
        GROUP=group,
        PAGE_SIZE=page_size,
        HEAD_DIM=head_dim,
        BLOCK_DIM=block_dim,
        **tiling,
    )
    return out


def _tiling(block_dim: int, element_bytes: int) -> dict[str, int]:
    if element_bytes == 4:  # Exact fp32 products bypass the tensor cores and hold their operands in registers.
        return {"BLOCK_ROWS": 32, "BLOCK_KEYS": 32 if block_dim <= 64 else 16, "num_warps": 8, "num_stages": 1}
    return {"BLOCK_ROWS": 128, "BLOCK_KEYS": 64 if block_dim <= 128 else 32, "num_warps": 8, "num_stages": 5}


@jit()
def _first_tile(
    query_start: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    """One extra tile a sequence covers the rounding, and needs no prefix sum; it may turn out empty."""
    return query_start * GROUP // BLOCK_ROWS + sequence


@jit()
def _sequence_of(
    tile: tl.tensor, query_starts: tl.tensor, batch: tl.tensor, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    begun = tl.zeros((_SEARCH_BLOCK,), tl.int32)
    for first in range(0, batch, _SEARCH_BLOCK):
        sequence = first + tl.arange(0, _SEARCH_BLOCK)
        query_start = tl.load(query_starts + sequence, sequence < batch, other=0).to(tl.int32)
        begun += ((sequence < batch) & (_first_tile(query_start, sequence, GROUP, BLOCK_ROWS) <= tile)).to(tl.int32)
    return tl.sum(begun, 0) - 1


@jit("table", "rows", "lengths", "query_starts", "batch", "table_stride")
def _attend_tile(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    scale_log2: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    block_stride: tl.tensor,
    head_stride: tl.tensor,
    slot_stride: tl.tensor,
    table_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # Late tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, (program % KV_HEADS).to(tl.int64)
    sequence = _sequence_of(tile, query_starts, batch, GROUP, BLOCK_ROWS)
    query_start = tl.load(query_starts + sequence).to(tl.int32)
    query_length = tl.load(query_starts + sequence + 1).to(tl.int32) - query_start
    prefix_length = tl.load(lengths + sequence).to(tl.int32) - query_length
    blocks = table + tl.load(rows + sequence) * table_stride
    first_row = (tile - _first_tile(query_start, sequence, GROUP, BLOCK_ROWS)) * BLOCK_ROWS
    if first_row >= query_length * GROUP:
        return

    row = (first_row + tl.arange(0, BLOCK_ROWS))[:, None]
    query = row // GROUP
    token, head = (query_start + query).to(tl.int64), kv_head * GROUP + row % GROUP
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (query < query_length) & (dim < HEAD_DIM)
    queries = tl.load(q + token * q_stride + head * q_head_stride + dim, inside, other=0.0)

    # Whole tiles of keys before `diagonal` are visible to every row, and need no mask.
    diagonal = (prefix_length + first_row // GROUP + 1) // BLOCK_KEYS * BLOCK_KEYS
    stop = prefix_length + tl.minimum((first_row + BLOCK_ROWS - 1) // GROUP + 1, query_length)
    position = prefix_length + query
    k_head, v_head = k_cache + kv_head * head_stride, v_cache + kv_head * head_stride
    weighted, peak, total = empty_softmax(BLOCK_ROWS, BLOCK_DIM)
    weighted, peak, total = attend(
        queries, weighted, peak, total, k_head, v_head, blocks, 0, diagonal, position,
        scale_log2, block_stride, slot_stride, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, MASKED=False,
    )  # fmt: skip
    weighted, peak, total = attend(
        queries, weighted, peak, total, k_head, v_head, blocks, diagonal, stop, position,
        scale_log2, block_stride, slot_stride, PAGE_SIZE, HEAD_DIM, BLOCK_KEYS, MASKED=True,
    )  # fmt: skip
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + (token * (KV_HEADS * GROUP) + head) * HEAD_DIM + dim, result, inside)
