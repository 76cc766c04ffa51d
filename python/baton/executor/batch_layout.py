"""The batch layout: which tokens of which rows a forward pass runs, as arrays on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from torch import Tensor

from baton.core.plan import Span
from baton.device.tensors import Indices, positions_in_runs

_COLUMNS = "row", "start", "length", "draft_from", "uses_decode_kernels", "samples", "drafts", "proposes"


@dataclass(frozen=True)
class BatchLayout:
    """A step's spans as columns. The spans of one token come first, and all tokens lie end to end in this order."""

    rows: Indices
    starts: Indices
    lengths: Indices
    firsts: Indices  # the earliest position that each attends to, for a draft model, whose cache may have gaps
    depths: Indices  # after `split`: 0, or a draft token's number among its request's
    uses_decode_kernels: Indices
    samples: Indices
    drafts: Indices
    proposes: Indices
    # Spans of one token may begin where only the device knows. `starts` are then upper bounds.
    exact_starts: Tensor | None = None

    @classmethod
    def of(cls, spans: Sequence[Span], row_ends: Callable[[], Mapping[int, int]] = dict) -> "BatchLayout":
        """Lays out a plan's spans. One that follows drafts begins at its row's end, after those that were accepted."""
        columns = np.array(list(map(attrgetter(*_COLUMNS), spans)), np.int64).reshape(-1, len(_COLUMNS)).T
        rows, starts, lengths, draft_from, decodes, samples, drafts, proposes = columns
        if any(span.follows for span in spans):
            ends = row_ends()
            starts = np.array([ends[span.row] if span.follows else span.start for span in spans])
        firsts, depths = np.minimum(draft_from, starts), np.zeros_like(rows)
        return cls(rows, starts, lengths, firsts, depths, decodes, samples, drafts, proposes)

    @classmethod
    def for_model(
        cls, rows: Indices, starts: Indices, lengths: Indices, firsts: Indices, depths: Indices | None = None
    ) -> "BatchLayout":
        """Lays out spans that only go through the model: none samples, verifies or proposes."""
        zeros, decodes = np.zeros_like(rows), (lengths == 1) * 1
        return cls(rows, starts, lengths, firsts, zeros if depths is None else depths, decodes, zeros, zeros, zeros)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def next_positions(self) -> Indices:
        """The position at which each span samples its first token."""
        return self.starts + self.lengths - self.drafts

    def sampled_tokens(self) -> Indices:
        """The indices of the tokens whose logits are sampled: each sampling span's last known one, and its drafts."""
        counts = (1 + self.drafts) * self.samples
        return positions_in_runs(self.lengths.cumsum() - counts, counts)

    def split(self, extra: Indices | int = 0, *, prefills_too: bool = False) -> "BatchLayout":
        """Gives each token of a decode span a span of its own, as the decode kernels take them.

        Each span first grows by its `extra` tokens. A CUDA graph needs the prefill spans split too.
        """
        lengths = self.lengths + extra
        if lengths.sum() == len(lengths):  # as in most steps
            return self.for_model(self.rows, self.starts, lengths, self.firsts, self.depths)
        is_decode = self.uses_decode_kernels > 0
        is_split = is_decode | prefills_too
        pieces = np.where(is_split, lengths, 1)
        owners, steps = np.arange(len(pieces)).repeat(pieces), positions_in_runs(np.zeros_like(pieces), pieces)
        lengths, depths = np.where(is_split, 1, lengths)[owners], self.depths[owners] + steps * is_decode[owners]
        return self.for_model(self.rows[owners], self.starts[owners] + steps, lengths, self.firsts[owners], depths)
