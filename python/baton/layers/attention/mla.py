"""Multi-head latent attention (MLA), which caches one small latent a token in place of every head's key and value.

The *absorbed* path takes each query into the latent's space and its result back, and so reads the KV cache as it is.
The *MHA* path expands each cached token to keys and values: it pays once for every token of the context, and then much
less for each pair of a query and a key. Decode is absorbed, and prefill takes the cheaper path for each sequence.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.device.tensors import Indices, offsets, positions_in_runs, upload
from baton.layers.attention.base import Attend, AttentionMetadata, AttentionShape, upload_metadata

# (q_latent, q_rope, cache) -> [tokens, heads, rank], as in the kernel `latent_decode`.
AttendAbsorbed = Callable[[Tensor, Tensor, Tensor], Tensor]
# (q, cache, up, out, log_totals): the kernel `latent_expand`, and then `latent_prefill` on its result.
FoldChunk = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]


class Pieces(NamedTuple):
    """The runs of keys in one chunk of the MHA path, at most one for a sequence, each with the queries that see it."""

    first_queries: Indices  # in the step
    queries: Indices
    first_keys: Indices  # in the chunk
    keys: Indices
    query_positions: Indices  # of the first, counted from its sequence's first visible position
    key_positions: Indices


class MlaKernels(Protocol):
    """The kernels of MLA's absorbed and MHA paths, which are all that differs between back ends."""

    chunk_tokens: int  # the most that are expanded at once
    min_heads: int  # the absorbed path is no faster with fewer
    reads_host_lengths: bool

    def absorbed(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> AttendAbsorbed: ...

    def mha(self, pieces: Pieces, blocks: Tensor, places: Tensor) -> FoldChunk:
        """Plans one chunk, given the block of each of its keys and the place in that block."""


def absorb_queries(q_nope: Tensor, up: Tensor) -> Tensor:
    """Projects queries [tokens, heads, nope] into the latent's space, by the key part of `up`."""
    return torch.bmm(q_nope.transpose(0, 1), up[:, : q_nope.shape[2]]).transpose(0, 1)


def expand_values(latents: Tensor, up: Tensor, out: Tensor) -> Tensor:
    """Projects attended latents into `out` [tokens, heads, value], by the value part of `up`."""
    torch.bmm(latents.transpose(0, 1), up[:, -out.shape[2] :].transpose(1, 2), out=out.transpose(0, 1))
    return out


class MlaBackend:
    """The MLA back end. It chooses each sequence's path, and cuts the work into chunks of bounded memory."""

    def __init__(self, shape: AttentionShape, table: Tensor, page_size: int, kernels: MlaKernels) -> None:
        assert shape.mla is not None and shape.window is None
        self._heads, self._mla = shape.heads, shape.mla
        self._table = table
        self._page_size = page_size
        self._kernels = kernels
        self.chunk_tokens = kernels.chunk_tokens
        self.reads_host_lengths = kernels.reads_host_lengths

    def decode(self, sequences: AttentionMetadata, *, in_graph: bool = False) -> Attend:
        attend, nope_dim = self._kernels.absorbed(sequences, in_graph=in_graph), self._mla.nope_dim

        def absorb(q: Tensor, cache: Tensor, up: Tensor, out: Tensor | None = None, *_: Tensor) -> Tensor:
            latents = attend(absorb_queries(q[..., :nope_dim], up), q[..., nope_dim:], cache)
            return expand_values(latents, up, self._output(q, out))

        return absorb

    def prefill(self, sequences: AttentionMetadata) -> Attend:
        absorbs, starts = self._cheaper_absorbed(sequences), offsets(sequences.counts)[:-1]
        groups = [self._absorb(sequences, starts, chosen) for chosen in self._groups(sequences.counts, absorbs)]
        rest = np.flatnonzero(~absorbs)
        counts, lengths = sequences.counts[rest], sequences.visible_lengths[rest]
        folds = [
            self._kernels.mha(pieces, *self._slots(sequences, rest[owners], pieces))
            for owners, pieces in _chunks(starts[rest], counts, lengths, self.chunk_tokens)
        ]

        def attend(q: Tensor, cache: Tensor, up: Tensor, out: Tensor | None = None, *_: Tensor) -> Tensor:
            out, log_totals = self._output(q, out), q.new_empty(q.shape[:2], dtype=torch.float32)
            for tokens, absorb in groups:
                out.index_copy_(0, tokens, absorb(q.index_select(0, tokens), cache, up))
            for fold in folds:
                fold(q, cache, up, out, log_totals)
            return out

        return attend

    def _output(self, q: Tensor, given: Tensor | None) -> Tensor:
        return q.new_empty((len(q), self._heads, self._mla.value_dim)) if given is None else given

    def _cheaper_absorbed(self, sequences: AttentionMetadata) -> NDArray[np.bool_]:
        """Marks the sequences that absorbing makes cheaper. Absorbing a query costs as much as expanding a key."""
        mla, cached = self._mla, sequences.visible_lengths - sequences.counts
        pairs = sequences.counts * (cached + sequences.counts / 2)
        absorbed_pair = max(self._heads, self._kernels.min_heads) * (2 * mla.rank + mla.rope_dim)
        mha_pair = self._heads * (mla.nope_dim + mla.rope_dim + mla.value_dim)
        expansion = self._heads * mla.rank * (mla.nope_dim + mla.value_dim)
        return pairs * (absorbed_pair - mha_pair) < cached * expansion

    def _groups(self, counts: Indices, absorbs: NDArray[np.bool_]) -> list[Indices]:
        """The absorbed sequences, in groups whose queries and results take about the memory of one chunk."""
        mla, chosen = self._mla, np.flatnonzero(absorbs)
        max_queries = max(1, self.chunk_tokens * (mla.nope_dim + mla.value_dim) // (2 * mla.rank))
        labels = offsets(counts[chosen])[:-1] // max_queries
        return [chosen[labels == label] for label in np.unique(labels)]

    def _absorb(self, sequences: AttentionMetadata, starts: Indices, chosen: Indices) -> tuple[Tensor, Attend]:
        rows, lengths, counts = sequences.rows[chosen], sequences.lengths[chosen], sequences.counts[chosen]
        firsts = None if sequences.firsts is None else sequences.firsts[chosen]
        (tokens,) = upload(self._table.device, positions_in_runs(starts[chosen], counts))
        return tokens, self.decode(upload_metadata(self._table.device, rows, lengths, counts, firsts))

    def _slots(self, sequences: AttentionMetadata, owners: Indices, pieces: Pieces) -> tuple[Tensor, Tensor]:
        starts = pieces.key_positions if sequences.firsts is None else pieces.key_positions + sequences.firsts[owners]
        pages, places = np.divmod(positions_in_runs(starts, pieces.keys), self._page_size)
        rows = sequences.rows[owners].repeat(pieces.keys)
        device_rows, device_pages, device_places = upload(self._table.device, rows, pages, places)
        return self._table[device_rows, device_pages].long(), device_places


def _chunks(starts: Indices, counts: Indices, lengths: Indices, size: int) -> Iterator[tuple[Indices, Pieces]]:
    """Lays the sequences' keys end to end and cuts them every `size`. Gives each chunk's sequences and pieces."""
    bounds = offsets(lengths)
    for start in range(0, int(bounds[-1]), size):
        clipped = bounds.clip(start, start + size)
        owners = np.flatnonzero(np.diff(clipped))
        key_positions = clipped[owners] - bounds[owners]
        query_positions = np.maximum((lengths - counts)[owners], key_positions)
        queries = lengths[owners] - query_positions
        first_queries, first_keys = (starts + counts)[owners] - queries, clipped[owners] - start
        keys = np.diff(clipped)[owners]
        yield owners, Pieces(first_queries, queries, first_keys, keys, query_positions, key_positions)
