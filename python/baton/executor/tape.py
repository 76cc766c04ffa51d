"""Moves recurrent state on over accepted drafts. That waits for a row's next span, which says how many."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.executor.caches import LayerCaches
from baton.executor.capture import Recorder, graph_sizes
from baton.executor.spans import Spans
from baton.executor.tables import RowTables
from baton.models.decoder.model import Decoder
from baton.platforms import Launch
from baton.uploads import pinned, positions_in_runs, upload

_NONE = -1


class Tape:
    def __init__(
        self, model: Decoder, tables: RowTables, caches: LayerCaches, largest: int, recorder: Recorder | None
    ) -> None:
        self._caches = caches
        self._padding_row = tables.padding_row
        self._commit: Callable[[Tensor, Tensor], None] = partial(model.commit, caches.states, 1 + caches.most_drafts)
        self._first_draft = np.full(tables.padding_row, _NONE)  # for each row, the position of the first on its tape
        self._inputs = torch.zeros((2, max(1, largest)), dtype=torch.int64, device=tables.tokens.device)
        self._replays = recorder.record(graph_sizes(largest), self._launch_for) if recorder else None

    def _launch_for(self, size: int) -> Launch:
        self._inputs[0], self._inputs[1] = self._padding_row, 0
        return partial(self._commit, *self._inputs[:, :size])

    def seat(self, row: int) -> None:
        self._first_draft[row] = _NONE

    def catch_up(self, spans: Spans) -> None:
        firsts = self._first_draft[spans.rows]
        accepted = np.where(firsts == _NONE, 0, spans.starts - firsts)
        self._first_draft[spans.rows] = np.where(spans.drafts > 0, spans.starts + 1, _NONE)
        if not accepted.any():
            return
        rows, device = spans.rows.repeat(accepted), self._inputs.device
        slots = self._caches.tape_slots(rows, positions_in_runs(np.ones_like(accepted), accepted))
        if self._replays is None or len(rows) > self._replays.largest:
            self._commit(*upload(device, rows, slots))
            return
        host = np.zeros(self._inputs.shape, np.int64)
        host[0] = self._padding_row
        host[:, : len(rows)] = rows, slots
        self._inputs.copy_(pinned(host, device), non_blocking=True)
        self._replays.replay(self._replays.size_for(len(rows)))
