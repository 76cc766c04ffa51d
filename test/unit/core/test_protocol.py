from itertools import product

import pytest

from baton.core.handoff.protocol import (
    HEARTBEATS_PER_TIMEOUT,
    Cancel,
    Confirmed,
    Link,
    Offer,
    Phase,
    ProtocolError,
    Pulled,
    Want,
    after,
)
from baton.core.tokens import packed

WANT, OFFER, PULLED, CONFIRMED = Want(1, 1, packed([1, 2]), "", (0,)), Offer(1, (), ()), Pulled(1, 0), Confirmed(1)
CANCEL = Cancel(1, 1, "")
LEGAL = {
    Phase.IDLE: [WANT, CANCEL],
    Phase.OPEN: [OFFER, PULLED, CANCEL],
    Phase.PULLED: [CONFIRMED, CANCEL],
    Phase.CLOSED: [],
}


def test_illegal_moves_raise():
    for phase, message in product(Phase, [WANT, OFFER, PULLED, CONFIRMED, CANCEL]):
        if message in LEGAL[phase]:
            assert after(phase, message) is not Phase.IDLE
        else:
            with pytest.raises(ProtocolError, match="not allowed"):
                after(phase, message)


def test_a_link_delivers_a_repeated_message_once():
    envelope, receiver = Link(1, 2).seal(WANT), Link(2, 1)
    assert [receiver.open(envelope), receiver.open(envelope)] == [WANT, None]


def test_a_heartbeat_gives_away_a_lost_message():
    sender = Link(1, 2)
    sender.seal(WANT)
    with pytest.raises(ProtocolError, match="lost"):
        Link(2, 1).open(sender.tick())


def test_a_link_refuses_another_incarnation():
    with pytest.raises(ProtocolError, match="incarnation"):
        Link(2, 1).open(Link(3, 2).seal(WANT))


def test_silence_is_counted_from_the_last_envelope():
    link = Link(2, 1)
    for _ in range(2):
        link.open(Link(1, 2).heartbeat())
        for _ in range(HEARTBEATS_PER_TIMEOUT - 1):
            link.tick()
    with pytest.raises(ProtocolError, match="silent"):
        link.tick()
