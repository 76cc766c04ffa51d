"""Priorities, on both sides of a hand-off."""

from baton.core.handoff.events import Received
from baton.core.handoff.protocol import Offer, Want
from baton.core.messages import Prefill
from unit.core.rig import DECODE, Rig, prompt, source


def test_the_queue_is_served_by_priority_and_then_by_arrival():
    rig = Rig(max_running=1)
    for id, priority in enumerate([0, -1, 2, 0, 2]):
        rig.submit(id, prompt(id, 5), priority=priority)
    rig.run()
    assert rig.ended == [2, 4, 0, 3, 1]


def test_an_urgent_prompt_overtakes_a_long_one_between_chunks():
    rig = Rig(chunk_tokens=4)
    rig.submit(0, prompt(0, 60))
    rig.step()
    rig.submit(1, prompt(1, 8), priority=1)
    rig.step(), rig.step()
    assert rig.ended == [1]


def test_the_lowest_priority_is_retracted_first():
    rig = Rig(blocks=5)
    rig.submit(0, prompt(0, 7), 8)
    rig.step()
    rig.submit(1, prompt(1, 7), 8, priority=1)
    rig.run()
    assert [(output.id, output.finish.retractions) for output in rig.outputs if output.finish] == [(1, 0), (0, 1)]


def test_decode_asks_for_the_urgent_prompt_first_and_says_so():
    rig = Rig(blocks=4)
    rig.submit(0, prompt(0, 12), source=source(0))
    rig.submit(1, prompt(1, 12), source=source(1), priority=3)
    rig.connect()
    assert [(want.room, want.priority) for want in rig.sent(Want)] == [(1, 3)]


def test_prefill_goes_by_the_priority_in_the_want():
    rig = Rig(chunk_tokens=4)
    rig.handle(Prefill(0, prompt(2, 5), 2))
    for room, priority in enumerate([0, 1, 2]):
        rig.handle(Received(DECODE, Want(room, room, prompt(room, 5), "", (0,), priority=priority)))
    rig.run()
    assert [offer.lease for offer in rig.sent(Offer)] == [2, 1, 0]
