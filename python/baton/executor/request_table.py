"""The request table: each running request's tokens and block tables, on the device."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from baton.core.kv_cache.layout import HOLE, SINK, KVCacheLayout
from baton.core.plan import NewRequest, Plan
from baton.device.tensors import Indices, upload

_NO_STATE = -1


class RequestTable:
    """Has a row for each running request. The rows stay on the device, and plans send only what changes."""

    def __init__(self, layout: KVCacheLayout, rows: int, context_length: int, device: torch.device) -> None:
        self._page_size, self._groups = layout.page_size, layout.groups
        self.device = device
        # One more row pads CUDA graphs. It has no state, and a single token, whose entry goes to the sink.
        self.padding_row = rows
        self.tokens = torch.zeros((rows + 1, context_length), dtype=torch.int32, device=device)
        # For each group, [block of an entry, row, page]. Attention reads along pages, and a state along its blocks.
        self.blocks: list[Tensor] = []
        for group in layout.groups:
            if group.recurrent:
                table = self.tokens.new_full((rows + 1, group.width), _NO_STATE).T[:, :, None]
            else:
                table = self.tokens.new_zeros((group.width, rows + 1, len(layout.pages(0, context_length))))
                table[:, self.padding_row] = SINK
            self.blocks.append(table)

    def apply(self, plan: Plan) -> None:
        if runs := [np.array(run, np.int32) for new in plan.new_requests for run in (new.tokens, *new.blocks)]:
            uploaded = iter(upload(self.device, *runs))
            for new in plan.new_requests:
                self._add(new, next(uploaded), islice(uploaded, len(self.blocks)))
        if plan.tokens:
            rows, positions, tokens = upload(self.device, *np.array(plan.tokens).T)
            self.tokens[rows, positions] = tokens.int()
        if plan.entries:
            changes = np.array(plan.entries)
            for group in np.unique(changes[:, 0]):
                self._change(self.blocks[group], *changes[changes[:, 0] == group, 1:].T)

    def slots(self, table: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        blocks = table[rows, positions // self._page_size]
        return torch.add(positions % self._page_size, blocks.long(), alpha=self._page_size)

    def _add(self, new: NewRequest, tokens: Tensor, blocks: Iterable[Tensor]) -> None:
        row, first, has_source = new.row, new.first_token, new.prompt_row not in (None, new.row)
        if has_source:
            self.tokens[row, :first] = self.tokens[new.prompt_row, :first]
        if new.tokens:
            self.tokens[row, first : first + len(new.tokens)] = tokens
        omitted = new.omitted_pages or (0,) * len(self._groups)
        for group, table, own, pages in zip(self._groups, self.blocks, blocks, omitted, strict=True):
            if pages and group.window is not None:
                table[:, row, :pages].fill_(HOLE)
            elif pages and has_source:
                table[:, row, :pages] = table[:, new.prompt_row, :pages]
            entries = own.view(-1, group.width).T
            table[:, row, pages : pages + entries.shape[1]] = entries

    def _change(self, table: Tensor, rows: Indices, indexes: Indices, blocks: Indices) -> None:
        *cells, values = upload(self.device, indexes % len(table), rows, indexes // len(table), blocks)
        table[tuple(cells)] = values.int()
