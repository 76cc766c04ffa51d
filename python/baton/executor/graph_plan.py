"""Which of a rank's steps get CUDA graphs."""

import logging
from collections.abc import Set
from dataclasses import dataclass

from baton.args import ServerArgs
from baton.core.config import CoreConfig
from baton.executor.capture import Recorder
from baton.models.base import Blueprint
from baton.modes import Mode
from baton.platforms import Capture

logger = logging.getLogger(__name__)

_MOST_DRAFT_TOKENS = 512


@dataclass(frozen=True)
class GraphPlan:
    recorder: Recorder | None = None  # None if there are no graphs
    largest: int = 0  # in tokens
    prompt_tokens: int = 0  # the most in a step that is not all streams
    samples: bool = False  # they end in logits and draws; a prefill worker seldom needs either


def plan_graphs(
    args: ServerArgs, blueprint: Blueprint, config: CoreConfig, capture: Capture, breakers: Set[str]
) -> GraphPlan:
    """`breakers` are the operations whose implementations wait for the device."""
    if in_forward := sorted(breakers - {"sample"}):
        logger.info("Steps get no graphs, since torch runs %s", " and ".join(in_forward))
        return GraphPlan()
    # Recurrent kernels take a second token of one row for a draft, and no DP group knows the contexts of another.
    takes_prompts = blueprint.config.delta is None and blueprint.place.topology.dp == 1
    prompt_tokens, is_prefill = args.cuda_graph_max_prefill_tokens * takes_prompts, args.mode is Mode.PREFILL
    tokens = min(args.cuda_graph_max_bs, prompt_tokens if is_prefill else config.max_running)
    if args.most_drafts and not is_prefill:
        # A standalone draft runs one token more than is verified. Drafts do not pay in the largest batches.
        tokens = max(tokens, min(tokens * (2 + args.most_drafts), _MOST_DRAFT_TOKENS))
    if not (largest := min(limit for limit in (tokens, blueprint.dispatcher.most_graph_tokens) if limit is not None)):
        return GraphPlan()
    samples = blueprint.place.is_last_stage and not is_prefill and not breakers
    return GraphPlan(Recorder(capture), largest, prompt_tokens, samples)
