"""Runs one rank's part of each plan, in order."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton.core.plan import Plan, StepResult, Together
from baton.executor.arena import Arena
from baton.executor.forward import Forward
from baton.executor.graphs import DecodeGraphs
from baton.executor.pooler import Pooler
from baton.executor.sampler import Sampler
from baton.layers.device import Indices
from baton.parallel.dispatch import Traffic


class Executor:
    def __init__(
        self,
        arena: Arena,
        forward: Forward,
        sampler: Sampler | Pooler,
        graphs: DecodeGraphs | None,
        groups: int,
        before_step: Callable[[Traffic], None],
    ) -> None:
        """`groups` is the number of attention groups that share this rank's experts."""
        self.graph_steps = 0
        self.arena = arena
        self._forward = forward
        self._sampler = sampler
        self._graphs = graphs
        self._groups = groups
        self._before_step = before_step

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queues a step on the device, and returns the function that waits for its result."""
        self._forward.tables.apply(plan)
        for join in plan.joins:
            self._sampler.seat(join)
        if plan.copies:
            self.arena.copy_blocks(plan.copies)
        spans = np.array([(s.row, s.start, s.length, s.samples) for s in plan.spans], np.int64)
        rows, starts, counts, samples = spans.reshape(-1, 4).T
        wanted, tokens = np.flatnonzero(samples), int(counts.sum())
        together = plan.together or Together((tokens,) * self._groups, tokens == len(rows))
        logits = self._run(rows, starts, counts, wanted, together) if any(together.tokens) else None
        if plan.checkpoints:
            self.arena.copy_blocks(plan.checkpoints)
        if logits is None:
            return self._when_done(_nothing)
        return self._when_done(self._sampler.answer(logits, rows[wanted], (starts + counts)[wanted]))

    def _run(
        self, rows: Indices, starts: Indices, counts: Indices, wanted: Indices, together: Together
    ) -> Tensor | None:
        """Ranks that share experts all replay the same graph, or none does."""
        if self._graphs is not None and together.is_decode and max(together.tokens) <= self._graphs.largest:
            self.graph_steps += 1
            size = self._graphs.size_for(max(together.tokens))
            self._before_step(self._graphs.traffic(size))
            return self._graphs.run(size, rows, starts, wanted)
        traffic = Traffic(together.tokens)
        self._before_step(traffic)
        return self._forward.run(rows, starts, counts, wanted, traffic)

    def _when_done(self, read: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Even a step with no output is waited for: only then may its blocks be offered to a peer."""
        if not self.arena.blocks.is_cuda:
            return read
        done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        done.record()

        def wait() -> StepResult:
            done.synchronize()
            return read()

        return wait


def _nothing() -> StepResult:
    return StepResult([], [])
