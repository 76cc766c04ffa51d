"""Other workers as a prefix source: both ends of a lease on pages that are cached already.

It is a hand-off that opens with `Ask` in place of `Want`. The holder computes nothing, and so answers with one offer of
as much as it has, or with a `Cancel`. Neither end waits for blocks, so two workers that ask each other cannot deadlock.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from baton.core.config import prefix_of
from baton.core.handoff.events import LinkDown, Outbox, Read, ReadDone, Send
from baton.core.handoff.links import Links, Peer
from baton.core.handoff.protocol import (
    Ask,
    Cancel,
    Confirmed,
    LeaseMessage,
    Message,
    Offer,
    Paused,
    Phase,
    ProtocolError,
    Pulled,
    after,
)
from baton.core.kv_cache.layout import HOLE, Extent, KVCacheGroup
from baton.core.kv_cache.manager import BlockTable
from baton.core.kv_cache.radix_cache import Namespace, TreeNode
from baton.core.kv_cache.tier_calls import Fault
from baton.core.messages import Source
from baton.core.request import Request, Role
from baton.core.scheduler import Scheduler
from baton.core.sources.prefetcher import Prefetch
from baton.core.tokens import Tokens

_SUFFIX_TOKENS = 16  # enough to tell a stream from most others; publishing one too many does no harm


@dataclass(eq=False)
class _Asked:
    """One lease on the reader's side."""

    prefetch: Prefetch
    peer: Peer
    number: int
    goal: int | None
    table: BlockTable  # holds the prefix that was cached here, and then the targets of the read
    phase: Phase = Phase.IDLE
    end: int = 0  # of the offer
    is_reading: bool = False


class PeerSource:
    """Reads cached prefixes from the workers that the gateway has named."""

    name, reads_to_host, max_tries = Source.PEER, False, 1

    def __init__(self, scheduler: Scheduler, outbox: Outbox, numbers: Iterator[int], links: Links) -> None:
        self._links = links
        self.reads: dict[int, _Asked] = {}
        self._cache, self._prefetcher = scheduler.cache, scheduler.prefetcher
        self._outbox, self._numbers = outbox, numbers
        self._asked: dict[Prefetch, _Asked] = {}

    @property
    def is_asking(self) -> bool:
        return bool(self._asked or self.reads)

    def candidates(self, request: Request, path: Sequence[TreeNode], cached: int) -> Iterator[Prefetch]:
        for holder in request.holders if request.role is not Role.RECEIVE and request.untrusted_peer is None else ():
            end, address = min(holder.tokens, request.hit_limit), (holder.host, holder.port)
            peer = self._links.by_address.get(address)
            if (end := end - end % self._cache.layout.page_size) > cached and (peer is None or peer.is_trusted):
                yield Prefetch(request, cached, end, self, address)

    def read(self, prefetch: Prefetch, path: Sequence[TreeNode]) -> bool:
        assert isinstance(prefetch.origin, tuple)
        (host, port), request = prefetch.origin, prefetch.request
        table, _ = self._cache.lookup(prefetch.namespace, request.tokens, goal=request.goal, max_tokens=prefetch.start)
        peer = self._links.dial(host, port, is_direct=True)
        asked = self._asked[prefetch] = _Asked(prefetch, peer, next(self._numbers), request.goal, table)
        self._links.add_lease(peer, asked.number, asked)
        if peer.is_up:
            self._ask(asked)
        return True

    def give_up(self, prefetch: Prefetch) -> None:
        if not (asked := self._asked[prefetch]).end:  # once bytes move, they may as well serve a later request
            self._cancel(asked, "it has taken too long")

    def link_up(self, peer: Peer) -> None:
        for asked in peer.leases_of(_Asked):
            if peer.is_trusted:
                self._ask(asked)
            else:
                self._close(asked, Fault.UNREACHABLE, "it is not trusted; give both the same --disaggregation-secret")

    def link_down(self, peer: Peer, event: LinkDown) -> None:
        for asked in peer.leases_of(_Asked):
            self._close(asked, Fault.UNREACHABLE, event.detail)

    def receive(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Paused) or not isinstance(asked := peer.leases.get(message.lease), _Asked):
            return  # a pause stops only steps
        phase = after(asked.phase, message)
        if isinstance(message, Offer) and not asked.end:
            self._read(asked, message)
        elif isinstance(message, Confirmed | Cancel):
            asked.phase = phase
            self._close(asked, is_confirmed=isinstance(message, Confirmed))
        else:
            raise ProtocolError(f"{type(message).__name__} does not answer an Ask")

    def read_done(self, done: ReadDone) -> None:
        asked = self.reads.pop(done.id)
        asked.is_reading = False
        if asked.phase is Phase.CLOSED:
            self._release(asked, asked.prefetch.start)
        elif done.error is not None:
            self._cancel(asked, done.error, Fault.UNREACHABLE)
        else:
            self._send(asked, Pulled(asked.number, done.size_bytes))

    def _ask(self, asked: _Asked) -> None:
        prefetch, cache = asked.prefetch, self._cache
        prompt = prefetch.request.tokens.between(0, prefetch.end + 1)
        terms = prefetch.namespace.salt, prefetch.start, cache.layout.page_size, cache.radix.weights, asked.goal
        self._send(asked, Ask(asked.number, prompt, *terms))

    def _read(self, asked: _Asked, offer: Offer) -> None:
        cache, prefetch, table = self._cache, asked.prefetch, asked.table
        layout, start, end = cache.layout, prefetch.start, offer.extents[0].end if offer.extents else 0
        runs = [(_first_read(group, start, end, asked.goal, layout.page_size), end) for group in layout.groups]
        if (
            not start < end <= prefetch.end
            or end % layout.page_size
            or runs != [(e.start, e.end) for e in offer.extents]
        ):
            raise ProtocolError("an offer is not of the whole pages that were asked for")
        pages, available = layout.needed_pages(start, end, asked.goal), cache.pool.available
        if not cache.add_pages(table, pages):
            self._cancel(asked, "there is no room for it")
            return
        self._prefetcher.reserve(prefetch, prefetch.reserved_blocks - (available - cache.pool.available))
        table.lack_drafts(start, min(offer.draft_from, end) if asked.peer.shares_draft else end)
        targets = tuple(
            Extent(*run, cache.blocks(group, table.entries[group][own.start : own.stop]))
            for group, (run, own) in enumerate(zip(runs, pages, strict=True))
        )
        read = Read(asked.peer.link, next(self._numbers), offer.extents, targets, offer.dp_rank)
        self.reads[read.id], asked.end, asked.is_reading = asked, end, True
        self._outbox.effects.append(read)

    def _cancel(self, asked: _Asked, reason: str, fault: Fault | None = None) -> None:
        if asked.phase is not Phase.IDLE:
            self._send(asked, Cancel(asked.number, None, reason))
        self._close(asked, fault, reason)

    def _close(self, asked: _Asked, fault: Fault | None = None, detail: str = "", is_confirmed: bool = False) -> None:
        asked.phase, end = Phase.CLOSED, asked.end if is_confirmed else asked.prefetch.start
        self._links.remove_lease(asked.peer, asked.number)
        del self._asked[asked.prefetch]
        if not asked.is_reading:
            self._release(asked, end)
        self._prefetcher.finish(asked.prefetch, end, fault, detail)

    def _release(self, asked: _Asked, end: int) -> None:
        self._cache.release(asked.prefetch.namespace, asked.prefetch.request.tokens, asked.table, end)

    def _send(self, asked: _Asked, message: LeaseMessage) -> None:
        asked.phase = after(asked.phase, message)
        self._outbox.effects.append(Send(asked.peer.link, message))


@dataclass(eq=False)
class _Lent:
    """One lease on the holder's side."""

    link: str
    ask: Ask
    entries: list[int] = field(default_factory=list)  # those on offer
    blocks: int = 0


class Lender:
    """Lets other workers read this one's prefix cache. What only the host tier has passes through the device."""

    def __init__(self, scheduler: Scheduler, outbox: Outbox, dp_rank: int) -> None:
        self.lent_blocks = 0
        self.leases: dict[tuple[str, int], _Lent] = {}
        self._scheduler, self._cache, self._outbox, self._dp_rank = scheduler, scheduler.cache, outbox, dp_rank

    def reach(self, ask: Ask) -> int:
        """The tokens that it could offer."""
        return len(self._path(ask, on_host_too=True)) * self._cache.layout.page_size

    def receive(self, link: str, message: LeaseMessage) -> None:
        lent = self.leases.get((link, message.lease))
        if isinstance(message, Ask) and lent is None:
            self._open(_Lent(link, message))
        elif isinstance(message, Pulled) and lent is not None and lent.entries:
            self._close(lent, Confirmed(message.lease))
        elif not isinstance(message, Cancel):
            raise ProtocolError(f"{type(message).__name__} is not allowed at this point of a lease")
        elif lent is not None:
            self._close(lent)

    def link_down(self, link: str) -> None:
        for lent in [lent for lent in self.leases.values() if lent.link == link]:
            self._close(lent)

    def _open(self, lent: _Lent) -> None:
        ask, layout = lent.ask, self._cache.layout
        if (
            ask.have >= len(ask.prompt)
            or ask.have % ask.page_size
            or (ask.goal is not None and ask.goal < prefix_of(len(ask.prompt), self._scheduler.config.block_tokens))
        ):
            raise ProtocolError("Ask is for tokens outside its prompt, or for a part of a page")
        self.leases[lent.link, ask.lease] = lent
        path = self._path(ask, on_host_too=True)
        pages = layout.needed_pages(ask.have, len(path) * layout.page_size, ask.goal, ask.page_size)
        lacks = any(path[page].entries[group] == HOLE for group, own in enumerate(pages) for page in own)
        if not (lacks and self._has_share and self._load(lent, path, pages)):
            self._offer(lent)

    def _load(self, lent: _Lent, path: Sequence[TreeNode], pages: Sequence[range]) -> bool:
        """Under write-back, it takes only free blocks, or frees some for the next time: the rest has no copy."""
        host, groups = self._cache.host, self._cache.layout.groups
        blocks = sum(groups[g].width for g, own in enumerate(pages) for page in own if path[page].entries[g] == HOLE)
        return host.write_back(blocks, lambda: path) and host.load(
            path, pages, self._scheduler.headroom_blocks(), partial(self._offer, lent)
        )

    @property
    def _has_share(self) -> bool:
        return self.lent_blocks <= self._scheduler.config.fetch_share * self._cache.pool.capacity

    def _offer(self, lent: _Lent) -> None:
        ask, cache, config = lent.ask, self._cache, self._scheduler.config
        if self.leases.get((lent.link, ask.lease)) is not lent:
            return
        layout, path = cache.layout, self._path(ask, on_host_too=False)
        end = len(path) * layout.page_size
        pages = layout.needed_pages(ask.have, end, ask.goal, ask.page_size)
        entries = [[path[page].entries[group] for page in own] for group, own in enumerate(pages)]
        idle = sum(
            g.width * sum(map(cache.pool.is_evictable, own)) for g, own in zip(layout.groups, entries, strict=True)
        )
        is_short = idle and idle + self._scheduler.headroom_blocks() > cache.pool.available
        if not any(entries) or is_short or not self._has_share:
            self._close(lent, Cancel(ask.lease, None, "it has no room" if any(entries) else "it has no more of it"))
            return
        extents = tuple(
            Extent(_first_read(group, ask.have, end, ask.goal, ask.page_size), end, cache.blocks(index, entries[index]))
            for index, group in enumerate(layout.groups)
        )
        lent.entries = [entry for own in entries for entry in reversed(own)]
        lent.blocks = sum(len(extent.blocks) for extent in extents)
        self.lent_blocks += lent.blocks
        cache.pool.retain(lent.entries)
        undrafted = (page for page in reversed(pages[0]) if not (path[page].is_drafted and config.drafting.is_final))
        draft_from = (next(undrafted, -1) + 1) * layout.page_size
        self._outbox.effects.append(Send(lent.link, Offer(ask.lease, extents, (), self._dp_rank, draft_from)))

    def _path(self, ask: Ask, on_host_too: bool) -> list[TreeNode]:
        """The nodes of the longest prefix that the reader could go on from."""
        radix = self._cache.radix
        if ask.weights != radix.weights:
            return []
        if ask.goal is not None:
            self._publish_stream(ask)
        path = radix.path(Namespace(ask.cache_salt), Tokens(ask.prompt), len(ask.prompt) - 1)
        return path[: radix.layout.resumable_pages(radix.present(path, on_host_too), ask.goal, ask.have, ask.page_size)]

    def _publish_stream(self, ask: Ask) -> None:
        """Publishes the reply that is asked for, which would otherwise enter the cache only when it ends."""
        end, last = len(ask.prompt), ask.prompt[-_SUFFIX_TOKENS:]
        for r in self._scheduler.queues.running:
            if r.length >= end and r.tokens.between(end - len(last), end) == last:
                self._cache.publish(r.namespace, r.tokens, r.table, r.computed)

    def _close(self, lent: _Lent, message: Confirmed | Cancel | None = None) -> None:
        del self.leases[lent.link, lent.ask.lease]
        self.lent_blocks -= lent.blocks
        self._cache.pool.release(lent.entries)
        if message is not None:
            self._outbox.effects.append(Send(lent.link, message))


def _first_read(group: KVCacheGroup, have: int, end: int, goal: int | None, page_size: int) -> int:
    return min(end, max(have, group.first_read(end if goal is None else goal, page_size)))
