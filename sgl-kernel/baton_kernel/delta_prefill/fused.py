"""The chunked gated delta rule for prefill, in Triton.

`solve_chunks` finds, for all chunks at once, all that is known of a chunk without the state S that it starts from.
`scan_chunks` then walks through them. With a row for each token, and q and k not normalised, a chunk does

    corrections = solver @ (v - k_read * (k @ S.T))
    out = q_read * (q @ S.T) + scores @ corrections
    S = survival * S + (k_write * corrections).T @ k

`solvers` and `scores` are [tokens, heads, CHUNK]. `factors` is [slots, heads, FACTORS, CHUNK], and holds `k_read`,
`q_read`, `k_write` and copies of `survival`. No chunk's state goes to memory, and q and k are read as they are, with
their norms folded into the factors.

A long sequence would leave most SMs idle, so it is cut into segments that are scanned in parallel. A segment takes its
first state S to `S @ transfer + gain`. A first scan, which makes no output, finds this *summary*: `gain` is what
becomes of a state of zeros, and `transfer` is what becomes of the identity when v is zero. The second scan applies the
summaries before its own segment, and goes on from there.

`summaries` is [entries, heads, 2, value_dim + key_dim, key_dim], with the gain above the transfer. Each is the sum of
two parts in the activations' type, so that tensor cores carry the state with twice its precision. A sequence's entry n
leads into its segment n. The first is a copy of the state in the pool, which the last segment overwrites.
"""

import torch
import triton.language as tl
from torch import Tensor

from baton_kernel.delta_runs.reference import value_shape
from baton_kernel.fitting import fitted
from baton_kernel.fused_delta_net import gates, head_columns, inverse_lengths, locate_lines
from baton_kernel.launch import cdiv, jit, next_power_of_2, sm_count
from baton_kernel.online_softmax import MIN_DOT_SIZE
from baton_kernel.pdl import await_inputs, pdl_options
from baton_kernel.query_tiles import count_tiles, first_tile, locate_tile

FACTORS = tl.constexpr(4)
_MIN_SEGMENT_CHUNKS = 4  # fewer would not pay for the first scan


def delta_prefill(
    qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    table: Tensor,
    offsets: Tensor,
    rows: Tensor,
    key_heads: int,
    key_dim: int,
    query_starts: Tensor,
    longest: int,
    out: Tensor | None = None,
) -> Tensor:
    tokens, batch = qkv.shape[0], rows.shape[0]
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    block_key = max(MIN_DOT_SIZE, next_power_of_2(key_dim))
    # Half types use the 64 rows of one wgmma. Exact fp32 GEMMs hold their operands in registers.
    chunk, block_value, warps, stages = (32, 32, 8, 1) if qkv.element_size() == 4 else (64, 64, 4, 3)
    sizes = {
        "QKV_STRIDE": qkv.stride(0),
        "KEY_HEADS": key_heads,
        "VALUE_HEADS": value_heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "BLOCK_KEY": block_key,
        "CHUNK": chunk,
        "num_warps": warps,
        **pdl_options(),
    }

    slots = count_tiles(tokens, batch, chunk)
    solvers, scores = qkv.new_empty((2, tokens, value_heads, chunk))
    factors = qkv.new_empty((slots, value_heads, FACTORS.value, chunk), dtype=torch.float32)
    solve_chunks[(slots * value_heads,)](
        qkv, a, b, a_log, dt_bias, query_starts, solvers, scores, factors,
        batch, a.stride(0), b.stride(0), **sizes,
    )  # fmt: skip

    # The longest sequence gets as many segments as fill its share of the SMs.
    segments = sm_count(qkv.device) * longest // max(1, tokens * value_heads * cdiv(value_dim, block_value))
    segments = min(segments, longest // (_MIN_SEGMENT_CHUNKS * chunk))
    segment = chunk * cdiv(longest, segments * chunk) if segments > 1 else tokens + 1
    summaries = qkv.new_empty((2 * (tokens // segment), value_heads, 2, value_dim + key_dim, key_dim))
    out = qkv.new_empty((tokens, value_heads, value_dim)) if out is None else out

    def scan(lines: int, summarizes: bool) -> None:
        scan_chunks[lambda tile: (cdiv(lines, tile["BLOCK_VALUE"]), value_heads, count_tiles(tokens, batch, segment))](
            qkv, solvers, scores, factors, summaries, pool, table, offsets, rows, query_starts, out,
            batch, segment, table.stride(0),
            BLOCK_ELEMENTS=pool.shape[1], BLOCK_VALUE=block_value, STAGES=stages, SUMMARIZES=summarizes, **sizes,
        )  # fmt: skip

    if segments > 1:
        scan(value_dim + key_dim, summarizes=True)
    scan(value_dim, summarizes=False)
    return out


@jit()
def _decays(log_decay: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The decay up to each token, after it, and from a column's token to a row's. None exceeds 1."""
    token = tl.arange(0, CHUNK)
    # After a strong decay, fp32 would lose the weak ones in the differences of this sum. A pair of them does not.
    elapsed = tl.cumsum(log_decay.to(tl.float64), 0)
    remaining = tl.min(elapsed, 0) - elapsed
    high = elapsed.to(tl.float32)
    low = (elapsed - high.to(tl.float64)).to(tl.float32)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    causal = tl.where(token[:, None] >= token[None, :], between, -float("inf"))
    return tl.exp(high), tl.exp(remaining.to(tl.float32)), tl.exp(causal)


@jit()
def _invert(lower: tl.tensor, operand: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly lower triangular.

    Each round doubles the diagonal blocks that are done, as [[A, 0], [C, D]] has the inverse
    [[A', 0], [-D' C A', D']]. Unlike the powers of `lower`, these terms stay small when keys repeat.
    """
    token = tl.arange(0, CHUNK)
    apart = token[:, None] ^ token[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = (-lower).to(operand)
    for level in tl.static_range(1, tl.constexpr(CHUNK).value.bit_length() - 1):
        done = inverse.to(operand)
        corners = tl.where(apart >> level == 1, tl.dot(done, negated, input_precision="ieee"), 0.0)
        inverse = tl.dot(corners.to(operand), done, inverse, input_precision="ieee")
    return inverse


@jit("a", "b", "query_starts", "batch", "a_stride", "b_stride")
def solve_chunks(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    query_starts: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    batch: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    dtype = qkv.dtype.element_ty
    slot, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    sequence, skipped = locate_tile(slot, query_starts, batch, 1, CHUNK)
    start, stop = tl.load(query_starts + sequence).to(tl.int32), tl.load(query_starts + sequence + 1).to(tl.int32)
    first = start + skipped
    if first >= stop:
        return

    step, dim = tl.arange(0, CHUNK), tl.arange(0, BLOCK_KEY)[None, :]
    token, present = (first + step).to(tl.int64), first + step < stop
    q_column, k_column, _ = head_columns(head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    vectors, inside = qkv + token[:, None] * QKV_STRIDE + dim, present[:, None] & (dim < KEY_DIM)
    q, k = tl.load(vectors + q_column, inside, other=0.0), tl.load(vectors + k_column, inside, other=0.0)
    raw_a = tl.load(a + token * a_stride + head, present, other=0.0)
    raw_b = tl.load(b + token * b_stride + head, present, other=0.0)
    log_decay, beta = gates(raw_a, raw_b, tl.load(a_log + head), tl.load(dt_bias + head))
    before, after, between = _decays(tl.where(present, log_decay, 0.0), CHUNK)
    q_scale, k_scale = inverse_lengths(q) * KEY_DIM**-0.5, inverse_lengths(k)

    own_factors = factors + tl.program_id(0).to(tl.int64) * (FACTORS * CHUNK) + step
    tl.store(own_factors, before * k_scale)
    tl.store(own_factors + CHUNK, before * q_scale)
    tl.store(own_factors + 2 * CHUNK, after * k_scale)
    tl.store(own_factors + 3 * CHUNK, tl.min(before, 0))

    square = (token[:, None] * VALUE_HEADS + head) * CHUNK + step[None, :]
    reach = between * k_scale[None, :]
    own_scores = tl.dot(q, tl.trans(k), input_precision="ieee") * reach * q_scale[:, None]
    tl.store(scores + square, own_scores.to(dtype), present[:, None])
    similarity = tl.dot(k, tl.trans(k), input_precision="ieee") * reach * (beta * k_scale)[:, None]
    # These values are at most about 1, so fp16 holds them as exactly as tf32 would, and is twice as fast.
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    inverse = _invert(tl.where(step[:, None] > step[None, :], similarity, 0.0), operand, CHUNK)
    tl.store(solvers + square, (inverse * beta[None, :]).to(dtype), present[:, None])


@jit()
def _split(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x` rounded to `dtype`, and what that has lost."""
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@fitted({"STAGES": 2}, {"STAGES": 1}, {"BLOCK_VALUE": 16})
@jit("table", "offsets", "rows", "query_starts", "batch", "segment", "table_stride")
def scan_chunks(
    qkv: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    summaries: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    segment: tl.tensor,
    table_stride: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    SUMMARIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scans some lines of one head's state over a segment's chunks, or those of its summary over the segment before.

    The formulas are transposed here, with a column for each token. Each GEMM's result is then the left operand of the
    next, and stays in registers, while the right operands do not depend on the state and are fetched ahead.
    """
    await_inputs(PDL)
    dtype = qkv.dtype.element_ty
    head = tl.program_id(1)
    sequence, skipped = locate_tile(tl.program_id(2), query_starts, batch, 1, segment)
    start = tl.load(query_starts + sequence).to(tl.int32)
    length = tl.load(query_starts + sequence + 1).to(tl.int32) - start
    if (skipped >= length) | (SUMMARIZES & (length <= segment)):
        return

    line = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[:, None]
    step, dim = tl.arange(0, CHUNK)[None, :], tl.arange(0, BLOCK_KEY)[None, :]
    row, offset, has_dim = tl.load(rows + sequence), tl.load(offsets + head), dim < KEY_DIM
    lines, live = locate_lines(pool, table, table_stride, row, offset, line, VALUE_DIM, KEY_DIM, BLOCK_ELEMENTS)
    part: tl.constexpr = (VALUE_DIM + KEY_DIM) * KEY_DIM
    entry: tl.constexpr = VALUE_HEADS * 2 * part
    # A sequence of several segments covers at least half as many multiples of `segment`, so entries never collide.
    summary = summaries + (2 * (start // segment)).to(tl.int64) * entry + head * (2 * part)
    own = line * KEY_DIM + dim
    if SUMMARIZES:
        state = tl.load(lines + dim, live & has_dim & (skipped == 0), other=0.0).to(tl.float32)
        state = tl.where(line == VALUE_DIM + dim, 1.0, state)
        begin, remaining = start + skipped - segment, tl.minimum(skipped, segment)
    else:
        if length <= segment:
            state = tl.load(lines + dim, live & has_dim, other=0.0).to(tl.float32)
        else:
            state = _load_sum(summary + own, part, (line < VALUE_DIM) & has_dim)
        key = tl.arange(0, BLOCK_KEY)[:, None]
        for passed in tl.range(skipped // segment, num_stages=(STAGES + 1) // 2):
            applied = summary + (passed + 1) * entry
            high, low = _split(state, dtype)
            state = _load_sum(applied + own, part, (line < VALUE_DIM) & has_dim)
            transfers, inside = applied + ((VALUE_DIM + key) * KEY_DIM + dim), (key < KEY_DIM) & has_dim
            transfer = tl.load(transfers, inside, other=0.0)
            state = tl.dot(high, transfer, state, input_precision="ieee")
            if dtype != tl.float32:
                state = tl.dot(low, transfer, state)
                state = tl.dot(high, tl.load(transfers + part, inside, other=0.0), state)
        begin, remaining = start + skipped, length - skipped

    q_column, k_column, v_column = head_columns(head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    token = tl.arange(0, CHUNK)[:, None]
    vectors, square = token * QKV_STRIDE + dim, token * (VALUE_HEADS * CHUNK) + step
    # From a lower bound that is not a constant, Triton would no longer see that the loads are aligned.
    for chunk in tl.range(tl.cdiv(tl.minimum(remaining, segment), CHUNK), num_stages=STAGES):
        first, left = (begin + chunk * CHUNK).to(tl.int64), remaining - chunk * CHUNK
        inputs, first_head = qkv + first * QKV_STRIDE, first * VALUE_HEADS + head
        has_vector, has_value = (token < left) & has_dim, (step < left) & (line < VALUE_DIM)
        k = tl.load(inputs + k_column + vectors, has_vector, other=0.0)
        v = tl.load(inputs + v_column + (step * QKV_STRIDE + line), has_value, other=0.0)
        solver = tl.trans(tl.load(solvers + first_head * CHUNK + square, token < left, other=0.0))
        slot = (first_tile(begin, sequence, CHUNK) + chunk).to(tl.int64)
        own_factors = factors + (slot * VALUE_HEADS + head) * (FACTORS * CHUNK)
        k_read = tl.load(own_factors + step)
        k_write, survival = tl.load(own_factors + 2 * CHUNK + step), tl.load(own_factors + 3 * CHUNK + line % CHUNK)

        rounded = state.to(dtype)
        predicted = k_read * tl.dot(rounded, tl.trans(k), input_precision="ieee")
        # With a GEMM of its own, v is fetched ahead into shared memory. In registers it would spill.
        corrections = tl.dot(v, solver, input_precision="ieee")
        corrections = tl.dot((-predicted).to(dtype), solver, corrections, input_precision="ieee")
        if not SUMMARIZES:
            q = tl.load(inputs + q_column + vectors, has_vector, other=0.0)
            score = tl.trans(tl.load(scores + first_head * CHUNK + square, token < left, other=0.0))
            recalled = tl.load(own_factors + CHUNK + step) * tl.dot(rounded, tl.trans(q), input_precision="ieee")
            result = tl.dot(corrections.to(dtype), score, recalled, input_precision="ieee")
            outputs = out + first_head * VALUE_DIM + (step * (VALUE_HEADS * VALUE_DIM) + line)
            tl.store(outputs, tl.where(live, result, 0.0).to(dtype), has_value)
        state = tl.dot((corrections * k_write).to(dtype), k, state * survival, input_precision="ieee")

    if SUMMARIZES:
        high, low = _split(state, dtype)
        places, inside = summary + (skipped // segment) * entry + own, (line < VALUE_DIM + KEY_DIM) & has_dim
        tl.store(places, high, inside)
        tl.store(places + part, low, inside)
    elif remaining <= segment:
        # Found again, since these addresses would spill if they were kept.
        lines, live = locate_lines(pool, table, table_stride, row, offset, line, VALUE_DIM, KEY_DIM, BLOCK_ELEMENTS)
        tl.store(lines + dim, state.to(pool.dtype.element_ty), live & has_dim)


@jit()
def _load_sum(places: tl.tensor, part: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    high, low = tl.load(places, mask, other=0.0), tl.load(places + part, mask, other=0.0)
    return high.to(tl.float32) + low.to(tl.float32)
