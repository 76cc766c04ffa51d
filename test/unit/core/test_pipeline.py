"""Plans for a pipeline: a deeper queue, whose first stage learns sampled tokens from the scheduler."""

import pytest

from baton.core.messages import Abort
from unit.core.rig import SAMPLED, Rig, prompt, shapes


def fill(rig):
    return list(iter(rig.plan, None))


def test_the_chunks_of_a_prompt_follow_each_other_and_only_the_last_samples():
    rig = Rig(stages=3, depth=4, chunk_tokens=8)
    rig.submit(1, prompt(1, 36), new_tokens=2)
    plans = fill(rig)
    assert [shapes(plan) for plan in plans] == [[(0, 8)], [(8, 8)], [(16, 8)], [(24, 8)]]
    assert not any(span.samples for plan in plans for span in plan.spans)
    rig.process_result()
    assert [(shapes(plan), plan.spans[0].samples) for plan in fill(rig)] == [([(32, 4)], True)]


def test_a_final_chunk_samples_beside_a_prompt_that_goes_on():
    rig = Rig(stages=2, depth=2, chunk_tokens=8)
    rig.submit(1, prompt(1, 11))
    rig.submit(2, prompt(2, 30))
    assert [[span.samples for span in plan.spans] for plan in fill(rig)] == [[False], [True, False]]
    rig.process_result()
    assert not rig.outputs
    rig.process_result()
    assert [(output.id, output.tokens) for output in rig.outputs] == [(1, (SAMPLED,))]


@pytest.mark.parametrize("stages", [1, 2])
def test_only_in_a_pipeline_does_a_decoding_request_wait_for_its_token_and_carry_it_back(stages):
    rig = Rig(stages=stages, depth=3)
    rig.submit(1, prompt(1, 5), new_tokens=2)
    plans = fill(rig)
    assert len(plans) == (2 if stages == 1 else 1)
    first, second = plans + rig.run()
    assert (first.tokens, second.tokens) == ((), () if stages == 1 else ((second.spans[0].row, 5, SAMPLED),))


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize(("decoding", "sizes"), [(6, [2, 2, 2]), (7, [3, 3, 1]), (2, [1, 1])])
def test_decoding_requests_are_split_among_the_stages_and_all_keep_pace(decoding, sizes, overlap):
    rig = Rig(stages=3, depth=3 + overlap)
    for id in range(decoding):
        rig.submit(id, prompt(id, 3), new_tokens=20)
    rig.step()
    assert [len(plan.spans) for plan in fill(rig)] == sizes
    for _ in range(4 * len(sizes)):
        rig.process_result()
        fill(rig)
    assert sorted(output.id for output in rig.outputs) == sorted([*range(decoding)] * 5)


def test_an_abort_with_a_full_pipeline_ends_at_once_and_frees_its_blocks_as_the_plans_leave():
    rig = Rig(stages=3, depth=3, chunk_tokens=8)
    rig.submit(1, prompt(1, 60))
    fill(rig)
    rig.handle(Abort(1))
    assert rig.ended == [1]
    for held in (6, 4, 2):
        assert rig.pool.held == held
        rig.process_result()
    assert not rig.pool.held and rig.plan() is None
