"""The denoiser: it takes the place of sampling for a diffusion model, and fills in blocks without waiting."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton.config.diffusion import LowConfidence
from baton.core.plan import NewRequest, StepResult
from baton.device.tensors import Indices, download, offsets, positions_in_runs, upload
from baton.executor.batch_layout import BatchLayout
from baton.executor.request_table import RequestTable
from baton.executor.sampler import Sampler, SamplerOutput
from baton.models.architecture import BlockConfig

MAX_TOKENS_AT_ONCE = 512  # the logits of a whole batch of blocks would take gigabytes
_NONE, _FINAL = -1, 1 << 30


class Denoiser:
    """Keeps each row's open block among its tokens, with the mask token wherever one is missing."""

    def __init__(
        self, table: RequestTable, sampler: Sampler, blocks: BlockConfig, algorithm: LowConfidence, is_pipelined: bool
    ) -> None:
        self._history, self._sampler, self._is_pipelined = table.tokens, sampler, is_pipelined
        self._size, self._mask = blocks.size, blocks.mask_token
        self._threshold = algorithm.threshold
        self._edit_threshold, self._max_edit_passes, self._penalty = algorithm.editing
        self._given = np.zeros(len(table.tokens), np.int64)  # by row, the tokens that it came with
        self._open = np.full(len(table.tokens), _NONE)  # by row, where its block starts
        # By row, the passes since its block's last mask has gone, or _FINAL.
        self._edit_passes = torch.zeros(len(table.tokens), dtype=torch.int64, device=table.device)

    def add_request(self, new: NewRequest) -> None:
        self._given[new.row], self._open[new.row] = new.first_token + len(new.tokens), _NONE

    def open_blocks(self, layout: BatchLayout) -> None:
        """Masks the blocks that get their first pass."""
        is_new = (layout.samples > 0) & (layout.starts != self._open[layout.rows])
        if is_new.any():
            rows, starts = layout.rows[is_new], layout.starts[is_new]
            self._open[rows], firsts = starts, np.maximum(starts, self._given[rows])
            counts = starts + self._size - firsts
            owners, positions = upload(self._history.device, rows.repeat(counts), positions_in_runs(firsts, counts))
            self._history[owners, positions] = torch.full_like(owners, self._mask, dtype=torch.int32)
            self._edit_passes.index_fill_(0, owners, 0)

    def refine(self, layout: BatchLayout, logits: Callable[[Indices], Tensor]) -> SamplerOutput:
        """Fills in more of each block that samples, from the `logits` of any of the step's tokens."""
        spans, size, step = np.flatnonzero(layout.samples), self._size, max(1, MAX_TOKENS_AT_ONCE // self._size)
        tokens, parts = offsets(layout.lengths)[:-1, None] + np.arange(size), []
        for first in range(0, len(spans), step):
            own = spans[first : first + step]
            parts.append(self._refine(layout.rows[own], layout.starts[own], logits(tokens[own].ravel())))

        def read() -> StepResult:
            blocks = [(tuple(row[:size]), row[size]) for part in parts for row in part.tolist()]
            final = [block if is_final else () for block, is_final in blocks]
            drafts = tuple(block for block, _ in blocks) if self._is_pipelined else ()
            return StepResult(final, [b""] * len(final), drafts=drafts)

        return SamplerOutput(read)

    def _refine(self, rows: Indices, starts: Indices, logits: Tensor) -> Tensor:
        """Returns each block after the pass, and in one more column whether it is final."""
        size, positions = self._size, (starts[:, None] + np.arange(self._size)).ravel()
        device_rows, cells, given = upload(logits.device, rows, positions, self._given[rows])
        cells = cells.view(-1, size)
        before, passes = self._history[device_rows[:, None], cells].long(), self._edit_passes[device_rows]
        scores = logits.to(torch.float32, copy=True)
        scores[:, self._mask].fill_(-torch.inf)  # so that every pass makes progress
        if self._penalty:
            following = scores.view(len(rows), size, -1)[:, 1:]
            following.scatter_add_(2, before[:, :-1, None], scores.new_full((len(rows), size - 1, 1), -self._penalty))
        drawn, confidence = (each.view(-1, size) for each in self._sampler.draw(scores, rows.repeat(size), positions))
        is_free = (cells >= given[:, None]) & (passes < _FINAL)[:, None]  # a prompt may hold the mask token too
        is_masked = is_free & (before == self._mask)
        surest = confidence.masked_fill(~is_masked, -1).argmax(1, keepdim=True)
        unmasks = is_masked & (confidence > self._threshold).scatter_(1, surest, True)
        changes = unmasks | (is_free & ~is_masked & (confidence > self._edit_threshold) & (drawn != before))
        after = drawn.where(changes, before)
        passes = passes + ~is_masked.any(1)
        is_final = (unmasks == is_masked).all(1) & ((passes >= self._max_edit_passes) | ~changes.any(1))
        self._history[device_rows[:, None], cells] = after.int()
        self._edit_passes[device_rows] = passes.masked_fill_(is_final, _FINAL)
        return download(torch.cat((after, is_final[:, None]), dim=1))
