"""DP ranks: which one gets a request, and that those which share experts stay in step."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import SglangRouter, Worker, greedy, in_parallel, running, wait_until
from support.stages import QUICK_INTEGRATION, in_integration
from support.topologies import check_a_burst_of_aborts, dp_attention, hand_off

pytestmark = QUICK_INTEGRATION

RANKS = ("0", "1")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_moe")


@pytest.fixture(
    scope="module",
    params=[dp_attention(2, 2, ep=2), *in_integration({"dp": 2})],
    ids=["attention", "replicas"],
)
def workers(request, model):
    flags = request.param | {"chunked_prefill_size": 32}
    with running(Worker(model, "prefill", **flags), Worker(model, "decode", **flags)) as workers:
        yield workers


@pytest.fixture
def pair(workers):
    yield workers
    for worker in workers:
        worker.assert_clean()
    assert workers[1].fallbacks() == 0


def computed_since(worker):
    """Gives the function that tells how many prompt tokens each rank has computed from now on."""
    before = [worker.computed_tokens(dp_rank=rank) for rank in RANKS]
    return lambda: [worker.computed_tokens(dp_rank=rank) - then for rank, then in zip(RANKS, before, strict=True)]


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_named_ranks_do_the_work_while_the_others_idle(pair, model, source, target):
    (on_prefill, on_decode), prompt = map(computed_since, pair), random_prompt(40, (source, target))
    result = hand_off(*pair, greedy(prompt, 4) | {"disagg_prefill_dp_rank": source, "routed_dp_rank": target})
    oracle_for(model).check_result(prompt, result, 4)
    assert (on_prefill()[source], on_prefill()[1 - source]) == (39, 0)
    assert (on_decode()[target], on_decode()[1 - target]) == (1, 0)


def test_a_hand_off_reaches_one_rank_while_the_other_decodes(pair, model):
    decode, first, second = pair[1], random_prompt(9), random_prompt(50)
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(hand_off, *pair, greedy(first, 150) | {"routed_dp_rank": 0})
        wait_until(lambda: decode.loads()[0]["num_running_reqs"])
        result = hand_off(*pair, greedy(second, 3) | {"routed_dp_rank": 1})
        assert not stream.done()
    oracle_for(model).check_result(first, stream.result(), 150)
    oracle_for(model).check_result(second, result, 3)


def test_requests_are_spread_by_their_tokens(pair):
    on_prefill, on_decode = map(computed_since, pair)
    (prefill, decode), replies = pair, []
    # Paused, they finish no prompt before they have placed the last. Both get a copy, as from a router.
    assert all(worker.post("/pause_generation", {"mode": "in_place"}).ok for worker in pair)
    with ThreadPoolExecutor(8) as pool:
        try:
            for length in (450, 30, 31, 32):
                body = greedy(random_prompt(length, "spread"), 8) | prefill.address(length)
                pool.submit(prefill.generate, body)
                replies.append(pool.submit(decode.generate, body))
                wait_until(lambda: prefill.metric("sglang:num_prefill_bootstrap_queue_reqs") == len(replies))
                wait_until(lambda: decode.metric("sglang:num_queue_reqs") == len(replies))
        finally:
            for worker in pair:
                worker.post("/continue_generation")
    assert all(reply.result()["meta_info"]["handoff"] for reply in replies)
    assert sorted(on_prefill()) == [29 + 30 + 31, 449] and sorted(on_decode()) == [1, 3]


def test_behind_the_router_decode_finds_the_rank_that_has_its_prompt(pair, model):
    prefill, decode = pair
    on_prefill, prompts = computed_since(prefill), [random_prompt(length, "routed") for length in range(20, 80, 4)]
    with running(SglangRouter([prefill], [decode])) as router:
        results = in_parallel(lambda prompt: router.generate(greedy(prompt, 2)), prompts)
    for prompt, result in zip(prompts, results, strict=True):
        oracle_for(model).check_result(prompt, result, 2)
    assert sum(on_prefill()) == sum(len(prompt) - 1 for prompt in prompts) and min(on_prefill()) > 0


@pytest.mark.stage("integration")
def test_a_burst_of_aborts_never_splits_the_ranks(pair, model):
    check_a_burst_of_aborts(*pair, oracle_for(model))
