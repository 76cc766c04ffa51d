"""Runs plans in order."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from baton.core.plan import Plan, StepResult
from baton.executor.arena import Arena
from baton.executor.forward import Forward
from baton.executor.graphs import DecodeGraphs
from baton.executor.pooler import Pooler
from baton.executor.sampler import Sampler


class Executor:
    def __init__(self, arena: Arena, forward: Forward, sampler: Sampler | Pooler, graphs: DecodeGraphs | None) -> None:
        self.graph_steps = 0
        self.arena = arena
        self._forward = forward
        self._sampler = sampler
        self._graphs = graphs
        self._on_cuda = self.arena.blocks.is_cuda
        self._thread = ThreadPoolExecutor(1, "baton-device")

    def submit(self, plan: Plan) -> Future[StepResult]:
        """Returns without waiting for the step. Its future ends when the device has finished it.

        A GPU has a queue of its own, and the thread only waits for it. For a CPU the thread is that queue.
        """
        if self._on_cuda:
            return self._thread.submit(self.launch(plan))
        return self._thread.submit(lambda: self.launch(plan)())

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Callable[[], StepResult]:
        """Queues a step on the device, and returns the function that waits for its result."""
        self._forward.tables.apply(plan)
        for join in plan.joins:
            self._sampler.seat(join)
        if plan.copies:
            self.arena.copy_blocks(plan.copies)
        if not plan.spans:
            return self._when_done(_nothing)
        rows, starts, counts, samples = np.array([(s.row, s.start, s.length, s.samples) for s in plan.spans]).T
        wanted = np.flatnonzero(samples)
        logits: torch.Tensor | None
        if self._graphs is not None and counts.sum() == len(rows) <= self._graphs.largest:
            self.graph_steps += 1
            logits = self._graphs.run(rows, starts, wanted)
        else:
            logits = self._forward.run(rows, starts, counts, wanted)
        if plan.checkpoints:
            self.arena.copy_blocks(plan.checkpoints)
        if logits is None or not len(wanted):
            return self._when_done(_nothing)
        return self._when_done(self._sampler.answer(logits, rows[wanted], (starts + counts)[wanted]))

    def _when_done(self, read: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Even a step with no output is waited for: only then may its blocks be offered to a peer."""
        if not self._on_cuda:
            return read
        done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        done.record()

        def wait() -> StepResult:
            done.synchronize()
            return read()

        return wait


def _nothing() -> StepResult:
    return StepResult([], [])
