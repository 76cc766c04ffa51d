"""One forward pass over spans of rows."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from baton.executor.arena import Arena
from baton.executor.tables import RowTables
from baton.layers.attention.base import Attend, AttentionBackend, Sequences, prepare
from baton.layers.batch import Batch, GroupBatch
from baton.layers.device import Indices, positions_in_runs, upload
from baton.models.base import Model


class Forward:
    def __init__(self, model: Model, arena: Arena, tables: RowTables, backends: Sequence[AttentionBackend]) -> None:
        self.model = model
        self.arena = arena
        self.tables = tables
        self.backends = backends  # one for each cache group

    def run(self, rows: Indices, starts: Indices, counts: Indices, wanted: Indices) -> Tensor | None:
        """Returns fp32 logits for the last token of each wanted span, if any is."""
        lengths = starts + counts
        device_rows, device_lengths, token_rows, positions, last_tokens = upload(
            self.tables.tokens.device,
            rows,
            lengths,
            np.repeat(rows, counts),
            positions_in_runs(starts, counts),
            np.cumsum(counts)[wanted] - 1,
        )
        sequences = Sequences(rows, lengths, counts, device_rows, device_lengths)
        hidden = self.hidden(token_rows, positions, [prepare(backend, sequences) for backend in self.backends])
        return self.model.logits(hidden.index_select(0, last_tokens)).float() if len(wanted) else None

    def hidden(self, rows: Tensor, positions: Tensor, attends: Sequence[Attend]) -> Tensor:
        """Takes a row and a position for each token, and touches only the device: a graph can capture it."""
        groups = [
            GroupBatch(self.arena.views[group], self.tables.slots(group, rows, positions), attend)
            for group, attend in enumerate(attends)
        ]
        return self.model.forward(Batch(self.tables.tokens[rows, positions], positions, groups))
