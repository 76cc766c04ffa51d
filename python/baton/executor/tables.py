"""Each row's tokens and block tables. They stay on the device, and plans send only what changes."""

import numpy as np
import torch
from torch import Tensor

from baton.core.layout import SINK, Layout
from baton.core.plan import Plan
from baton.layers.device import pinned, upload


class RowTables:
    def __init__(self, layout: Layout, rows: int, context_length: int, device: torch.device) -> None:
        self._page_size = layout.page_size
        self._device = device
        # One more row pads CUDA graphs. It has a single token, whose entry goes to the sink.
        self.padding_row = rows
        pages = len(layout.pages(0, context_length))
        self.tokens = torch.zeros((rows + 1, context_length), dtype=torch.int32, device=device)
        self.blocks = torch.zeros((len(layout.groups), rows + 1, pages), dtype=torch.int32, device=device)
        self.blocks[:, self.padding_row] = SINK

    def apply(self, plan: Plan) -> None:
        for join in plan.joins:
            self._fill(self.tokens[join.row], join.tokens)
            for group, blocks in enumerate(join.blocks):
                self._fill(self.blocks[group, join.row], blocks)
        if plan.entries:
            groups, rows, pages, entries = upload(self._device, *np.array(plan.entries).T)
            self.blocks[groups, rows, pages] = entries.int()

    def slots(self, group: int, rows: Tensor, positions: Tensor) -> Tensor:
        blocks = self.blocks[group][rows, positions // self._page_size]
        return torch.add(positions % self._page_size, blocks.long(), alpha=self._page_size)

    def _fill(self, row: Tensor, values: tuple[int, ...]) -> None:
        row[: len(values)].copy_(pinned(np.array(values, np.int32), self._device), non_blocking=True)
