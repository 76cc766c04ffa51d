"""MLA's absorbed path as flash-decoding, in Triton.

A tile of the KV cache is loaded once, and serves as both keys and values.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.cache_access import cast_for_cache, load_cached, load_values, tile_blocks, tile_offsets
from baton_kernel.fitting import fitted
from baton_kernel.flash_decoding import empty_partials, locate_split, merge_splits, record_run, split_length
from baton_kernel.fp8_casts import kernel_view
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.limits import limits_of
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, empty_softmax, fold
from baton_kernel.pdl import await_inputs, pdl_options

_MIN_SPLIT_KEYS = tl.constexpr(64)


def latent_decode(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    firsts: Tensor | None = None,
) -> Tensor:
    batch, heads, rank = q_latent.shape
    page_size, rope_dim = cache.shape[2], q_rope.shape[2]
    out = q_latent.new_empty(q_latent.shape)
    tiling, programs_per_sm = _tiling(heads, q_latent.element_size())
    head_tiles = cdiv(heads, tiling["BLOCK_HEADS"])
    wave = cdiv(programs_per_sm * sm_count(out.device), head_tiles)
    partials = empty_partials(out, wave + batch)
    _attend_latents[lambda tile: (cdiv(heads, tile["BLOCK_HEADS"]), wave + batch)](
        q_latent,
        q_rope,
        kernel_view(cache),
        table,
        rows,
        lengths,
        firsts,
        out,
        *partials,
        batch,
        wave,
        scale * LOG2_E,
        *q_latent.stride()[:2],
        *q_rope.stride()[:2],
        cache.stride(0),
        table.stride(0),
        HEADS=heads,
        SLOT_STRIDE=cache.stride(2),
        PAGE_SIZE=page_size,
        RANK=rank,
        ROPE_DIM=rope_dim,
        BLOCK_RANK=max(MIN_DOT_SIZE, next_power_of_2(rank)),
        BLOCK_ROPE=max(MIN_DOT_SIZE, next_power_of_2(rope_dim)),
        ON_HOPPER=limits_of(out.device).target == "sm_90",
        **tiling,
        **pdl_options(),
    )
    merge_splits(partials, out)
    return out


def _tiling(heads: int, element_bytes: int) -> tuple[dict[str, int], int]:
    """The launch options, and how many such programs an SM holds. 16-bit ones double-buffer the KV cache's tiles."""
    if element_bytes == 4:
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 1}, 1
    if heads <= 16:
        return {"BLOCK_HEADS": 16, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 5}, 2
    # At rank 512 this takes nearly all of an H100's registers and shared memory. There the kernel sets its stages.
    return {"BLOCK_HEADS": 64, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3}, 1


@fitted(
    {"BLOCK_HEADS": 32, "BLOCK_KEYS": 32}, {"num_stages": 3}, {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_stages": 1}
)
@jit("table", "rows", "lengths", "firsts", "batch", "wave", "table_stride")
def _attend_latents(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    firsts: tl.tensor | None,
    out: tl.tensor,
    results: tl.tensor,
    log_totals: tl.tensor,
    runs: tl.tensor,
    batch: tl.tensor,
    wave: tl.tensor,
    scale_log2: tl.tensor,
    latent_stride: tl.tensor,
    latent_head_stride: tl.tensor,
    rope_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    HEADS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    ON_HOPPER: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    split = tl.program_id(1)
    sequence, first, splits = locate_split(split, lengths, firsts, batch, wave, None, _MIN_SPLIT_KEYS)
    if sequence == batch:
        return
    length = tl.load(lengths + sequence).to(tl.int32)
    blocks = table + tl.load(rows + sequence) * table_stride
    hidden = 0 if firsts is None else tl.load(firsts + sequence).to(tl.int32)
    keys = split_length(length - hidden, splits, BLOCK_KEYS)
    start, used = hidden + (split - first) * keys, tl.cdiv(length - hidden, keys)
    if split == first and tl.program_id(0) == 0:
        record_run(runs, sequence, first, used)
    if start >= length:
        return
    stop = tl.minimum(start + keys, length)

    head = (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)
    dim, rope_dim = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    real = (head < HEADS)[:, None]
    inside, rope_inside = real & (dim < RANK), real & (rope_dim < ROPE_DIM)
    queries = tl.load(q_latent + sequence * latent_stride + head[:, None] * latent_head_stride + dim, inside, other=0.0)
    rope_rows = q_rope + sequence * rope_stride + head[:, None] * rope_head_stride
    rope_queries = tl.load(rope_rows + rope_dim, rope_inside, other=0.0)
    if BLOCK_HEADS < 64:  # Triton keeps queries that it has cast in registers, where more heads have no room.
        queries, rope_queries = cast_for_cache(queries, cache), cast_for_cache(rope_queries, cache)
    weighted, peak, total = empty_softmax(BLOCK_HEADS, BLOCK_RANK)
    key = tl.arange(0, BLOCK_KEYS)
    # Triton starts a later tile's copies at the end of the loop's body, so a lead takes three buffers, and at 64 heads
    # Hopper has room for two. But it puts a branch behind the copies, so the products go in one that is always taken.
    # Without `disable_licm`, the addresses of the queries' parts would be kept in 72 registers, and others spilled.
    branches: tl.constexpr = ON_HOPPER and BLOCK_HEADS == 64
    for done in tl.range(0, stop - start, BLOCK_KEYS, num_stages=2 if branches else None, disable_licm=branches):
        left = stop - start - done
        block = tile_blocks(blocks, start + done, stop, PAGE_SIZE, BLOCK_KEYS, IN_RUNS=firsts is None)
        entry = cache + tile_offsets(block, start + done, block_stride, SLOT_STRIDE, PAGE_SIZE, ALIGNED=firsts is None)
        present = (key < left)[:, None]
        latents = load_values(entry + dim, present & (dim < RANK), queries.dtype)
        # Transposed inside the branch, it would get a third buffer.
        shared = tl.trans(load_cached(entry + RANK + rope_dim, present & (rope_dim < ROPE_DIM), queries.dtype))
        if not branches or left > 0:
            # Triton gives all warps the same columns of a `tl.dot` that it sees feeding another, so 8 warps would
            # compute each score twice. Scaling the two apart, and masking in a branch, hides that chain from it.
            scores = tl.dot(queries, tl.trans(latents), input_precision="ieee") * scale_log2
            scores += tl.dot(rope_queries, shared, input_precision="ieee") * scale_log2
            if left < BLOCK_KEYS:
                scores = tl.where(key[None, :] < left, scores, -float("inf"))
            weighted, peak, total = fold(scores, latents, weighted, peak, total, 1.0)

    result = weighted / total[:, None]
    if used == 1:
        tl.store(out + (sequence * HEADS + head)[:, None] * RANK + dim, result.to(out.dtype.element_ty), inside)
    else:
        row = split * HEADS + head
        tl.store(results + row[:, None] * RANK + dim, result, inside)
        tl.store(log_totals + row, peak + tl.log2(total), head < HEADS)
