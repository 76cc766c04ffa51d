"""Runs one rank's part of each plan, in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from baton.core.messages import SamplingParams
from baton.core.plan import DpMetadata, NewRequest, Plan, StepResult
from baton.core.shared_params import with_bulk
from baton.device.platforms import platform_of
from baton.device.tensors import Indices, download, upload
from baton.executor.batch_layout import Spans
from baton.executor.grammar import GrammarManager, GrammarMasks
from baton.executor.kv_pool import KVPool
from baton.executor.model_runner import ForwardOutput, Runner
from baton.executor.nan_check import NanCheck
from baton.executor.profiler import phase
from baton.executor.sampler import Pooler, Sampler, SamplerOutput
from baton.executor.speculative import Drafter, ModelDrafter, StateRollback, Verified
from baton.parallel.groups import Pipe


@dataclass
class Executor:
    kv_pool: KVPool
    target: Runner
    pipe: Pipe
    groups: int  # the attention groups that share this rank's experts
    sampler: Sampler | Pooler
    grammars: GrammarManager | None = None
    drafter: Drafter | None = None
    draft_inputs: StateRollback | None = None

    def __post_init__(self) -> None:
        self._device = self.kv_pool.blocks.device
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
            dp_metadata = plan.dp_metadata or DpMetadata.of([plan] * self.groups)
            queries = spans.queries()
        with phase("forward"):
            incoming = self.pipe.receive(int(spans.lengths.sum()))
            done = self.target.run(queries, dp_metadata.tokens, dp_metadata.is_decode, incoming)
            if plan.checkpoints:
                self.kv_pool.copy_blocks(plan.checkpoints)
        if self.pipe.has_output:
            if done is not None:
                self.pipe.send(done.hidden)
            return self._when_done(_NO_ANSWER.read)
        return self._conclude(plan, dp_metadata, spans, done)

    def _conclude(
        self, plan: Plan, dp_metadata: DpMetadata, spans: Spans, done: ForwardOutput | None
    ) -> Callable[[], StepResult]:
        """What only the last stage does."""
        sampling = np.flatnonzero(spans.samples)
        rows, answer, masks, check = spans.rows[sampling], _NO_ANSWER, None, NanCheck(spans)
        if done is not None and len(sampling) + spans.drafts.sum() < len(done.hidden):  # or logits show it for all
            check.add(done.hidden, np.arange(len(done.hidden)))
        scores = tuple if done is None or not plan.scores else self._score(plan, spans, done, check)
        if done is not None and len(sampling):
            with phase("sample"):
                masks = self.grammars.masks(rows, spans.drafts[sampling]) if self.grammars else None
                answer = self._sample(done, spans, sampling, masks, check)
        drafts = tuple if self.drafter is None else self._draft(self.drafter, plan, dp_metadata, spans, done, answer)
        errors = masks.errors if masks else ()

        def read() -> StepResult:
            drawn = answer.read()
            return structs.replace(
                drawn, drafts=drafts(), errors=errors, scores=scores(), non_finite=check.failed(drawn)
            )

        wait = self._when_done(read)
        if self.grammars is not None:
            self.grammars.expect(rows, wait)
        return wait

    def _score(self, plan: Plan, spans: Spans, done: ForwardOutput, check: NanCheck) -> Callable[[], tuple[bytes, ...]]:
        assert isinstance(self.sampler, Sampler), "an embedding has no logprobs"

        def logits(start: int, stop: int) -> Tensor:
            return check.add(self.target.forward.model.logits(done.hidden[start:stop]), np.arange(start, stop))

        with phase("score"):
            return self.sampler.logprobs.score(plan.scores, spans, logits)

    def _sample(
        self, done: ForwardOutput, spans: Spans, sampling: Indices, masks: GrammarMasks | None, check: NanCheck
    ) -> SamplerOutput:
        rows, positions = spans.rows[sampling], spans.next_positions[sampling]
        is_plain = masks is None and len(sampling) == len(done.hidden)
        tokens = sampling if is_plain else spans.sampled_tokens()
        logits = check.add(self.target.logits(done, tokens), tokens)
        if is_plain and (answer := self.sampler.replay(done.graph_size, rows, positions)) is not None:
            return answer
        return self.sampler.answer(logits, rows, positions, spans.drafts[sampling], masks)

    def _draft(
        self,
        drafter: Drafter,
        plan: Plan,
        dp_metadata: DpMetadata,
        spans: Spans,
        done: ForwardOutput | None,
        answer: SamplerOutput,
    ) -> Callable[[], tuple[tuple[int, ...], ...]]:
        samples, hidden = spans.samples > 0, None if done is None else done.hidden
        with phase("draft"):
            self._note_ends(spans.rows[samples], spans.next_positions[samples], answer.accepted)
            drafts = drafter.propose(
                Verified(plan, dp_metadata, spans, hidden, *self._proposing(spans, answer.accepted))
            )
            return tuple if drafts is None else partial(_by_span, download(drafts), spans.proposes[samples])

    def _prepare(self, plan: Plan) -> Spans:
        """Brings the rows and the KV pool to where the spans begin."""
        self.target.forward.tables.apply(plan)
        for new in map(self._with_bulk, plan.new_requests):
            self.sampler.add_request(new)
            if self.grammars is not None:
                self.grammars.add_request(new)
            if self.draft_inputs is not None:
                self.draft_inputs.add_request(new.row)
        if plan.copies:
            self.kv_pool.copy_blocks(plan.copies)
        spans = Spans.of(plan.spans)
        if spans.follows.any():
            ends = self._row_ends()
            spans = replace(spans, starts=np.array([ends[s.row] if s.follows else s.start for s in plan.spans]))
        if self.draft_inputs is not None:
            self.draft_inputs.catch_up(spans)
        return spans

    def _with_bulk(self, new: NewRequest) -> NewRequest:
        if new.bulk_row is not None:
            new = structs.replace(new, params=with_bulk(new.params, self._params[new.bulk_row]))
        self._params[new.row] = new.params
        return new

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


_NO_ANSWER = SamplerOutput(lambda: StepResult([], []))


def _by_span(drafts: Tensor, proposes: Indices) -> tuple[tuple[int, ...], ...]:
    proposed = iter(drafts.tolist())
    return tuple(tuple(next(proposed)) if wanted else () for wanted in proposes)
