"""The executor: runs one rank's part of each plan, in order, from the forward pass to sampling and drafting."""

from collections.abc import Callable
from dataclasses import dataclass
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
from baton.executor.batch_layout import BatchLayout
from baton.executor.denoiser import Denoiser
from baton.executor.grammar import GrammarManager, GrammarMasks
from baton.executor.kv_pool import KVPool
from baton.executor.model_runner import ForwardOutput, ModelRunner
from baton.executor.nan_check import NanCheck
from baton.executor.profiler import phase
from baton.executor.request_table import RequestTable
from baton.executor.sampler import Pooler, Sampler, SamplerOutput
from baton.executor.speculative import Drafter, StateRollback, VerifiedStep
from baton.parallel.groups import Pipe


@dataclass
class Executor:
    """Queues each step on the device without waiting for the last one's result."""

    kv_pool: KVPool
    request_table: RequestTable
    target: ModelRunner
    pipe: Pipe
    dp_groups: int  # the attention groups that share this rank's experts
    sampler: Sampler | Pooler
    grammars: GrammarManager | None = None
    drafter: Drafter | None = None
    rollback: StateRollback | None = None
    denoiser: Denoiser | None = None

    def __post_init__(self) -> None:
        self.device = self.request_table.device
        self._platform = platform_of(self.device)
        self._row_ends: Callable[[], dict[int, int]] = dict  # where the last step has left the rows that it sampled
        self._params: dict[int, SamplingParams] = {}  # by row

    @property
    def graph_steps(self) -> int:
        return self.target.replays

    @property
    def runners(self) -> list[ModelRunner]:
        return [self.target, *(self.drafter.runners if self.drafter else ())]

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queues a step on the device, and returns the function that waits for its result."""
        with phase("prepare"):
            layout = self._prepare(plan)
            dp_metadata = plan.dp_metadata or DpMetadata.of([plan] * self.dp_groups)
            by_token = layout.split()
        with phase("forward"):
            incoming = self.pipe.receive(int(layout.lengths.sum()))
            output = self.target.forward(by_token, dp_metadata.tokens, dp_metadata.is_decode, incoming)
            if plan.checkpoints:
                self.kv_pool.copy_blocks(plan.checkpoints)
        if self.pipe.has_output:
            if output is not None:
                self.pipe.send(output.hidden)
            return self._when_done(_NOTHING_SAMPLED.read)
        return self._conclude(plan, dp_metadata, layout, output)

    def _conclude(
        self, plan: Plan, dp_metadata: DpMetadata, layout: BatchLayout, output: ForwardOutput | None
    ) -> Callable[[], StepResult]:
        """Scores, samples and drafts, which only the last pipeline stage does."""
        sampling = np.flatnonzero(layout.samples)
        rows, sampled, masks, check = layout.rows[sampling], _NOTHING_SAMPLED, None, NanCheck(layout)
        if output is not None and len(sampling) + layout.drafts.sum() < len(output.hidden):  # or logits show it for all
            check.add(output.hidden, np.arange(len(output.hidden)))
        scores = tuple if output is None or not plan.scores else self._score(plan, layout, output, check)
        if output is not None and len(sampling):
            with phase("sample"):
                masks = self.grammars.masks(rows, layout.drafts[sampling]) if self.grammars else None
                sampled = self._sample(output, layout, sampling, masks, check)
        drafts = self._draft(plan, dp_metadata, layout, None if output is None else output.hidden, sampled.accepted)
        errors = masks.errors if masks else ()

        def read() -> StepResult:
            result = sampled.read()
            return structs.replace(
                result,
                drafts=result.drafts or drafts(),
                errors=errors,
                scores=scores(),
                non_finite=check.failed(result),
            )

        wait = self._when_done(read)
        if self.grammars is not None:
            self.grammars.expect(rows, wait)
        return wait

    def _score(
        self, plan: Plan, layout: BatchLayout, output: ForwardOutput, check: NanCheck
    ) -> Callable[[], tuple[bytes, ...]]:
        assert isinstance(self.sampler, Sampler), "an embedding has no logprobs"

        def logits(start: int, stop: int) -> Tensor:
            return check.add(self.target.model.logits(output.hidden[start:stop]), np.arange(start, stop))

        with phase("score"):
            return self.sampler.score(plan.scores, layout, logits)

    def _sample(
        self, output: ForwardOutput, layout: BatchLayout, sampling: Indices, masks: GrammarMasks | None, check: NanCheck
    ) -> SamplerOutput:
        if self.denoiser is not None:
            return self.denoiser.refine(layout, lambda tokens: check.add(self.target.logits(output, tokens), tokens))
        rows, positions = layout.rows[sampling], layout.next_positions[sampling]
        is_plain = masks is None and len(sampling) == len(output.hidden)
        tokens = sampling if is_plain else layout.sampled_tokens()
        logits = check.add(self.target.logits(output, tokens), tokens)
        if is_plain and (sampled := self.sampler.replay(output.graph_size, logits, rows, positions)) is not None:
            return sampled
        return self.sampler.sample(logits, rows, positions, layout.drafts[sampling], masks)

    def _draft(
        self, plan: Plan, dp_metadata: DpMetadata, layout: BatchLayout, hidden: Tensor | None, accepted: Tensor | None
    ) -> Callable[[], tuple[tuple[int, ...], ...]]:
        if self.drafter is None:
            return tuple
        samples = layout.samples > 0
        with phase("draft"):
            self._note_ends(layout.rows[samples], layout.next_positions[samples], accepted)
            step = VerifiedStep(plan, dp_metadata, layout, hidden, *self._proposing(layout, accepted))
            drafts = self.drafter.propose(step)
            return tuple if drafts is None else partial(_by_span, download(drafts), layout.proposes[samples])

    def _prepare(self, plan: Plan) -> BatchLayout:
        """Applies a plan's changes to the request table and the KV pool, and lays out its spans."""
        self.request_table.apply(plan)
        if plan.new_requests:
            self.kv_pool.add_requests([new.row for new in plan.new_requests])
        for new in map(self._with_bulk, plan.new_requests):
            self.sampler.add_request(new)
            if self.grammars is not None:
                self.grammars.add_request(new)
            if self.rollback is not None:
                self.rollback.add_request(new.row)
            if self.denoiser is not None:
                self.denoiser.add_request(new)
        if plan.copies:
            self.kv_pool.copy_blocks(plan.copies)
        layout = BatchLayout.of(plan.spans, self._row_ends)
        if self.rollback is not None:
            self.rollback.catch_up(layout)
        if self.denoiser is not None:
            self.denoiser.open_blocks(layout)
        return layout

    def _with_bulk(self, new: NewRequest) -> NewRequest:
        if new.bulk_row is not None:
            new = structs.replace(new, params=with_bulk(new.params, self._params[new.bulk_row]))
        self._params[new.row] = new.params
        return new

    def _note_ends(self, rows: Indices, positions: Indices, accepted: Tensor | None) -> None:
        """Notes how many drafts each row has accepted. The next step waits only for that, and not for new drafts."""
        counts, known = None if accepted is None else download(accepted), self._platform.record_event()

        def row_ends() -> dict[int, int]:
            known()
            ends = positions if counts is None else positions + counts.numpy()
            return dict(zip(rows.tolist(), ends.tolist(), strict=True))

        self._row_ends = row_ends

    def _proposing(self, layout: BatchLayout, accepted: Tensor | None) -> tuple[Indices, Tensor]:
        proposing, among_sampling = np.flatnonzero(layout.proposes), np.flatnonzero(layout.proposes[layout.samples > 0])
        latest, chosen = upload(self.device, layout.next_positions[proposing], among_sampling)
        return proposing, latest if accepted is None else latest + accepted[chosen]

    def _when_done(self, read: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Returns the wait for a step. One with no output waits too: only then may its blocks be offered."""
        report, finished = self.kv_pool.end_step(), self._platform.record_event()

        @cache
        def wait() -> StepResult:
            finished()
            report()
            return read()

        return wait


_NOTHING_SAMPLED = SamplerOutput(lambda: StepResult([], []))


def _by_span(drafts: Tensor, proposes: Indices) -> tuple[tuple[int, ...], ...]:
    proposed = iter(drafts.tolist())
    return tuple(tuple(token for token in next(proposed) if token >= 0) if wanted else () for wanted in proposes)
