"""What the two ends of a hand-off say to each other, and in which order they may."""

from enum import Enum, auto
from typing import Annotated

from msgspec import Meta, Struct

from baton.core.layout import Extent
from baton.core.messages import Weights

VERSION = 4

Count = Annotated[int, Meta(ge=0, lt=2**63 - 1)]  # checked when a message is decoded
Age = Annotated[float, Meta(ge=0, le=1e9)]


class ProtocolError(Exception):
    """A peer broke the rules. Nothing more that comes over its link is trusted."""


class Want(Struct, frozen=True, tag=True):
    """Decode has reserved the whole prompt. This alone starts a prefill."""

    lease: int  # numbers the attempt: a decode worker never uses one twice, whereas rooms may repeat
    room: int
    prompt: list[int]
    cache_salt: str
    have: tuple[int, ...]  # for each group, the token from which it lacks the cache
    dp_rank: Count | None = None  # of prefill, if the client has named one
    priority: int = 0
    weights: Weights = Weights()  # decode's


class Offer(Struct, frozen=True, tag=True):
    """Prefill has more to read. These bytes do not change while the lease holds."""

    lease: int
    extents: tuple[Extent, ...]  # for each group; each begins where the last offer ended
    cached_tokens: Count
    dp_rank: Count = 0  # whose blocks these are
    draft_from: Count = 0  # the draft's cache in them is valid from this position
    ages_s: tuple[Age, Age, Age] = (0.0, 0.0, 0.0)  # since the prompt arrived, got its blocks, and was computed


class Pulled(Struct, frozen=True, tag=True):
    """Decode has read everything."""

    lease: int
    size_bytes: Count


class Confirmed(Struct, frozen=True, tag=True):
    """The lease held throughout, so what decode read is right. It is now released."""

    lease: int


class Cancel(Struct, frozen=True, tag=True):
    """Either side gives up. It may come before any Want, to call off a head start."""

    lease: int
    room: int
    reason: str
    is_mismatch: bool = False  # the two have different weights


Message = Want | Offer | Pulled | Confirmed | Cancel


class Phase(Enum):
    IDLE = auto()
    OPEN = auto()
    PULLED = auto()
    CLOSED = auto()


_TRANSITIONS: dict[tuple[Phase, type[Message]], Phase] = {
    (Phase.IDLE, Want): Phase.OPEN,
    (Phase.OPEN, Offer): Phase.OPEN,
    (Phase.OPEN, Pulled): Phase.PULLED,
    (Phase.PULLED, Confirmed): Phase.CLOSED,
    (Phase.IDLE, Cancel): Phase.CLOSED,
    (Phase.OPEN, Cancel): Phase.CLOSED,
    (Phase.PULLED, Cancel): Phase.CLOSED,
}


def after(phase: Phase, message: Message) -> Phase:
    """The phase of a lease once either end has sent or received the message."""
    if (following := _TRANSITIONS.get((phase, type(message)))) is None:
        raise ProtocolError(f"{type(message).__name__} is not allowed while a lease is {phase.name.lower()}")
    return following
