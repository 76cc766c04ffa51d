"""The hand-off manager: carries out the core's effects, over its links and on its ranks.

It has two sides. A `Dialer` in each scheduler reads from other workers, and the `Listener` in the engine lets them
read. The step loop never waits for either.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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
    ranks: Sequence[Sequence[Caller]]  # for each DP rank that it serves, one for each of the identity's layouts
    post: Callable[[PeerEvent], None]  # to the step loop, or to the broker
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
    """The links that a scheduler has dialled, or those that a worker has accepted."""

    peers: Mapping[str, PeerLink]

    @abstractmethod
    def apply(self, effect: Effect) -> None:
        """Carries out an effect other than a HangUp."""


class HandoffManager:
    """One process's end of its links to other workers. It has no side if the worker has no peers."""

    def __init__(self, side: Side | None = None) -> None:
        self._side = side
        self._peers = side.peers if side else {}

    @property
    def has_links(self) -> bool:
        return bool(self._peers)

    def has_link(self, link: str) -> bool:
        return link in self._peers

    def apply(self, effect: Effect) -> None:
        assert self._side is not None, "a worker that has no peers was asked to reach one"
        if not isinstance(effect, HangUp):
            self._side.apply(effect)
        elif effect.link in self._peers:
            self._peers[effect.link].hang_up(effect.reason)

    def hang_up(self, reason: str) -> None:
        for peer in self._peers.values():
            peer.hang_up(reason)
