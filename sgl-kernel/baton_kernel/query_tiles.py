"""Query tiles for variable-length batches, numbered across all sequences.

A grid then grows with the token count, and not with the batch size times the longest query.
"""

import triton.language as tl

from baton_kernel.launch import jit

_SEARCH_BLOCK = tl.constexpr(256)


def count_tiles(rows: int, batch: int, block_rows: int) -> int:
    """An upper bound on the tiles of a batch. One extra, maybe empty, for each sequence saves a prefix sum."""
    return rows // block_rows + batch


@jit()
def first_tile(first_row: tl.tensor, sequence: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """The number of the first tile of the sequence that begins at this row of the batch."""
    return first_row // BLOCK_ROWS + sequence


@jit()
def locate_tile(
    tile: tl.tensor, query_starts: tl.tensor, batch: tl.tensor, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's sequence, and its first row in that sequence. A query has GROUP rows."""
    begun = tl.zeros((_SEARCH_BLOCK,), tl.int32)
    for first in range(0, batch, _SEARCH_BLOCK):
        candidate = first + tl.arange(0, _SEARCH_BLOCK)
        query_start = tl.load(query_starts + candidate, candidate < batch, other=0).to(tl.int32)
        begun += ((candidate < batch) & (first_tile(query_start * GROUP, candidate, BLOCK_ROWS) <= tile)).to(tl.int32)
    sequence = tl.sum(begun, 0) - 1
    first_row = tl.load(query_starts + sequence).to(tl.int32) * GROUP
    return sequence, (tile - first_tile(first_row, sequence, BLOCK_ROWS)) * BLOCK_ROWS
