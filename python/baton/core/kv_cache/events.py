"""KV events: the changes to a prefix cache, from which gateways and routers learn what it holds.

They tell of the first cache group's pages, on the device and in the host tier. Pages from untrusted peers are left out.
"""

from msgspec import Struct

from baton.core.kv_cache.hashes import short_hash
from baton.core.messages import Source
from baton.core.tokens import TokenIds, packed


class PagesStored(Struct, tag=True, array_like=True):
    """Consecutive pages of one prefix have entered a tier."""

    tier: Source
    hashes: list[int]  # as `short_hash` gives them
    parent: int | None  # the hash of the page before the first, if there is one
    tokens: TokenIds  # of all the pages; empty in the events for gateways
    salt: str  # likewise


class PagesRemoved(Struct, tag=True, array_like=True):
    """Pages have left a tier."""

    tier: Source
    hashes: list[int]


class CacheCleared(Struct, tag=True, array_like=True):
    """Every page has left every tier."""


CacheEvent = PagesStored | PagesRemoved | CacheCleared


class Journal:
    """Collects one prefix cache's events until the step loop takes them."""

    def __init__(self, has_tokens: bool) -> None:
        self._has_tokens = has_tokens
        self._events: list[CacheEvent] = []
        # With a draft that reads the next token, the cache may hold a page once for each token that follows it.
        self._copies: dict[Source, dict[int, int]] = {Source.DEVICE: {}, Source.HOST: {}}

    def stored(self, tier: Source, hash: bytes, parent: bytes | None, page: bytes, salt: str) -> None:
        name, copies = short_hash(hash), self._copies[tier]
        copies[name] = copies.get(name, 0) + 1
        if copies[name] > 1:
            return
        before, last = None if parent is None else short_hash(parent), self._events[-1] if self._events else None
        if not (isinstance(last, PagesStored) and last.tier is tier and last.hashes[-1] == before):
            self._events.append(last := PagesStored(tier, [], before, packed(), salt * self._has_tokens))
        last.hashes.append(name)
        if self._has_tokens:
            last.tokens.frombytes(page)

    def removed(self, tier: Source, hash: bytes) -> None:
        name, copies = short_hash(hash), self._copies[tier]
        if others := copies.pop(name) - 1:
            copies[name] = others
            return
        last = self._events[-1] if self._events else None
        if not (isinstance(last, PagesRemoved) and last.tier is tier):
            self._events.append(last := PagesRemoved(tier, []))
        last.hashes.append(name)

    def cleared(self) -> None:
        """Replaces the events that led to an empty cache."""
        self._events = [CacheCleared()]
        for copies in self._copies.values():
            copies.clear()

    def take(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events
