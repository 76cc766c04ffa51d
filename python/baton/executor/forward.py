"""One forward pass of a model, launched operator by operator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from baton.executor.caches import LayerCaches
from baton.executor.tables import RowTables
from baton.layers.attention.base import Attend, Sequences, prepare
from baton.layers.batch import Batch, Runs
from baton.parallel.dispatch import Traffic
from baton.uploads import Indices, offsets, positions_in_runs, upload


class Model(Protocol):
    def forward(self, batch: Batch, incoming: Tensor | None, /) -> Tensor: ...

    def logits(self, hidden: Tensor, /) -> Tensor: ...

    def stand_by(self, traffic: Traffic) -> None: ...


@dataclass(frozen=True)
class Queries:
    """Runs of the rows' tokens; those of one token come first. A stream's drafts are each a run of their own."""

    rows: Indices
    starts: Indices
    counts: Indices
    depths: Indices  # 0, or a draft's number among its stream's
    firsts: Indices  # the earliest position that each attends to, for a model whose cache may have gaps
    # Runs of one token may begin where only the device knows. `starts` are then upper bounds.
    exact_starts: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def token_by_token(self) -> "Queries":
        rows, depths, firsts = (column.repeat(self.counts) for column in (self.rows, self.depths, self.firsts))
        return Queries(rows, positions_in_runs(self.starts, self.counts), np.ones_like(rows), depths, firsts)


class Forward:
    def __init__(self, model: Model, tables: RowTables, caches: LayerCaches, token_shift: int = 0) -> None:
        """With a `token_shift` of 1, the model reads the token after each position."""
        self.model = model
        self.tables = tables
        self.caches = caches
        self._token_shift = token_shift

    def run(self, queries: Queries, traffic: Traffic, incoming: Tensor | None) -> Tensor:
        rows, starts, counts, exact = queries.rows, queries.starts, queries.counts, queries.exact_starts
        if exact is not None and self.caches.reads_host_lengths:
            starts, exact = exact.cpu().numpy(), None
        lengths, singles = starts + counts, int((counts == 1).sum())
        device_rows, device_lengths, token_rows, positions, chunk_starts, firsts, tape_slots = upload(
            self.tables.tokens.device,
            rows,
            lengths,
            np.repeat(rows, counts),
            positions_in_runs(starts, counts),
            offsets(counts[singles:]),
            queries.firsts,
            self.caches.tape_slots(rows[:singles], queries.depths[:singles]),
        )
        if exact is not None:
            positions, device_lengths = exact, exact + 1
        gaps = (queries.firsts, firsts) if self.caches.has_gaps else ()
        sequences = Sequences(rows, lengths, counts, device_rows, device_lengths, *gaps)
        runs = [self.caches.streams(device_rows[:singles], tape_slots)] if singles else []
        if singles < len(rows):
            runs.append(Runs(slice(singles, None), device_rows[singles:], chunk_starts, int(counts.max())))
        attends = [prepare(backend, sequences) for backend in self.caches.backends]
        return self.hidden(token_rows, positions, attends, runs, traffic, incoming)

    def hidden(
        self,
        rows: Tensor,
        positions: Tensor,
        attends: Sequence[Attend],
        runs: Sequence[Runs],
        traffic: Traffic,
        incoming: Tensor | None,
    ) -> Tensor:
        """Takes a row and a position for each token, and touches only the device: a graph can capture it."""
        caches = self.caches
        tokens = self.tables.tokens[:, self._token_shift :][rows, positions]
        slots = [self.tables.slots(table, rows, positions) for table in caches.tables]
        batch = Batch(tokens, positions, caches.pages, slots, attends, caches.states, runs, traffic)
        return self.model.forward(batch, incoming)
