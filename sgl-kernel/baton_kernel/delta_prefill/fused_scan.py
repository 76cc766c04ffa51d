"""The gated delta rule's second prefill pass: a scan of some lines of one head's state over one sequence's chunks.

The formulas of `fused_chunks` are transposed here, with a column for each token. Each GEMM's result is then the left
operand of the next, and stays in registers, while the right operands do not depend on the state and are fetched ahead.
"""

import triton.language as tl

from baton_kernel.delta_prefill.fused_chunks import FACTORS
from baton_kernel.fitting import fitted
from baton_kernel.fused_delta_rule import head_columns
from baton_kernel.fused_paged_state import locate_lines
from baton_kernel.launch import jit
from baton_kernel.query_tiles import first_tile


@fitted({"STAGES": 2}, {"STAGES": 1}, {"BLOCK_VALUE": 16})
@jit("table", "offsets", "rows", "query_starts", "table_stride")
def scan_chunks(
    qkv: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    factors: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    query_starts: tl.tensor,
    out: tl.tensor,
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
) -> None:
    dtype = qkv.dtype.element_ty
    head, sequence = tl.program_id(1), tl.program_id(2)
    line = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[:, None]
    step, dim = tl.arange(0, CHUNK)[None, :], tl.arange(0, BLOCK_KEY)[None, :]
    start = tl.load(query_starts + sequence).to(tl.int64)
    length = (tl.load(query_starts + sequence + 1) - start).to(tl.int32)
    row, offset = tl.load(rows + sequence), tl.load(offsets + head)
    lines, live = locate_lines(pool, table, table_stride, row, offset, line, VALUE_DIM, KEY_DIM, BLOCK_ELEMENTS)
    state = tl.load(lines + dim, live & (dim < KEY_DIM), other=0.0).to(tl.float32)

    q_column, k_column, v_column = head_columns(head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    token = tl.arange(0, CHUNK)[:, None]
    vectors, square = token * QKV_STRIDE + dim, token * (VALUE_HEADS * CHUNK) + step
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        first, left = start + chunk * CHUNK, length - chunk * CHUNK
        inputs, first_head = qkv + first * QKV_STRIDE, first * VALUE_HEADS + head
        has_vector, has_value = (token < left) & (dim < KEY_DIM), (step < left) & (line < VALUE_DIM)
        k = tl.load(inputs + k_column + vectors, has_vector, other=0.0)
        q = tl.load(inputs + q_column + vectors, has_vector, other=0.0)
        v = tl.load(inputs + v_column + (step * QKV_STRIDE + line), has_value, other=0.0)
        solver = tl.trans(tl.load(solvers + first_head * CHUNK + square, token < left, other=0.0))
        score = tl.trans(tl.load(scores + first_head * CHUNK + square, token < left, other=0.0))
        own_factors = factors + ((first_tile(start, sequence, CHUNK) + chunk) * VALUE_HEADS + head) * (FACTORS * CHUNK)
        k_read, q_read = tl.load(own_factors + step), tl.load(own_factors + CHUNK + step)
        k_write, survival = tl.load(own_factors + 2 * CHUNK + step), tl.load(own_factors + 3 * CHUNK + line % CHUNK)

        rounded = state.to(dtype)
        predicted = k_read * tl.dot(rounded, tl.trans(k), input_precision="ieee")
        recalled = q_read * tl.dot(rounded, tl.trans(q), input_precision="ieee")
        # With a GEMM of its own, v is fetched ahead into shared memory. In registers it would spill.
        corrections = tl.dot(v, solver, input_precision="ieee")
        corrections = tl.dot((-predicted).to(dtype), solver, corrections, input_precision="ieee")
        result = tl.dot(corrections.to(dtype), score, recalled, input_precision="ieee")
        state = tl.dot((corrections * k_write).to(dtype), k, state * survival, input_precision="ieee")
        outputs = out + first_head * VALUE_DIM + (step * (VALUE_HEADS * VALUE_DIM) + line)
        tl.store(outputs, tl.where(live, result, 0.0).to(dtype), has_value)

    tl.store(lines + dim, state.to(pool.dtype.element_ty), live & (dim < KEY_DIM))
