"""MLA's MHA path as flash attention over a chunk of keys, in Triton. Tiles merge their results with earlier chunks'."""

import triton.language as tl
from torch import Tensor

from baton_kernel.fitting import fitted
from baton_kernel.launch import jit, next_power_of_2
from baton_kernel.online_softmax import LOG2_E, MIN_DOT_SIZE, empty_softmax, fold
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.query_tiles import count_tiles, locate_tile

_LOG2_E = tl.constexpr(LOG2_E)


def latent_prefill(
    q: Tensor,
    expanded: Tensor,
    k_rope: Tensor,
    pieces: Tensor,
    queries: int,
    scale: float,
    out: Tensor,
    log_totals: Tensor,
) -> None:
    _, heads, value_dim = out.shape
    nope_dim, rope_dim, count = q.shape[2] - k_rope.shape[1], k_rope.shape[1], pieces.shape[1]
    # A head's tiles run side by side, and so find its keys in the L2 cache.
    _attend_chunk[lambda tile: (count_tiles(queries, count, tile["BLOCK_ROWS"]), heads)](
        q,
        expanded,
        k_rope,
        pieces,
        out,
        log_totals,
        count,
        scale * LOG2_E,
        *q.stride()[:2],
        *expanded.stride()[:2],
        k_rope.stride(0),
        NOPE_DIM=nope_dim,
        ROPE_DIM=rope_dim,
        VALUE_DIM=value_dim,
        BLOCK_NOPE=max(MIN_DOT_SIZE, next_power_of_2(nope_dim)),
        BLOCK_ROPE=max(MIN_DOT_SIZE, next_power_of_2(rope_dim)),
        BLOCK_VALUE=max(MIN_DOT_SIZE, next_power_of_2(value_dim)),
        **_tiling(q.element_size(), max(nope_dim, value_dim)),
        **pdl_options(),
    )


def _tiling(element_bytes: int, dim: int) -> dict[str, int]:
    if element_bytes == 4:
        return {"BLOCK_ROWS": 32, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 1}
    return {"BLOCK_ROWS": 128, "BLOCK_KEYS": 64 if dim <= 128 else 32, "num_warps": 8, "num_stages": 3}


@jit()
def _load_rows(rows: tl.tensor, present: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(rows[:, None] + dim, present[:, None] & (dim < DIM), other=0.0)


@fitted({"BLOCK_KEYS": 32}, {"num_stages": 2}, {"BLOCK_ROWS": 32, "BLOCK_KEYS": 16, "num_stages": 1})
@jit("pieces", "count")
def _attend_chunk(
    q: tl.tensor,
    expanded: tl.tensor,
    k_rope: tl.tensor,
    pieces: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    count: tl.tensor,
    scale_log2: tl.tensor,
    q_stride: tl.tensor,
    q_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    rope_stride: tl.tensor,
    NOPE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # Late tiles see the most keys, so they start first.
    piece, first_row = locate_tile(tl.num_programs(0) - 1 - tl.program_id(0), pieces, count, 1, BLOCK_ROWS)
    column, head = pieces + piece, tl.program_id(1).to(tl.int64)
    first_query, queries = tl.load(column + count), tl.load(column + 2 * count).to(tl.int32)
    first_key, keys = tl.load(column + 3 * count), tl.load(column + 4 * count).to(tl.int32)
    key_position = tl.load(column + 6 * count)
    lead = (tl.load(column + 5 * count) - key_position).to(tl.int32)
    if first_row >= queries:
        return

    row = first_row + tl.arange(0, BLOCK_ROWS)
    token, real = first_query.to(tl.int64) + row, row < queries
    q_rows, out_row = q + token * q_stride + head * q_head_stride, token * tl.num_programs(1) + head
    q_nope = _load_rows(q_rows, real, NOPE_DIM, BLOCK_NOPE)
    q_rope = _load_rows(q_rows + NOPE_DIM, real, ROPE_DIM, BLOCK_ROPE)
    weighted, peak, total = empty_softmax(BLOCK_ROWS, BLOCK_VALUE)

    # Whole tiles of keys before `diagonal` are visible to every row, and need no mask.
    diagonal = tl.minimum(lead + first_row + 1, keys) // BLOCK_KEYS * BLOCK_KEYS
    stop = tl.minimum(lead + tl.minimum(first_row + BLOCK_ROWS, queries), keys)
    last_visible = tl.minimum(lead + row, stop - 1)[:, None]
    for masked in tl.static_range(2):
        for done in range(0, stop - diagonal if masked else diagonal, BLOCK_KEYS):
            key = masked * diagonal + done + tl.arange(0, BLOCK_KEYS)
            present = key < stop if masked else tl.full((BLOCK_KEYS,), True, tl.int1)
            index = first_key.to(tl.int64) + key
            key_rows = expanded + index * key_stride + head * key_head_stride
            k_nope = _load_rows(key_rows, present, NOPE_DIM, BLOCK_NOPE)
            k_shared = _load_rows(k_rope + index * rope_stride, present, ROPE_DIM, BLOCK_ROPE)
            v = _load_rows(key_rows + NOPE_DIM, present, VALUE_DIM, BLOCK_VALUE)
            scores = tl.dot(q_nope, tl.trans(k_nope), input_precision="ieee")
            scores = tl.dot(q_rope, tl.trans(k_shared), scores, input_precision="ieee")
            if masked:
                scores = tl.where(key[None, :] <= last_visible, scores, -float("inf"))
            weighted, peak, total = fold(scores, v, weighted, peak, total, scale_log2)

    if key_position > 0:
        # The earlier chunks act as one more key, whose score is the logarithm of their total.
        score = tl.load(log_totals + out_row, real, other=0.0) * _LOG2_E
        earlier = _load_rows(out + out_row * VALUE_DIM, real, VALUE_DIM, BLOCK_VALUE).to(tl.float32)
        new_peak = tl.maximum(peak, score)
        weight, decay = tl.exp2(score - new_peak), tl.exp2(peak - new_peak)
        weighted = weighted * decay[:, None] + earlier * weight[:, None]
        peak, total = new_peak, total * decay + weight
        tl.debug_barrier()  # Several threads read each total, and another may be the one to overwrite it.
    dim = tl.arange(0, BLOCK_VALUE)[None, :]
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + out_row[:, None] * VALUE_DIM + dim, result, real[:, None] & (dim < VALUE_DIM))
    tl.store(log_totals + out_row, (peak + tl.log2(total)) / _LOG2_E, real)
