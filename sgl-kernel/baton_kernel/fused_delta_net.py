"""Device functions that the gated delta net's kernels share: runs, paged state, the conv1d's tail, and the gates.

The modules `runs` and `paged_state` describe the layouts. A window, a tail and the gains are lists of channel vectors.
"""

import triton.language as tl

from baton_kernel.add_rms_norm.fused import inverse_root
from baton_kernel.delta_runs.reference import NORM_EPS
from baton_kernel.launch import jit

_NORM_EPS = tl.constexpr(NORM_EPS)


@jit()
def run_at(rows: tl.tensor, token: tl.tensor, tokens: tl.tensor, LONGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token's row, and how many tokens from it on its program takes: 0 if an earlier one takes it.

    The kernel has programs for every token. No load depends on another, so this takes no longer than reading the row.
    """
    row, length = tl.load(rows + token), 1
    if LONGEST > 1:
        previous = tl.load(rows + tl.maximum(token - 1, 0))
        # Only padding can outlast the reach of its first token, and then it does no harm to write its zeros twice.
        beyond_reach = (token >= LONGEST) & (tl.load(rows + tl.maximum(token - LONGEST, 0)) == row)
        goes_on = (token == 0) | (previous != row) | beyond_reach
        length = goes_on.to(tl.int32)
        for step in tl.static_range(1, LONGEST):
            goes_on &= (token + step < tokens) & (tl.load(rows + tl.minimum(token + step, tokens - 1)) == row)
            length += goes_on.to(tl.int32)
    return row, length


@jit()
def block_of(
    table: tl.tensor,
    table_stride: tl.tensor,
    row: tl.tensor,
    item: tl.tensor,
    wanted: tl.tensor,
    ITEMS_PER_BLOCK: tl.constexpr,
) -> tl.tensor:
    """The block that holds each logical `item`. It is negative for padding, and where not `wanted`."""
    entry = table + row.to(tl.int64) * table_stride + item // ITEMS_PER_BLOCK
    return tl.load(entry, wanted & (row >= 0), other=-1).to(tl.int64)


@jit()
def locate_lines(
    pool: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    row: tl.tensor,
    offset: tl.tensor,
    line: tl.tensor,
    LINES: tl.constexpr,
    LINE_ELEMENTS: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where each `line` starts of the matrix [LINES, LINE_ELEMENTS] at `offset`, and whether it may be touched.

    Counting in whole lines lets the compiler see that they are aligned.
    """
    lines_per_block: tl.constexpr = BLOCK_ELEMENTS // LINE_ELEMENTS
    item = offset.to(tl.uint32) // LINE_ELEMENTS + line.to(tl.uint32)
    block = block_of(table, table_stride, row, item, line < LINES, lines_per_block)
    return pool + (block * lines_per_block + item % lines_per_block) * LINE_ELEMENTS, block >= 0


@jit()
def load_gains(
    weight: tl.tensor, weight_stride: tl.tensor, channel: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr
) -> list[tl.tensor]:
    gains = []
    for tap in tl.static_range(WIDTH):
        gains += [tl.load(weight + channel * weight_stride + tap, inside, other=0.0).to(tl.float32)]
    return gains


@jit()
def activation(window: list[tl.tensor], gains: list[tl.tensor], WIDTH: tl.constexpr) -> tl.tensor:
    dtype = window[0].dtype
    total = window[0].to(tl.float32) * gains[0]
    for tap in tl.static_range(1, WIDTH):
        total += window[tap].to(tl.float32) * gains[tap]
    rounded = total.to(dtype).to(tl.float32)
    return (rounded / (1.0 + tl.exp(-rounded))).to(dtype)


@jit()
def load_tail(
    pool: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    row: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
) -> tuple[list[tl.tensor], list[tl.tensor], tl.tensor]:
    """Returns the tail, oldest value first, its places, and which channels are not padding. The others' are zeros."""
    live = inside
    places = []
    for age in tl.static_range(WIDTH - 1):
        item = offset.to(tl.uint32) + age
        block = block_of(table, table_stride, row, item, inside, BLOCK_ELEMENTS)
        places += [pool + block * BLOCK_ELEMENTS + item % BLOCK_ELEMENTS]
        live &= block >= 0
    tail = []
    for age in tl.static_range(WIDTH - 1):
        tail += [tl.load(places[age], live, other=0.0)]
    return tail, places, live


@jit()
def head_columns(
    head: tl.tensor, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's q, k and v start in a row of `qkv`."""
    q_column = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    return q_column, q_column + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM


@jit()
def inverse_lengths(x: tl.tensor) -> tl.tensor:
    """The factor that L2-normalises each row of `x`."""
    wide = x.to(tl.float32)
    return inverse_root(tl.sum(wide * wide, -1) + _NORM_EPS)


@jit()
def gates(a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the decay, and beta."""
    return -tl.exp(a_log) * _softplus(a.to(tl.float32) + dt_bias), tl.sigmoid(b.to(tl.float32))


@jit()
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    # The last term restores what that sum rounded away, which is the whole of a very weak decay.
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1.0)) / rounded
