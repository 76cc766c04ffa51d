"""The `torch_native` attention back end: GQA and MLA from torch's own operators.

It is the reference for the other back ends, and serves on a CPU that cannot run the C++ kernels.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, pad, scaled_dot_product_attention

from baton.device.tensors import Indices, offsets, positions_in_runs, upload
from baton.layers.attention.base import Attend, AttentionBackend, AttentionMetadata, AttentionShape
from baton.layers.attention.mla import AttendAbsorbed, FoldChunk, Pieces

_MAX_QUERIES = 64  # longer chunks are cut, which bounds the masks and skips most of what they hide
_MAX_MLA_QUERIES = 256  # with the chunk's size, this bounds the scores, which are held whole
_MAX_GATHERED_TOKENS = 8192
_FREE_PADDING = 1024  # this many query-key pairs cost less than one more batch


def _cut(counts: Indices, max_size: int) -> tuple[Indices, Indices, Indices]:
    """Cuts runs into parts of at most `max_size`. Returns each part's run, its start in that run, and its size."""
    parts = (counts + max_size - 1) // max_size
    owners = np.repeat(np.arange(len(counts)), parts)
    skipped = positions_in_runs(np.zeros_like(parts), parts) * max_size
    return owners, skipped, np.minimum(counts[owners] - skipped, max_size)


def _group(queries: Indices, keys: Indices, max_keys: int) -> Iterator[list[int]]:
    """Batches pieces so that padding stays a small share of the work, and no batch of several exceeds `max_keys`."""
    batch: list[int] = []
    work = max_queries = longest = 0
    for index in np.argsort(queries * keys).tolist():
        count, length = int(queries[index]), int(keys[index])
        gathered = (len(batch) + 1) * max(longest, length)
        wasteful = gathered * max(max_queries, count) > 1.25 * (work + count * length) + _FREE_PADDING
        if batch and (wasteful or gathered > max_keys):
            yield batch
            batch, work, max_queries, longest = [], 0, 0, 0
        batch.append(index)
        work, max_queries, longest = work + count * length, max(max_queries, count), max(longest, length)
    yield batch


class NativeAttention:
    """GQA by gathering keys and values from the KV cache into padded batches."""

    reads_host_lengths = True

    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int) -> None:
        self._shape = shape
        self._table = table
        self._page_size = page_size

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        assert not in_graph, "its shapes change with the lengths"
        return self.prefill(sequences)

    def prefill(self, sequences: AttentionMetadata) -> Attend:
        pieces = _pieces(sequences, self._shape.window, self._shape.block)
        batches = [
            _PaddedBatch(self._shape, self._table, self._page_size, pieces[:, batch])
            for batch in _group(pieces[2], pieces[4], _MAX_GATHERED_TOKENS)
        ]

        def attend(queries: Tensor, keys: Tensor, values: Tensor, out: Tensor | None = None, *sinks: Tensor) -> Tensor:
            # On a GPU this is the reference, so it takes the plain operators. cuDNN would compile for every length.
            with sdpa_kernel(SDPBackend.MATH) if queries.is_cuda else nullcontext():
                result = attend_batches(queries, keys, values, *sinks)
            return result if out is None else out.copy_(result)

        def attend_batches(queries: Tensor, *others: Tensor) -> Tensor:
            if len(batches) == 1 and batches[0].is_in_order:
                return batches[0].attend(queries.contiguous(), *others)
            output = queries.new_empty(queries.shape)
            for batch in batches:
                output.index_copy_(0, batch.tokens, batch.attend(queries.index_select(0, batch.tokens), *others))
            return output

        return attend


def _pieces(sequences: AttentionMetadata, window: int | None, block: int) -> Indices:
    """Columns of (row, first query in the step, queries, position of the first key that any of them sees, keys)."""
    owners, skipped, counts = _cut(sequences.counts, _MAX_QUERIES + -_MAX_QUERIES % block)
    stops = (sequences.lengths - sequences.counts)[owners] + skipped + counts
    keys = stops if sequences.firsts is None else stops - sequences.firsts[owners]
    if window is not None:
        keys = np.minimum(keys, counts + window - 1)
    return np.stack([sequences.rows[owners], offsets(sequences.counts)[owners] + skipped, counts, stops - keys, keys])


class _PaddedBatch:
    """Pieces of sequences, padded to one size for one call of torch's attention. All layers share its indices."""

    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int, pieces: Indices) -> None:
        self._shape = shape
        self._size, self._queries, longest = pieces.shape[1], int(pieces[2].max()), int(pieces[4].max())
        rows, firsts, counts, starts, lengths = (column[:, None] for column in upload(table.device, *pieces))
        keys = torch.arange(longest, device=table.device)
        # A padded key repeats the last real one: a masked score would not hide a NaN among the values.
        positions = starts + torch.minimum(keys, lengths - 1)
        self._blocks, self._offsets = table[rows, positions // page_size].long(), positions % page_size
        self._cells: Tensor | None = None
        self._as_rows = (0, 0), (0, 0)  # a shape and its strides
        # A padded query repeats the last real one, and so writes the same result to the same place.
        queries = torch.minimum(torch.arange(self._queries, device=table.device), counts - 1)
        self.tokens = (firsts + queries).view(-1)
        self.is_in_order = bool((pieces[2] == self._queries).all() and (np.diff(pieces[1]) > 0).all())  # and unpadded
        own_keys = (lengths - counts + queries)[:, None, :, None]
        if shape.block > 1:
            own_keys = own_keys + -(own_keys + 1 + starts[:, None, None]) % shape.block
            own_keys = torch.minimum(own_keys, lengths[:, None, None] - 1)
        is_hidden = keys > own_keys
        if shape.window is not None:
            is_hidden |= keys <= own_keys - shape.window
        self._mask = torch.zeros_like(is_hidden, dtype=shape.dtype).masked_fill_(is_hidden, -torch.inf)
        self._bags: tuple[Tensor, Tensor, Tensor] | None = None

    def attend(self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Takes and gives a row for each of `tokens`."""
        heads, kv_heads, dim, scale = self._shape.heads, self._shape.kv_heads, self._shape.head_dim, self._shape.scale
        k = self._gather(keys)
        is_table = values is not keys and values.dtype == torch.float32 and self._as_rows[1] == (dim, 1)
        if sinks is not None:
            result = self._attend_with_sinks(q, k, self._gather(values), sinks)
        elif self._queries == 1 and is_table:
            result = self._decode_in_place(q, k, values)
        elif self._queries == 1:
            # The heads that share a key head stand in for queries, so that the cache is read once.
            q, v = q.view(self._size, kv_heads, -1, dim), k if values is keys else self._gather(values)
            result = scaled_dot_product_attention(q, k, v, self._mask, scale=scale)
        else:
            q, v = q.view(self._size, -1, heads, dim).transpose(1, 2), k if values is keys else self._gather(values)
            result = scaled_dot_product_attention(q, k, v, self._mask, scale=scale, enable_gqa=True).transpose(1, 2)
        return result.reshape(-1, heads, dim)

    def _attend_with_sinks(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        """A sink is one more key and value of zeros, whose logit comes from the mask."""
        q, mask = q.view(self._size, -1, *q.shape[1:]).transpose(1, 2).float(), self._mask.float()
        mask = torch.cat((mask.expand(-1, len(sinks), -1, -1), sinks[:, None, None].expand(*q.shape[:3], 1)), dim=3)
        k, v = (pad(each.float(), (0, 0, 0, 1)) for each in (k, v))
        result = scaled_dot_product_attention(q, k, v, mask, scale=self._shape.scale, enable_gqa=True)
        return result.transpose(1, 2).to(self._shape.dtype)

    def _decode_in_place(self, q: Tensor, k: Tensor, values: Tensor) -> Tensor:
        """Decodes without gathering the values: their weighted sum is an embedding bag over the KV cache."""
        size, kv_heads, length, dim = k.shape
        rows, cells = self._rows(values)
        if self._bags is None:
            members = cells.view(-1, 1, length).expand(-1, self._shape.heads // kv_heads, -1).reshape(-1)
            mask = self._mask.expand(-1, kv_heads, -1, -1).reshape(-1, 1, length)
            self._bags = members, torch.arange(0, len(members), length, device=k.device), mask
        members, starts, mask = self._bags
        q, k = q.view(size * kv_heads, -1, dim), k.view(-1, length, dim)
        weights = torch.baddbmm(mask, q, k.mT, alpha=self._shape.scale).softmax(-1)
        return torch.embedding_bag(rows, members, starts, per_sample_weights=weights.view(-1))[0]

    def _gather(self, cache: Tensor) -> Tensor:
        rows, cells = self._rows(cache)
        return rows.index_select(0, cells).view(self._size, cache.shape[1], -1, cache.shape[3]).to(self._shape.dtype)

    def _rows(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's cache as rows of one head's token each, and which of them are this batch's keys."""
        if self._cells is None:  # all layers have the same shape and strides
            blocks, kv_heads, page_size, dim = cache.shape
            step = math.gcd(*cache.stride()[:3])  # less than a row if a block is no whole number of them
            block_rows, head_rows, token_rows = (stride // step for stride in cache.stride()[:3])
            heads = torch.arange(kv_heads, device=cache.device)[:, None] * head_rows
            self._cells = ((self._blocks * block_rows + self._offsets * token_rows)[:, None] + heads).view(-1)
            last_row = (blocks - 1) * block_rows + (kv_heads - 1) * head_rows + (page_size - 1) * token_rows
            self._as_rows = (last_row + 1, dim), (step, 1)
        return cache.as_strided(*self._as_rows), self._cells


class NativeMlaKernels:
    """MLA's absorbed and MHA paths, in torch around a back end for GQA."""

    chunk_tokens = 1024
    min_heads = 1

    def __init__(self, shape: AttentionShape, table: Tensor, shared_key: AttentionBackend) -> None:
        """`shared_key` attends to one head, as wide as a whole entry of the cache."""
        assert shape.mla is not None
        self._scale, self._rank, self._device = shape.scale, shape.mla.rank, table.device
        self._shared_key, self.reads_host_lengths = shared_key, shared_key.reads_host_lengths

    def absorbed(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> AttendAbsorbed:
        key, is_decode = self._shared_key, sequences.counts.max() == 1
        attend = key.decode(sequences, in_graph=in_graph) if is_decode else key.prefill(sequences)
        # Whole entries serve as values, since torch's fast kernels want those as wide as the keys.
        return lambda q_latent, q_rope, cache: attend(torch.cat((q_latent, q_rope), 2), cache, cache)[..., : self._rank]

    def mha(self, pieces: Pieces, blocks: Tensor, places: Tensor) -> FoldChunk:
        owners, skipped, queries = _cut(pieces.queries, _MAX_MLA_QUERIES)
        leads = (pieces.query_positions - pieces.key_positions)[owners] + skipped
        keys = np.minimum(pieces.keys[owners], leads + queries)
        first_queries, resumed = pieces.first_queries[owners] + skipped, pieces.key_positions[owners] > 0
        columns = np.stack([first_queries, queries, pieces.first_keys[owners], keys, leads, resumed])
        batches = [
            _PaddedMlaBatch(columns[:, batch], self._device) for batch in _group(queries, keys, self.chunk_tokens)
        ]

        def fold(q: Tensor, cache: Tensor, up: Tensor, out: Tensor, log_totals: Tensor) -> None:
            entries = cache[blocks, 0, places].to(q.dtype)
            latents, k_rope = entries[:, : self._rank], entries[:, self._rank :]
            expanded = linear(latents, up.flatten(0, 1)).view(len(entries), len(up), -1)
            for batch in batches:
                batch.merge(*batch.attend(q, expanded, k_rope, self._scale), out, log_totals)

        return fold


class _PaddedMlaBatch:
    """Pieces of one chunk of MLA's MHA path, padded to one size."""

    def __init__(self, columns: Indices, device: torch.device) -> None:
        """A column is (first query, queries, first key, keys, first query's lead over the first key, resumed)."""
        firsts, counts, first_keys, lengths, leads, resumed = (column[:, None] for column in upload(device, *columns))
        queries, keys = (torch.arange(int(columns[row].max()), device=device) for row in (1, 3))
        # Padding repeats the last real query or key.
        queries = torch.minimum(queries, counts - 1)
        self._tokens, self._keys = firsts + queries, first_keys + torch.minimum(keys, lengths - 1)
        self._hidden = keys > torch.minimum(leads + queries, lengths - 1)[:, None, :, None]
        self._resumed = resumed[:, :, None] > 0 if columns[5].any() else None

    def attend(self, q: Tensor, expanded: Tensor, k_rope: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Returns the attention over this batch's keys alone, and the logarithms of its denominators."""
        nope_dim = q.shape[2] - k_rope.shape[1]
        queries, heads = q[self._tokens].float().transpose(1, 2) * scale, expanded[self._keys].float().transpose(1, 2)
        shared = k_rope[self._keys].float()[:, None].expand(-1, q.shape[1], -1, -1)
        scores = (queries @ torch.cat((heads[..., :nope_dim], shared), 3).mT).masked_fill_(self._hidden, -torch.inf)
        peaks = scores.amax(3, keepdim=True)
        weights = scores.sub_(peaks).exp_()
        totals = weights.sum(3, keepdim=True)
        return (weights @ heads[..., nope_dim:] / totals).transpose(1, 2), (peaks + totals.log())[..., 0].mT

    def merge(self, result: Tensor, log_total: Tensor, out: Tensor, log_totals: Tensor) -> None:
        if self._resumed is not None:
            earlier = log_totals[self._tokens].where(self._resumed, -torch.inf)
            share = (earlier - log_total).sigmoid()[..., None]
            result = result.lerp(out[self._tokens].float().where(self._resumed[..., None], 0), share)
            log_total = log_total.logaddexp(earlier)
        out[self._tokens], log_totals[self._tokens] = result.to(out.dtype), log_total
