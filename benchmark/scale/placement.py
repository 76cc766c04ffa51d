"""The processor time in which a request is placed: by the coordinator on a node, and by its scheduler on a rank."""

import time

from baton.core.coordinator import Coordinator
from baton.core.data_parallel import DataParallelController
from baton.core.messages import Abort, SamplingParams, Submit
from baton.core.plan import StepResult
from baton.core.tokens import packed
from benchmark.common.output import Json
from benchmark.dp_balance.prefill import LAYOUT
from benchmark.scale.ranks import PROMPT_TOKENS, REPLY_TOKENS, STREAMS, scheduler_config
from benchmark.scale.worker import RANKS_ON_A_NODE

_ARRIVALS = 200


def measure(ranks: int) -> Json:
    """Every node stands like the first, whose ranks each have room for one more stream."""
    config = scheduler_config(ranks)
    shares = [range(first, min(ranks, first + RANKS_ON_A_NODE)) for first in range(0, ranks, RANKS_ON_A_NODE)]
    coordinator, core = Coordinator(LAYOUT, config, ranks, shares), DataParallelController(LAYOUT, config, 1, shares[0])
    streams = len(shares[0]) * (STREAMS - 1)
    for id in range(streams):
        core.handle(_request(id))
    while any(load.waiting for load in core.loads()):
        for step in list(iter(core.plan, None)):
            samples = {dp_rank: sum(span.samples for span in plan.spans) for dp_rank, plan in step.items()}
            core.process_result({dp_rank: StepResult([(1,)] * n, [b""] * n) for dp_rank, n in samples.items()})
    totals, _ = core.take_totals()
    coordinator_s = scheduler_s = 0.0
    for request in map(_request, range(streams, streams + _ARRIVALS)):
        for number, share in enumerate(shares):
            coordinator.note_totals(number, totals[: len(share)], 1)
        began_s = time.thread_time()
        coordinator.route(request)
        routed_s = time.thread_time()
        core.handle(request)
        coordinator_s, scheduler_s = coordinator_s + routed_s - began_s, scheduler_s + time.thread_time() - routed_s
        core.handle(Abort(request.id))
        core.take_outputs()
    return {
        "ranks": ranks,
        "coordinator_ms": 1e3 * coordinator_s / _ARRIVALS,
        "scheduler_ms": 1e3 * scheduler_s / _ARRIVALS,
    }


def _request(id: int) -> Submit:
    return Submit(id, packed([id]) * PROMPT_TOKENS, SamplingParams(REPLY_TOKENS))
