"""Turns the running requests into one plan."""

from collections.abc import Iterable
from operator import attrgetter

from baton.core.cache import Cache
from baton.core.config import CoreConfig
from baton.core.messages import Counters
from baton.core.plan import Join, Plan, Span
from baton.core.request import Request, Role


def share_tokens(running: Iterable[Request], config: CoreConfig) -> list[tuple[Request, int]]:
    """How many tokens each request runs: one for every stream, and a chunk's worth among the prompts."""
    streams, prompts = [], []
    for request in running:
        pending = request.horizon - request.scheduled
        if pending == 1:
            streams.append((request, 1))
        elif pending:
            prompts.append(request)
    budget = config.chunk_tokens
    fallback_budget = config.fallback_chunk_tokens if streams else budget
    chunks = []
    for request in sorted(prompts, key=attrgetter("rank")):
        length = min(request.horizon - request.scheduled, budget)
        if request.role is Role.FALLBACK:
            length = min(length, fallback_budget)
            fallback_budget -= length
        budget -= length
        if length:
            chunks.append((request, length))
    return streams + sorted(chunks, key=lambda chunk: chunk[1] > 1)


class PlanBuilder:
    def __init__(self, cache: Cache, counters: Counters) -> None:
        self._cache = cache
        self._counters = counters
        self._joins: list[Join] = []
        self._entries: list[tuple[int, int, int, int]] = []
        self._copies: list[tuple[int, int]] = []
        self._spans: list[Span] = []
        self._written: list[int] = []

    def add(self, request: Request, length: int) -> None:
        table, start = request.table, request.scheduled
        if not request.input_length:
            self._join(request)
        elif table.changed:
            self._entries += [(group, request.row, page, table.blocks[group][page]) for group, page in table.changed]
            table.changed.clear()
        end = request.scheduled = start + length
        self._spans.append(Span(request.row, start, length, samples=end >= len(request.tokens)))
        size = self._cache.layout.page_size
        for blocks in table.blocks:
            self._written += blocks[start // size : (end - 1) // size + 1]
        if start < request.input_length:
            self._counters.prefill_tokens += length
        else:
            self._counters.decode_tokens += length

    def _join(self, request: Request) -> None:
        table = request.table
        request.input_length = len(request.tokens)
        blocks = tuple(map(tuple, table.blocks))
        self._joins.append(
            Join(request.row, tuple(request.tokens), request.prompt_length, request.params, request.sample, blocks)
        )
        table.changed.clear()
        page = request.scheduled // self._cache.layout.page_size
        self._copies += [(source, blocks[group][page]) for group, source in enumerate(table.borrowed)]
        table.borrowed = ()  # the plan inherits these references

    def build(self) -> Plan:
        self._cache.pool.retain(self._written)
        pins = (*self._written, *(source for source, _ in self._copies))
        return Plan(tuple(self._joins), tuple(self._entries), tuple(self._copies), tuple(self._spans), pins)
