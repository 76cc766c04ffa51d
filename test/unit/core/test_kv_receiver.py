import pytest

from baton.core.handoff.events import Cause, Dial, HangUp, LinkDown, LinkUp, ReadDone, Received, Send
from baton.core.handoff.links import MAX_IDLE_PEERS
from baton.core.handoff.protocol import Cancel, Confirmed, Offer, Pulled, Want
from baton.core.kv_cache.layout import Extent
from baton.core.messages import Abort, FinishReason, Prefill
from unit.core.rig import DECODE, Rig, prompt, shapes, source

A, B = prompt(1, 13), prompt(2, 13)


def start(rig, tokens=A, **options):
    """Returns the link and the Want."""
    rig.submit(1, tokens, source=source(1), **options)
    return rig.connect(), rig.sent(Want)[-1]


def lose(rig, link):
    rig.handle(LinkDown(link, Cause.PEER_LOST, "silent"))


def test_decode_runs_one_token_of_the_prompt_and_only_after_the_confirmation():
    rig = Rig()
    link, want = start(rig)
    rig.handle(ReadDone(rig.offer(link, want).id, 1))
    assert (rig.sent(Pulled), rig.plan(), rig.cached(A)) == ([Pulled(want.lease, 1)], None, 0)
    rig.handle(Received(link, Confirmed(want.lease)))
    assert rig.cached(A) == 12 and [shapes(plan) for plan in rig.run()] == [[(12, 1)]]


def test_an_address_is_dialled_once_and_a_silent_one_delays_no_other():
    rig = Rig(fetch_share=1)
    for id in range(20):
        rig.submit(id, prompt(id, 5), source=source(id, port=1 + id % 2))
    rig.connect()
    assert [dial.port for dial in rig.of_kind(Dial)] == [1, 2]
    assert ([want.room for want in rig.sent(Want)], rig.pool.held) == (list(range(1, 20, 2)), 20)


def test_a_lost_peer_is_dialled_afresh():
    rig = Rig()
    link, _ = start(rig)
    lose(rig, link)
    rig.submit(2, B, source=source(2))
    assert rig.connect() != link and rig.sent(Want)[-1].room == 2


def test_a_cached_prompt_calls_off_its_optimistic_prefill():
    rig = Rig()
    rig.submit(0, A)
    rig.run()
    rig.submit(1, A, source=source(7))
    rig.connect()
    rig.run()
    assert (rig.sent(Want), [cancel.room for cancel in rig.sent(Cancel)], rig.ended) == ([], [7], [0, 1])


@pytest.mark.parametrize(("share", "wants"), [(0.01, 1), (0.5, 2), (1, 4)])
def test_the_fetch_share_caps_what_is_reserved_ahead_but_lets_one_through(share, wants):
    rig = Rig(blocks=16, fetch_share=share)
    for id in range(5):
        rig.submit(id, prompt(id, 16), source=source(id))
    rig.connect()
    assert (len(rig.sent(Want)), rig.pool.held) == (wants, 4 * wants)


def test_a_steady_flow_of_hand_offs_does_not_starve_a_request_that_waits_for_a_row():
    rig = Rig(max_running=1)
    link, want = start(rig, new_tokens=2)
    rig.serve(link, want)
    rig.submit(0, B)
    served = 1
    for id in range(2, 10):
        rig.submit(id, prompt(id + 1, 5), new_tokens=2, source=source(id))
        rig.step()
        for want in rig.sent(Want)[served:]:
            rig.serve(link, want)
            served += 1
    assert rig.ended[:3] == [1, 0, 2]


def test_an_abandoned_read_keeps_its_blocks_and_the_fallback_takes_fresh_ones():
    rig = Rig()
    link, want = start(rig)
    read = rig.offer(link, want)
    lose(rig, link)
    (plan,) = rig.run()
    assert shapes(plan) == [(0, 13)] and not set(plan.pins) & set(read.targets[0].blocks)
    assert (rig.core.load().quarantined_tokens, rig.pool.held) == (12, 3)
    rig.handle(ReadDone(read.id, 1))
    assert (rig.core.load().quarantined_tokens, rig.pool.held, rig.sent(Pulled)) == (0, 0, [])


def test_fallbacks_share_a_small_chunk_only_while_a_request_decodes():
    rig = Rig(fallback_chunk_tokens=3)
    rig.submit(0, prompt(0, 2), new_tokens=3)
    rig.step()
    rig.submit(1, A, source=source(1))
    rig.submit(2, B, source=source(2))
    lose(rig, rig.of_kind(Dial)[0].link)
    assert [shapes(plan) for plan in rig.run()] == [[(2, 1), (0, 3)], [(3, 1), (3, 3)], [(6, 7), (0, 13)]]


@pytest.mark.parametrize(("bound", "kept"), [(0, 0), (13, 1), (14, 2), (100, 3)])
def test_failed_hand_offs_beyond_the_bound_end_in_errors(bound, kept):
    rig = Rig(max_fallback_tokens=bound)
    for id in range(3):
        rig.submit(id, prompt(id, 13), n=2, source=source(id))
    lose(rig, rig.connect())
    rig.run()
    errors = [output.id for output in rig.outputs if output.finish.reason is FinishReason.ERROR]
    assert errors == sorted(2 * list(range(kept, 3))) and len(rig.ended) == 6
    assert [failure.fell_back for failure in rig.failures] == [id < kept for id in range(3)]


def test_an_abort_while_dialling_is_passed_on_once_the_peer_answers():
    rig = Rig()
    rig.submit(1, A, source=source(7))
    rig.handle(Abort(1))
    assert (rig.ended, rig.sent(Cancel)) == ([1], [])
    rig.connect()
    assert ([cancel.room for cancel in rig.sent(Cancel)], rig.sent(Want)) == ([7], [])


def test_a_hand_off_holds_only_the_window_that_it_fetched_and_not_the_one_that_it_had():
    rig = Rig(windows=(None, 4))
    rig.submit(0, prompt(1, 5))
    rig.run()
    link, want = start(rig, prompt(1, 21))
    rig.serve(link, want)
    assert want.have == (4, 17) and rig.plan().new_requests[0].omitted_pages == (0, 4)


@pytest.mark.parametrize("windows", [(None, 1), (1, None)])
def test_a_group_that_needs_no_entry_keeps_its_table_as_long_as_the_others(windows):
    rig = Rig(windows=windows)
    link, want = start(rig, new_tokens=0)
    rig.serve(link, want)
    assert (rig.ended, rig.pool.held) == ([1], 0)


@pytest.mark.parametrize(
    "make",
    [
        Confirmed,
        lambda lease: Pulled(lease, 1),
        lambda lease: Offer(lease, (), ()),
        lambda lease: Offer(lease, (Extent(4, 8, (2,)),), ()),
        lambda lease: Offer(lease, (Extent(0, 13, (2, 3, 4, 5)),), ()),
    ],
)
def test_an_illegal_move_ends_the_link_and_the_request_falls_back(make):
    rig = Rig()
    link, want = start(rig)
    rig.handle(Received(link, make(want.lease)))
    assert [effect.link for effect in rig.of_kind(HangUp)] == [link]
    assert [shapes(plan) for plan in rig.run()] == [[(0, 13)]]


def test_crossed_arrivals_do_not_deadlock_pools_that_fit_one_request():
    prefill, decode = Rig(blocks=4), Rig(blocks=4)
    prefill.handle(Prefill(10, B, room=2), Prefill(11, A, room=1))
    prefill.run()
    decode.submit(1, A, source=source(1))
    decode.submit(2, B, source=source(2))
    link = decode.effects.pop().link
    decode.handle(LinkUp(link))
    while decode.run() or decode.effects or prefill.run() or prefill.effects:
        while decode.effects:
            effect = decode.effects.pop(0)
            if isinstance(effect, Send):
                prefill.handle(Received(DECODE, effect.message))
            else:
                decode.handle(ReadDone(effect.id, 1))
        while prefill.effects:
            decode.handle(Received(link, prefill.effects.pop(0).message))
    assert (decode.ended, prefill.ended, decode.failures) == ([1, 2], [10, 11], [])
    assert (decode.scheduler.counters.prefill_tokens, prefill.scheduler.counters.optimistic_drops) == (2, 1)


def test_idle_links_are_bounded_and_busy_ones_are_kept():
    rig, links = Rig(), []
    for id in range(MAX_IDLE_PEERS + 5):
        rig.submit(id, A, source=source(id, port=id))
        links.append(rig.connect())
        if id:
            rig.handle(Abort(id))
    assert [hang_up.link for hang_up in rig.of_kind(HangUp)] == links[1:4]


@pytest.mark.parametrize(("wanted_tokens", "gives_way"), [(40, True), (20, False)])
def test_a_hand_off_gives_its_blocks_to_a_prompt_that_its_peer_may_be_waiting_for(wanted_tokens, gives_way):
    """Two workers that have swapped roles each wait for the other."""
    rig = Rig(blocks=16, max_fallback_tokens=0)
    rig.submit(1, prompt(1, 40), source=source(1))
    rig.connect()
    rig.want(2, prompt(2, wanted_tokens))
    rig.run()
    assert bool(rig.sent(Cancel)) == gives_way and not rig.failures
    rig.handle(Received(DECODE, Cancel(2, 2, "it has been read")))
    rig.run()
    assert rig.sent(Offer) and rig.ended == [1] * gives_way
