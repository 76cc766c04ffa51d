"""What the hand-off machines have to tell the world."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from baton.core.handoff.protocol import Cancel, Message
from baton.core.kv_cache.layout import Extent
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
    """Answered by LinkUp or LinkDown."""

    link: str
    host: str
    port: int
    dp_rank: int  # ours, which will read over it


@dataclass(frozen=True)
class Send:
    link: str
    message: Message


@dataclass(frozen=True)
class Read:
    """Always answered by ReadDone, but only once no byte of it can land any more."""

    link: str
    id: int
    sources: tuple[Extent, ...]
    targets: tuple[Extent, ...]
    dp_rank: int  # the peer's


@dataclass(frozen=True)
class HangUp:
    link: str
    reason: str


Effect = Dial | Send | Read | HangUp


@dataclass(frozen=True)
class LinkUp:
    link: str
    incoming: bool = False  # a decode worker dialled us
    shares_draft: bool = False  # the prefill worker has the same draft model as we do
    is_trusted: bool = True  # if not, its pages serve only the requests that name it


@dataclass(frozen=True)
class LinkDown:
    link: str
    cause: Cause
    detail: str


@dataclass(frozen=True)
class Received:
    link: str
    message: Message


@dataclass(frozen=True)
class ReadDone:
    id: int
    size_bytes: int
    error: str | None = None


PeerEvent = LinkUp | LinkDown | Received | ReadDone


class HandoffFailure(Struct, frozen=True):
    room: int | None
    cause: Cause
    detail: str
    fell_back: bool = False


@dataclass
class Outbox:
    effects: list[Effect] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    failures: list[HandoffFailure] = field(default_factory=list)
    quarantines_s: list[float] = field(default_factory=list)  # the lengths of those that have ended

    def take(self) -> "Outbox":
        taken = Outbox(self.effects, self.transfers, self.failures, self.quarantines_s)
        self.effects, self.transfers, self.failures, self.quarantines_s = [], [], [], []
        return taken
