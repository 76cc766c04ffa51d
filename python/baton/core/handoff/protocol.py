"""The hand-off protocol: the messages by which a decode worker gets a prompt's KV cache from a prefill worker.

A hand-off is a prefix-cache hit on another worker. Prefill computes the cache of all of a prompt but its last token, or
with a diffusion model its last block. Decode reads what it lacks, and runs the rest itself.

    decode (KVReceiver)                          prefill (KVSender)
    reserves blocks for the prompt
    Want ──────────────────────────────────────► computes the prompt, unless it has begun optimistically
    reads the pages  ◄────────────────── Offer   one for each finished chunk; these bytes no longer change
    Pulled ────────────────────────────────────►
    uses the pages   ◄────────────── Confirmed   the lease held throughout, and is now released

A *lease* is one attempt, from its Want to its Confirmed or to either side's Cancel. Prefill keeps the offered blocks
for as long as the lease holds. Three rules make it safe:

- The receiver pulls, so nobody ever writes into another worker's memory.
- Decode uses nothing before Confirmed. A lease that prefill has dropped is never confirmed, so bytes that were read
  from blocks it has since reused are never used.
- A read pins its target blocks until the transport says that no byte can land any more.

A live stream migrates by the same hand-off. Its worker suspends it, and holds its cache like that of a computed prompt.

It cannot deadlock, because decode sends Want only once it has reserved the whole prompt. Any failure is a cache miss:
decode computes the prompt itself. Neither end has a timer for a lease. `Link` delivers each message once and in order,
or fails as a whole, and then both ends drop all its leases. `_TRANSITIONS` is the whole state machine.
"""

from enum import Enum, auto
from typing import Annotated

from msgspec import Meta, Struct

from baton.core.kv_cache.layout import Extent
from baton.core.messages import Hit, Holders, Weights
from baton.core.tokens import TokenIds

VERSION = 9

Count = Annotated[int, Meta(ge=0, lt=2**63 - 1)]  # checked when a message is decoded
Age = Annotated[float, Meta(ge=0, le=1e9)]


class ProtocolError(Exception):
    """A peer broke the rules. Nothing more that comes over its link is trusted."""


class Want(Struct, frozen=True, tag=True):
    """Decode has reserved the whole prompt. This alone starts a prefill."""

    lease: int  # numbers the attempt: a decode worker never uses one twice, whereas rooms may repeat
    room: int
    prompt: TokenIds
    cache_salt: str
    have: tuple[int, ...]  # for each group, the token from which it lacks the cache
    dp_rank: Count | None = None  # of prefill, if the client has named one
    priority: int = 0
    weights: Weights = Weights()  # decode's
    holders: Holders = ()
    is_migration: bool = False  # it wants a suspended stream's cache, or else nothing
    tail: Count = 0  # the tokens that it has cut from the prompt's end, to compute them itself


class Ask(Struct, frozen=True, tag=True):
    """Any worker wants as much of a prompt's cache as another has already. `sources/peers.py` has both ends."""

    lease: int
    prompt: TokenIds
    cache_salt: str
    have: Count  # the token from which it lacks the cache
    page_size: Annotated[int, Meta(gt=0, le=1 << 20)]  # the reader's, which can use only whole pages
    weights: Weights
    goal: Count | None = None  # where a running stream has come to, if its pages are copied ahead of its migration


class Offer(Struct, frozen=True, tag=True):
    """Prefill has more to read. These bytes do not change while the lease holds."""

    lease: int
    extents: tuple[Extent, ...]  # for each group; each begins where the last offer ended
    hits: tuple[Hit, ...]  # of prefill's own look-up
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
    """Either side gives up. It may come before any Want, to call off an optimistic prefill."""

    lease: int
    room: int | None  # None if the lease began with Ask
    reason: str
    is_mismatch: bool = False  # the two have different weights


class Paused(Struct, frozen=True, tag=True):
    """Prefill has stopped computing, or goes on. Meanwhile decode reserves no blocks for it."""

    is_paused: bool


LeaseMessage = Want | Ask | Offer | Pulled | Confirmed | Cancel
Message = LeaseMessage | Paused


class Phase(Enum):
    """The state of a lease, which is the same at both ends."""

    IDLE = auto()
    OPEN = auto()
    PULLED = auto()
    CLOSED = auto()


_TRANSITIONS: dict[tuple[Phase, type[LeaseMessage]], Phase] = {
    (Phase.IDLE, Want): Phase.OPEN,
    (Phase.IDLE, Ask): Phase.OPEN,
    (Phase.OPEN, Offer): Phase.OPEN,
    (Phase.OPEN, Pulled): Phase.PULLED,
    (Phase.PULLED, Confirmed): Phase.CLOSED,
    (Phase.IDLE, Cancel): Phase.CLOSED,
    (Phase.OPEN, Cancel): Phase.CLOSED,
    (Phase.PULLED, Cancel): Phase.CLOSED,
}


def after(phase: Phase, message: LeaseMessage) -> Phase:
    """The phase of a lease once either end has sent or received the message."""
    if (following := _TRANSITIONS.get((phase, type(message)))) is None:
        raise ProtocolError(f"{type(message).__name__} is not allowed while a lease is {phase.name.lower()}")
    return following


HEARTBEATS_PER_TIMEOUT = 10


class Envelope(Struct, frozen=True, tag=True):
    """A message or a heartbeat as it travels over a link."""

    incarnation: int  # the sender's
    sequence: int  # the messages that it sent before this one
    message: Message | None  # None is a heartbeat


class Link:
    """One conversation between two incarnations of two workers.

    It delivers each message once and in order, or fails.
    """

    def __init__(self, incarnation: int, peer_incarnation: int) -> None:
        self._incarnation = incarnation
        self._peer_incarnation = peer_incarnation
        self._sent = 0
        self._received = 0
        self._missed_heartbeats = 0

    def seal(self, message: Message) -> Envelope:
        self._sent += 1
        return Envelope(self._incarnation, self._sent - 1, message)

    def open(self, envelope: Envelope) -> Message | None:
        if envelope.incarnation != self._peer_incarnation:
            raise ProtocolError("a message came from another incarnation of the peer")
        if envelope.sequence > self._received:
            raise ProtocolError("a message was lost")
        self._missed_heartbeats = 0
        if envelope.message is None or envelope.sequence < self._received:
            return None
        self._received += 1
        return envelope.message

    def tick(self) -> Envelope:
        """Returns the heartbeat to send. Call it HEARTBEATS_PER_TIMEOUT times in each timeout.

        Silence is counted in our own heartbeats and not in seconds, so a pause of ours is never blamed on the peer.
        """
        self._missed_heartbeats += 1
        if self._missed_heartbeats >= HEARTBEATS_PER_TIMEOUT:
            raise ProtocolError("the peer has gone silent")
        return self.heartbeat()

    def heartbeat(self) -> Envelope:
        return Envelope(self._incarnation, self._sent, None)
