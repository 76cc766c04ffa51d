"""Bidirectional attention inside blocks of tokens, on any back end."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baton.layers.attention.base import Attend, AttentionBackend, AttentionMetadata


class BlockAttention:
    """Lets each query of decode see to the end of its block. The sequences must be whole blocks, laid end to end.

    A block may begin at any position. Prefill takes only those that begin at a multiple of their size.
    """

    def __init__(self, backend: AttentionBackend, block: int, window: int | None) -> None:
        """The `window` counts back from the query and not from its block's end, so `backend` must have none."""
        self.reads_host_lengths, self.prefill = backend.reads_host_lengths, backend.prefill
        self._backend, self._block, self._window = backend, block, window
        self._graph_bounds: dict[int, Tensor] = {}

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        size, kept = len(sequences), self._graph_bounds if in_graph else {}
        if size not in kept:
            later = ~torch.arange(size, device=sequences.device_lengths.device) % self._block
            kept[size] = later.repeat(3, 1)
        later, ends, firsts = kept[size]
        torch.add(sequences.device_lengths, later, out=ends)
        seen = replace(sequences, lengths=sequences.lengths + ~np.arange(size) % self._block, device_lengths=ends)
        if (window := self._window) is not None:
            assert sequences.firsts is not None and sequences.device_firsts is not None, "only a draft has both"
            torch.maximum(sequences.device_lengths - window, sequences.device_firsts, out=firsts)
            seen = replace(seen, firsts=np.maximum(sequences.lengths - window, sequences.firsts), device_firsts=firsts)
        return self._backend.decode(seen, in_graph=in_graph)
