"""The plan builder: divides a step's token budget among the running requests, and writes the plan."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, zip_longest
from operator import attrgetter
from typing import NamedTuple

from baton.core.arithmetic import cdiv
from baton.core.config import SchedulerConfig
from baton.core.cost_model import prefill_cost, tokens_within
from baton.core.kv_cache.layout import HOLE
from baton.core.kv_cache.manager import BlockTable, KVCacheManager
from baton.core.messages import Counters
from baton.core.plan import NewRequest, Plan, Span, SpanKind
from baton.core.request import Request
from baton.core.shared_params import bulk_key, is_bulky, with_bulk

# Beside streams, tails wait for one step in so many. The others can replay decode graphs, on all ranks in lockstep.
_TAIL_STEPS = 4


class ScheduledTokens(NamedTuple):
    """The tokens that one request runs in a step."""

    request: Request
    length: int
    drafts: int = 0  # counted in its length


def schedule_tokens(
    running: Iterable[Request], steady: int, config: SchedulerConfig, cost_budget: float | None, step: int
) -> list[ScheduledTokens]:
    """Schedules a token and its drafts, or a block, for every decoding request, and a chunk's worth of prompt tokens.

    `steady` more streams take a token each. A `cost_budget` also limits what the prompts may cost, where other DP ranks
    or streams with a target wait for them.
    """
    decoding, prompts, block = [], [], config.block_tokens
    for request in running:
        pending = request.chunk_end - request.scheduled
        if pending == block and (block == 1 or request.scheduled >= request.prompt_end):
            decoding.append(request)
        elif pending > 0:
            prompts.append(request)
    budget = max(block, config.chunk_tokens)
    fallback_budget = config.fallback_chunk_tokens if decoding or steady or cost_budget is not None else budget
    if config.stages > 1:
        # A request waits for its token to leave the last stage. Each stage works on some of the others meanwhile.
        is_known = (r for r in decoding if (r.scheduled < r.length if block == 1 else not r.passes))
        decoding = sorted(is_known, key=attrgetter("last_step"))[: cdiv(len(decoding), config.stages)]
    elif block > 1:  # a third pass might write to a block that the second has published
        decoding = [request for request in decoding if request.passes < 2]
    batch = [
        _with_drafts(request, len(decoding), config) if request.drafts else ScheduledTokens(request, block)
        for request in decoding
    ]
    if (batch or steady) and any(request.is_in_tail for request in prompts):
        if step % _TAIL_STEPS:
            prompts = [request for request in prompts if not request.is_in_tail]
        else:
            fallback_budget *= _TAIL_STEPS
    if config.max_step_tokens is not None:
        budget = min(budget, config.max_step_tokens - steady - sum(item.length for item in batch))
    chunks = _chunks(prompts, budget - budget % block, fallback_budget, cost_budget, config)
    return batch + sorted(chunks, key=lambda chunk: chunk.length > 1)


def _with_drafts(request: Request, decoding: int, config: SchedulerConfig) -> ScheduledTokens:
    # Accepted drafts enter a recurrent state only in the next step, and the state after the last one may be kept.
    limit = min(request.end, request.table.allocated_length) - (request.table.state != HOLE)
    length = max(1, min(1 + request.drafts, limit - request.scheduled))
    length = min(length, config.max_verified_tokens // decoding)
    return ScheduledTokens(request, length, length - 1)


def _chunks(
    prompts: list[Request], budget: int, fallback_budget: int, cost_budget: float | None, config: SchedulerConfig
) -> list[ScheduledTokens]:
    chunks = []
    for request in sorted(prompts, key=attrgetter("chunk_precedence")):
        start = request.scheduled
        length = min(request.chunk_end - start, budget)
        if request.source is not None or (request.retractions and config.is_decode_worker):
            length = min(length, max(0, fallback_budget))
            length += -length % config.block_tokens
            fallback_budget -= length
        if cost_budget is not None:
            length = min(length, tokens_within(start, cost_budget, config)) if cost_budget > 0 else 0
            length += -length % config.block_tokens
            cost_budget -= prefill_cost(start, start + length, config)
        budget -= length
        if length:
            chunks.append(ScheduledTokens(request, length))
    return chunks


class SharedRows:
    """Remembers which running request's row has a prompt, or bulky parameters, so that the executor gets each once."""

    def __init__(self) -> None:
        self._holders: dict[Hashable, Request] = {}

    def enter(self, request: Request) -> list[Request | None]:
        """Returns the requests whose rows have this one's prompt and its bulky parameters, if any do."""
        holders: list[Request | None] = [None, None]
        for index, key in enumerate(_shared_parts(request)):
            holders[index], self._holders[key] = self._holders.get(key), request
        return holders

    def leave(self, request: Request) -> None:
        for key in _shared_parts(request):
            if self._holders.get(key) is request:
                del self._holders[key]


def _shared_parts(request: Request) -> list[Hashable]:
    prompt = id(request.tokens.prompt)
    return [prompt, bulk_key(request.params)] if is_bulky(request.params) else [prompt]


class PlanBuilder:
    """Collects one step's spans, and the changes to the executor's tables that must come before them."""

    def __init__(
        self,
        cache: KVCacheManager,
        config: SchedulerConfig,
        counters: Counters,
        shared_rows: SharedRows,
        headroom_blocks: Callable[[], int],
        proposes: int,
    ) -> None:
        self._shared_rows = shared_rows
        self._cache = cache
        self._config = config
        self._proposes = proposes
        self._redraft_tokens = config.drafting.catch_up_tokens
        self._counters = counters
        self._headroom_blocks = headroom_blocks
        self._new_requests: list[NewRequest] = []
        self._tokens: list[tuple[int, int, int]] = []
        self._entries: list[tuple[int, int, int, int]] = []
        self._copies: list[tuple[int, int]] = []
        self._spans: list[Span] = []
        self._checkpoints: list[tuple[int, int]] = []
        self._scores: list[tuple[int, int, int]] = []
        self._written: list[int] = []
        self._inherited: list[int] = []

    def add_steady(self, streams: Sequence[Request]) -> None:
        """Adds a token of each stream that is before its `steady_end`. Most are, so this sets the cost of a step."""
        spans, written, kind = self._spans, self._written, SpanKind.DECODE
        for request in streams:
            spans.append(Span(kind, request.row, start := request.scheduled, 1, True))
            written += request.steady_pins
            request.scheduled = start + 1
        self._counters.decode_tokens += len(streams)

    def add(self, item: ScheduledTokens) -> None:
        request, length, drafts = item
        table, start = request.table, request.scheduled
        if not request.input_length:
            self._add_request(request)
        elif table.changed:
            self._update(request)
        end = start + length
        samples = end >= request.length
        if request.block_tokens > 1:
            kind, samples = SpanKind.BLOCK if start >= request.prompt_end else SpanKind.PREFILL, end > request.length
        elif start >= request.input_length:
            kind = SpanKind.DECODE
        else:
            kind = SpanKind.PREFILL if length > 1 else SpanKind.INPUT_TOKEN
        if self._config.drafting.max_drafts:
            span, first_written = self._speculate(item, kind, samples)
        else:
            span, first_written = Span(kind, request.row, start, length, samples), start
        if request.unscored is not None:
            self._score(max(start, request.unscored), min(end, request.prefix_length))
        self._spans.append(span)
        request.scheduled, request.last_step = end, self._counters.steps
        if end in table.checkpoints and (entry := self._cache.checkpoint(table, end, self._headroom_blocks())):
            self._checkpoints += self._block_copies(table.state, entry)
        size = self._cache.layout.page_size
        written = [table.state] if table.state != HOLE else []
        reach = end + self._config.drafting.reach(request.drafts)
        for entries in table.entries:
            written += entries[first_written // size : (reach - 1) // size + 1]
        self._written += written
        if kind not in (SpanKind.DECODE, SpanKind.BLOCK):
            self._counters.prefill_tokens += length
            return
        if kind is SpanKind.BLOCK:
            self._begin_pass(request, span)
            return
        self._counters.decode_tokens += 1
        if self._config.stages > 1:
            tokens = *request.tokens.between(start, start + 1), *request.draft_tokens[:drafts]
            self._tokens += [(request.row, *cell) for cell in enumerate(tokens, start)]
        elif not (self._config.drafting.max_drafts or request.pending_forks):
            checkpoints = (at - 1 for at in table.checkpoints if at > end)
            request.steady_end = min(request.end, start - start % size + size, *checkpoints)
            request.steady_pins = tuple(written)

    def _begin_pass(self, request: Request, span: Span) -> None:
        if span.samples:
            request.scheduled, request.passes = span.start, request.passes + 1
        if self._config.stages > 1:
            tokens = request.draft_tokens if span.samples else request.tokens.between(span.start, span.end)
            self._tokens += [(request.row, *cell) for cell in enumerate(tokens, span.start)]

    def _score(self, start: int, stop: int) -> None:
        if start < stop:
            self._scores.append((len(self._spans), start, stop))

    def _speculate(self, item: ScheduledTokens, kind: SpanKind, samples: bool) -> tuple[Span, int]:
        """Builds a span that may verify or propose drafts. Also returns the first position that it may write."""
        request, length, drafts = item
        table, start, count = request.table, request.scheduled, self._proposes
        first, end, redraft = start - request.unverified, start + length, None
        proposes = bool(count) and samples and end - drafts < request.end
        reach = end + self._config.drafting.reach(count)
        proposes = proposes and reach <= min(table.allocated_length, self._config.context_length - 1)
        if self._config.drafting.catches_up and (table.undrafted or not count):
            # Not for a peer, which may have been offered those pages already.
            if count and self._redraft_tokens and not request.is_for_peer:
                redraft = self._catch_up(table, first, start)
            if table.undrafted or not count:
                table.lack_drafts(first, end)
                proposes = False
        follows, draft_from = request.unverified > 0, table.undrafted.stop
        request.drafts = count * proposes
        request.unverified += drafts
        span = Span(kind, request.row, start, length, samples, drafts, follows, proposes, draft_from, redraft)
        return span, redraft[0] if redraft else first

    def _catch_up(self, table: BlockTable, min_start: int, max_start: int) -> tuple[int, int]:
        begin = min(table.undrafted.start, min_start)
        stop = min(begin + self._redraft_tokens, min_start)
        self._redraft_tokens -= stop - begin
        table.undrafted = range(stop, max(stop + 1, table.undrafted.stop)) if stop < min_start else range(0)
        return begin, stop if table.undrafted else max_start

    def _add_request(self, request: Request) -> None:
        table, groups = request.table, self._cache.layout.groups
        request.input_length = request.length
        sibling, _ = holders = self._shared_rows.enter(request)
        prompt_row, bulk_row = (None if holder is None else holder.row for holder in holders)
        forked_pages = table.prefix.pages if table.prefix and sibling and sibling.table.prefix is table.prefix else 0
        omitted = tuple(
            0 if group.recurrent else forked_pages if group.window is None else _leading_holes(entries)
            for group, entries in zip(groups, table.entries, strict=True)
        )
        blocks = tuple(
            self._cache.blocks(index, [table.state] if group.recurrent else table.entries[index][omitted[index] :])
            for index, group in enumerate(groups)
        )
        tokens = request.tokens.between(0 if sibling is None else request.prompt_length, request.length)
        params = request.params if bulk_row is None else with_bulk(request.params)
        shared = prompt_row, bulk_row, omitted
        self._new_requests.append(
            NewRequest(request.row, tokens, request.prompt_length, params, request.sample, blocks, *shared)
        )
        table.changed.clear()
        page = request.scheduled // self._cache.layout.page_size
        for index, source in table.borrowed.items():
            target = table.state if groups[index].recurrent else table.entries[index][page]
            self._copies += self._block_copies(source, target)
            self._inherited.append(source)
        table.borrowed = {}

    def _update(self, request: Request) -> None:
        for group, pages in request.table.changed:
            blocks = self._cache.blocks(group, request.table.entries[group][pages.start : pages.stop])
            first = pages.start * len(blocks) // len(pages)
            self._entries += [(group, request.row, *cell) for cell in enumerate(blocks, first)]
        request.table.changed.clear()

    def _block_copies(self, source: int, target: int) -> Iterable[tuple[int, int]]:
        """Pairs the blocks of two entries. A copy of a hole is zeros."""
        return zip_longest(self._cache.pool.blocks_of(source), self._cache.pool.blocks_of(target), fillvalue=HOLE)

    def build(self) -> Plan:
        self._cache.pool.retain(self._written)
        return Plan(
            tuple(self._new_requests),
            tuple(self._tokens),
            tuple(self._entries),
            tuple(self._copies),
            tuple(self._spans),
            tuple(self._checkpoints),
            pins=(*self._written, *self._inherited),
            proposes=self._proposes,
            scores=tuple(self._scores),
        )


def _leading_holes(entries: Sequence[int]) -> int:
    return next(compress(range(len(entries)), entries), len(entries))  # only a hole is 0
