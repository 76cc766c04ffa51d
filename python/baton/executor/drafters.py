"""Guesses each stream's next tokens at the end of a step, without waiting to hear which the step has accepted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.core.config import Drafting
from baton.core.plan import Plan, Span, Together
from baton.executor.forward import Queries
from baton.executor.runner import Runner
from baton.executor.sampler import Sampler
from baton.executor.spans import Spans
from baton.executor.tables import RowTables
from baton.models.draft.base import Draft
from baton.uploads import Indices, offsets, upload

_LONGEST_NGRAM = 4
_NGRAM_LOOKBACK = 8192


@dataclass(frozen=True)
class Verified:
    """A step whose tokens have been sampled into their rows."""

    plan: Plan
    together: Together
    spans: Spans
    hidden: Tensor | None  # the target's, for each token
    proposing: Indices  # among the spans
    latest: Tensor  # for each of those, the position of its newest token


class Drafter(Protocol):
    def propose(self, step: Verified) -> Tensor | None:
        """Writes [proposing spans, drafts] into the rows after their newest tokens, and returns it too."""


class NgramDrafter:
    """Repeats what followed the latest of the longest earlier matches of a row's end."""

    def __init__(self, tables: RowTables) -> None:
        self._history = tables.tokens

    def propose(self, step: Verified) -> Tensor | None:
        if not len(step.proposing):
            return None
        spans, latest, device = step.spans, step.latest[:, None], self._history.device
        rows = upload(device, spans.rows[step.proposing])[0][:, None]
        reach = min(_NGRAM_LOOKBACK, int((spans.starts + spans.lengths)[step.proposing].max()))
        positions = latest - torch.arange(reach + _LONGEST_NGRAM, device=device)
        backwards = self._history[rows, positions.clamp(min=0)].masked_fill(positions < 0, -1)
        agrees = backwards[:, 1:].unfold(1, _LONGEST_NGRAM, 1) == backwards[:, None, :_LONGEST_NGRAM]
        distance = agrees.cumprod(2, dtype=torch.int8).sum(2).argmax(1, keepdim=True) + 1  # the first of equals wins
        ahead = torch.arange(step.plan.proposes, device=device)
        drafts = self._history[rows, latest - distance + 1 + ahead % distance]
        self._history[rows, latest + 1 + ahead] = drafts
        return drafts


class ModelDrafter:
    def __init__(self, model: Draft, runner: Runner, sampler: Sampler, drafting: Drafting, is_shared: bool) -> None:
        """A draft `is_shared` if its experts are spread over attention groups, which must then run it together."""
        self._model = model
        self.runner = runner
        self._sampler = sampler
        self._shift = int(drafting.reads_next_token)
        self._may_skip = drafting.catches_up
        self._is_shared = is_shared
        self._history = runner.forward.tables.tokens

    def propose(self, step: Verified) -> Tensor | None:
        if self._may_skip and not step.plan.proposes:
            return None
        if self._may_skip:
            self._redraft(step.plan.spans, step.spans)
        features = self._follow_target(step)
        return self._run_ahead(step, features)

    def _redraft(self, planned: Sequence[Span], spans: Spans) -> None:
        """Computes entries that a hand-off did not bring, or that it has skipped."""
        gaps = [(s.row, *s.redraft, start) for s, start in zip(planned, spans.starts, strict=True) if s.redraft]
        rows, begins, stops, starts = np.array(gaps, np.int64).reshape(-1, 4).T
        counts = np.minimum(stops, starts) - begins
        order = np.argsort(counts)[(counts == 0).sum() :]
        zeros = np.zeros_like(order)
        queries = Queries(rows[order], begins[order], counts[order], zeros, zeros)
        self.runner.run(queries, (int(counts.sum()),), False, None)

    def _follow_target(self, step: Verified) -> Tensor | None:
        """Runs the step's tokens, rejected ones too. Returns each proposing span's features at its newest token."""
        spans, together = step.spans, step.together
        extra = spans.proposes * (1 - self._shift)
        queries = spans.queries(extra)
        tokens = together.tokens if self._is_shared else (int(queries.counts.sum()),)
        is_decode = together.is_decode if self._is_shared else bool((queries.counts == 1).all())
        incoming = None if step.hidden is None else self._model.features_of(step.hidden)
        if (done := self.runner.run(queries, tokens, is_decode, incoming)) is None or not len(step.proposing):
            return None
        origins = (offsets(spans.lengths + extra)[:-1] - spans.starts - self._shift)[step.proposing]
        return done.hidden.index_select(0, step.latest + upload(self._history.device, origins)[0])

    def _run_ahead(self, step: Verified, features: Tensor | None) -> Tensor | None:
        spans, chosen = step.spans, step.proposing
        rows, firsts = spans.rows[chosen], np.minimum(spans.draft_from, spans.starts)[chosen]
        bounds = (spans.starts + spans.lengths)[chosen] - self._shift
        queries = Queries(rows, bounds, np.ones_like(rows), np.zeros_like(rows), firsts)
        tokens = step.together.proposing if self._is_shared else (len(rows),)
        (device_rows,), draw = upload(self._history.device, rows), self._sampler.drawer(rows)
        drafts = []
        for ahead in range(1, 1 + step.plan.proposes):
            positions = step.latest + ahead
            if features is not None:
                drafts.append(draw(self._model.logits(features).float(), positions).int())
                self._history[device_rows, positions] = drafts[-1]
            if ahead < step.plan.proposes:
                moved = replace(queries, starts=bounds + ahead, exact_starts=positions - self._shift)
                done = self.runner.run(moved, tokens, True, features if self._shift else None)
                features = None if done is None else done.hidden
        return torch.stack(drafts, dim=1) if drafts else None
