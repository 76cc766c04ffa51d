"""Attention from torch's own operators: gather sequences of like size into padded batches, and attend to each."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton.core.layout import HOLE
from baton.layers.attention.base import Attend, AttentionShape, Sequences
from baton.layers.device import Indices, offsets, positions_in_runs, upload

_MAX_QUERIES = 512  # longer chunks are cut, which bounds the masks and skips most of what they hide
_MAX_GATHERED_TOKENS = 8192
_FREE_PADDING = 1024  # this many query-key pairs cost less than one more batch


class NativeAttention:
    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int) -> None:
        self._shape = shape
        self._table = table
        self._page_size = page_size

    def decode(self, sequences: Sequences, *, in_graph: bool = False) -> Attend:
        assert not in_graph, "its shapes change with the lengths"
        return self.prefill(sequences)

    def prefill(self, sequences: Sequences) -> Attend:
        pieces = _cut(sequences)
        batches = [_Batch(self._shape, self._table, self._page_size, pieces[:, batch]) for batch in _group(pieces)]

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            output = torch.empty_like(queries)
            for batch in batches:
                batch.attend(queries, keys, values, output)
            return output

        return attend


def _cut(sequences: Sequences) -> Indices:
    """Columns of (row, first query in the step, queries, cached tokens), with at most _MAX_QUERIES queries each."""
    parts = -(-sequences.counts // _MAX_QUERIES)
    owner = np.repeat(np.arange(len(sequences)), parts)
    skipped = positions_in_runs(np.zeros_like(parts), parts) * _MAX_QUERIES
    counts = np.minimum(sequences.counts[owner] - skipped, _MAX_QUERIES)
    lengths = (sequences.lengths - sequences.counts)[owner] + skipped + counts
    return np.stack([sequences.rows[owner], offsets(sequences.counts)[owner] + skipped, counts, lengths])


def _group(pieces: Indices) -> Iterator[list[int]]:
    """Batches the pieces so that padding stays a small share of the work, and the gathered cache stays small."""
    batch: list[int] = []
    work = most_queries = longest = 0
    for index in np.argsort(pieces[2] * pieces[3]).tolist():
        count, length = pieces[2:, index].tolist()
        gathered = (len(batch) + 1) * max(longest, length)
        wasteful = gathered * max(most_queries, count) > 1.25 * (work + count * length) + _FREE_PADDING
        if batch and (wasteful or gathered > _MAX_GATHERED_TOKENS):
            yield batch
            batch, work, most_queries, longest = [], 0, 0, 0
        batch.append(index)
        work, most_queries, longest = work + count * length, max(most_queries, count), max(longest, length)
    yield batch


class _Batch:
    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int, pieces: Indices) -> None:
        self._shape = shape
        self._size, self._queries, longest = pieces.shape[1], int(pieces[2].max()), int(pieces[3].max())
        rows, firsts, counts, lengths = (column[:, None] for column in upload(table.device, *pieces))
        positions = torch.arange(longest, device=table.device)
        # Padding reads zeros: a masked score would not hide a NaN among the values.
        self._blocks = table[rows, positions // page_size].masked_fill(positions >= lengths, HOLE).long()
        self._offsets = positions % page_size
        self._cells: Tensor | None = None
        # A padded query repeats the last real one, and so writes the same result to the same place.
        queries = torch.minimum(torch.arange(self._queries, device=table.device), counts - 1)
        self._tokens = (firsts + queries).view(-1)
        self._mask = (positions <= (lengths - counts + queries)[:, :, None])[:, None]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor) -> None:
        heads, kv_heads, dim = self._shape.heads, self._shape.kv_heads, self._shape.head_dim
        q = queries.index_select(0, self._tokens)
        k, v = self._gather(keys), self._gather(values)
        if self._queries == 1:
            # The heads that share a key head stand in for queries, so that the cache is read once.
            result = scaled_dot_product_attention(q.view(self._size, kv_heads, -1, dim), k, v, self._mask)
        else:
            q = q.view(self._size, -1, heads, dim).transpose(1, 2)
            result = scaled_dot_product_attention(q, k, v, self._mask, enable_gqa=True).transpose(1, 2)
        output.index_copy_(0, self._tokens, result.reshape(-1, heads, dim))

    def _gather(self, cache: Tensor) -> Tensor:
        """Seen as rows of one head's token each, a layer's cache is gathered with plain memory copies."""
        blocks, kv_heads, page_size, dim = cache.shape
        block_rows, head_rows = cache.stride(0) // dim, cache.stride(1) // dim
        if self._cells is None:
            heads = torch.arange(kv_heads, device=cache.device)[:, None] * head_rows
            self._cells = ((self._blocks * block_rows + self._offsets)[:, None] + heads).view(-1)
        rows = cache.as_strided(((blocks - 1) * block_rows + (kv_heads - 1) * head_rows + page_size, dim), (dim, 1))
        return rows.index_select(0, self._cells).view(self._size, kv_heads, -1, dim)
