"""Turns the running requests into one plan."""

from collections.abc import Callable, Iterable
from itertools import zip_longest
from operator import attrgetter

from baton.core.balance import affordable, cost
from baton.core.cache import Cache
from baton.core.config import CoreConfig
from baton.core.layout import HOLE
from baton.core.messages import Counters
from baton.core.plan import Join, Plan, Span
from baton.core.request import Request, Role


def share_tokens(running: Iterable[Request], config: CoreConfig, allowance: float | None) -> list[tuple[Request, int]]:
    """How many tokens each request runs: one for every stream, and a chunk's worth among the prompts.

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
        streams = [r for r in streams if r.scheduled < len(r.tokens)][: -(-len(streams) // config.stages)]
    if config.max_step_tokens is not None:
        budget = min(budget, config.max_step_tokens - len(streams))
    chunks = []
    for request in sorted(prompts, key=attrgetter("rank")):
        start = request.scheduled
        length = min(request.frontier - start, budget)
        if request.role is Role.FALLBACK:
            length = min(length, fallback_budget)
            fallback_budget -= length
        if allowance is not None:
            length = min(length, affordable(start, allowance, config)) if allowance > 0 else 0
            allowance -= cost(start, start + length, config)
        budget -= length
        if length:
            chunks.append((request, length))
    return [(request, 1) for request in streams] + sorted(chunks, key=lambda chunk: chunk[1] > 1)


class PlanBuilder:
    def __init__(
        self, cache: Cache, config: CoreConfig, counters: Counters, headroom_blocks: Callable[[], int]
    ) -> None:
        self._cache = cache
        self._sends_tokens = config.stages > 1
        self._counters = counters
        self._headroom_blocks = headroom_blocks
        self._joins: list[Join] = []
        self._tokens: list[tuple[int, int, int]] = []
        self._entries: list[tuple[int, int, int, int]] = []
        self._copies: list[tuple[int, int]] = []
        self._spans: list[Span] = []
        self._checkpoints: list[tuple[int, int]] = []
        self._written: list[int] = []
        self._inherited: list[int] = []

    def add(self, request: Request, length: int) -> None:
        table, start = request.table, request.scheduled
        if not request.input_length:
            self._join(request)
        elif table.changed:
            self._update(request)
        end = request.scheduled = start + length
        self._spans.append(Span(request.row, start, length, samples=end >= len(request.tokens)))
        if end in table.checkpoints and (entry := self._cache.checkpoint(table, end, self._headroom_blocks())):
            self._checkpoints += self._block_copies(table.state, entry)
        size = self._cache.layout.page_size
        for entries in table.entries:
            self._written += entries[start // size : (end - 1) // size + 1]
        if table.state != HOLE:
            self._written.append(table.state)
        if start < request.input_length:
            self._counters.prefill_tokens += length
        else:
            self._counters.decode_tokens += length
            if self._sends_tokens:
                self._tokens.append((request.row, start, request.tokens[start]))

    def _join(self, request: Request) -> None:
        table, groups = request.table, self._cache.layout.groups
        request.input_length = len(request.tokens)
        blocks = tuple(
            self._cache.blocks(index, [table.state] if group.recurrent else table.entries[index])
            for index, group in enumerate(groups)
        )
        self._joins.append(
            Join(request.row, tuple(request.tokens), request.prompt_length, request.params, request.sample, blocks)
        )
        table.changed.clear()
        page = request.scheduled // self._cache.layout.page_size
        for index, source in table.borrowed.items():
            target = table.state if groups[index].recurrent else table.entries[index][page]
            self._copies += self._block_copies(source, target)
            self._inherited.append(source)
        table.borrowed = {}

    def _update(self, request: Request) -> None:
        for group, page in request.table.changed:
            blocks = self._cache.blocks(group, [request.table.entries[group][page]])
            self._entries += [(group, request.row, *cell) for cell in enumerate(blocks, page * len(blocks))]
        request.table.changed.clear()

    def _block_copies(self, source: int, target: int) -> Iterable[tuple[int, int]]:
        """A copy of a hole is zeros."""
        return zip_longest(self._cache.pool.blocks_of(source), self._cache.pool.blocks_of(target), fillvalue=HOLE)

    def build(self) -> Plan:
        self._cache.pool.retain(self._written)
        return Plan(
            tuple(self._joins),
            tuple(self._tokens),
            tuple(self._entries),
            tuple(self._copies),
            tuple(self._spans),
            tuple(self._checkpoints),
            pins=(*self._written, *self._inherited),
        )
