"""Attention from torch's own operators: gather sequences of like size into padded batches, and attend to each."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton.layers.attention.base import Attend, AttentionShape, Sequences
from baton.layers.attention.batches import cut, group
from baton.layers.device import Indices, offsets, upload

_MAX_QUERIES = 512  # longer chunks are cut, which bounds the masks and skips most of what they hide
_MAX_GATHERED_TOKENS = 8192


class NativeAttention:
    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int) -> None:
        self._shape = shape
        self._table = table
        self._page_size = page_size

    def decode(self, sequences: Sequences, *, in_graph: bool = False) -> Attend:
        assert not in_graph, "its shapes change with the lengths"
        return self.prefill(sequences)

    def prefill(self, sequences: Sequences) -> Attend:
        pieces = _pieces(sequences, self._shape.window)
        batches = [
            _Batch(self._shape, self._table, self._page_size, pieces[:, batch])
            for batch in group(pieces[2], pieces[4], _MAX_GATHERED_TOKENS)
        ]

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            output = queries.new_empty(queries.shape)
            for batch in batches:
                batch.attend(queries, keys, values, output)
            return output

        return attend


def _pieces(sequences: Sequences, window: int | None) -> Indices:
    """Columns of (row, first query in the step, queries, position of the first key that any of them sees, keys)."""
    owners, skipped, counts = cut(sequences.counts, _MAX_QUERIES)
    stops = (sequences.lengths - sequences.counts)[owners] + skipped + counts
    keys = stops if sequences.firsts is None else stops - sequences.firsts[owners]
    if window is not None:
        keys = np.minimum(keys, counts + window - 1)
    return np.stack([sequences.rows[owners], offsets(sequences.counts)[owners] + skipped, counts, stops - keys, keys])


class _Batch:
    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int, pieces: Indices) -> None:
        self._shape = shape
        self._size, self._queries, longest = pieces.shape[1], int(pieces[2].max()), int(pieces[4].max())
        rows, firsts, counts, starts, lengths = (column[:, None] for column in upload(table.device, *pieces))
        keys = torch.arange(longest, device=table.device)
        # A padded key repeats the last real one: a masked score would not hide a NaN among the values.
        positions = starts + torch.minimum(keys, lengths - 1)
        self._blocks, self._offsets = table[rows, positions // page_size].long(), positions % page_size
        self._cells: Tensor | None = None
        # A padded query repeats the last real one, and so writes the same result to the same place.
        queries = torch.minimum(torch.arange(self._queries, device=table.device), counts - 1)
        self._tokens = (firsts + queries).view(-1)
        own_keys = (lengths - counts + queries)[:, None, :, None]
        self._mask = keys <= own_keys
        if shape.window is not None:
            self._mask &= keys > own_keys - shape.window

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor) -> None:
        heads, kv_heads, dim, scale = self._shape.heads, self._shape.kv_heads, self._shape.head_dim, self._shape.scale
        q, k = queries.index_select(0, self._tokens), self._gather(keys)
        v = k if values is keys else self._gather(values)
        if self._queries == 1:
            # The heads that share a key head stand in for queries, so that the cache is read once.
            result = scaled_dot_product_attention(q.view(self._size, kv_heads, -1, dim), k, v, self._mask, scale=scale)
        else:
            q = q.view(self._size, -1, heads, dim).transpose(1, 2)
            result = scaled_dot_product_attention(q, k, v, self._mask, scale=scale, enable_gqa=True).transpose(1, 2)
        output.index_copy_(0, self._tokens, result.reshape(-1, heads, dim))

    def _gather(self, cache: Tensor) -> Tensor:
        """Seen as rows of one head's token each, a layer's cache is gathered with plain memory copies."""
        blocks, kv_heads, page_size, dim = cache.shape
        step = math.gcd(*cache.stride()[:3])  # less than a row if a block is no whole number of them
        block_rows, head_rows, token_rows = (stride // step for stride in cache.stride()[:3])
        if self._cells is None:
            heads = torch.arange(kv_heads, device=cache.device)[:, None] * head_rows
            self._cells = ((self._blocks * block_rows + self._offsets * token_rows)[:, None] + heads).view(-1)
        last_row = (blocks - 1) * block_rows + (kv_heads - 1) * head_rows + (page_size - 1) * token_rows
        rows = cache.as_strided((last_row + 1, dim), (step, 1))
        return rows.index_select(0, self._cells).view(self._size, kv_heads, -1, dim).to(self._shape.dtype)
