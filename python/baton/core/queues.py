"""Request queues in order of precedence, and running totals, so that no turn of the loop walks the waiting requests."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import add, attrgetter, sub
from typing import NamedTuple

from baton.core.request import PRECEDENCE, Request

_SHORTEST_FIRST = attrgetter("urgency", "length", "arrival")


class Totals(NamedTuple):
    """Sums over requests that do not run, and so do not change. All are integers, so they never drift."""

    requests: int = 0
    replies: int = 0  # those that are computed here, and not for a peer
    retracted: int = 0
    tokens: int = 0
    reply_tokens: int = 0
    fallback_tokens: int = 0
    computed_tokens: int = 0  # of those that are not fetched, less their expected hits
    squared_tokens: int = 0  # likewise, for the cost of attention
    blocks: int = 0
    headroom_blocks: int = 0
    overtaking_blocks: int = 0  # with their headroom, of those that have passed a blocked request

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(add, self, other))

    def minus(self, other: "Totals") -> "Totals":
        return Totals(*map(sub, self, other))


class RequestQueue:
    """Requests in order of precedence, which must not change while they are here."""

    def __init__(self) -> None:
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def __reversed__(self) -> Iterator[Request]:
        return reversed(self._requests)

    def __getitem__(self, index: int) -> Request:
        return self._requests[index]

    def add(self, request: Request) -> None:
        insort(self._requests, request, key=PRECEDENCE)

    def remove(self, request: Request) -> None:
        del self._requests[bisect_left(self._requests, request.precedence, key=PRECEDENCE)]


class WaitingQueue(RequestQueue):
    """A queue of requests that hold nothing yet, which also knows its shortest."""

    def __init__(self) -> None:
        super().__init__()
        self.is_closed = False  # none of them is admitted any more
        self._by_length: list[Request] = []

    @property
    def shortest(self) -> Request:
        """The shortest of the requests that are as urgent as the first."""
        return self._by_length[0]

    def add(self, request: Request) -> None:
        super().add(request)
        insort(self._by_length, request, key=_SHORTEST_FIRST)

    def remove(self, request: Request) -> None:
        super().remove(request)
        del self._by_length[bisect_left(self._by_length, _SHORTEST_FIRST(request), key=_SHORTEST_FIRST)]
