"""The interface of an attention back end: a layer's shape, a step's metadata, and the `Attend` function."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from baton.device.tensors import Indices, upload


class Attend(Protocol):
    """One step's attention, as each layer calls it."""

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor | None = None, /, *sinks: Tensor) -> Tensor:
        """Takes and returns [tokens, heads, dim]. The result is `out` if that is given, which must be contiguous.

        The keys and values are one layer's views [blocks, kv_heads, page_size, dim] of the KV pool, and already hold
        this step's tokens. MLA has in their places the cache [blocks, 1, page_size, rank + rope], and the weight
        [heads, nope + value, rank] that projects a latent to each head's nope key and value. Layers that have
        attention sinks add them, as one tensor of an fp32 logit for each head.
        """


@dataclass(frozen=True)
class MlaShape:
    """The sizes of multi-head latent attention (MLA).

    `rank` is that of the cached latent. A query or a key has `nope_dim` dimensions, then `rope_dim` rotated ones.
    """

    rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class AttentionShape:
    """The sizes and types of a rank's attention layers, which are GQA (or MHA) unless `mla` is set."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    cache_dtype: torch.dtype  # `dtype`, or float8_e4m3fn with no scale
    scale: float
    # A query sees this many positions, its own included. Slots and table entries behind them may hold anything.
    window: int | None = None
    mla: MlaShape | None = None
    has_sinks: bool = False
    block: int = 1  # in prefill, a query also sees the later positions up to the next multiple of this


@dataclass(frozen=True)
class AttentionMetadata:
    """The sequences of a step, as attention sees them.

    Each has `lengths` tokens in the KV cache, of which the last `counts` are its queries. Several may have the same row
    of the block table.
    """

    rows: Indices
    lengths: Indices
    counts: Indices
    device_rows: Tensor
    device_lengths: Tensor
    # Both or neither: each one's first visible position, which is not after its first query. Slots and table entries
    # before it may hold anything.
    firsts: Indices | None = None
    device_firsts: Tensor | None = None

    def __post_init__(self) -> None:
        assert (self.firsts is None) == (self.device_firsts is None)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "AttentionMetadata":
        return replace(self, **{name: items[part] for name, items in vars(self).items() if items is not None})

    @property
    def visible_lengths(self) -> Indices:
        return self.lengths if self.firsts is None else self.lengths - self.firsts


def upload_metadata(
    device: torch.device, rows: Indices, lengths: Indices, counts: Indices, firsts: Indices | None
) -> AttentionMetadata:
    if firsts is None:
        device_rows, device_lengths = upload(device, rows, lengths)
        return AttentionMetadata(rows, lengths, counts, device_rows, device_lengths)
    device_rows, device_lengths, device_firsts = upload(device, rows, lengths, firsts)
    return AttentionMetadata(rows, lengths, counts, device_rows, device_lengths, firsts, device_firsts)


class AttentionBackend(Protocol):
    """An attention back end. It plans once for a step, and returns the function that each layer calls."""

    reads_host_lengths: bool  # in `decode`

    def prefill(self, sequences: AttentionMetadata) -> Attend: ...

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        """Plans for sequences of one query each.

        With `in_graph`, the device tensors are the same for every call of this size, and the call must update in place
        all that the first call's Attend reads: a CUDA graph has captured that one.
        """


def prepare(backend: AttentionBackend, sequences: AttentionMetadata) -> Attend:
    """Plans a mixed batch: the leading sequences of one query go to the decode kernel, and the rest to prefill."""
    singles = int((sequences.counts == 1).sum())
    if singles == len(sequences):
        return backend.decode(sequences)
    if not singles:
        return backend.prefill(sequences)
    decode, prefill = backend.decode(sequences[:singles]), backend.prefill(sequences[singles:])

    def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor | None = None, *sinks: Tensor) -> Tensor:
        if out is None:
            return torch.cat(
                [decode(q[:singles], keys, values, None, *sinks), prefill(q[singles:], keys, values, None, *sinks)]
            )
        decode(q[:singles], keys, values, out[:singles], *sinks)
        prefill(q[singles:], keys, values, out[singles:], *sinks)
        return out

    return attend
