"""The recurrent gated delta rule for decode and draft verification, in Triton.

The lines of a head's matrix move on independently, so each program streams a few through its registers. The programs of
a run's first token take all of it. A tile is [passes, teams, key_dim], where a team is the threads that move one line
together. Each team loads q and k for itself, so they arrive in the threads that need them. With one copy, Triton would
instead spread every line over all warps, at twice the registers and five times the shuffles.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton_kernel.delta_runs.reference import value_shape
from baton_kernel.fused_delta_net import gates, head_columns, inverse_lengths, locate_lines, run_at
from baton_kernel.launch import cdiv, jit, next_power_of_2, register_cap
from baton_kernel.pdl import await_inputs, pdl_options

# Small enough that one sequence of 32 heads reaches 128 SMs, and that an SM holds many programs.
_TILE_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 1024
_BYTES_PER_WARP_LOAD = 32 * 16
# An SM then holds five programs. Left alone, the compiler spends 140 on the loop over tokens, and it holds three.
_ONE_TOKEN_REGISTERS, _LOOP_REGISTERS = None, 96
if triton.__version__.startswith("3.6."):  # It spills the loop at 96, and spends 85 on one token, which needs 80.
    _ONE_TOKEN_REGISTERS, _LOOP_REGISTERS = 80, 112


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
    out: Tensor | None = None,
) -> Tensor:
    tokens = qkv.shape[0]
    value_heads, value_dim = value_shape(qkv, a, key_heads, key_dim)
    block_key = next_power_of_2(key_dim)
    block_value = min(_TILE_ELEMENTS // block_key, next_power_of_2(value_dim))
    warps = cdiv(block_key * block_value, _ELEMENTS_PER_WARP)
    teams = min(max(1, warps * _BYTES_PER_WARP_LOAD // (block_key * pool.element_size())), block_value)
    out = qkv.new_empty((tokens, value_heads, value_dim)) if out is None else out
    _delta_run[(cdiv(value_dim, block_value), value_heads, tokens)](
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
        TEAMS=teams,
        num_warps=warps,
        **register_cap(qkv.device, _LOOP_REGISTERS if longest > 1 else _ONE_TOKEN_REGISTERS),
        **pdl_options(),
    )
    return out


@jit("a", "b", "table", "offsets", "rows", "max_kept", "a_stride", "b_stride", "table_stride")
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
    max_kept: tl.tensor,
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
    TEAMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    head, first = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_line = tl.program_id(0) * BLOCK_VALUE
    tile_line = tl.arange(0, BLOCK_VALUE // TEAMS)[:, None] * TEAMS + tl.arange(0, TEAMS)
    dim = tl.broadcast_to(tl.arange(0, BLOCK_KEY)[None, None, :], (1, TEAMS, BLOCK_KEY))
    line = first_line + tile_line
    has_dim, has_line = dim < KEY_DIM, (line < VALUE_DIM) | (VALUE_DIM % BLOCK_VALUE == 0)
    offset, head_a_log, head_dt_bias = tl.load(offsets + head), tl.load(a_log + head), tl.load(dt_bias + head)
    row, length = run_at(rows, first, tl.num_programs(2), LONGEST)
    if length == 0:
        return

    # Each token's inputs are loaded a step ahead, and the first's while the state is being found.
    q_column, k_column, v_column = head_columns(head, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM)
    qk = (qkv + q_column, qkv + k_column, qkv_stride, dim, has_dim)
    values = (qkv + v_column + first_line, qkv_stride, tile_line, has_line)
    raw_gates = (a + head, a_stride, b + head, b_stride)
    inputs = _load_inputs(first, qk, values, raw_gates)
    lines, live = locate_lines(pool, table, table_stride, row, offset, line, VALUE_DIM, KEY_DIM, BLOCK_ELEMENTS)
    places, present = lines[:, :, None] + dim, live[:, :, None] & has_dim
    stored = tl.load(places, present, other=0.0)

    for step in range(length):
        token = first + step
        q, k, v, raw_a, raw_b = inputs
        inputs = _load_inputs(tl.minimum(token + 1, first + length - 1), qk, values, raw_gates)
        log_decay, beta = gates(raw_a, raw_b, head_a_log, head_dt_bias)
        q, k = q * (inverse_lengths(q)[:, :, None] * KEY_DIM**-0.5), k * inverse_lengths(k)[:, :, None]
        state = stored.to(tl.float32) * tl.exp(log_decay)
        state += (beta * (v - tl.sum(state * k, 2)))[:, :, None] * k
        stored = state.to(pool.dtype.element_ty)
        if step + 1 == tl.minimum(length, max_kept):
            tl.store(places, stored, present)
        result = tl.where(live, tl.sum(state * q, 2), 0.0).to(out.dtype.element_ty)
        tl.store(out + (token * VALUE_HEADS + head) * VALUE_DIM + line, result, has_line)


@jit()
def _load_inputs(token: tl.tensor, qk: tl.tuple, values: tl.tuple, raw_gates: tl.tuple) -> tuple[tl.tensor, ...]:
    """A token's q, k, v, a and b. Vectors are added to an address last, so that they need no registers of their own."""
    queries, keys, qk_stride, dim, has_dim = qk
    q = tl.load(queries + token * qk_stride + dim, has_dim, other=0.0)
    k = tl.load(keys + token * qk_stride + dim, has_dim, other=0.0)
    first_value, value_stride, line, has_line = values
    v = tl.load(first_value + token * value_stride + line, has_line, other=0.0)
    a, a_stride, b, b_stride = raw_gates
    return q, k, v, tl.load(a + token * a_stride), tl.load(b + token * b_stride)
