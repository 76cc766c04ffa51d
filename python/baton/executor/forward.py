"""One stage's forward pass over spans of rows."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from baton.executor.caches import LayerCaches
from baton.executor.tables import RowTables
from baton.layers.attention.base import Attend, Sequences, prepare
from baton.layers.batch import Batch, Runs
from baton.layers.device import Indices, offsets, positions_in_runs, upload
from baton.models.decoder.model import Decoder
from baton.parallel.dispatch import Traffic
from baton.parallel.pipe import Pipe


class Forward:
    def __init__(self, model: Decoder, tables: RowTables, caches: LayerCaches, pipe: Pipe) -> None:
        self.model = model
        self.tables = tables
        self.caches = caches
        self.pipe = pipe

    def run(self, rows: Indices, starts: Indices, counts: Indices, wanted: Indices, traffic: Traffic) -> Tensor | None:
        """On the last stage, returns fp32 logits for the last token of each wanted span, if any is."""
        if not len(rows):
            self.model.stand_by(traffic)
            return None
        lengths, singles = starts + counts, int((counts == 1).sum())
        device_rows, device_lengths, token_rows, positions, last_tokens, chunk_starts = upload(
            self.tables.tokens.device,
            rows,
            lengths,
            np.repeat(rows, counts),
            positions_in_runs(starts, counts),
            np.cumsum(counts)[wanted] - 1,
            offsets(counts[singles:]),
        )
        sequences = Sequences(rows, lengths, counts, device_rows, device_lengths)
        runs = [Runs(slice(singles), device_rows[:singles])] if singles else []
        if singles < len(rows):
            runs.append(Runs(slice(singles, None), device_rows[singles:], chunk_starts, int(counts.max())))
        attends = [prepare(backend, sequences) for backend in self.caches.backends]
        if (incoming := self.pipe.buffer(len(positions))) is not None:
            self.pipe.receive(incoming)
        hidden = self.hidden(token_rows, positions, attends, runs, traffic, incoming)
        if self.pipe.has_output:
            self.pipe.send(hidden)
        if self.pipe.has_output or not len(wanted):
            return None
        return self.model.logits(hidden.index_select(0, last_tokens)).float()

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
        caches, tokens = self.caches, self.tables.tokens[rows, positions]
        slots = [self.tables.slots(table, rows, positions) for table in caches.tables]
        batch = Batch(tokens, positions, caches.pages, slots, attends, caches.states, runs, traffic)
        return self.model.forward(batch, incoming)
