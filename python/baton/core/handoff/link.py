"""One conversation between two incarnations of two workers."""

from msgspec import Struct

from baton.core.handoff.protocol import Message, ProtocolError

BEATS_PER_TIMEOUT = 10


class Envelope(Struct, frozen=True, tag=True):
    incarnation: int  # the sender's
    sequence: int  # the messages that it sent before this one
    message: Message | None  # None is a heartbeat


class Link:
    """Delivers each message once and in order, or fails: so the machines behind it need no timers of their own."""

    def __init__(self, incarnation: int, peer_incarnation: int) -> None:
        self._incarnation = incarnation
        self._peer_incarnation = peer_incarnation
        self._sent = 0
        self._received = 0
        self._silent_beats = 0

    def seal(self, message: Message) -> Envelope:
        self._sent += 1
        return Envelope(self._incarnation, self._sent - 1, message)

    def open(self, envelope: Envelope) -> Message | None:
        if envelope.incarnation != self._peer_incarnation:
            raise ProtocolError("a message came from another incarnation of the peer")
        if envelope.sequence > self._received:
            raise ProtocolError("a message was lost")
        self._silent_beats = 0
        if envelope.message is None or envelope.sequence < self._received:
            return None
        self._received += 1
        return envelope.message

    def beat(self) -> Envelope:
        """The heartbeat to send, BEATS_PER_TIMEOUT times in each timeout.

        Silence is counted in our own beats and not in seconds, so a pause of ours is never blamed on the peer.
        """
        self._silent_beats += 1
        if self._silent_beats >= BEATS_PER_TIMEOUT:
            raise ProtocolError("the peer has gone silent")
        return self.heartbeat()

    def heartbeat(self) -> Envelope:
        return Envelope(self._incarnation, self._sent, None)
