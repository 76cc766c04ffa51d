"""No request, and no peer, takes what the others need."""

import pytest

from baton.core.handoff.events import Cause, Dial, LinkDown, LinkUp, Received
from baton.core.handoff.protocol import Cancel, Paused, Want
from baton.core.messages import Abort, FinishReason, SamplingParams, Submit
from baton.core.plan import StepResult
from unit.core.rig import DECODE, SAMPLED, Rig, prompt, shapes, source


def reasons(rig):
    return {(output.id, output.sample): output.finish.reason for output in rig.outputs if output.finish}


def test_a_short_request_passes_one_that_waits_for_room():
    rig = Rig(blocks=12)
    rig.submit(0, prompt(0, 12), 8)
    rig.step()
    for id, length in ((1, 40), (2, 40), (3, 3)):
        rig.submit(id, prompt(id, length))
    rig.run()
    assert rig.ended == [3, 0, 1, 2]


@pytest.mark.parametrize("n", [1, 4])
def test_a_steady_flow_of_short_requests_does_not_starve_a_long_one(n):
    rig = Rig(blocks=48)
    rig.submit(0, prompt(0, 12), 8)
    rig.step()
    rig.submit(1, prompt(1, 188))
    for id in range(2, 40):
        rig.submit(id, prompt(id, 3), 5, n=n)
        rig.step()
    assert rig.ended[0] == 2 and 1 in rig.ended


def test_a_request_of_a_lower_priority_passes_none():
    rig = Rig(blocks=12)
    rig.submit(0, prompt(0, 12), 8)
    rig.step()
    rig.submit(1, prompt(1, 46))
    rig.submit(2, prompt(2, 3), priority=-1)
    rig.run()
    assert rig.ended == [0, 1, 2]


def test_a_blocked_prompt_starts_once_another_has_computed_its_prefix():
    rig = Rig(blocks=14, chunk_tokens=64)
    rig.submit(0, prompt(0, 40), 8)
    rig.submit(1, prompt(0, 41))
    rig.run()
    assert rig.ended == [1, 0]


@pytest.mark.parametrize("short_of", [{"max_running": 2}, {"blocks": 8}])
@pytest.mark.parametrize(("threshold", "first"), [(0, 9), (104, 9), (105, 0)])
def test_an_urgent_request_preempts_the_youngest_of_the_lowest_priority(short_of, threshold, first):
    rig = Rig(preempts_above=threshold, **short_of)
    for id in range(2):
        rig.submit(id, prompt(id, 9), 7, priority=-5)
    rig.step()
    rig.submit(9, prompt(9, 12), priority=100)
    rig.run()
    retractions = {output.id: output.finish.retractions for output in rig.outputs if output.finish}
    assert (rig.ended[0], retractions) == (first, {0: 0, 1: first == 9, 9: 0})


@pytest.mark.parametrize("rows", [2, 3])
def test_nothing_is_preempted_in_vain(rows):
    rig = Rig(blocks=10, max_running=rows)
    rig.submit(0, prompt(0, 20), 4, priority=5)
    rig.submit(1, prompt(1, 4), 4)
    rig.step()
    rig.submit(2, prompt(2, 36), priority=5)
    rig.run()
    assert rig.scheduler.counters.retractions == 0


def test_an_urgent_hand_off_is_fetched_and_given_a_row_ahead_of_those_that_wait_for_a_row():
    rig = Rig(blocks=32, max_running=1, fetch_share=0.1)
    rig.submit(0, prompt(0, 3), 30)
    rig.submit(1, prompt(1, 12), source=source(1))
    link = rig.connect()
    rig.serve(link, rig.sent(Want)[0])
    rig.submit(2, prompt(2, 12), source=source(2), priority=1)
    rig.step()
    rig.serve(link, rig.sent(Want)[1])
    rig.run()
    assert (rig.ended[0], rig.scheduler.counters.retractions) == (2, 1)


@pytest.mark.parametrize(("is_decode_worker", "longest"), [(True, 4), (False, 31)])
def test_a_decode_worker_computes_what_it_has_retracted_in_small_chunks(is_decode_worker, longest):
    rig = Rig(fallback_chunk_tokens=4, reuse_prefixes=False, is_decode_worker=is_decode_worker)
    rig.submit(0, prompt(0, 1), 60)
    rig.submit(1, prompt(1, 30), 5)
    rig.step()
    assert rig.scheduler.preempt(rig.scheduler.queues.running[1])
    assert max(length for plan in rig.run() for _, length in shapes(plan)) == longest


def test_a_slow_peer_does_not_hold_the_budget_of_all():
    rig = Rig(blocks=32)
    for id in range(5):
        rig.submit(id, prompt(id, 16), source=source(id))
    rig.connect()
    for id in range(5, 9):
        rig.submit(id, prompt(id, 16), source=source(id, port=2))
    rig.connect()
    assert [want.room for want in rig.sent(Want)] == [0, 1, 2, 3, 5, 6]


def test_a_paused_peer_holds_no_blocks_and_is_asked_again_when_it_goes_on():
    rig = Rig()
    rig.submit(0, prompt(0, 40), source=source(0))
    link = rig.connect()
    rig.handle(Received(link, Paused(True)))
    rig.submit(1, prompt(1, 40), source=source(1))
    assert rig.plan() is None and (rig.pool.held, len(rig.sent(Cancel))) == (0, 1)
    rig.handle(Received(link, Paused(False)))
    rig.plan()
    for want in rig.sent(Want)[1:]:
        rig.serve(link, want)
    rig.run()
    assert (rig.ended, rig.failures) == ([0, 1], [])


def test_a_worker_that_shuts_down_waits_for_no_paused_peer():
    rig = Rig()
    rig.submit(0, prompt(0, 9), source=source(0))
    rig.handle(Received(rig.connect(), Paused(True)))
    rig.core.drain()
    rig.run()
    assert reasons(rig) == {(0, 0): FinishReason.LENGTH}


def test_a_prefill_worker_tells_old_and_new_peers_of_its_pause():
    rig = Rig()
    rig.core.pause(True)
    rig.handle(LinkUp("later", incoming=True))
    rig.core.pause(False)
    rig.handle()
    told = [(send.link, send.message.is_paused) for send in rig.effects]
    assert told == [(DECODE, True), ("later", True), (DECODE, False), ("later", False)]


def test_by_default_every_failed_hand_off_waits_its_turn():
    rig = Rig()
    for id in range(3000):
        rig.submit(id, prompt(1, 99), source=source(id))
    rig.handle(LinkDown(rig.connect(), Cause.PEER_LOST, "gone"))
    while rig.core.deadline_s is not None:
        rig.core.tick(0.0)
    rig.handle()
    assert (rig.ended, len(rig.scheduler.queues.queued)) == ([], 3000)


@pytest.mark.parametrize(("is_trusted", "for_all"), [(True, 8), (False, 0)])
def test_the_pages_of_an_untrusted_peer_serve_only_requests_that_name_it(is_trusted, for_all):
    rig = Rig()
    rig.submit(0, prompt(0, 9), 9, n=2, source=source(0))
    link = rig.of_kind(Dial)[-1].link
    rig.handle(LinkUp(link, is_trusted=is_trusted))
    rig.plan()
    rig.serve(link, rig.sent(Want)[0])
    rig.run()
    assert rig.cached(prompt(0, 9)) == for_all
    for port in (1, 2):
        rig.submit(port, prompt(0, 12), source=source(port, port))
    rig.connect()
    assert [want.have for want in rig.sent(Want)[1:]] == [(8,), (for_all,)]


def test_samples_hold_one_prompt_and_join_a_few_at_a_time():
    rig, tokens = Rig(setup_tokens=12), prompt(0, 21)
    rig.submit(0, tokens, 3, n=8)
    assert all(sample.tokens.prompt is tokens for sample in rig.core._samples[0].values())
    new_requests = [[len(new.tokens) for new in plan.new_requests] for plan in rig.run() if plan.new_requests]
    assert new_requests == [[21], [0, 0], [0, 0], [0, 0], [0]]
    assert rig.scheduler.counters.prefill_tokens == 21 + 7


def test_the_samples_behind_an_aborted_one_still_share_the_prompt():
    rig = Rig(setup_tokens=1, max_running=1)
    rig.submit(0, prompt(0, 7), 2, n=3)
    rig.step()
    rig.handle(Abort(0, 1))
    assert [shapes(plan) for plan in rig.run()] == [[(7, 1)], [(6, 1)], [(7, 1)]]


def test_samples_that_began_elsewhere_fetch_their_prompt_once():
    rig = Rig(max_fallback_tokens=0)
    rig.submit(0, prompt(0, 40), 9, n=2, replies={3: [1, 2], 5: [3, 4, 5]}, source=source(0))
    link = rig.connect()
    for number in range(2):
        rig.serve(link, rig.sent(Want)[number])
        rig.run()
    assert [want.have for want in rig.sent(Want)] == [(0,), (40,)] and rig.scheduler.counters.prefill_tokens == 2
    assert [sum(len(o.tokens) for o in rig.outputs if o.sample == sample) for sample in (3, 5)] == [7, 6]


def test_a_sample_fetches_its_prompt_if_the_one_that_was_to_bring_it_is_aborted():
    rig = Rig()
    rig.submit(0, prompt(0, 9), n=2, source=source(0))
    link = rig.connect()
    rig.handle(Abort(0, 0))
    assert rig.plan() is None
    rig.serve(link, rig.sent(Want)[1])
    assert [shapes(plan) for plan in rig.run()] == [[(8, 1)]]


def test_a_request_that_meets_nan_ends_alone_and_leaves_none_of_its_pages():
    rig = Rig(chunk_tokens=8, depth=1)
    rig.submit(0, prompt(0, 5), 9)
    rig.step()
    rig.handle(Submit(1, prompt(0, 20), SamplingParams(), n=2))
    rig.step()
    assert rig.cached(prompt(0, 20)) == 12 and rig.core.plan()
    rig.handle(StepResult([(SAMPLED,)] * 2, [b""] * 2, non_finite=(1,)))
    rig.run()
    assert reasons(rig) == {(0, 0): "length", (1, 0): "non_finite", (1, 1): "non_finite"}
    assert (rig.cached(prompt(0, 20)), rig.pool.held, rig.scheduler.counters.non_finite_requests) == (4, 0, 1)


def test_a_prefill_worker_that_meets_nan_says_so_and_offers_nothing():
    rig = Rig()
    rig.want(0, prompt(0, 9))
    rig.core.plan()
    rig.handle(StepResult([], [], non_finite=(0,)))
    (only,) = (send.message for send in rig.effects)
    assert isinstance(only, Cancel) and "NaN" in only.reason and not rig.core.is_busy
