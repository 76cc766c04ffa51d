"""Request queues in order of precedence, and running totals, so that no turn of the loop walks the waiting requests."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import add, attrgetter, sub
from typing import NamedTuple

from baton.core.request import ADMITTED_WITHOUT_ROW, NOT_ADMITTED, PRECEDENCE, Request, Role, Status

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


class RequestQueues:
    """One DP rank's requests by status, with running totals. A request is removed before its status or role changes."""

    def __init__(self, part_of: Callable[[Request], Totals]) -> None:
        self.queued = WaitingQueue()
        self.queued_receives: dict[str, WaitingQueue] = {}  # by peer; they need no row yet, and have their own limits
        self.prefetching = RequestQueue()  # those that would be computed here
        self.fetching, self.ready, self.running, self.held = (RequestQueue() for _ in range(4))
        self.admitted_queues = self.running, self.ready, self.fetching, self.held
        self.totals = dict.fromkeys((*NOT_ADMITTED, *ADMITTED_WITHOUT_ROW), Totals())
        self.fetching_from: dict[str, Totals] = {}  # by peer, also of those that prefetch first
        # The scheduler keeps these two as steps end, so that a load report need not look at every stream.
        self.prefilling: dict[Request, None] = {}  # the running requests that have more than one token to compute
        self.context_tokens = 0  # those of the running requests that are replies
        self._part_of = part_of
        self._counted: dict[Request, Totals] = {}  # each one's part of the totals
        self._by_status = {
            Status.QUEUED: self.queued,
            Status.PREFETCHING: self.prefetching,
            Status.FETCHING: self.fetching,
            Status.READY: self.ready,
            Status.RUNNING: self.running,
            Status.HELD: self.held,
        }

    @property
    def has_waiting(self) -> bool:
        """Whether any request waits for blocks or for a row, which it may get even while no step can be planned."""
        return bool(self.queued_receives or self.queued or self.ready)

    def admitted(self) -> Iterator[Request]:
        """The requests that hold blocks."""
        return chain.from_iterable(self.admitted_queues)

    def next_victim(self) -> Request | None:
        """The request to preempt first. Of those that are HELD only optimistic prefills can be, and they come last."""
        lasts = (reversed(self.running), reversed(self.ready), islice(reversed(self.held), 1))
        candidates = (next((r for r in last if r.is_preemptible), None) for last in lasts)
        return max(filter(None, candidates), key=PRECEDENCE, default=None)

    def add(self, request: Request) -> None:
        status = request.status
        if status is Status.QUEUED and request.role is Role.RECEIVE:
            self.queued_receives.setdefault(request.peer, WaitingQueue()).add(request)
        elif status in self._by_status and not _prefetches_first(request):
            self._by_status[status].add(request)
        if status is Status.RUNNING:
            self.context_tokens += 0 if request.is_for_peer else request.length
            if request.computed < request.prompt_end:
                self.prefilling[request] = None
        if status in self.totals:
            self._counted[request] = part = self._part_of(request)
            self.totals[status] = self.totals[status].plus(part)
            if status is Status.FETCHING or _prefetches_first(request):
                self.fetching_from[request.peer] = self.fetching_from.get(request.peer, Totals()).plus(part)

    def remove(self, request: Request) -> None:
        status = request.status
        if status is Status.QUEUED and request.role is Role.RECEIVE:
            self.queued_receives[request.peer].remove(request)
            if not self.queued_receives[request.peer]:
                del self.queued_receives[request.peer]
        elif status in self._by_status and not _prefetches_first(request):
            self._by_status[status].remove(request)
        if status is Status.RUNNING:
            self.context_tokens -= 0 if request.is_for_peer else request.length
            self.prefilling.pop(request, None)
        if (part := self._counted.pop(request, None)) is not None:
            self.totals[status] = self.totals[status].minus(part)
            if status is Status.FETCHING or _prefetches_first(request):
                self.fetching_from[request.peer] = self.fetching_from[request.peer].minus(part)
                if not self.fetching_from[request.peer].requests:
                    del self.fetching_from[request.peer]


def _prefetches_first(request: Request) -> bool:
    """Whether it waits for a prefix before its hand-off. It counts towards its peer's limits, and delays no other."""
    return request.status is Status.PREFETCHING and request.role is Role.RECEIVE
