"""What both ends of a manager work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.core.handoff.io import PeerEvent
from baton.disaggregation.identity import Identity
from baton.disaggregation.transports.base import Transport
from baton.disaggregation.transports.checksum import Checksummer


@dataclass(frozen=True)
class Context:
    identity: Identity
    transports: Sequence[Transport]  # in order of preference
    checksummer: Checksummer
    post: Callable[[PeerEvent], None]  # to the step loop, from any thread
    peer_timeout_s: float
    wants_checksums: bool = False
    secret: str = field(default="", repr=False)
