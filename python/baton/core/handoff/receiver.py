"""The KV receiver: the decode end of a hand-off. `protocol.py` explains the rules."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from baton.core.handoff.events import Cause, HandoffFailure, LinkDown, Outbox, Read, ReadDone, Send, cause_of
from baton.core.handoff.links import Links, Peer
from baton.core.handoff.protocol import (
    Cancel,
    Confirmed,
    LeaseMessage,
    Message,
    Offer,
    Paused,
    Phase,
    ProtocolError,
    Pulled,
    Want,
    after,
)
from baton.core.kv_cache.radix_cache import Namespace
from baton.core.load import fallback_tokens
from baton.core.messages import Activity, Bootstrap, FinishReason, Hit, NoPeer, Period, PromptReport, Transfer
from baton.core.request import Request, Role, Status
from baton.core.scheduler import Scheduler


@dataclass(eq=False)
class _Incoming:
    """One lease on the decode side: a request, and how far its KV cache has arrived."""

    request: Request
    peer: Peer
    room: int
    lease: int
    peer_dp_rank: int | None
    phase: Phase = Phase.IDLE
    offered: list[int] = field(default_factory=list)  # for each group, the token at which the next offer begins
    open_reads: int = 0
    pins: Counter[int] = field(default_factory=Counter)  # of those reads
    size_bytes: int = 0
    peer_hits: tuple[Hit, ...] = ()
    peer_times_s: tuple[float, ...] = ()  # the latest offer's ages, as times on the request's timeline
    wanted_s: float = 0.0
    first_offer_s: float | None = None
    closed_s: float = 0.0


class KVReceiver:
    """Fetches prompts' KV cache from prefill workers, and falls back to computing them when that fails."""

    def __init__(self, scheduler: Scheduler, outbox: Outbox, numbers: Iterator[int], links: Links) -> None:
        self._links = links
        self._scheduler = scheduler
        self._config, self._cache = scheduler.config, scheduler.cache
        self._pool = self._cache.pool
        self._outbox = outbox
        self._numbers = numbers
        self._incoming: dict[Request, _Incoming] = {}
        self._orphans: deque[tuple[_Incoming, Cause, str]] = deque()  # their peer is lost
        self._draining = False
        # A read pins its own targets, so a request may end or fall back at once and leave them to it.
        self._reads: dict[int, tuple[_Incoming, list[int]]] = {}
        self.quarantined = 0  # the leases that have ended while a read of theirs is open
        self.quarantined_blocks = 0

    @property
    def open_receives(self) -> int:
        return len(self._incoming)

    @property
    def needs_tick(self) -> bool:
        return bool(self._orphans)

    @property
    def is_reading(self) -> bool:
        return bool(self._reads)

    def namespace(self, source: Bootstrap | NoPeer | None, salt: str) -> Namespace:
        """Where a request would find its prefix, as far as that is known before it starts."""
        peer = self._links.by_address.get((source.host, source.port)) if isinstance(source, Bootstrap) else None
        return Namespace(salt, None if peer is None or peer.is_trusted else peer.address)

    def has_read(self, id: int) -> bool:
        return id in self._reads

    def restart(self, reason: str) -> None:
        """Takes the blocks from every request that is being fetched. Each will ask anew under another lease."""
        for current in [current for current in self._incoming.values() if current.request.status is Status.FETCHING]:
            self._reopen(current, reason)

    def give_way(self) -> bool:
        """Takes the blocks from the last hand-off that waits for its peer, and computes that prompt here."""
        for request in reversed(self._scheduler.queues.fetching):
            current = self._incoming[request]
            if current.phase is Phase.OPEN and not (current.open_reads or request.is_migrating):
                self._cancel(current, "the decode worker needs its blocks")
                self._compute_here(request)
                return True
        return False

    def drain(self) -> None:
        """Stops waiting for paused peers, since this worker is shutting down."""
        self._draining = True
        for current in [current for current in self._incoming.values() if current.peer.is_paused]:
            if current.request.status is Status.NEW:
                self._wait(current)

    def link_up(self, peer: Peer) -> None:
        for waiting in peer.leases_of(_Incoming):
            self._wait(waiting)

    def link_down(self, peer: Peer, event: LinkDown) -> None:
        for current in peer.leases_of(_Incoming):
            if current.request.status in (Status.FETCHING, Status.PREFETCHING):
                self._fail_orphan(current, event.cause, event.detail)
            else:
                self._orphans.append((current, event.cause, event.detail))
        if (queue := self._scheduler.queues.queued_receives.get(event.link)) is not None:
            queue.is_closed = True
        self.tick()

    def tick(self) -> None:
        """Lets some of a lost peer's requests fall back. There may be tens of thousands, and steps must go on."""
        for _ in range(min(len(self._orphans), self._config.fallbacks_in_a_turn)):
            self._fail_orphan(*self._orphans.popleft())

    def receive(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Paused):
            self._pause(peer, message.is_paused)
            return
        if not isinstance(current := peer.leases.get(message.lease), _Incoming):
            return  # it crossed our Cancel, or is about cached pages
        phase = after(current.phase, message)
        if isinstance(message, Offer):
            self._read(current, message)
        elif isinstance(message, Confirmed):
            self._commit(current)
        elif isinstance(message, Cancel):
            self._close(current)
            self._fall_back(current.request, current.room, cause_of(message), message.reason)
        else:
            raise ProtocolError(f"a prefill worker cannot send {type(message).__name__}")
        current.phase = phase

    def read_done(self, done: ReadDone) -> None:
        current, pins = self._reads.pop(done.id)
        current.open_reads -= 1
        current.pins.subtract(pins)
        if current.phase is Phase.CLOSED:
            self.quarantined_blocks -= self._blocks_in({entry for entry in pins if not current.pins[entry]})
        self._pool.release(pins)
        if current.phase is Phase.CLOSED:
            if not current.open_reads:
                self.quarantined -= 1
                self._outbox.quarantines_s.append(self._scheduler.now_s - current.closed_s)
            return
        if done.error is not None:
            self._cancel(current, done.error)
            self._fall_back(current.request, current.room, Cause.READ_FAILED, done.error)
            return
        current.size_bytes += done.size_bytes
        if not current.open_reads and min(current.offered) == current.request.fetched_length:
            self._send(current, Pulled(current.lease, current.size_bytes))

    def follow(self, request: Request) -> None:
        """Catches up with what the scheduler has done with a request."""
        if (current := self._incoming.get(request)) is None:
            if request.role is Role.RECEIVE and request.status is Status.NEW and request.source is not None:
                self._start(request, request.source)
        elif request.status is Status.DONE:
            self._cancel(current, "the request was aborted")
        elif request.status is Status.FETCHING and current.phase is Phase.IDLE:
            self._want(current)

    def _start(self, request: Request, source: Bootstrap | NoPeer) -> None:
        """Finds or dials a request's peer.

        It queues for blocks only once that answers, so a dead address delays no other.
        """
        if isinstance(source, NoPeer):
            self._fall_back(request, None, Cause.UNREACHABLE, source.reason)
            return
        if source.local_tokens and request.length - self._cached_tokens(request) <= source.local_tokens:
            self._compute_here(request)
            return
        self._open(request, self._links.dial(source.host, source.port, source.is_direct), source.room, source.dp_rank)

    def _compute_here(self, request: Request) -> None:
        self._scheduler.change_role(request, Role.LOCAL, request.priority)
        self._scheduler.enqueue(request)

    def _cached_tokens(self, request: Request) -> int:
        radix = self._cache.radix
        return radix.reach(radix.path(request.namespace, request.tokens, request.hit_limit))

    def _open(self, request: Request, peer: Peer, room: int, peer_dp_rank: int | None) -> None:
        current = self._incoming[request] = _Incoming(request, peer, room, next(self._numbers), peer_dp_rank)
        self._links.add_lease(peer, current.lease, current)
        request.peer = peer.link
        if peer.is_up:
            self._wait(current)

    def _reopen(self, current: _Incoming, reason: str) -> None:
        self._cancel(current, reason)
        self._open(current.request, current.peer, current.room, current.peer_dp_rank)

    def _wait(self, current: _Incoming) -> None:
        """Lets a request wait for blocks, or first for its peer's pause to end."""
        peer, request = current.peer, current.request
        request.untrusted_peer = None if peer.is_trusted else peer.address
        lacks_drafts = not (peer.shares_draft or request.is_migrating)
        request.tail = min(request.prefix_length, self._config.drafting.tail_tokens) * lacks_drafts
        if peer.is_paused and self._draining:
            self._cancel(current, "the decode worker is shutting down")
            self._fall_back(request, current.room, Cause.REFUSED, "the prefill worker is paused")
        else:
            self._scheduler.enqueue(request, Status.NEW if peer.is_paused else Status.QUEUED)

    def _pause(self, peer: Peer, is_paused: bool) -> None:
        """Follows a peer's pause. What has been offered in full needs nothing more from its device, and goes on."""
        peer.is_paused = is_paused
        for current in peer.leases_of(_Incoming):
            if current.phase is Phase.IDLE:
                self._wait(current)
            elif is_paused and min(current.offered) < current.request.fetched_length:
                self._reopen(current, "the prefill worker has paused")

    def _want(self, current: _Incoming) -> None:
        request = current.request
        end = request.fetched_length
        have = [max(request.computed, group.first_needed(end)) for group in self._cache.layout.groups]
        request.table.written_from = [first if first > request.computed else 0 for first in have]
        if min(have) == end:
            self._cancel(current, "nothing is needed")
            self._scheduler.fetched(request)
            return
        current.offered, current.wanted_s = have, self._scheduler.now_s
        prompt = request.tokens.between(0, request.length - request.tail)
        source = request.source
        assert isinstance(source, Bootstrap)
        terms = current.peer_dp_rank, request.priority, self._scheduler.weights, source.holders, source.is_migration
        self._send(current, Want(current.lease, current.room, prompt, request.salt, tuple(have), *terms, request.tail))

    def _read(self, current: _Incoming, offer: Offer) -> None:
        request, cache = current.request, self._cache
        follows = [extent.start for extent in offer.extents] == current.offered
        if not follows or not all(extent.start <= extent.end <= request.fetched_length for extent in offer.extents):
            raise ProtocolError("an offer does not follow the last one, or runs past the prompt")
        targets = tuple(cache.extent(request.table, i, e.start, e.end) for i, e in enumerate(offer.extents))
        pins = [entry for i, e in enumerate(targets) for entry in cache.entries(request.table, i, e.start, e.end)]
        self._pool.retain(pins)
        read = Read(current.peer.link, next(self._numbers), offer.extents, targets, offer.dp_rank)
        self._reads[read.id] = current, pins
        current.pins.update(pins)
        self._outbox.effects.append(read)
        current.offered = [extent.end for extent in offer.extents]
        draft_from = offer.draft_from if current.peer.shares_draft else request.fetched_length
        request.table.lack_drafts(request.computed, min(draft_from, request.fetched_length))
        current.open_reads += 1
        current.peer_hits = tuple(Hit(hit.source, min(hit.end, request.fetched_length)) for hit in offer.hits)
        current.peer_times_s = tuple(self._scheduler.now_s - request.arrived_s - age_s for age_s in offer.ages_s)
        if current.first_offer_s is None:
            current.first_offer_s = self._scheduler.now_s

    def _commit(self, current: _Incoming) -> None:
        request = current.request
        assert request.report is not None and current.first_offer_s is not None
        transfer = Transfer(
            tokens=request.fetched_length - request.computed,
            size_bytes=current.size_bytes,
            alloc_s=request.report.queue_s,
            bootstrap_s=current.first_offer_s - current.wanted_s,
            latency_s=self._scheduler.now_s - current.first_offer_s,
        )
        hits = *request.hits(request.computed), *(hit for hit in current.peer_hits if hit.end > request.computed)
        request.report = PromptReport(hits, transfer.alloc_s, transfer)
        arrived_s, began_s, computed_s = sorted(current.peer_times_s)
        request.timeline.append(Period(Activity.QUEUE, arrived_s, began_s, on_peer=True))
        request.timeline.append(Period(Activity.PREFILL, began_s, computed_s, on_peer=True))
        request.accounted_s = current.first_offer_s - request.arrived_s
        request.account(Activity.TRANSFER, self._scheduler.now_s)
        self._outbox.transfers.append(transfer)
        self._close(current)
        self._scheduler.fetched(request)

    def _fail_orphan(self, current: _Incoming, cause: Cause, detail: str) -> None:
        if current.phase is not Phase.CLOSED:
            self._close(current)
            self._fall_back(current.request, current.room, cause, detail)

    def _fall_back(self, request: Request, room: int | None, cause: Cause, detail: str) -> None:
        """Treats a failed hand-off as a cache miss, unless the operator limits how many may wait."""
        scheduler = self._scheduler
        limit = scheduler.config.max_fallback_tokens
        # A stream that migrates would have run on.
        fell_back = limit is None or request.is_migrating or fallback_tokens(scheduler) < limit
        self._outbox.failures.append(HandoffFailure(room, cause, detail, fell_back))
        if fell_back:
            request.account(Activity.FAILED_HANDOFF, scheduler.now_s)
            scheduler.change_role(request, Role.FALLBACK, request.priority)
            scheduler.enqueue(request)
            return
        why = "too many prompts already wait to be computed here" if limit else "this worker does not fall back"
        for sample in (*(request.pending_forks or ()), request):
            scheduler.finish(sample, FinishReason.ERROR, f"The hand-off failed ({detail}), and {why}.")

    def _cancel(self, current: _Incoming, reason: str) -> None:
        cancel = Cancel(current.lease, current.room, reason)
        if current.peer.is_up:
            self._send(current, cancel)
        else:
            current.peer.pending_cancels.append(cancel)
        self._close(current)

    def _close(self, current: _Incoming) -> None:
        current.phase, current.closed_s = Phase.CLOSED, self._scheduler.now_s
        del self._incoming[current.request]
        self._links.remove_lease(current.peer, current.lease)
        if current.open_reads:
            self.quarantined += 1
            self.quarantined_blocks += self._blocks_in(+current.pins)

    def _blocks_in(self, entries: Iterable[int]) -> int:
        return sum(len(self._pool.blocks_of(entry)) for entry in entries)

    def _send(self, current: _Incoming, message: LeaseMessage) -> None:
        current.phase = after(current.phase, message)
        self._outbox.effects.append(Send(current.peer.link, message))
