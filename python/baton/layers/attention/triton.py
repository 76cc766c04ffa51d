"""Baton's own kernels. They read the block table and the lengths on the device, so a step needs no planning."""

from torch import Tensor

from baton.layers.attention.base import Attend, AttentionShape, Sequences
from baton.layers.device import offsets, upload
from baton_kernel import load_kernels


class TritonAttention:
    def __init__(self, shape: AttentionShape, table: Tensor) -> None:
        self._kernels = load_kernels("triton")
        self._scale = shape.scale
        self._table = table

    def prefill(self, sequences: Sequences) -> Attend:
        (query_starts,) = upload(self._table.device, offsets(sequences.counts))
        pages = self._table, sequences.device_rows, sequences.device_lengths
        longest = int(sequences.counts.max())
        return lambda q, k, v: self._kernels.prefill_attention(q, k, v, *pages, query_starts, longest, self._scale)

    def decode(self, sequences: Sequences, *, in_graph: bool = False) -> Attend:
        pages = self._table, sequences.device_rows, sequences.device_lengths
        return lambda q, k, v: self._kernels.decode_attention(q, k, v, *pages, self._scale)
