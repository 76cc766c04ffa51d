"""The hand-off manager: carries out the core's effects, over its links and on its ranks.

It has two sides. Its `Dialer` reads from other workers, and its `Listener` lets them read. The step loop never waits
for either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from baton.core.handoff.events import Effect, HangUp, PeerEvent
from baton.core.handoff.protocol import Link, Message, ProtocolError
from baton.disaggregation.connection import Connection
from baton.disaggregation.identity import Identity
from baton.utils.auth import PeerSecrets
from baton.utils.rpc import Caller


@dataclass(frozen=True)
class ManagerContext:
    """What both sides of a manager know of their own worker."""

    identity: Identity
    ranks: Sequence[Sequence[Caller]]  # for each DP rank, one for each of the identity's layouts
    post: Callable[[PeerEvent], None]  # to the step loop
    peer_timeout_s: float
    wants_checksums: bool = False
    secrets: PeerSecrets = field(default_factory=PeerSecrets)
    allowed_peers: Sequence[str] = ()


@dataclass
class PeerLink:
    """A link that is up, with the connection that carries it."""

    connection: Connection
    link: Link

    def send(self, message: Message) -> None:
        self.connection.send(self.link.seal(message))

    def hang_up(self, reason: str) -> None:
        self.connection.fail(ProtocolError(reason))


class Side(ABC):
    """The links that a worker has dialled, or those that it has accepted."""

    peers: Mapping[str, PeerLink]

    @abstractmethod
    def apply(self, effect: Effect) -> None:
        """Carries out an effect, unless it is for the other side."""


class HandoffManager:
    """A worker's end of its links to other workers."""

    def __init__(self, *sides: Side) -> None:
        self._sides = sides

    def apply(self, effects: Sequence[Effect]) -> None:
        for effect, side in product(effects, self._sides):
            if not isinstance(effect, HangUp):
                side.apply(effect)
            elif effect.link in side.peers:
                side.peers[effect.link].hang_up(effect.reason)

    @property
    def has_links(self) -> bool:
        return any(side.peers for side in self._sides)

    def hang_up(self, reason: str) -> None:
        for side in self._sides:
            for peer in side.peers.values():
                peer.hang_up(reason)
