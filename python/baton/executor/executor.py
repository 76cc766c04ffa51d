"""Runs one rank's part of each plan, in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from baton.core.messages import SamplingParams
from baton.core.plan import Join, Plan, StepResult, Together
from baton.core.shared_params import with_bulk
from baton.device.platforms import platform_of
from baton.device.tensors import Indices, download, upload
from baton.executor.batch_layout import Spans
from baton.executor.grammar import Guides, Masks
from baton.executor.kv_pool import Arena
from baton.executor.model_runner import Pass, Runner
from baton.executor.nan_check import FiniteCheck
from baton.executor.profiler import phase
from baton.executor.sampler import Answer, Pooler, Sampler
from baton.executor.speculative import Drafter, ModelDrafter, Tape, Verified
from baton.parallel.groups import Pipe


@dataclass
class Executor:
    arena: Arena
    target: Runner
    pipe: Pipe
    groups: int  # the attention groups that share this rank's experts
    sampler: Sampler | Pooler
    guides: Guides | None = None
    drafter: Drafter | None = None
    tape: Tape | None = None

    def __post_init__(self) -> None:
        self._device = self.arena.blocks.device
        self._platform = platform_of(self._device)
        self._row_ends: Callable[[], dict[int, int]] = dict  # where the last step has left the rows that it sampled
        self._params: dict[int, SamplingParams] = {}  # by row

    @property
    def graph_steps(self) -> int:
        return self.target.replays

    @property
    def runners(self) -> list[Runner]:
        return [self.target, self.drafter.runner] if isinstance(self.drafter, ModelDrafter) else [self.target]

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queues a step on the device, and returns the function that waits for its result."""
        with phase("prepare"):
            spans = self._prepare(plan)
            together = plan.together or Together.of([plan] * self.groups)
            queries = spans.queries()
        with phase("forward"):
            incoming = self.pipe.receive(int(spans.lengths.sum()))
            done = self.target.run(queries, together.tokens, together.is_decode, incoming)
            if plan.checkpoints:
                self.arena.copy_blocks(plan.checkpoints)
        if self.pipe.has_output:
            if done is not None:
                self.pipe.send(done.hidden)
            return self._when_done(_NO_ANSWER.read)
        return self._conclude(plan, together, spans, done)

    def _conclude(self, plan: Plan, together: Together, spans: Spans, done: Pass | None) -> Callable[[], StepResult]:
        """What only the last stage does."""
        sampling = np.flatnonzero(spans.samples)
        rows, answer, masks, check = spans.rows[sampling], _NO_ANSWER, None, FiniteCheck(spans)
        if done is not None and len(sampling) + spans.drafts.sum() < len(done.hidden):  # or logits show it for all
            check.add(done.hidden, np.arange(len(done.hidden)))
        scores = tuple if done is None or not plan.scores else self._score(plan, spans, done, check)
        if done is not None and len(sampling):
            with phase("sample"):
                masks = self.guides.masks(rows, spans.drafts[sampling]) if self.guides else None
                answer = self._sample(done, spans, sampling, masks, check)
        drafts = tuple if self.drafter is None else self._draft(self.drafter, plan, together, spans, done, answer)
        errors = masks.errors if masks else ()

        def read() -> StepResult:
            drawn = answer.read()
            return structs.replace(
                drawn, drafts=drafts(), errors=errors, scores=scores(), non_finite=check.failed(drawn)
            )

        wait = self._when_done(read)
        if self.guides is not None:
            self.guides.expect(rows, wait)
        return wait

    def _score(self, plan: Plan, spans: Spans, done: Pass, check: FiniteCheck) -> Callable[[], tuple[bytes, ...]]:
        assert isinstance(self.sampler, Sampler), "an embedding has no logprobs"

        def logits(start: int, stop: int) -> Tensor:
            return check.add(self.target.forward.model.logits(done.hidden[start:stop]), np.arange(start, stop))

        with phase("score"):
            return self.sampler.reporter.score(plan.scores, spans, logits)

    def _sample(self, done: Pass, spans: Spans, sampling: Indices, masks: Masks | None, check: FiniteCheck) -> Answer:
        rows, positions = spans.rows[sampling], spans.next_positions[sampling]
        is_plain = masks is None and len(sampling) == len(done.hidden)
        tokens = sampling if is_plain else spans.sampled_tokens()
        logits = check.add(self.target.logits(done, tokens), tokens)
        if is_plain and (answer := self.sampler.replay(done.graph_size, rows, positions)) is not None:
            return answer
        return self.sampler.answer(logits, rows, positions, spans.drafts[sampling], masks)

    def _draft(
        self, drafter: Drafter, plan: Plan, together: Together, spans: Spans, done: Pass | None, answer: Answer
    ) -> Callable[[], tuple[tuple[int, ...], ...]]:
        samples, hidden = spans.samples > 0, None if done is None else done.hidden
        with phase("draft"):
            self._note_ends(spans.rows[samples], spans.next_positions[samples], answer.accepted)
            drafts = drafter.propose(Verified(plan, together, spans, hidden, *self._proposing(spans, answer.accepted)))
            return tuple if drafts is None else partial(_by_span, download(drafts), spans.proposes[samples])

    def _prepare(self, plan: Plan) -> Spans:
        """Brings the rows and the arena to where the spans begin."""
        self.target.forward.tables.apply(plan)
        for join in map(self._with_bulk, plan.joins):
            self.sampler.seat(join)
            if self.guides is not None:
                self.guides.seat(join)
            if self.tape is not None:
                self.tape.seat(join.row)
        if plan.copies:
            self.arena.copy_blocks(plan.copies)
        spans = Spans.of(plan.spans)
        if spans.follows.any():
            ends = self._row_ends()
            spans = replace(spans, starts=np.array([ends[s.row] if s.follows else s.start for s in plan.spans]))
        if self.tape is not None:
            self.tape.catch_up(spans)
        return spans

    def _with_bulk(self, join: Join) -> Join:
        if join.bulk_row is not None:
            join = structs.replace(join, params=with_bulk(join.params, self._params[join.bulk_row]))
        self._params[join.row] = join.params
        return join

    def _note_ends(self, rows: Indices, positions: Indices, accepted: Tensor | None) -> None:
        """The next step waits only for these. The device meanwhile goes on to this one's drafts."""
        counts, known = None if accepted is None else download(accepted), self._platform.record_event()

        def row_ends() -> dict[int, int]:
            known()
            return dict(
                zip(rows.tolist(), (positions + (0 if counts is None else counts.numpy())).tolist(), strict=True)
            )

        self._row_ends = row_ends

    def _proposing(self, spans: Spans, accepted: Tensor | None) -> tuple[Indices, Tensor]:
        proposing, among_sampling = np.flatnonzero(spans.proposes), np.flatnonzero(spans.proposes[spans.samples > 0])
        latest, chosen = upload(self._device, spans.next_positions[proposing], among_sampling)
        return proposing, latest if accepted is None else latest + accepted[chosen]

    def _when_done(self, read: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Even a step with no output is waited for: only then may its blocks be offered to a peer."""
        finished = self._platform.record_event()

        @cache
        def wait() -> StepResult:
            finished()
            return read()

        return wait


_NO_ANSWER = Answer(lambda: StepResult([], []))


def _by_span(drafts: Tensor, proposes: Indices) -> tuple[tuple[int, ...], ...]:
    proposed = iter(drafts.tolist())
    return tuple(tuple(next(proposed)) if wanted else () for wanted in proposes)
