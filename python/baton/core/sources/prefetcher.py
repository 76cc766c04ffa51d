"""The prefetcher: holds a request back while the next part of its prefix is on its way into the prefix cache.

The scheduler asks it about each request that is about to be admitted. It tries these in turn:

1. Another request is computing or fetching the same tokens. The request then shares that work.
2. A *prefix source* has them, or may have: the store, the host tier, or another worker. It reserves blocks, reads into
   them, and publishes the pages once the read is confirmed. Requests that want the same tokens share that read.
3. Nothing has them, and the request is admitted. It gets the rest from the one source that can also compute, which is
   a hand-off, or else from its own worker's steps.

A read thus fills the cache and never a request. A request that waits holds nothing, goes back to its place in the
queue afterwards, and finds an ordinary prefix hit. So a source that fails, or is too slow, is only a miss, an abort
never waits for a read, and a read that has outlasted its requests still serves the next.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

from baton.core.config import PrefetchPolicy, SchedulerConfig
from baton.core.kv_cache.layout import HOLE
from baton.core.kv_cache.manager import KVCacheManager
from baton.core.kv_cache.radix_cache import Namespace, TreeNode
from baton.core.kv_cache.tier_calls import Fault, SourceReport, TierCalls
from baton.core.messages import Source
from baton.core.request import Request, Role, Status
from baton.core.sources.costs import ReadCosts
from baton.core.tokens import common_length

_LEAST_SHARE = 0.25  # of a read that a request must need, to wait for all of it
_MAX_CHECKPOINTS = 6  # of one prompt; each ends a step early


@dataclass(eq=False)
class PendingPrefix:
    """A run of a request's tokens whose KV cache is on its way, and the requests that wait for it."""

    request: Request
    start: int
    end: int
    keys: list[Hashable] = field(default_factory=list, kw_only=True)  # under which others find it
    waiters: dict[Request, int] = field(default_factory=dict, kw_only=True)  # each with the end of what it shares


@dataclass(eq=False)
class Prefetch(PendingPrefix):
    """One read from a prefix source. Until that has answered, `end` is only the most that it may have."""

    reader: "PrefixSource"
    origin: Hashable  # tells peers apart
    namespace: Namespace = field(init=False)
    reserved_blocks: int = 0  # what its request will still need afterwards
    started_s: float = 0.0
    is_overdue: bool = False

    def __post_init__(self) -> None:
        self.namespace = self.request.namespace


class PrefixSource(Protocol):
    """A place from which the KV cache of a prefix can be read."""

    name: Source
    reads_to_host: bool  # it then needs no room on the device, so its read may begin while the request is queued
    max_tries: int  # for one request

    def candidates(self, request: Request, path: Sequence[TreeNode], cached: int) -> Iterable[Prefetch]:
        """Says how much of a prompt it has, beyond the `cached` tokens. `path` has the prefix cache's nodes for it."""

    def read(self, prefetch: Prefetch, path: Sequence[TreeNode]) -> bool:
        """Begins a read, unless it has no room. It tells `Prefetcher.finish` when that ends, in a later turn."""

    def give_up(self, prefetch: Prefetch) -> None:
        """Learns that nobody waits for a read any more."""


class Prefetcher:
    """Decides whether a request waits for its prefix, and gives it back to the scheduler when the wait is over."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: KVCacheManager,
        calls: TierCalls,
        requeue: Callable[[Request], None],
    ) -> None:
        self.sources: list[PrefixSource] = []  # in the order in which they are tried
        self.costs = ReadCosts(config)
        self.now_s = 0.0
        self.reserved_blocks = 0  # admission leaves them free, or a request might not fit once its prefix has come
        self._config, self._cache, self._calls, self._requeue = config, cache, calls, requeue
        self._page_size = cache.layout.page_size
        self._pending: dict[Hashable, PendingPrefix] = {}  # by `_key`
        self._claims: dict[Request, PendingPrefix] = {}  # of the admitted requests that bring their own
        self._reads: dict[Prefetch, None] = {}  # those that are not overdue
        self._early: dict[Request, Prefetch] = {}  # those of the reads that began when their request arrived
        self._waiting: dict[Request, PendingPrefix] = {}
        self._overdue: Counter[Hashable] = Counter()  # by origin
        self._deadlines: list[tuple[float, int, Prefetch]] = []
        self._numbers = count()

    @property
    def deadline_s(self) -> float | None:
        while self._deadlines and self._deadlines[0][2] not in self._reads:
            heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else None

    def tick(self, now_s: float) -> None:
        self.now_s = now_s
        while (deadline_s := self.deadline_s) is not None and deadline_s <= now_s:
            *_, prefetch = heappop(self._deadlines)
            self._end_wait(prefetch, prefetch.start)
            prefetch.is_overdue = True
            self._overdue[prefetch.origin] += 1
            self._report(prefetch, 0, Fault.SLOW, f"it has not answered in {now_s - prefetch.started_s:.1f} s")
            prefetch.reader.give_up(prefetch)

    # For the scheduler

    def begin_early(self, request: Request) -> None:
        """Reads into the host tier while a new request is queued."""
        for prefetch, path in self._candidates(request, 0, (s for s in self.sources if s.reads_to_host)):
            if self._shared_read(prefetch) is None and self._begin(prefetch, path):
                self._early[request] = prefetch

    def holds_back(self, request: Request, cached: int, needed_blocks: int) -> bool:
        """Whether a request for which there is room should first wait for more than its `cached` tokens."""
        if not self._config.reuse_prefixes or request.hit_limit - cached < self._page_size:
            return False
        if self._shares_work(request, cached):
            return True
        waits_for_host = self._config.prefetch_policy is not PrefetchPolicy.BEST_EFFORT
        if waits_for_host and (early := self._early.get(request)) is not None:
            return self._wait(request, early, early.end)
        for prefetch, path in self._candidates(request, cached, self.sources):
            to_host, available = prefetch.reader.reads_to_host, self._cache.pool.available
            if to_host and not waits_for_host:
                continue
            if (shared := self._shared_read(prefetch)) is not None:
                return self._wait(request, *shared)
            if self._begin(prefetch, path):
                self.reserve(prefetch, 0 if to_host else needed_blocks - (available - self._cache.pool.available))
                return self._wait(request, prefetch, prefetch.end)
        return False

    def claim(self, request: Request) -> None:
        """Lets others wait for the prompt of a request that has been admitted."""
        start, end = request.computed, request.goal or request.prompt_end
        if self._config.reuse_prefixes and end - start >= max(self._page_size, self._config.min_shared_tokens):
            self._claims[request] = claim = PendingPrefix(request, start, end)
            self._register(claim, self._key(_link_of(request), request, start))

    def advance(self, request: Request) -> None:
        """Follows a request that has published more of its prompt."""
        if (claim := self._claims.get(request)) is None:
            return
        if request.computed >= claim.end:
            self.drop_claim(request)
            return
        for waiter in [waiter for waiter, shared in claim.waiters.items() if shared <= request.computed]:
            self._requeue(waiter)
        self._register(claim, self._key(None, request, request.computed - request.computed % self._page_size))

    def drop_claim(self, request: Request) -> None:
        if (claim := self._claims.pop(request, None)) is not None:
            request.inherited = None
            self._close(claim)

    def waits_for_request(self, request: Request) -> bool:
        return request in self._waiting and not isinstance(self._waiting[request], Prefetch)

    def stop_waiting(self, request: Request) -> None:
        del self._waiting.pop(request).waiters[request]

    # For the sources

    def pays(self, origin: Hashable, tokens: int) -> bool:
        return origin not in self._overdue and self.costs.pays(origin, tokens, self.now_s)

    def reserve(self, prefetch: Prefetch, blocks: int) -> None:
        blocks = max(0, blocks) if prefetch in self._reads else 0
        self.reserved_blocks += blocks - prefetch.reserved_blocks
        prefetch.reserved_blocks = blocks

    def finish(self, prefetch: Prefetch, end: int, fault: Fault | None = None, detail: str = "") -> None:
        """Ends a read that has published the tokens up to `end`, which for a miss is its start."""
        tokens = max(0, end - prefetch.start)
        if prefetch.is_overdue:
            self._overdue -= Counter([prefetch.origin])
            self._report(prefetch, tokens)
            return
        seconds = self.now_s - prefetch.started_s
        asked = prefetch.end - prefetch.start
        if tokens or seconds > self.costs.compute_s(asked):  # a quick miss says nothing of how long a read takes
            self.costs.observe_read(prefetch.origin, tokens or asked, seconds, self.now_s)
        self._report(prefetch, tokens, fault, detail)
        self._end_wait(prefetch, end)

    # Sharing

    def _shares_work(self, request: Request, cached: int) -> bool:
        """Has a request wait for another that computes the same tokens, or fetches them over the same link."""
        claim = self._pending.get(self._key(_link_of(request), request, cached))
        # Only a prompt that runs here can inherit a more urgent request's precedence.
        if claim is None or (request.urgency < claim.request.urgency and claim.request.status is not Status.RUNNING):
            return False
        other, shared = claim.request, self._shared_end(request, claim)
        if shared - cached < self._config.min_shared_tokens or shared <= other.computed:
            return False
        if request.role is Role.RECEIVE:  # a hand-off publishes nothing before its end
            return shared - cached >= _LEAST_SHARE * (claim.end - claim.start) and self._wait(request, claim, shared)
        table = other.table
        if table.state != HOLE and shared not in table.checkpoints:
            if shared <= other.scheduled or len(table.checkpoints) >= _MAX_CHECKPOINTS:
                return False
            table.checkpoints += (shared,)
        if shared not in table.likely_hits:
            table.likely_hits += (shared,)
        other.inherited = min(other.chunk_precedence, request.precedence)
        return self._wait(request, claim, shared)

    def _shared_read(self, wanted: Prefetch) -> tuple[PendingPrefix, int] | None:
        """A read in flight that brings the same tokens, and where they end."""
        if (read := self._pending.get(self._key(wanted.origin, wanted.request, wanted.start))) is None:
            return None
        shared = self._shared_end(wanted.request, read)
        least = _LEAST_SHARE * (read.end - read.start)
        if wanted.reader.reads_to_host:  # a store may well have no more than what they share
            least = min(least, self._config.min_shared_tokens)
        return (read, shared) if shared - read.start >= max(least, 1) else None

    def _shared_end(self, request: Request, pending: PendingPrefix) -> int:
        ahead, end = self._cache.radix.lookahead, min(request.hit_limit, pending.end)
        shared = common_length(*(each.tokens.between(0, end + ahead) for each in (request, pending.request))) - ahead
        return shared - shared % self._page_size

    def _key(self, origin: Hashable, request: Request, start: int) -> Hashable:
        """Stands for the page at which a run begins. Whoever finds a run by it compares the tokens before it too."""
        return origin, request.namespace, start, request.tokens.between(start, start + self._page_size).tobytes()

    def _register(self, pending: PendingPrefix, key: Hashable) -> None:
        self._pending[key] = pending
        pending.keys.append(key)

    def _wait(self, request: Request, pending: PendingPrefix, shared: int) -> bool:
        self._waiting[request], pending.waiters[request] = pending, shared
        return True

    def _close(self, pending: PendingPrefix) -> None:
        for key in pending.keys:
            if self._pending.get(key) is pending:
                del self._pending[key]
        for waiter in list(pending.waiters):
            self._requeue(waiter)

    # Reads

    def _candidates(
        self, request: Request, cached: int, sources: Iterable[PrefixSource]
    ) -> Iterable[tuple[Prefetch, Sequence[TreeNode]]]:
        if not (self._config.reuse_prefixes and (self._config.host_blocks or request.holders)):
            return
        path = self._cache.radix.path(request.namespace, request.tokens, request.hit_limit)
        for source in sources:
            for prefetch in source.candidates(request, path, cached):
                if request.tried.count(prefetch.origin) < source.max_tries:
                    yield prefetch, path

    def _begin(self, prefetch: Prefetch, path: Sequence[TreeNode]) -> bool:
        tokens, prefetch.started_s = prefetch.end - prefetch.start, self.now_s
        is_worth_it = prefetch.request.role is Role.PRECOPY or self.pays(prefetch.origin, tokens)  # nobody waits for it
        if not (is_worth_it and prefetch.reader.read(prefetch, path)):
            return False
        prefetch.request.tried += (prefetch.origin,)
        self._reads[prefetch] = None
        self._register(prefetch, self._key(prefetch.origin, prefetch.request, prefetch.start))
        heappush(self._deadlines, (self.now_s + self.costs.patience_s(tokens), next(self._numbers), prefetch))
        return True

    def _end_wait(self, prefetch: Prefetch, end: int) -> None:
        self.reserve(prefetch, 0)
        del self._reads[prefetch]
        if self._early.get(prefetch.request) is prefetch:
            del self._early[prefetch.request]
        for request, shared in (prefetch.waiters | {prefetch.request: end}).items():
            if end > prefetch.start:
                request.loaded += ((prefetch.reader.name, prefetch.start, min(end, shared)),)
            if end < shared:  # it would meet the same miss
                request.tried += (prefetch.origin,)
        self._close(prefetch)

    def _report(self, prefetch: Prefetch, tokens: int, fault: Fault | None = None, detail: str = "") -> None:
        if fault in (Fault.SLOW, Fault.UNREACHABLE):
            self.costs.rest(prefetch.origin, self.now_s)
        self._calls.reports.append(
            SourceReport(prefetch.reader.name, tokens, self.now_s - prefetch.started_s, fault, detail)
        )


def _link_of(request: Request) -> str | None:
    """The link over which an admitted request gets the rest of its prompt, or None if it is computed here."""
    return request.peer if request.role is Role.RECEIVE else None
