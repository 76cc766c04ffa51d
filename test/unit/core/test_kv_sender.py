import pytest

from baton.core.handoff.events import Cause, HangUp, LinkDown, Received
from baton.core.handoff.protocol import Cancel, Confirmed, Offer, Pulled, Want
from baton.core.messages import Abort, Prefill
from baton.core.plan import StepResult
from baton.core.tokens import packed
from unit.core.rig import DECODE, Rig, prompt, shapes

A, B = prompt(1, 13), prompt(2, 5)


def offered(rig):
    return [(offer.lease, offer.extents[0].start, offer.extents[0].end) for offer in rig.sent(Offer)]


def pull(rig, lease):
    rig.handle(Received(DECODE, Pulled(lease, 1)))


def test_what_decode_lacks_is_offered_in_full_pages_after_each_step():
    rig = Rig(chunk_tokens=9)
    rig.want(1, prompt(1, 15), have=4)
    rig.plan(), rig.plan()
    assert offered(rig) == []
    rig.process_result()
    assert offered(rig) == [(1, 4, 8)]
    rig.process_result()
    assert offered(rig) == [(1, 4, 8), (1, 8, 14)] and rig.pool.held == 4
    pull(rig, 1)
    assert rig.sent(Confirmed) == [Confirmed(1)] and rig.pool.held == 0


def test_a_wanted_prompt_goes_before_an_earlier_optimistic_prefill():
    rig = Rig(chunk_tokens=4)
    rig.handle(Prefill(10, A, room=1))
    rig.want(2, B)
    assert [new.tokens for plan in rig.run() for new in plan.new_requests] == [B, A]


@pytest.mark.parametrize(
    ("steps", "is_in_flight"), [(3, False), (1, False), (1, True)], ids=["computed", "between chunks", "in flight"]
)
def test_an_optimistic_prefill_is_preempted_and_is_requeued_once_when_wanted(steps, is_in_flight):
    rig = Rig(blocks=3, chunk_tokens=4)
    rig.handle(Prefill(10, A, room=1))
    for _ in range(steps):
        rig.step()
    if is_in_flight:
        rig.plan()
    rig.want(2, B)
    if is_in_flight:
        assert rig.plan() is None and rig.scheduler.counters.optimistic_drops == 0
    assert [shapes(plan) for plan in rig.run()] == [[(0, 4)]]
    assert (rig.scheduler.counters.optimistic_drops, rig.ended, offered(rig)) == (1, [10], [(2, 0, 4)])
    pull(rig, 2)

    rig.want(1, A)
    plans = rig.run()
    kept = min(8, 4 * (steps + is_in_flight))  # B took one of the three blocks
    assert [shapes(plan) for plan in plans] == [[(start, 4)] for start in range(kept, 12, 4)]
    assert sum(len(plan.new_requests) for plan in plans) == 1
    pull(rig, 1)
    assert (rig.scheduler.counters.optimistic_drops, rig.ended, rig.pool.held) == (1, [10], 0)


def test_an_optimistic_prefill_that_is_wanted_while_its_preemption_waits_for_a_step_keeps_its_place():
    rig = Rig(blocks=3, chunk_tokens=4)
    rig.handle(Prefill(10, A, room=1))
    rig.plan()
    rig.want(2, B)
    assert rig.plan() is None
    rig.want(1, A)
    assert [shapes(plan) for plan in rig.run()] == [[(4, 4)], [(8, 4)]]
    assert (rig.scheduler.counters.optimistic_drops, rig.ended) == (0, [10])


def test_an_optimistic_prefill_that_nobody_wants_becomes_evictable_cache_after_a_time():
    rig = Rig(optimistic_hold_s=2)
    rig.handle(Prefill(10, A, room=1))
    rig.run()
    rig.core.tick(1.9)
    assert (rig.ended, rig.pool.held, rig.core.deadline_s) == ([10], 3, 2)
    rig.core.tick(2)
    assert (rig.pool.held, rig.cached(A), rig.core.is_busy) == (0, 12, False)


def test_a_want_replaces_an_optimistic_prefill_that_was_tokenized_differently():
    rig = Rig()
    rig.handle(Prefill(10, A, room=1))
    rig.want(1, B)
    assert [new.tokens for plan in rig.run() for new in plan.new_requests] == [B] and rig.ended == [10]


def test_aborting_an_optimistic_prefill_leaves_a_wanted_prompt_running():
    rig = Rig()
    rig.handle(Prefill(10, A, room=1))
    rig.want(1, A)
    rig.handle(Abort(10))
    rig.run()
    assert (rig.ended, offered(rig)) == ([10], [(1, 0, 12)])


@pytest.mark.parametrize(("late_s", "steps"), [(29, 0), (30, 1)])
def test_a_tombstone_stops_a_late_optimistic_prefill_until_it_expires(late_s, steps):
    rig = Rig(tombstone_s=30)
    rig.handle(Received(DECODE, Cancel(7, 1, "nothing is needed")))
    rig.core.tick(late_s)
    rig.handle(Prefill(10, A, room=1))
    assert (len(rig.run()), rig.ended) == (steps, [10])


def test_a_lease_that_was_dropped_with_its_link_is_never_confirmed():
    rig = Rig()
    rig.want(1, A)
    rig.run()
    rig.handle(LinkDown(DECODE, Cause.PEER_LOST, "silent"))
    pull(rig, 1)
    assert (rig.sent(Confirmed), rig.pool.held) == ([], 0)


def test_a_draining_worker_takes_only_prompts_that_have_an_optimistic_prefill():
    rig = Rig()
    rig.handle(Prefill(10, A, room=1))
    rig.core.drain()
    rig.want(1, A)
    rig.want(2, B)
    rig.run()
    assert (offered(rig), [cancel.lease for cancel in rig.sent(Cancel)]) == ([(1, 0, 12)], [2])


@pytest.mark.parametrize(
    "message",
    [
        Want(1, 1, A, "", (0,)),
        Want(2, 2, B, "", (0, 0)),
        Want(2, 2, B, "", (4,)),
        Want(2, 2, packed(), "", (0,)),
        Pulled(1, 1),
        Pulled(2, 1),
        Offer(1, (), ()),
        Confirmed(1),
    ],
)
def test_an_illegal_move_ends_the_link_and_its_leases(message):
    rig = Rig(chunk_tokens=4)
    rig.want(1, A)
    rig.step()
    rig.handle(Received(DECODE, message))
    assert [effect.link for effect in rig.of_kind(HangUp)] == [DECODE]
    assert (rig.sent(Confirmed), rig.pool.held, rig.core.is_busy) == ([], 0, False)


def test_a_pulled_that_crosses_the_cancel_of_a_failed_request_keeps_the_link():
    """A suspended stream may be offered in full before its last step in flight fails."""
    rig = Rig()
    rig.want(1, A)
    rig.plan()
    rig.handle(StepResult([], [], non_finite=(0,)))
    pull(rig, 1)
    assert [cancel.lease for cancel in rig.sent(Cancel)] == [1]
    assert (rig.sent(Confirmed), rig.of_kind(HangUp), rig.pool.held) == ([], [], 0)
