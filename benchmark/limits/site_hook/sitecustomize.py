"""Caps a process's memory, and makes a rank's model cost nothing. Python imports it from its path."""

import resource
import sys
import time
from collections.abc import Callable

CAP_BYTES = 2 << 30
STEP_S = 0.005


def _free_model() -> None:
    """Skips the forward pass. A rank still applies each plan, and answers with results of their true size."""
    import torch

    from baton.core.plan import Plan, StepResult
    from baton.executor.executor import Executor

    row_bytes: dict[int, int] = {}

    @torch.inference_mode()
    def launch(executor: Executor, plan: Plan) -> Callable[[], StepResult]:
        executor._prepare(plan)
        for new in plan.new_requests:
            tops, chosen = new.params.top_logprobs, executor._params[new.row].chosen_logprobs
            row_bytes[new.row] = 0 if tops is None else 4 * (1 + 2 * tops + len(chosen))
        time.sleep(STEP_S)
        logprobs = [bytes(row_bytes[span.row]) for span in plan.spans if span.samples]
        scores = tuple(bytes(row_bytes[plan.spans[span].row] * (stop - start)) for span, start, stop in plan.scores)
        return lambda: StepResult([(1,)] * len(logprobs), logprobs, scores=scores)

    Executor.launch = launch  # type: ignore[method-assign, assignment]


if __name__ == "sitecustomize":
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    if "baton.engine.rank" in sys.orig_argv:
        _free_model()
