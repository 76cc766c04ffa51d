"""The pages that a worker has cached, as its KV events tell. The worker keeps one, and each of its gateways a copy."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from baton.core.kv_cache.events import CacheEvent, PagesRemoved, PagesStored
from baton.core.messages import Source
from baton.core.tokens import packed

CacheEvents = dict[int, list[CacheEvent]]  # by DP rank


class PrefixIndex:
    """A worker's page hashes, over all its DP ranks and tiers."""

    def __init__(self) -> None:
        self.pages: Counter[int] = Counter()  # each with the number of places that have it
        self._places: dict[tuple[int, Source], set[int]] = defaultdict(set)

    def apply(self, events: Mapping[int, Sequence[CacheEvent]]) -> None:
        for dp_rank, own in events.items():
            for event in own:
                if isinstance(event, PagesStored):
                    self._places[dp_rank, event.tier].update(event.hashes)
                    self.pages.update(event.hashes)
                elif isinstance(event, PagesRemoved):
                    self._places[dp_rank, event.tier].difference_update(event.hashes)
                    count_down(self.pages, event.hashes)
                else:
                    for tier in Source:
                        count_down(self.pages, self._places.pop((dp_rank, tier), ()))

    def snapshot(self) -> CacheEvents:
        """The events that make a new index equal to this one."""
        events: CacheEvents = defaultdict(list)
        for (dp_rank, tier), hashes in self._places.items():
            events[dp_rank].append(PagesStored(tier, list(hashes), None, packed(), ""))
        return dict(events)


def count_down(counts: Counter[int], keys: Iterable[int]) -> None:
    """As `Counter.subtract`, but it drops what reaches zero."""
    for key in keys:
        if (left := counts.pop(key, 0) - 1) > 0:
            counts[key] = left
