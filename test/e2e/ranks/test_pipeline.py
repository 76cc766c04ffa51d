"""What is hard with several plans in flight, on a model with windows, tied embeddings and a small pool."""

import pytest

from baton.core.messages import SamplingParams, Submit
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running
from support.stages import QUICK_INTEGRATION
from support.topologies import CHUNK, check_a_burst_of_aborts, check_hand_offs, hand_off

pytestmark = QUICK_INTEGRATION

# A page takes one block in the full layer and three in the others, of which a request needs four pages at a time.
POOL = 128
LONGEST = (POOL - 3 * 4) * 4


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("gemma3")


@pytest.fixture(scope="module")
def workers(model):
    flags = {"pp": 2, "max_total_tokens": POOL, "chunked_prefill_size": CHUNK, "num_reserved_decode_tokens": 0}
    with running(Worker(model, "prefill", **flags), Worker(model, "decode", **flags)) as workers:
        yield workers


@pytest.fixture
def pair(workers):
    yield workers
    for worker in workers:
        worker.assert_clean()
    assert workers[1].fallbacks() == 0


def test_chunks_follow_each_other_down_the_pipe(pair, model):
    check_hand_offs(*pair, oracle_for(model), lengths=(2, 33, 70))  # few enough to need no retraction


def test_retracted_requests_finish_right(pair, model):
    prompts = [random_prompt(90, seed) for seed in range(4)]
    results = hand_off(*pair, greedy(prompts, 50))
    for prompt, result in zip(prompts, results, strict=True):
        oracle_for(model).check_result(prompt, result, 50)
    assert sum(result["meta_info"]["num_retractions"] for result in results) > 0


def test_samples_with_penalties_are_those_of_one_rank(pair, model):
    prompt = random_prompt(22)
    sampling = {"temperature": 0.7, "frequency_penalty": 1.5, "repetition_penalty": 1.4}
    expected = InlineEngine(model).run([Submit(0, prompt, SamplingParams(30, seed=3, **sampling), n=3)])
    results = hand_off(*pair, greedy(prompt, 30, n=3, sampling_seed=3, **sampling))
    assert [result["output_ids"] for result in results] == [expected[0, sample].tokens for sample in range(3)]


@pytest.mark.parametrize("is_handed_off", [True, False])
def test_others_are_answered_while_a_prompt_is_parked(pair, model, is_handed_off):
    prefill, decode = pair
    computing, prompts = (
        prefill if is_handed_off else decode,
        [random_prompt(n, is_handed_off) for n in (4, LONGEST - 20)],
    )
    steps = computing.metric("baton:steps_total")
    results = hand_off(prefill, decode, greedy(prompts, 8)) if is_handed_off else decode.generate(greedy(prompts, 8))
    for prompt, result in zip(prompts, results, strict=True):
        oracle_for(model).check_result(prompt, result, 8)
    assert computing.metric("baton:steps_total") - steps > LONGEST / CHUNK + 8, "the prompt never lacked blocks"


@pytest.mark.stage("integration")
def test_a_burst_of_aborts_never_splits_the_stages(pair, model):
    check_a_burst_of_aborts(*pair, oracle_for(model))
