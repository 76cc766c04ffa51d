"""Shares out one step's tokens among the running requests."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from baton.core.balance import affordable, cost
from baton.core.config import CoreConfig
from baton.core.request import Request


class Share(NamedTuple):
    request: Request
    length: int
    drafts: int = 0  # counted in its length


def share_tokens(running: Iterable[Request], config: CoreConfig, allowance: float | None) -> list[Share]:
    """A token and its drafts for every stream, and a chunk's worth among the prompts.

    Where other DP ranks wait for this one, an `allowance` also limits what the prompts may cost.
    """
    streams, prompts = [], []
    for request in running:
        pending = request.frontier - request.scheduled
        if pending == 1:
            streams.append(request)
        elif pending > 1:
            prompts.append(request)
    budget = config.chunk_tokens
    fallback_budget = config.fallback_chunk_tokens if streams or allowance is not None else budget
    if config.stages > 1:
        # A stream waits for its token to leave the last stage. Each stage has its share of them to work on meanwhile.
        waiting = sorted((r for r in streams if r.scheduled < r.length), key=attrgetter("last_step"))
        streams = waiting[: -(-len(streams) // config.stages)]
    shares = [
        _with_drafts(request, len(streams), config) if request.drafts else Share(request, 1) for request in streams
    ]
    if config.max_step_tokens is not None:
        budget = min(budget, config.max_step_tokens - sum(share.length for share in shares))
    return shares + sorted(_chunks(prompts, budget, fallback_budget, allowance, config), key=lambda s: s.length > 1)


def _with_drafts(request: Request, streams: int, config: CoreConfig) -> Share:
    length = min(1 + request.drafts, min(request.end, request.table.reach) - request.scheduled)
    if config.max_step_tokens is not None:
        length = min(length, config.max_step_tokens // streams)
    return Share(request, length, length - 1)


def _chunks(
    prompts: list[Request], budget: int, fallback_budget: int, allowance: float | None, config: CoreConfig
) -> list[Share]:
    chunks = []
    for request in sorted(prompts, key=attrgetter("precedence")):
        start = request.scheduled
        length = min(request.frontier - start, budget)
        if request.source is not None or (request.retractions and config.is_decode_worker):
            length = min(length, fallback_budget)
            fallback_budget -= length
        if allowance is not None:
            length = min(length, affordable(start, allowance, config)) if allowance > 0 else 0
            allowance -= cost(start, start + length, config)
        budget -= length
        if length:
            chunks.append(Share(request, length))
    return chunks
