"""The layout of a request's recurrent state in the KV pool.

The state is one logical array, paged over the blocks of a contiguous `pool` [blocks, block_elements]. Element e of
sequence b is `pool[table[rows[b], e // block_elements], e % block_elements]`. Kernels always read the state, so a new
sequence needs it zeroed, and they update it in place.

A sequence is padding if its row is negative, or if the table entries that a call needs for it are. No state is read or
written for it, its inputs may hold anything, and its output is zeros.
"""

from torch import Tensor


def locate(table: Tensor, rows: Tensor, items: Tensor, items_per_block: int) -> tuple[Tensor, Tensor]:
    """Finds the logical `items` [n] of each sequence, in a pool seen as a flat list of items of any one size.

    Returns the indices of the sequences that are not padding, and their items' places [sequences, n].
    """
    sequences = (rows >= 0).nonzero()[:, 0]
    blocks = table.index_select(0, rows[sequences]).long().index_select(1, items // items_per_block)
    is_live = (blocks >= 0).all(1)
    return sequences[is_live], blocks[is_live] * items_per_block + items % items_per_block
