"""A plan's spans as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from baton.core.plan import Span
from baton.device.tensors import Indices, positions_in_runs
from baton.executor.model_runner import Queries

_COLUMNS = "row", "start", "length", "samples", "drafts", "follows", "proposes", "draft_from"


@dataclass(frozen=True)
class Spans:
    rows: Indices
    starts: Indices
    lengths: Indices
    samples: Indices
    drafts: Indices
    follows: Indices
    proposes: Indices
    draft_from: Indices

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Spans":
        return cls(*np.array(list(map(attrgetter(*_COLUMNS), spans)), np.int64).reshape(-1, len(_COLUMNS)).T)

    @property
    def next_positions(self) -> Indices:
        """Where each samples its first token."""
        return self.starts + self.lengths - self.drafts

    def sampled_tokens(self) -> Indices:
        """Among the step's tokens, those after which one is drawn: a span's last known one, and its drafts."""
        counts = (1 + self.drafts) * self.samples
        return positions_in_runs(self.lengths.cumsum() - counts, counts)

    def queries(self, extra: Indices | int = 0) -> Queries:
        """Spans may take `extra` tokens; a stream's are runs of their own."""
        is_stream, lengths = self.lengths == self.drafts + 1, self.lengths + extra
        runs = np.where(is_stream, lengths, 1)
        owners = np.arange(len(runs)).repeat(runs)
        depths = positions_in_runs(np.zeros_like(runs), runs)
        counts, firsts = np.where(is_stream, 1, lengths), np.minimum(self.draft_from, self.starts)
        return Queries(self.rows[owners], self.starts[owners] + depths, counts[owners], depths, firsts[owners])
