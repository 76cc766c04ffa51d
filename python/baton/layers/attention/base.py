"""What an attention back end is given, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from baton.layers.device import Indices

# (queries [tokens, heads, dim], keys, values) -> [tokens, heads, dim]. The keys and values are one layer's views
# [blocks, kv_heads, page_size, dim] of the arena, and already hold this step's tokens.
# With a latent shape: (queries, cache [blocks, 1, page_size, rank + rope], up [heads, plain + value, rank]) ->
# [tokens, heads, value], where `up` takes a latent to each head's plain key and value.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class LatentShape:
    """Multi-head latent attention. A query or a key has `plain_dim` dimensions, then `rope_dim` rotated ones."""

    rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    cache_dtype: torch.dtype  # `dtype`, or float8_e4m3fn with no scale
    scale: float
    # A query sees this many positions, its own included. Slots and table entries behind them may hold anything.
    window: int | None = None
    latent: LatentShape | None = None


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
