"""The two forms of latent attention, from torch's own operators."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.layers.attention.base import AttentionShape, Sequences
from baton.layers.attention.batches import cut, group
from baton.layers.attention.latent import AttendAbsorbed, FoldChunk, Pieces
from baton.layers.attention.native import NativeAttention
from baton.uploads import Indices, upload

_MAX_QUERIES = 256  # with the chunk's size, this bounds the scores, which are held whole


class NativeForms:
    chunk_tokens = 1024
    least_heads = 1
    reads_host_lengths = True

    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int) -> None:
        assert shape.latent is not None
        self._scale, self._rank, self._device = shape.scale, shape.latent.rank, table.device
        entry_dim = shape.latent.rank + shape.latent.rope_dim
        self._shared_key = NativeAttention(replace(shape, head_dim=entry_dim, latent=None), table, page_size)

    def absorbed(self, sequences: Sequences, *, in_graph: bool = False) -> AttendAbsorbed:
        attend = self._shared_key.decode(sequences, in_graph=in_graph)
        # Whole entries serve as values, since torch's fast kernels want those as wide as the keys.
        return lambda q_latent, q_rope, cache: attend(torch.cat((q_latent, q_rope), 2), cache, cache)[..., : self._rank]

    def expanded(self, pieces: Pieces) -> FoldChunk:
        owners, skipped, queries = cut(pieces.queries, _MAX_QUERIES)
        leads = (pieces.query_positions - pieces.key_positions)[owners] + skipped
        keys = np.minimum(pieces.keys[owners], leads + queries)
        first_queries, resumed = pieces.first_queries[owners] + skipped, pieces.key_positions[owners] > 0
        columns = np.stack([first_queries, queries, pieces.first_keys[owners], keys, leads, resumed])
        batches = [_Batch(columns[:, batch], self._device) for batch in group(queries, keys, self.chunk_tokens)]

        def fold(q: Tensor, expanded: Tensor, k_rope: Tensor, out: Tensor, log_totals: Tensor) -> None:
            for batch in batches:
                batch.merge(*batch.attend(q, expanded, k_rope, self._scale), out, log_totals)

        return fold


class _Batch:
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
        plain_dim = q.shape[2] - k_rope.shape[1]
        queries, heads = q[self._tokens].float().transpose(1, 2) * scale, expanded[self._keys].float().transpose(1, 2)
        shared = k_rope[self._keys].float()[:, None].expand(-1, q.shape[1], -1, -1)
        scores = (queries @ torch.cat((heads[..., :plain_dim], shared), 3).mT).masked_fill_(self._hidden, -torch.inf)
        peaks = scores.amax(3, keepdim=True)
        weights = scores.sub_(peaks).exp_()
        totals = weights.sum(3, keepdim=True)
        return (weights @ heads[..., plain_dim:] / totals).transpose(1, 2), (peaks + totals.log())[..., 0].mT

    def merge(self, result: Tensor, log_total: Tensor, out: Tensor, log_totals: Tensor) -> None:
        if self._resumed is not None:
            earlier = log_totals[self._tokens].where(self._resumed, -torch.inf)
            share = (earlier - log_total).sigmoid()[..., None]
            result = result.lerp(out[self._tokens].float().where(self._resumed[..., None], 0), share)
            log_total = log_total.logaddexp(earlier)
        out[self._tokens], log_totals[self._tokens] = result.to(out.dtype), log_total
