"""The lines of a head's matrix move on independently, so each program streams a few through its registers.

The programs of a run's first token take all of it.
"""

import triton.language as tl
from torch import Tensor

from baton_kernel.delta_runs.reference import value_shape
from baton_kernel.fused_delta_rule import gates, head_columns, inverse_lengths
from baton_kernel.fused_paged_state import locate_lines
from baton_kernel.fused_runs import run_at
from baton_kernel.launch import ceil_div, jit, next_power_of_2

# Small enough that one sequence of 32 heads reaches 128 SMs, and that an SM holds many programs.
_TILE_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 1024


def delta_runs(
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
    longest: int,
    keeps_all: bool,
) -> Tensor:
    tokens = qkv.shape[0]
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    block_key = next_power_of_2(key_dim)
    block_value = min(_TILE_ELEMENTS // block_key, next_power_of_2(value_dim))
    out = qkv.new_empty((tokens, value_heads, value_dim))
    _delta_run[(ceil_div(value_dim, block_value), value_heads, tokens)](
        qkv,
        a,
        b,
        a_log,
        dt_bias,
        pool,
        table,
        offsets,
        rows,
        out,
        longest if keeps_all else 1,
        qkv.stride(0),
        a.stride(0),
        b.stride(0),
        table.stride(0),
        KEY_HEADS=key_heads,
        VALUE_HEADS=value_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        LONGEST=longest,
        BLOCK_ELEMENTS=pool.shape[1],
        BLOCK_KEY=block_key,
        BLOCK_VALUE=block_value,
        num_warps=ceil_div(block_key * block_value, _ELEMENTS_PER_WARP),
    )
    return out


@jit("a", "b", "table", "offsets", "rows", "most_kept", "a_stride", "b_stride", "table_stride")
def _delta_run(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    most_kept: tl.tensor,
    qkv_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    table_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    head, first = tl.program_id(1), tl.program_id(2).to(tl.int64)
    line = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[:, None]
    dim = tl.arange(0, BLOCK_KEY)[None, :]
    offset, head_a_log, head_dt_bias = tl.load(offsets + head), tl.load(a_log + head), tl.load(dt_bias + head)
    row, length = run_at(rows, first, tl.num_programs(2), LONGEST)
    if length == 0:
        return

    # Each token's inputs are loaded a step ahead, and the first's while the state is being found.
    q_column, k_column, v_column = head_columns(head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    sources = qkv + q_column + dim, qkv + k_column + dim, qkv + v_column + line, a + head, b + head
    strides, has_dim, has_line = (qkv_stride, a_stride, b_stride), dim < KEY_DIM, line < VALUE_DIM
    inputs = _load_inputs(sources, strides, first, has_dim, has_line)
    lines, live = locate_lines(pool, table, table_stride, row, offset, line, VALUE_DIM, KEY_DIM, BLOCK_ELEMENTS)
    stored = tl.load(lines + dim, live & has_dim, other=0.0)

    for step in range(length):
        token = first + step
        q, k, v, raw_a, raw_b = inputs
        inputs = _load_inputs(sources, strides, tl.minimum(token + 1, first + length - 1), has_dim, has_line)
        log_decay, beta = gates(raw_a, raw_b, head_a_log, head_dt_bias)
        q, k = q * (inverse_lengths(q)[:, None] * KEY_DIM**-0.5), k * inverse_lengths(k)[:, None]
        state = stored.to(tl.float32) * tl.exp(log_decay)
        state += beta * (v - tl.sum(state * k, 1)[:, None]) * k
        stored = state.to(pool.dtype.element_ty)
        if step + 1 == tl.minimum(length, most_kept):
            tl.store(lines + dim, stored, live & has_dim)
        result = tl.where(live, tl.sum(state * q, 1)[:, None], 0.0).to(out.dtype.element_ty)
        tl.store(out + (token * VALUE_HEADS + head) * VALUE_DIM + line, result, has_line)


@jit()
def _load_inputs(
    sources: tuple[tl.tensor, ...],
    strides: tuple[tl.tensor, ...],
    token: tl.tensor,
    has_dim: tl.tensor,
    has_line: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """A token's q, k, v, a and b."""
    q = tl.load(sources[0] + token * strides[0], has_dim, other=0.0)
    k = tl.load(sources[1] + token * strides[0], has_dim, other=0.0)
    v = tl.load(sources[2] + token * strides[0], has_line, other=0.0)
    return q, k, v, tl.load(sources[3] + token * strides[1]), tl.load(sources[4] + token * strides[2])
