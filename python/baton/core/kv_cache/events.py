"""KV events: the changes to a prefix cache, from which gateways and routers learn what it holds.

They tell of the first cache group's pages, on the device and in the host tier. Pages from untrusted peers are left out.
"""

from msgspec import Struct

from baton.core.messages import Source
from baton.core.tokens import TokenIds


class PagesStored(Struct, tag=True, array_like=True):
    """Consecutive pages of one prefix have entered a tier."""

    tier: Source
    hashes: list[int]  # as `short_hash` gives them
    parent: int | None  # the hash of the page before the first, if there is one
    tokens: TokenIds  # of all the pages; empty unless the events are published
    salt: str  # likewise


class PagesRemoved(Struct, tag=True, array_like=True):
    """Pages have left a tier."""

    tier: Source
    hashes: list[int]


class CacheCleared(Struct, tag=True, array_like=True):
    """Every page has left every tier."""


CacheEvent = PagesStored | PagesRemoved | CacheCleared
