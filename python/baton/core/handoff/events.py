"""The effects that the two ends of a hand-off ask for, and the events by which the manager answers.

The core does no I/O; `disaggregation/` carries these out. A link's name is never reused.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from baton.core.handoff.protocol import Cancel, Message
from baton.core.kv_cache.layout import Extent
from baton.core.kv_cache.tier_calls import SourceReport, TierCall
from baton.core.messages import Transfer


class Cause(StrEnum):
    """Why a hand-off failed."""

    UNREACHABLE = "unreachable"
    MISMATCH = "mismatch"
    PEER_LOST = "peer_lost"
    REFUSED = "refused"
    READ_FAILED = "read_failed"


def cause_of(cancel: Cancel) -> Cause:
    return Cause.MISMATCH if cancel.is_mismatch else Cause.REFUSED


@dataclass(frozen=True)
class Dial:
    """Asks for a link to another worker. It is answered by LinkUp or LinkDown."""

    link: str
    host: str
    port: int
    dp_rank: int  # ours, which will read over it
    is_direct: bool = False  # the port is the peer's manager's, and not that of a prefill worker's bootstrap server


class Send(Struct, frozen=True, tag=True):
    """Asks that a message be sent over a link."""

    link: str
    message: Message


@dataclass(frozen=True)
class Read:
    """Asks that KV pages be read from a peer. It is always answered by ReadDone, once no byte can land any more."""

    link: str
    id: int
    sources: tuple[Extent, ...]
    targets: tuple[Extent, ...]
    dp_rank: int  # the peer's


class HangUp(Struct, frozen=True, tag=True):
    """Asks that a link be closed."""

    link: str
    reason: str


Effect = Dial | Send | Read | HangUp


class LinkUp(Struct, frozen=True, tag=True):
    """A link is ready."""

    link: str
    incoming: bool = False  # the peer dialled us
    shares_draft: bool = False  # the peer has the same draft model as we do
    is_trusted: bool = True  # if not, its pages serve only the requests that name it


class LinkDown(Struct, frozen=True, tag=True):
    """A link has failed, or could not be made."""

    link: str
    cause: Cause
    detail: str


class Received(Struct, frozen=True, tag=True):
    """A message has come over a link."""

    link: str
    message: Message


@dataclass(frozen=True)
class ReadDone:
    """A read has ended, with or without an error."""

    id: int
    size_bytes: int
    error: str | None = None


PeerEvent = LinkUp | LinkDown | Received | ReadDone


class HandoffFailure(Struct, frozen=True):
    """One failed hand-off, for the log and the metrics."""

    room: int | None
    cause: Cause
    detail: str
    fell_back: bool = False


@dataclass
class Outbox:
    """The effects and reports that have come up since the step loop last took them."""

    effects: list[Effect] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    failures: list[HandoffFailure] = field(default_factory=list)
    quarantines_s: list[float] = field(default_factory=list)  # the lengths of those that have ended
    tier_calls: list[TierCall] = field(default_factory=list)
    prefetches: list[SourceReport] = field(default_factory=list)

    def take(self) -> "Outbox":
        taken = Outbox(self.effects, self.transfers, self.failures, self.quarantines_s)
        self.effects, self.transfers, self.failures, self.quarantines_s = [], [], [], []
        return taken
