"""The end of a prompt that a decode worker computes itself, for a draft head that its peer lacks."""

from baton.core.config import SpeculativeConfig
from baton.core.handoff.protocol import Want
from unit.core.rig import Rig, prompt, shapes, source


def decode_worker():
    return Rig(drafting=SpeculativeConfig(tail_tokens=6), fallback_chunk_tokens=4, is_decode_worker=True)


def test_every_want_leaves_out_the_same_tail_and_a_short_prompt_needs_none():
    rig = decode_worker()
    for id, (length, new_tokens) in enumerate([(20, 1), (20, 9), (7, 9)]):
        rig.submit(id, prompt(id, length), new_tokens, source=source(id))
    rig.connect()
    assert [(len(want.prompt), want.tail) for want in rig.sent(Want)] == [(14, 6)] * 2


def test_beside_streams_tails_share_one_step_in_four():
    rig = decode_worker()
    rig.submit(0, prompt(0, 1), 50)
    for id in (1, 2):
        rig.submit(id, prompt(id, 20), 9, source=source(id))
    link = rig.connect()
    rig.process_result()
    steps = []
    for want in rig.sent(Want):
        rig.serve(link, want)
        steps.append(rig.step())
    steps += [rig.step(), rig.step()]
    assert [shapes(plan)[1:] for plan in steps] == [[], [], [], [(13, 7), (13, 7)]]


def test_tails_that_lack_window_blocks_do_not_wait_for_each_other():
    rig = Rig(windows=(None, 2), drafting=SpeculativeConfig(tail_tokens=14), chunk_tokens=4)
    for id in (0, 1):
        rig.submit(id, prompt(id, 20), source=source(id))
    link = rig.connect()
    for want in rig.sent(Want):
        rig.serve(link, want)
    # The pool is full, and others share their window pages, so passing those frees nothing.
    rig.pool.retain([entry for request in rig.scheduler.queues.ready for entry in request.table.entries[1] if entry])
    while rig.pool.available:
        rig.pool.allocate()
    rig.run()
    assert rig.ended[0] == 0 and rig.scheduler.counters.retractions == 1
