"""Addressing of recurrent state inside a Triton kernel, in the layout that `paged_state` describes."""

import triton.language as tl

from baton_kernel.launch import jit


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
