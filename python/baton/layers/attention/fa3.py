"""The `fa3` attention back end: FlashAttention-3 from `sglang-kernel`, run on strided views of the KV pool.

FA3 weighs a hidden value by zero, so it must never load a NaN. Its TMA loads take whole tiles, whatever lies beyond a
sequence. So paged calls always give `cache_leftpad`: that turns TMA off, and its other loads stay between the left
padding and the length. Unpaged calls take one sequence each, since TMA does stop at the end of a tensor.
"""

import numpy as np
import torch
from sgl_kernel.flash_attn import flash_attn_with_kvcache
from torch import Tensor

from baton.core.arithmetic import cdiv
from baton.device.tensors import offsets, upload
from baton.layers.attention.base import AttentionMetadata, AttentionShape
from baton.layers.attention.baton_kernels import TritonMlaKernels
from baton.layers.attention.mla import AttendAbsorbed, FoldChunk, Pieces

# FA3 splits the keys on the device, but keeps fp32 results for the most splits that it is allowed, and its own bound
# can cost gigabytes. These bound splits * queries * heads. Prefill only fills the SMs; decode also evens out lengths.
_PREFILL_SPLIT_ROWS, _DECODE_SPLIT_ROWS = 1 << 14, 1 << 17
_MAX_SPLITS, _MIN_SPLIT_KEYS = 128, 512
_MIN_PIECE_PAIRS = 1 << 20  # of a query and a key. Several smaller pieces take less time in one launch of Triton's.


class Fa3Attention:
    """GQA by FA3's paged kernels, with or without a window."""

    reads_host_lengths = False

    def __init__(self, shape: AttentionShape, table: Tensor) -> None:
        self._shape = shape
        self._table = table
        self._graph_indices: dict[int, Tensor] = {}

    def prefill(self, sequences: AttentionMetadata) -> "_PagedCall":
        assert sequences.firsts is None, "layers with gaps run on Triton"
        lengths, counts, window = sequences.lengths, sequences.counts, self._shape.window
        hidden = (lengths - counts - window + 1).clip(0) if window else np.zeros_like(lengths)
        columns = sequences.rows, lengths, hidden, offsets(counts)
        indices = upload(self._table.device, *(column.astype(np.int32) for column in columns))
        splits = _PREFILL_SPLIT_ROWS // (int(counts.sum()) * self._shape.heads)
        splits = min(splits, cdiv(int((lengths - hidden).max()), _MIN_SPLIT_KEYS))
        return _PagedCall(self._shape, self._table, indices, int(counts.max()), splits)

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> "_PagedCall":
        assert sequences.firsts is None, "layers with gaps run on Triton"
        size, kept = len(sequences), self._graph_indices if in_graph else {}
        if size not in kept:
            kept[size] = self._table.new_zeros(4 * size + 1)
            torch.arange(size + 1, out=kept[size][3 * size :])
        rows, lengths, hidden, _ = indices = kept[size].split_with_sizes([size, size, size, size + 1])
        rows.copy_(sequences.device_rows)
        lengths.copy_(sequences.device_lengths)
        if self._shape.window:
            torch.sub(lengths, self._shape.window, out=hidden).clamp_(min=0)
        return _PagedCall(self._shape, self._table, indices, 1, _DECODE_SPLIT_ROWS // (size * self._shape.heads))


class _PagedCall:
    """One step's `Attend` over the pages. It also takes `qv`, the part of the queries that meets the values."""

    def __init__(
        self, shape: AttentionShape, table: Tensor, indices: tuple[Tensor, ...], longest: int, splits: int
    ) -> None:
        rows, lengths, hidden, query_starts = indices
        self._options = {
            "page_table": table,
            "cache_batch_idx": rows,
            "cache_seqlens": lengths,
            "cache_leftpad": hidden,
            "cu_seqlens_q": query_starts,
            "max_seqlen_q": longest,
            "softmax_scale": shape.scale,
            "causal": True,
            "window_size": (shape.window - 1, 0) if shape.window else (-1, -1),
            "num_splits": max(1, min(splits, _MAX_SPLITS)),
        }

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor | None = None,
        *sinks: Tensor,
        qv: Tensor | None = None,
    ) -> Tensor:
        out = q.new_empty((*q.shape[:2], values.shape[3])) if out is None else out
        options = self._options | {"qv": qv, "out": out, "sinks": sinks[0].to(q.dtype) if sinks else None}
        flash_attn_with_kvcache(q, keys.transpose(1, 2), values.transpose(1, 2), **options)
        return out


class Fa3MlaKernels(TritonMlaKernels):
    """MLA's absorbed and MHA paths by FA3. Triton absorbs over an FP8 cache, and takes chunks of many short prompts."""

    def __init__(self, shape: AttentionShape, table: Tensor) -> None:
        super().__init__(shape, table)
        self._paged = Fa3Attention(shape, table) if shape.cache_dtype == shape.dtype else None
        if self._paged:
            self.min_heads = 1  # a tile holds the heads of several queries

    def absorbed(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> AttendAbsorbed:
        if self._paged is None:
            return super().absorbed(sequences)
        paged, rank = self._paged, self._mla.rank
        call = paged.prefill(sequences) if sequences.counts.max() > 1 else paged.decode(sequences, in_graph=in_graph)
        return lambda q_latent, q_rope, cache: call(q_rope, cache[..., rank:], cache[..., :rank], qv=q_latent)

    def mha(self, pieces: Pieces, blocks: Tensor, places: Tensor) -> FoldChunk:
        if len(pieces.keys) > 1 and (pieces.queries * pieces.keys).mean() < _MIN_PIECE_PAIRS:
            return super().mha(pieces, blocks, places)
        columns, key_dim = np.stack(pieces).T.tolist(), self._mla.nope_dim + self._mla.rope_dim

        def fold(q: Tensor, cache: Tensor, up: Tensor, out: Tensor, log_totals: Tensor) -> None:
            expanded = self._expand(cache, blocks, places, up, self._mla.nope_dim)
            for first_query, queries, first_key, keys, query_position, key_position in columns:
                mine, seen = slice(first_query, first_query + queries), expanded[None, first_key : first_key + keys]
                # FA3 lines up the last query with the last key. So many of the sequence's keys are in later chunks.
                later = query_position + queries - key_position - keys
                result, log_total, *_ = flash_attn_with_kvcache(
                    q[None, mine],
                    seen[..., :key_dim],
                    seen[..., key_dim:],
                    softmax_scale=self._scale,
                    causal=not later,
                    window_size=(-1, later),
                    return_softmax_lse=True,
                    out=None if key_position else out[None, mine],
                )
                if key_position:
                    _merge(result[0], log_total[0].T, out[mine], log_totals[mine])
                elif later:
                    log_totals[mine] = log_total[0].T

        return fold


def _merge(result: Tensor, log_total: Tensor, out: Tensor, log_totals: Tensor) -> None:
    """Adds the attention over a chunk of keys to that over the earlier chunks."""
    out.lerp_(result, (log_total - log_totals).sigmoid_()[..., None].to(out.dtype))
    torch.logaddexp(log_totals, log_total, out=log_totals)
