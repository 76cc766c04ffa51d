"""What an attention back end is given, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton.layers.device import Indices

# (queries [tokens, heads, dim], keys, values) -> [tokens, heads, dim]. The keys and values are one layer's views
# [blocks, kv_heads, page_size, dim] of the arena, and already hold this step's tokens.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def scale(self) -> float:
        return float(self.head_dim**-0.5)


@dataclass(frozen=True)
class Sequences:
    """The sequences of a step. Each has `lengths` tokens in the cache, of which the last `counts` are its queries."""

    rows: Indices
    lengths: Indices
    counts: Indices
    device_rows: Tensor
    device_lengths: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Sequences":
        return Sequences(
            self.rows[part], self.lengths[part], self.counts[part], self.device_rows[part], self.device_lengths[part]
        )


class AttentionBackend(Protocol):
    """Does once for a step whatever the layers can share."""

    def prefill(self, sequences: Sequences) -> Attend: ...

    def decode(self, sequences: Sequences, *, in_graph: bool = False) -> Attend:
        """For sequences of one query each.

        With `in_graph`, the device tensors are the same for every call of this size, and the call must update in
        place all that the first call's Attend reads: a graph has captured that one.
        """


def prepare(backend: AttentionBackend, sequences: Sequences) -> Attend:
    """Gives the leading sequences of one query to the decode kernel, and the rest to the prefill kernel."""
    singles = int((sequences.counts == 1).sum())
    if singles == len(sequences):
        return backend.decode(sequences)
    if not singles:
        return backend.prefill(sequences)
    decode, prefill = backend.decode(sequences[:singles]), backend.prefill(sequences[singles:])
    return lambda q, keys, values: torch.cat([decode(q[:singles], keys, values), prefill(q[singles:], keys, values)])
