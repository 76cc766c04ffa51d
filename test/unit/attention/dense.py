"""Steps over a paged cache that holds only what their queries see, and plain attention to check them against."""

import numpy as np
import torch

from baton.core.arithmetic import cdiv
from baton.device.tensors import positions_in_runs
from baton.layers.attention.base import upload_metadata

FP8 = torch.float8_e4m3fn
STALE_BLOCK = 1  # it stays NaN


class Step:
    """The inputs and expected output of one attention step. A span is (tokens already cached, new tokens)."""

    def __init__(self, shape, spans, page_size, device="cpu", firsts=None):
        self.shape, self.spans, self.page_size = shape, spans, page_size
        self._firsts = firsts or [0] * len(spans)
        lengths, counts = np.array([sum(span) for span in spans]), np.array([new for _, new in spans])
        rows, pages = torch.randperm(len(spans) + 1)[1:].numpy(), cdiv(lengths, page_size)
        mla = shape.mla
        dim = mla.rank + mla.rope_dim if mla else shape.head_dim
        self.entries = [torch.randn(2, length, shape.kv_heads, dim).to(shape.cache_dtype) for length in lengths]
        # A block is padded, so it is no whole number of heads.
        size = shape.kv_heads * 2 * 2 * page_size * dim
        kv_pool = torch.full((pages.sum() + 2, size + 16), torch.nan).to(shape.cache_dtype)
        table = torch.full((len(spans) + 1, pages.max()), STALE_BLOCK, dtype=torch.int32)
        free = (torch.randperm(pages.sum()) + 2).int().split(pages.tolist())
        for row, (cached, new), first, blocks, entries in zip(
            rows, spans, self._firsts, free, self.entries, strict=True
        ):
            seen = torch.arange(max(first, cached - shape.window + 1) if shape.window else first, cached + new)
            table[row, seen // page_size] = blocks[seen // page_size]
            for cache, part in zip(self._caches(kv_pool, size, dim), entries, strict=True):
                cache[blocks[seen // page_size], :, seen % page_size] = part[seen]
        self.table = table.to(device)
        self.sequences = upload_metadata(torch.device(device), rows, lengths, counts, firsts and np.array(firsts))
        q = torch.randn(counts.sum(), shape.heads + 1, shape.head_dim).to(device, shape.dtype)[:, 1:]
        keys, values = self._caches(kv_pool.to(device), size, dim)
        if mla:
            up = torch.randn(shape.heads, mla.nope_dim + mla.value_dim, mla.rank) / mla.rank**0.5
            values = up.to(device, shape.dtype)
        self.inputs = q, keys, values

    def _caches(self, kv_pool, size, dim):
        return kv_pool[:, :size].view(len(kv_pool), self.shape.kv_heads, 2, 2, self.page_size, dim)[:, :, 1].unbind(2)

    def one_for_each_query(self):
        """The same step as a verification of drafts gives it: sequences of one query, which share rows."""
        whole, counts = self.sequences, self.sequences.counts
        ends = positions_in_runs(whole.lengths - counts + 1, counts)
        firsts = None if whole.firsts is None else whole.firsts.repeat(counts)
        return upload_metadata(self.table.device, whole.rows.repeat(counts), ends, np.ones_like(ends), firsts)

    def expected(self):
        results, queries = [], self.inputs[0].float().split([new for _, new in self.spans])
        for (cached, new), first, q, entries in zip(self.spans, self._firsts, queries, self.entries, strict=True):
            keys, values = self._keys_and_values(entries.to(q.device).float())
            visible = torch.ones(new, cached + new, dtype=torch.bool, device=q.device).tril(cached)
            visible[:, :first] = False
            if self.shape.window:
                visible = visible.triu(cached - self.shape.window + 1)
            scores = torch.einsum("qhd,khd->hqk", q, keys) * self.shape.scale
            results.append(torch.einsum("hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), values))
        return torch.cat(results).to(self.shape.dtype)

    def _keys_and_values(self, entries):
        mla, heads = self.shape.mla, self.shape.heads
        if mla is None:
            return entries.repeat_interleave(heads // self.shape.kv_heads, dim=2)
        latents, shared = entries[0].expand(-1, heads, -1).split([mla.rank, mla.rope_dim], dim=2)
        expanded = torch.einsum("kr,hdr->khd", latents[:, 0], self.inputs[2].float())
        return torch.cat((expanded[..., : mla.nope_dim], shared), 2), expanded[..., mla.nope_dim :]
