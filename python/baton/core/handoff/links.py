"""The links that a DP rank has dialled, each with the leases that are open on it."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from baton.core.handoff.events import Dial, HangUp, LinkUp, Outbox, Send
from baton.core.handoff.protocol import Cancel

MAX_IDLE_PEERS = 256

_Lease = TypeVar("_Lease")


@dataclass(eq=False)
class Peer:
    """A worker to which there is a link, or is about to be."""

    link: str
    address: tuple[str, int]
    is_up: bool = False
    is_paused: bool = False
    shares_draft: bool = False
    is_trusted: bool = True
    leases: dict[int, object] = field(default_factory=dict)
    pending_cancels: list[Cancel] = field(default_factory=list)  # for leases that ended while it was being dialled

    def leases_of(self, kind: type[_Lease]) -> list[_Lease]:
        """Those of hand-offs, or those of cached pages. A migration has one of each, over the same link."""
        return [lease for lease in self.leases.values() if isinstance(lease, kind)]


class Links:
    """Dials each address once, and hangs up on the longest idle when there are too many."""

    def __init__(self, outbox: Outbox, numbers: Iterator[int], dp_rank: int) -> None:
        self.by_name: dict[str, Peer] = {}
        self.by_address: dict[tuple[str, int], Peer] = {}
        self._idle: OrderedDict[Peer, None] = OrderedDict()  # those that are up and have no lease, oldest first
        self._outbox, self._numbers, self._dp_rank = outbox, numbers, dp_rank

    def dial(self, host: str, port: int, is_direct: bool) -> Peer:
        if (peer := self.by_address.get((host, port))) is None:
            self._hang_up_on_idle_peers()
            peer = Peer(f"{host}:{port}#{next(self._numbers)}", (host, port))
            self.by_address[peer.address] = self.by_name[peer.link] = peer
            self._outbox.effects.append(Dial(peer.link, host, port, self._dp_rank, is_direct))
        return peer

    def up(self, event: LinkUp) -> Peer | None:
        if (peer := self.by_name.get(event.link)) is not None:
            peer.is_up, peer.shares_draft, peer.is_trusted = True, event.shares_draft, event.is_trusted
            self._outbox.effects += [Send(peer.link, cancel) for cancel in peer.pending_cancels]
            peer.pending_cancels.clear()
            self._note_if_idle(peer)
        return peer

    def down(self, link: str) -> Peer | None:
        """Forgets the peer altogether: the next request that names its address dials afresh."""
        if (peer := self.by_name.pop(link, None)) is not None:
            del self.by_address[peer.address]
            self._idle.pop(peer, None)
            peer.is_up = peer.is_paused = False
        return peer

    def add_lease(self, peer: Peer, number: int, lease: object) -> None:
        peer.leases[number] = lease
        self._idle.pop(peer, None)

    def remove_lease(self, peer: Peer, number: int) -> None:
        del peer.leases[number]
        self._note_if_idle(peer)

    def _note_if_idle(self, peer: Peer) -> None:
        if peer.is_up and not peer.leases:
            self._idle[peer] = None

    def _hang_up_on_idle_peers(self) -> None:
        """Bounds the number of links, since clients choose the addresses."""
        while len(self._idle) > MAX_IDLE_PEERS:
            link = next(iter(self._idle)).link
            self._outbox.effects.append(HangUp(link, "too many links are idle"))
            self.down(link)
