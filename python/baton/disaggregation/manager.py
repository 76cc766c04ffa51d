"""The hand-off manager: carries out the core's effects, over its links and on its ranks.

The step loop never waits for it.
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
    """What both kinds of manager know of their own worker."""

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


class HandoffManager(ABC):
    """A worker's end of its hand-offs: a `PrefillManager` or a `DecodeManager`."""

    port: int | None = None  # only a prefill worker listens; a decode worker dials
    _peers: Mapping[str, PeerLink]

    def apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            if not isinstance(effect, HangUp):
                self._apply(effect)
            elif effect.link in self._peers:
                self._peers[effect.link].hang_up(effect.reason)

    @property
    def has_links(self) -> bool:
        return bool(self._peers)

    def hang_up(self, reason: str) -> None:
        for peer in self._peers.values():
            peer.hang_up(reason)

    @abstractmethod
    def _apply(self, effect: Effect) -> None: ...
