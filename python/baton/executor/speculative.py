"""Speculative decoding on a rank: the drafters, and the rollback of recurrent state.

A drafter guesses each request's next tokens at the end of a step, without waiting to hear which drafts that step has
accepted. The next step verifies them, as part of its decode spans.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.core.config import SpeculativeConfig
from baton.core.plan import DpMetadata, Plan, Span
from baton.device.platforms import Launch
from baton.device.tensors import Indices, offsets, pinned, positions_in_runs, upload
from baton.executor.batch_layout import BatchLayout
from baton.executor.cache_binder import LayerCaches
from baton.executor.cuda_graph import GraphRecorder
from baton.executor.model_runner import ModelRunner
from baton.executor.request_table import RequestTable
from baton.executor.sampler import Sampler
from baton.models.decoder.model import Decoder
from baton.models.draft.base import Draft, DraftConfig
from baton.models.draft.blocks import BlockDraft

_LEAST_CHANCE = 0.1  # of being accepted, for a draft to be verified
_NONE = -1
_LONGEST_NGRAM = 4
_NGRAM_LOOKBACK = 8192


@dataclass(frozen=True)
class VerifiedStep:
    """A step whose tokens have been sampled into their rows, as a drafter gets it."""

    plan: Plan
    dp_metadata: DpMetadata
    layout: BatchLayout
    hidden: Tensor | None  # the target's, for each token
    proposing: Indices  # among the spans
    latest: Tensor  # for each of those, the position of its newest token


class Drafter(Protocol):
    """Proposes draft tokens."""

    runners: Sequence[ModelRunner]

    def propose(self, step: VerifiedStep) -> Tensor | None:
        """Writes draft tokens after each proposing row's newest token, and returns them as [rows, drafts].

        A returned draft is negative if it is not worth verifying.
        """


class NgramDrafter:
    """Drafts by prompt lookup: it repeats what followed the latest of the longest earlier matches of a row's end."""

    def __init__(self, table: RequestTable) -> None:
        self._history = table.tokens
        self.runners: Sequence[ModelRunner] = ()

    def propose(self, step: VerifiedStep) -> Tensor | None:
        if not len(step.proposing):
            return None
        layout, latest, device = step.layout, step.latest[:, None], self._history.device
        rows = upload(device, layout.rows[step.proposing])[0][:, None]
        reach = min(_NGRAM_LOOKBACK, int((layout.starts + layout.lengths)[step.proposing].max()))
        positions = latest - torch.arange(reach + _LONGEST_NGRAM, device=device)
        backwards = self._history[rows, positions.clamp(min=0)].masked_fill(positions < 0, -1)
        agrees = backwards[:, 1:].unfold(1, _LONGEST_NGRAM, 1) == backwards[:, None, :_LONGEST_NGRAM]
        distance = agrees.cumprod(2, dtype=torch.int8).sum(2).argmax(1, keepdim=True) + 1  # the first of equals wins
        ahead = torch.arange(step.plan.proposes, device=device)
        drafts = self._history[rows, latest - distance + 1 + ahead % distance]
        self._history[rows, latest + 1 + ahead] = drafts
        return drafts


class ModelDrafter:
    """Drafts with a model: an EAGLE head, an MTP layer or a small standalone model."""

    def __init__(
        self, model: Draft, runner: ModelRunner, sampler: Sampler, drafting: SpeculativeConfig, is_shared: bool
    ) -> None:
        """A draft `is_shared` if its experts are spread over attention groups, which must then run it together."""
        self._model = model
        self.runner = runner
        self.runners: Sequence[ModelRunner] = (runner,)
        self._sampler = sampler
        self._shift = int(drafting.reads_next_token)
        self._may_skip = drafting.catches_up
        self._is_shared = is_shared
        self._history = runner.table.tokens

    def propose(self, step: VerifiedStep) -> Tensor | None:
        if self._may_skip and not step.plan.proposes:
            return None
        if self._may_skip:
            self._redraft(step.plan.spans, step.layout)
        features = self._follow_target(step)
        return self._run_ahead(step, features)

    def _redraft(self, planned: Sequence[Span], layout: BatchLayout) -> None:
        """Computes the draft's KV cache where a hand-off did not bring it, or steps have skipped it."""
        gaps = [(s.row, *s.redraft, start) for s, start in zip(planned, layout.starts, strict=True) if s.redraft]
        rows, begins, stops, starts = np.array(gaps, np.int64).reshape(-1, 4).T
        counts = np.minimum(stops, starts) - begins
        order = np.argsort(counts)[(counts == 0).sum() :]
        missing = BatchLayout.for_model(rows[order], begins[order], counts[order], np.zeros_like(order))
        self.runner.forward(missing, (int(counts.sum()),), False, None)

    def _follow_target(self, step: VerifiedStep) -> Tensor | None:
        """Runs the step's tokens, rejected ones too. Returns each proposing span's features at its newest token."""
        layout, dp_metadata = step.layout, step.dp_metadata
        extra = layout.proposes * (1 - self._shift)
        by_token = layout.split(extra)
        tokens = dp_metadata.tokens if self._is_shared else (int(by_token.lengths.sum()),)
        is_decode = dp_metadata.is_decode if self._is_shared else bool((by_token.lengths == 1).all())
        incoming = None if step.hidden is None else self._model.features_of(step.hidden)
        if (done := self.runner.forward(by_token, tokens, is_decode, incoming)) is None or not len(step.proposing):
            return None
        origins = (offsets(layout.lengths + extra)[:-1] - layout.starts - self._shift)[step.proposing]
        return done.hidden.index_select(0, step.latest + upload(self._history.device, origins)[0])

    def _run_ahead(self, step: VerifiedStep, features: Tensor | None) -> Tensor | None:
        layout, chosen = step.layout, step.proposing
        rows, firsts = layout.rows[chosen], layout.firsts[chosen]
        bounds = (layout.starts + layout.lengths)[chosen] - self._shift
        single = BatchLayout.for_model(rows, bounds, np.ones_like(rows), firsts)
        tokens = step.dp_metadata.proposing if self._is_shared else (len(rows),)
        (device_rows,), sample = upload(self._history.device, rows), self._sampler.sampling_function(rows)
        drafts = []
        for ahead in range(1, 1 + step.plan.proposes):
            positions = step.latest + ahead
            if features is not None:
                drafts.append(sample(self._model.logits(features), positions).int())
                self._history[device_rows, positions] = drafts[-1]
            if ahead < step.plan.proposes:
                moved = replace(single, starts=bounds + ahead, exact_starts=positions - self._shift)
                done = self.runner.forward(moved, tokens, True, features if self._shift else None)
                features = None if done is None else done.hidden
        return torch.stack(drafts, dim=1) if drafts else None


class BlockDrafter:
    """Drafts with DFlash or DSpark. One pass over a request's newest token and some masks gives all its drafts."""

    def __init__(
        self, model: BlockDraft, config: DraftConfig, writer: ModelRunner, runner: ModelRunner, sampler: Sampler
    ) -> None:
        """The `writer` makes the draft's cache entries for the target's tokens, and the `runner` runs blocks."""
        assert config.config.blocks is not None
        self._model, self._blocks, self._first = model, config.config.blocks, 1 - config.logit_shift
        self._writer, self.runner, self._sampler = writer, runner, sampler
        self.runners: Sequence[ModelRunner] = writer, runner
        self._history, self._is_shared = runner.table.tokens, config.shares_experts

    def propose(self, step: VerifiedStep) -> Tensor | None:
        if step.hidden is not None:
            by_token = step.layout.split()
            is_decode = len(by_token) == len(step.hidden)
            self._writer.forward(by_token, (len(step.hidden),), is_decode, self._model.features_of(step.hidden))
        if not len(step.proposing):
            self.runner.forward(BatchLayout.of(()), self._block_tokens(step), True, None)  # others may need its experts
            return None
        rows, count, device = step.layout.rows[step.proposing], step.plan.proposes, self._history.device
        owners = upload(device, rows)[0][:, None]
        cells = step.latest[:, None] + torch.arange(max(self._blocks.size, 1 + count), device=device)
        # Flattening a slice of one column would give a strided view, which kernels do not take.
        block, positions = cells[:, : self._blocks.size].contiguous(), cells[:, 1 : 1 + count].contiguous()
        hidden = self._run_blocks(step, owners, block)[:, self._first :][:, :count].contiguous()
        logits, chances = self._model.logits(hidden.flatten(0, 1)), None
        if (markov := self._model.markov) is None:
            drafts = self._sampler.sampling_function(rows.repeat(count))(logits, positions.flatten()).view(-1, count)
        else:
            sample, by_depth = self._sampler.sampling_function(rows), positions.T.contiguous()
            newest, logits = self._history[owners[:, 0], step.latest], logits.view(len(rows), count, -1)
            drafts, chances = markov.draft(hidden, logits, newest, lambda scores, at: sample(scores, by_depth[at]))
        self._history[owners, positions] = drafts = drafts.int()
        return drafts if chances is None else drafts.masked_fill(chances.cumprod(1) < _LEAST_CHANCE, _NONE)

    def _block_tokens(self, step: VerifiedStep) -> tuple[int, ...]:
        """For each attention group that runs the blocks together with this one."""
        spans = step.dp_metadata.proposing if self._is_shared else (len(step.proposing),)
        return tuple(count * self._blocks.size for count in spans)

    def _run_blocks(self, step: VerifiedStep, owners: Tensor, cells: Tensor) -> Tensor:
        """Returns hidden states as [proposing spans, block, ...]. Only the device knows where each block begins."""
        layout, chosen, size = step.layout, step.proposing, self._blocks.size
        self._history[owners, cells[:, 1:]] = torch.full_like(cells[:, 1:], self._blocks.mask_token, dtype=torch.int32)
        bounds, sizes = (layout.starts + layout.lengths)[chosen], np.full_like(chosen, size)
        rows, firsts = layout.rows[chosen].repeat(size), layout.firsts[chosen].repeat(size)
        blocks = BatchLayout.for_model(rows, positions_in_runs(bounds, sizes), np.ones_like(rows), firsts)
        done = self.runner.forward(replace(blocks, exact_starts=cells.flatten()), self._block_tokens(step), True, None)
        assert done is not None
        return done.hidden.view(len(chosen), size, -1)


class StateRollback:
    """Keeps recurrent state from moving over drafts until it is known which were accepted.

    Recurrent layers only save a draft's inputs. A row's next span shows how many were accepted, and those run again.
    """

    def __init__(
        self, model: Decoder, table: RequestTable, caches: LayerCaches, recorder: GraphRecorder | None
    ) -> None:
        self._caches = caches
        self._padding_row = table.padding_row
        self._commit: Callable[[Tensor, Tensor], None] = partial(model.commit, caches.states, 1 + caches.max_drafts)
        self._first_draft = np.full(table.padding_row, _NONE)  # for each row, the position of the first that is saved
        largest = recorder.decode_tokens if recorder else 0
        self._inputs = torch.zeros((2, largest), dtype=torch.int64, device=table.device)
        self._graph_set = recorder.record(recorder.decode_sizes, self._launch_for) if recorder and largest else None

    def _launch_for(self, size: int) -> Launch:
        self._inputs[0], self._inputs[1] = self._padding_row, 0
        return partial(self._commit, *self._inputs[:, :size])

    def add_request(self, row: int) -> None:
        self._first_draft[row] = _NONE

    def catch_up(self, layout: BatchLayout) -> None:
        firsts = self._first_draft[layout.rows]
        accepted = np.where(firsts == _NONE, 0, layout.starts - firsts)
        self._first_draft[layout.rows] = np.where(layout.drafts > 0, layout.starts + 1, _NONE)
        if not accepted.any():
            return
        rows, device = layout.rows.repeat(accepted), self._inputs.device
        slots = self._caches.draft_slots(rows, positions_in_runs(np.ones_like(accepted), accepted))
        if self._graph_set is None or len(rows) > self._graph_set.largest:
            self._commit(*upload(device, rows, slots))
            return
        host = np.zeros(self._inputs.shape, np.int64)
        host[0] = self._padding_row
        host[:, : len(rows)] = rows, slots
        self._inputs.copy_(pinned(host, device), non_blocking=True)
        self._graph_set.replay(self._graph_set.size_for(len(rows)))
