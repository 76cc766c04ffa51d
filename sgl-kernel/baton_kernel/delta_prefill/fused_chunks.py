"""The gated delta rule's first prefill pass: all that is known of a chunk without the state S that it starts from.

With a row for each token, and q and k not normalised, the chunk then does

    corrections = solver @ (v - k_read * (k @ S.T))
    out = q_read * (q @ S.T) + scores @ corrections
    S = survival * S + (k_write * corrections).T @ k

`solvers` and `scores` are [tokens, heads, CHUNK]. `factors` is [slots, heads, FACTORS, CHUNK], and holds `k_read`,
`q_read`, `k_write` and copies of `survival`.
"""

import triton.language as tl

from baton_kernel.fused_delta_rule import gates, head_columns, inverse_lengths
from baton_kernel.launch import jit
from baton_kernel.query_tiles import locate_tile

FACTORS = tl.constexpr(4)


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
) -> None:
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
