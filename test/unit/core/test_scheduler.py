from baton.core.handoff.protocol import Want
from baton.core.logprobs import pack
from baton.core.messages import Abort, SamplingParams, Submit
from baton.core.plan import StepResult
from baton.core.tokens import packed
from unit.core.rig import SAMPLED, Rig, prompt, shapes, source


def test_the_least_recently_used_prefix_is_evicted_first_and_from_its_end():
    rig = Rig(blocks=5)
    for id, name in enumerate([1, 2, 1]):
        rig.submit(id, prompt(name, 9))
        rig.run()
    rig.submit(3, prompt(3, 5))
    rig.run()
    assert [rig.cached(prompt(name, 9)) for name in (1, 2)] == [8, 4]


def test_one_plan_mixes_a_chunk_with_decoding_requests_and_only_the_last_chunk_samples():
    rig = Rig(chunk_tokens=8)
    rig.submit(0, prompt(0, 3), new_tokens=9)
    rig.step()
    rig.submit(1, prompt(1, 12))
    first, second = rig.step(), rig.step()
    assert [shapes(first), shapes(second)] == [[(3, 1), (0, 8)], [(4, 1), (8, 4)]]
    assert [span.samples for span in first.spans + second.spans] == [True, False, True, True]


def test_the_latest_request_is_retracted_and_goes_on_where_it_was():
    rig = Rig(blocks=3)
    rig.submit(0, prompt(0, 4), new_tokens=6)
    rig.submit(1, prompt(1, 3), new_tokens=6)
    rig.run()
    assert [(output.id, output.finish.retractions) for output in rig.outputs if output.finish] == [(0, 0), (1, 1)]
    assert sum(len(output.tokens) for output in rig.outputs if output.id == 1) == 6


def test_a_plan_keeps_the_blocks_of_an_aborted_request_until_its_result_comes():
    rig = Rig()
    rig.submit(0, prompt(0, 8))
    rig.plan()
    rig.handle(Abort(0))
    assert (rig.ended, rig.pool.held) == ([0], 2)
    rig.process_result()
    assert (len(rig.outputs), rig.pool.held, rig.cached(prompt(0, 8))) == (1, 0, 0)


def test_samples_share_a_prompt_and_copy_its_last_page():
    rig = Rig()
    rig.submit(0, prompt(0, 7), n=3)
    parent, pending_forks = rig.run()
    assert [shapes(parent), shapes(pending_forks)] == [[(0, 7)], [(6, 1), (6, 1)]]
    last_page = parent.new_requests[0].blocks[0][1]
    assert pending_forks.copies == tuple((last_page, new.blocks[0][-1]) for new in pending_forks.new_requests)
    assert [(new.omitted_pages[0], len(new.blocks[0])) for new in pending_forks.new_requests] == [(0, 2), (1, 1)]


def test_a_row_that_a_retraction_frees_is_taken_with_no_further_event():
    rig = Rig(blocks=2, max_running=1)
    rig.submit(0, prompt(0, 3), source=source(0))
    link = rig.connect()
    rig.submit(1, prompt(1, 4), new_tokens=2)
    rig.step()
    rig.serve(link, rig.sent(Want)[0])
    rig.run()
    assert (rig.ended, rig.scheduler.counters.retractions) == ([0, 1], 1)


def test_a_flush_forgets_a_page_that_a_plan_still_pins():
    rig = Rig()
    rig.submit(0, prompt(0, 4), n=2)
    rig.step()
    assert rig.plan().copies
    rig.handle(Abort(0))
    assert rig.core.flush_cache()
    rig.process_result()
    assert (rig.cached(prompt(0, 4)), rig.pool.evictable, rig.pool.held) == (0, 0, 0)


def test_a_prefix_hit_holds_only_its_window_even_beyond_an_evicted_page():
    rig = Rig(windows=(None, 4))
    rig.submit(0, prompt(0, 16))
    window = rig.step().new_requests[0].blocks[1]
    rig.pool.evict(window[2])
    rig.submit(1, prompt(0, 16) + packed([SAMPLED]))
    (new,) = rig.plan().new_requests
    assert (new.omitted_pages, new.blocks[1][0]) == ((0, 3), window[3])


def test_a_prompt_that_is_retracted_before_its_first_token_is_scored_again():
    rig, scored = Rig(chunk_tokens=4, depth=1), pack([-1.0] * 4)
    rig.handle(Submit(0, prompt(0, 5), SamplingParams(1, top_logprobs=0, score_from=0)))
    assert rig.core.plan().scores == ((0, 0, 4),)
    rig.handle(StepResult([], [], scores=(scored,)))
    rig.core.retract()
    assert rig.core.plan().scores == ((0, 0, 4),)
