"""Flash-decoding over latents. A tile of the cache is loaded once, and serves as both keys and values.

The products are transposed, with keys and the latent's dimensions as rows and heads as columns. Hopper's tensor cores
take 64 rows but as few as 8 columns, so 16 heads waste nothing, and the tile is never staged in registers.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.flash_decoding import empty_partials, merge_splits, split_keys
from baton_kernel.launch import ceil_div, jit, next_power_of_2, sm_count
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE

_MAX_SPLITS = 128
_PROGRAMS_PER_SM = 2


def latent_decode(
    q_latent: Tensor, q_rope: Tensor, cache: Tensor, table: Tensor, rows: Tensor, lengths: Tensor, scale: float
) -> Tensor:
    batch, heads, rank = q_latent.shape
    page_size, rope_dim = cache.shape[2], q_rope.shape[2]
    out = q_latent.new_empty(q_latent.shape)
    tiling = _tiling(heads, q_latent.element_size())
    head_tiles, block_keys = ceil_div(heads, tiling["BLOCK_HEADS"]), tiling["BLOCK_KEYS"]
    most_tiles = ceil_div(table.shape[1] * page_size, block_keys)
    splits = min(_MAX_SPLITS, most_tiles, max(1, _PROGRAMS_PER_SM * sm_count(out.device) // (batch * head_tiles)))
    partials, log_totals = empty_partials(out, splits)
    _attend_latents[(head_tiles, batch, splits)](
        q_latent,
        q_rope,
        cache,
        table,
        rows,
        lengths,
        out,
        partials,
        log_totals,
        scale * LOG2_E,
        *q_latent.stride()[:2],
        *q_rope.stride()[:2],
        cache.stride(0),
        cache.stride(2),
        table.stride(0),
        HEADS=heads,
        PAGE_SIZE=page_size,
        RANK=rank,
        ROPE_DIM=rope_dim,
        BLOCK_RANK=max(MIN_DOT_SIZE, next_power_of_2(rank)),
        BLOCK_ROPE=max(MIN_DOT_SIZE, next_power_of_2(rope_dim)),
        **tiling,
    )
    merge_splits(partials, log_totals, lengths, out, None, block_keys, _MAX_SPLITS)
    return out


def _tiling(heads: int, element_bytes: int) -> dict[str, int]:
    if element_bytes == 4:
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 1}
    block_heads = min(64, max(MIN_DOT_SIZE, next_power_of_2(heads)))
    return {"BLOCK_HEADS": block_heads, "BLOCK_KEYS": 64, "num_warps": 4 if block_heads == 16 else 8, "num_stages": 3}


@jit("table", "rows", "lengths", "table_stride")
def _attend_latents(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    scale_log2: tl.tensor,
    latent_stride: tl.tensor,
    latent_head_stride: tl.tensor,
    rope_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    block_stride: tl.tensor,
    slot_stride: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    sequence, split, splits = tl.program_id(1).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    length, split_length = split_keys(tl.load(lengths + sequence).to(tl.int32), splits, None, BLOCK_KEYS)
    blocks = table + tl.load(rows + sequence) * table_stride
    start = split * split_length
    if start >= length:
        return
    stop = tl.minimum(start + split_length, length)

    head = (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    dim, rope_dim = tl.arange(0, BLOCK_RANK), tl.arange(0, BLOCK_ROPE)
    inside = (head < HEADS)[None, :] & (dim < RANK)[:, None]
    queries = tl.load(
        q_latent + sequence * latent_stride + head[None, :] * latent_head_stride + dim[:, None], inside, other=0.0
    )
    rope_queries = tl.load(
        q_rope + sequence * rope_stride + head[None, :] * rope_head_stride + rope_dim[:, None],
        (head < HEADS)[None, :] & (rope_dim < ROPE_DIM)[:, None],
        other=0.0,
    )
    weighted = tl.zeros((BLOCK_RANK, BLOCK_HEADS), tl.float32)
    peak, total = tl.full((BLOCK_HEADS,), -float("inf"), tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    for tile_start in range(start, stop, BLOCK_KEYS):
        position = tile_start + tl.arange(0, BLOCK_KEYS)
        block = tl.load(blocks + position // PAGE_SIZE, position < stop, other=0)
        entry = cache + (block.to(tl.int64) * block_stride + (position % PAGE_SIZE) * slot_stride)[:, None]
        present = (position < stop)[:, None]
        latents = tl.load(entry + dim[None, :], present & (dim < RANK)[None, :], other=0.0).to(queries.dtype)
        keys = tl.load(entry + RANK + rope_dim[None, :], present & (rope_dim < ROPE_DIM)[None, :], other=0.0)

        scores = tl.dot(latents, queries, input_precision="ieee") * scale_log2
        scores += tl.dot(keys.to(queries.dtype), rope_queries, input_precision="ieee") * scale_log2
        if tile_start + BLOCK_KEYS > stop:
            scores = tl.where(present, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0))
        weights = tl.exp2(scores - new_peak[None, :])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        weighted *= decay[None, :]
        weighted = tl.dot(tl.trans(latents), weights.to(latents.dtype), weighted, input_precision="ieee")
        peak = new_peak

    result, out_row = weighted / total[None, :], sequence * HEADS + head
    if length <= split_length:
        tl.store(out + out_row[None, :] * RANK + dim[:, None], result.to(out.dtype.element_ty), inside)
    else:
        partial_row = out_row * splits + split
        tl.store(partials + partial_row[None, :] * RANK + dim[:, None], result, inside)
        tl.store(log_totals + partial_row, peak + tl.log2(total), head < HEADS)
