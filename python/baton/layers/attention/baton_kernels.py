"""The `triton` and `cpp` attention back ends. They read the block table and lengths themselves, so need no plan."""

import numpy as np
from torch import Tensor

from baton.device.tensors import offsets, positions_in_runs, upload
from baton.layers.attention.base import Attend, AttentionMetadata, AttentionShape, upload_metadata
from baton.layers.attention.mla import AttendAbsorbed, FoldChunk, Pieces
from baton_kernel import KernelKind, load_kernel

_CHUNK_BYTES = 320 << 20  # of expanded keys and values


class BatonAttention:
    """GQA by Baton's own kernels, in Triton or C++, or with `kind` "torch" by their references."""

    reads_host_lengths = False

    def __init__(self, shape: AttentionShape, table: Tensor, kind: KernelKind = "triton") -> None:
        self._prefill, self._decode = (load_kernel(name, kind) for name in ("prefill_attention", "decode_attention"))
        self._options, self._block = (shape.scale, shape.window), shape.block
        self._table = table

    def prefill(self, sequences: AttentionMetadata) -> Attend:
        (query_starts,) = upload(self._table.device, offsets(sequences.counts))
        pages = self._table, sequences.device_rows, sequences.device_lengths
        work = *pages, query_starts, *self._options, sequences.device_firsts
        return lambda q, k, v, out=None, *sinks: self._prefill(q, k, v, *work, out, *(sinks or [None]), self._block)

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        pages = self._table, sequences.device_rows, sequences.device_lengths
        work = *pages, *self._options, sequences.device_firsts
        return lambda q, k, v, out=None, *sinks: self._decode(q, k, v, *work, out, *sinks)


class TritonMlaKernels:
    """MLA's absorbed and MHA paths by Baton's own kernels, or with `kind` "torch" by their references."""

    min_heads = 64  # each query reads the cache by itself, which takes longer than the GEMMs of fewer heads
    reads_host_lengths = False

    def __init__(self, shape: AttentionShape, table: Tensor, kind: KernelKind = "triton") -> None:
        assert shape.mla is not None
        self._mla = mla = shape.mla
        token_bytes = shape.heads * (mla.nope_dim + mla.rope_dim + mla.value_dim) * shape.dtype.itemsize
        self.chunk_tokens = _CHUNK_BYTES // token_bytes
        self._prefill, self._decode = (load_kernel(name, kind) for name in ("latent_prefill", "latent_decode"))
        self._expand = load_kernel("latent_expand", kind)
        self._scale = shape.scale
        self._table = table

    def absorbed(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> AttendAbsorbed:
        if sequences.counts.max() > 1:
            sequences = self._one_for_each_query(sequences)
        work = self._table, sequences.device_rows, sequences.device_lengths, self._scale, sequences.device_firsts
        return lambda q_latent, q_rope, cache: self._decode(q_latent, q_rope, cache, *work)

    def _one_for_each_query(self, sequences: AttentionMetadata) -> AttentionMetadata:
        counts = sequences.counts
        ends = positions_in_runs(sequences.lengths - counts + 1, counts)
        firsts = None if sequences.firsts is None else sequences.firsts.repeat(counts)
        return upload_metadata(self._table.device, sequences.rows.repeat(counts), ends, np.ones_like(ends), firsts)

    def mha(self, pieces: Pieces, blocks: Tensor, places: Tensor) -> FoldChunk:
        starts = offsets(pieces.queries)
        (packed,) = upload(self._table.device, np.concatenate([starts[:-1], *pieces]))
        work = packed.view(-1, len(pieces.queries)), int(starts[-1]), self._scale
        width = self._mla.nope_dim + self._mla.value_dim

        def fold(q: Tensor, cache: Tensor, up: Tensor, out: Tensor, log_totals: Tensor) -> None:
            expanded = self._expand(cache, blocks, places, up, width)
            self._prefill(q, expanded[..., :width], expanded[:, 0, width:], *work, out, log_totals)

        return fold
