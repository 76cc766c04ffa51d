"""The lines of a head's matrix move on independently, so each program streams a few through its registers."""

import triton.language as tl
from torch import Tensor

from baton_kernel.delta_decode.reference import value_shape
from baton_kernel.fused_delta_rule import gates, head_columns, inverse_lengths
from baton_kernel.fused_paged_state import locate_lines
from baton_kernel.launch import ceil_div, jit, next_power_of_2

# Small enough that one sequence of 32 heads reaches 128 SMs, and that an SM holds many programs.
_TILE_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 1024


def delta_decode(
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
) -> Tensor:
    batch = qkv.shape[0]
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    block_key = next_power_of_2(key_dim)
    block_value = min(_TILE_ELEMENTS // block_key, next_power_of_2(value_dim))
    out = qkv.new_empty((batch, value_heads, value_dim))
    _delta_step[(ceil_div(value_dim, block_value), value_heads, batch)](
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
        qkv.stride(0),
        a.stride(0),
        b.stride(0),
        table.stride(0),
        KEY_HEADS=key_heads,
        VALUE_HEADS=value_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_ELEMENTS=pool.shape[1],
        BLOCK_KEY=block_key,
        BLOCK_VALUE=block_value,
        num_warps=ceil_div(block_key * block_value, _ELEMENTS_PER_WARP),
    )
    return out


@jit("a", "b", "table", "offsets", "rows", "a_stride", "b_stride", "table_stride")
def _delta_step(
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
    qkv_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    table_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    line = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[:, None]
    dim = tl.arange(0, BLOCK_KEY)[None, :]
    row, offset = tl.load(rows + sequence), tl.load(offsets + head)

    # These loads are under way while the state is being found.
    token = qkv + sequence * qkv_stride
    q_column, k_column, v_column = head_columns(head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    q = tl.load(token + q_column + dim, dim < KEY_DIM, other=0.0).to(tl.float32)
    k = tl.load(token + k_column + dim, dim < KEY_DIM, other=0.0).to(tl.float32)
    v = tl.load(token + v_column + line, line < VALUE_DIM, other=0.0).to(tl.float32)
    raw_a, raw_b = tl.load(a + sequence * a_stride + head), tl.load(b + sequence * b_stride + head)
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)

    lines, live = locate_lines(pool, table, table_stride, row, offset, line, VALUE_DIM, KEY_DIM, BLOCK_ELEMENTS)
    state = tl.load(lines + dim, live & (dim < KEY_DIM), other=0.0).to(tl.float32)

    log_decay, beta = gates(raw_a, raw_b, head_a_log, head_dt_bias)
    q *= inverse_lengths(q)[:, None] * KEY_DIM**-0.5
    k *= inverse_lengths(k)[:, None]
    state *= tl.exp(log_decay)
    state += beta * (v - tl.sum(state * k, 1)[:, None]) * k
    tl.store(lines + dim, state.to(pool.dtype.element_ty), live & (dim < KEY_DIM))

    result = tl.where(live, tl.sum(state * q, 1)[:, None], 0.0).to(out.dtype.element_ty)
    tl.store(out + (sequence * VALUE_HEADS + head) * VALUE_DIM + line, result, line < VALUE_DIM)
