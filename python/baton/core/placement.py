"""Placement over a worker's schedulers. The chosen one then picks among its own DP ranks, whose caches it knows."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise, takewhile
from zlib import crc32

from baton.core.config import SchedulerConfig
from baton.core.cost_model import prefill_cost
from baton.core.engine_core import RankTotals
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.tokens import TokenIds

_STRIDE_TOKENS = 256


class PrefixAffinity:
    """Remembers which schedulers were lately given each prefix, and so probably have it cached.

    Following their KV events would be exact, but would make one process handle every page of the worker. This notes a
    prefix at every `_STRIDE_TOKENS`, and more often near its start. A wrong guess costs only a hit. It also notes whole
    prompts, by which a stream or a chat is found among others that have the same system prompt.
    """

    def __init__(self, page_size: int, capacity_tokens: int) -> None:
        self._first_cuts = list(takewhile(lambda cut: cut < _STRIDE_TOKENS, (page_size << n for n in count())))
        self._capacity_tokens = capacity_tokens
        # By a prefix's checksum, a bit for each scheduler, and by its complement one for each number of tokens after
        # which a prompt ends. The older half is dropped when the newer fills the caches.
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._newer_tokens = 0

    def prefixes(self, prompt: TokenIds, salt: str) -> list[tuple[int, int]]:
        """The length and the checksum of each prefix that is noted, from the empty one to the whole prompt."""
        prefixes, view = [(0, crc32(salt.encode(errors="surrogatepass")))], memoryview(prompt)
        cuts = (*self._first_cuts, *range(_STRIDE_TOKENS, len(prompt), _STRIDE_TOKENS))
        for cut in (*(cut for cut in cuts if cut < len(prompt)), len(prompt)):
            start, checksum = prefixes[-1]
            prefixes.append((cut, crc32(view[start:cut], checksum)))
        return prefixes

    def holders(self, prefixes: Sequence[tuple[int, int]]) -> dict[int, int]:
        """For each scheduler that has any of the prefixes, the length of the longest that a cache could give."""
        lengths, seen = {}, 0
        for length, checksum in reversed(prefixes[1:-1]):
            if found := self._noted(checksum) & ~seen:
                lengths.update(dict.fromkeys(_bits(found), length))
                seen |= found
        return lengths

    def origin(self, tokens: TokenIds, prefixes: Sequence[tuple[int, int]]) -> int | None:
        """A scheduler that was given the longest of the prompts and prefixes with which these tokens begin."""
        view = memoryview(tokens)
        for length, checksum in reversed(prefixes):
            wholes = (crc32(view[length : length + more], checksum) for more in _bits(self._noted(~checksum)))
            if found := next(filter(None, map(self._noted, chain(wholes, [checksum]))), 0):
                return next(_bits(found))
        return None

    def add(self, prefixes: Sequence[tuple[int, int]], scheduler: int) -> None:
        bit, newer = 1 << scheduler, self._newer
        for (start, _), (length, checksum) in pairwise(prefixes):
            if not (bits := newer.get(checksum, 0)) & bit:
                newer[checksum] = bits | bit
                self._newer_tokens += length - start
        (start, checksum), (length, _) = prefixes[-2:]
        newer[~checksum] = newer.get(~checksum, 0) | 1 << length - start
        if self._newer_tokens > self._capacity_tokens:
            self._older, self._newer, self._newer_tokens = newer, {}, 0

    def _noted(self, key: int) -> int:
        return self._newer.get(key, 0) | self._older.get(key, 0)


def _bits(bits: int) -> Iterator[int]:
    while bits:
        yield (highest := bits.bit_length() - 1)
        bits ^= 1 << highest


class _Standing:
    """One scheduler's totals as it last reported them, plus the requests that were still on their way to it."""

    def __init__(self, totals: Sequence[RankTotals]) -> None:
        self.on_their_way: deque[RankTotals] = deque()
        self.update(totals, 0)

    def update(self, totals: Sequence[RankTotals], arrivals: int) -> None:
        for _ in range(min(arrivals, len(self.on_their_way))):
            self.on_their_way.popleft()
        self._ranks = list(totals)
        self._find_best()
        for request in self.on_their_way:
            self.add(request)

    def add(self, request: RankTotals) -> None:
        best = self._ranks[self._best]
        self._ranks[self._best] = RankTotals(best[0] + request[0], best[1] + request[1], best[2] + request[2])
        self._find_best()

    def _find_best(self) -> None:
        costs = [(max(0, 1 - rank.free_rows), rank.cost, number) for number, rank in enumerate(self._ranks)]
        self.rows_short, self.cost, self._best = min(costs)
        self.spare_blocks = max([rank.spare_blocks for rank in self._ranks])


class Placer:
    """Chooses the scheduler whose best DP rank has the least to do, of those that have room. It reads only totals."""

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig, shares: Sequence[range]) -> None:
        self._layout, self._config = layout, config
        capacity_tokens = config.dp_ranks * layout.tokens_in(max(config.capacity_blocks, config.host_blocks))
        self._affinity = PrefixAffinity(layout.page_size, capacity_tokens)
        idle = RankTotals(config.max_running, 0.0, config.capacity_blocks)
        self._standings = [_Standing([idle] * len(share)) for share in shares]

    def update(self, scheduler: int, totals: Sequence[RankTotals], arrivals: int) -> None:
        """Takes a scheduler's totals, which include `arrivals` more of its requests than its last ones did."""
        self._standings[scheduler].update(totals, arrivals)

    def place(self, prompt: TokenIds, salt: str, samples: int, scheduler: int | None) -> int:
        """Counts a request on a scheduler, and first chooses that if it is None."""
        prefixes, length = self._affinity.prefixes(prompt, salt), len(prompt)
        cached = self._affinity.holders(prefixes)
        demands = {hit: self._demand(hit, length) for hit in {0, *cached.values()}}
        if scheduler is None:
            ranking = []
            for number, standing in enumerate(self._standings):
                cost, blocks = demands[cached.get(number, 0)]
                ranking.append((standing.rows_short, standing.spare_blocks < blocks, standing.cost + cost, number))
            scheduler = min(ranking)[-1]
        cost, blocks = demands[cached.get(scheduler, 0)]
        request = RankTotals(-samples, cost + length * samples, -blocks)
        self._standings[scheduler].on_their_way.append(request)
        self._standings[scheduler].add(request)
        self._affinity.add(prefixes, scheduler)
        return scheduler

    def holder(self, prompt: TokenIds, salt: str) -> int:
        """The scheduler that probably has the most of a prompt cached."""
        return self._affinity.origin(prompt, self._affinity.prefixes(prompt, salt)) or 0

    def _demand(self, cached: int, length: int) -> tuple[float, int]:
        blocks = self._layout.blocks_for(length) - cached // self._layout.page_size
        return prefill_cost(cached, length, self._config), blocks
