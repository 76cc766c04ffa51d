"""What both ends of a manager work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from baton.core.handoff.io import PeerEvent
from baton.core.handoff.link import Link
from baton.core.handoff.protocol import Message
from baton.disaggregation.connection import Connection, Frame
from baton.disaggregation.identity import Identity
from baton.rpc import Caller
from baton.trust import PeerSecrets


@dataclass(frozen=True)
class Context:
    identity: Identity
    movers: Sequence[Sequence[Caller]]  # for each DP rank, one for each of the identity's layouts
    post: Callable[[PeerEvent], None]  # to the step loop
    peer_timeout_s: float
    wants_checksums: bool = False
    secrets: PeerSecrets = field(default_factory=PeerSecrets)
    allowed_peers: Sequence[str] = ()
    connections: set[Connection] = field(default_factory=set)  # of the links that are up

    async def converse(
        self,
        connection: Connection,
        link: Link,
        on_message: Callable[[Message], None],
        on_other: Callable[[Frame], None],
    ) -> NoReturn:
        self.connections.add(connection)
        try:
            await connection.converse(link, self.peer_timeout_s, on_message, on_other)
        finally:
            self.connections.remove(connection)
