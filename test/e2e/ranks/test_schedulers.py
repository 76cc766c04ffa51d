"""Workers with a scheduler on each node. They must behave as if they had one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from requests import ConnectionError

from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Nodes, events, greedy, in_parallel, running, stopped, wait_until
from support.topologies import check_a_burst_of_aborts, check_hand_offs, dp_attention, hand_off

pytestmark = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("deepseek_v3")


@pytest.fixture(scope="module")
def pair(model):
    """Three ranks do not divide the eight experts."""
    experts = dp_attention(3, 3, ep=3, ep_num_redundant_experts=1)
    prefill = Nodes(model, "prefill", nnodes=2, chunked_prefill_size=32, **dp_attention(2, 2, ep=2))
    decode = Nodes(model, "decode", nnodes=3, max_total_tokens=4096, tokenizer_worker_num=2, **experts)
    with running(prefill, decode, timeout_s=300) as both:
        assert [len(worker.schedulers()) for worker in both] == [2, 3]
        yield both


def test_hand_offs_reach_every_scheduler_and_equal_transformers(pair, model):
    check_hand_offs(*pair, oracle_for(model))
    for worker in pair:
        assert all(worker.computed_tokens(dp_rank=str(load["dp_rank"])) for load in worker.loads())


def test_both_copies_of_a_request_meet_on_one_node(pair, model):
    prefill, decode = pair
    prompts, before = [random_prompt(30, ("meet", number)) for number in range(12)], prefill.computed_tokens()
    with running(Gateway([prefill], [decode])) as gateway:
        results = in_parallel(lambda prompt: gateway.generate(greedy(prompt, 3)), prompts)
    for prompt, result in zip(prompts, results, strict=True):
        oracle_for(model).check_result(prompt, result, 3)
    assert prefill.computed_tokens() - before == 12 * 29 and decode.fallbacks() == 0


@pytest.mark.parametrize("dp_rank", range(3))
def test_a_next_turn_goes_to_the_node_that_has_its_prefix(pair, dp_rank):
    decode, prompt = pair[1], random_prompt(40, ("turn", dp_rank))
    decode.generate(greedy(prompt, 1) | {"routed_dp_rank": dp_rank})
    assert decode.generate(greedy([*prompt, 1, 2, 3], 1))["meta_info"]["cached_tokens"] >= 36


def test_a_burst_of_aborts_leaves_nothing_behind(pair, model):
    check_a_burst_of_aborts(*pair, oracle_for(model))


def test_a_grammar_is_compiled_wherever_its_requests_go(pair):
    prompts = [random_prompt(5, ("grammar", number)) for number in range(6)]
    results = pair[1].generate({"input_ids": prompts, "sampling_params": {"regex": "[0-9]{5}", "max_new_tokens": 20}})
    assert [result["text"].isdecimal() and len(result["text"]) for result in results] == [5] * 6
    pair[1].assert_clean()


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_stops_all_nodes_and_changes_no_reply(pair, model, mode):
    decode, prompts = pair[1], [random_prompt(7, (mode, number)) for number in range(3)]
    with ThreadPoolExecutor() as threads:
        requests = [threads.submit(decode.generate, greedy(prompt, 150)) for prompt in prompts]
        wait_until(lambda: all(load["num_running_reqs"] for load in decode.loads()))
        assert decode.post("/pause_generation", {"mode": mode}).ok
        steps = decode.metric("baton:steps_total")
        assert decode.metric("sglang:num_paused_reqs") == 3 and decode.post("/flush_cache").ok
        assert decode.metric("baton:steps_total") == steps
        assert decode.post("/continue_generation").ok
        for prompt, request in zip(prompts, requests, strict=True):
            oracle_for(model).check_result(prompt, request.result(), 150, tolerance=1e-3)


def test_a_flush_is_refused_while_any_node_is_busy(pair):
    decode, prompt = pair[1], random_prompt(40, "flush")
    decode.generate(greedy(prompt, 1) | {"routed_dp_rank": 0})
    with decode.stream(greedy([1, 2], 200) | {"routed_dp_rank": 2}) as response:
        next(stream := events(response))
        assert decode.post("/flush_cache").status_code == 400
        list(stream)
    assert decode.generate(greedy(prompt, 1))["meta_info"]["cached_tokens"] > 0
    assert decode.post("/flush_cache").ok and decode.generate(greedy(prompt, 1))["meta_info"]["cached_tokens"] == 0


def test_a_frozen_scheduler_makes_its_worker_hang_up_on_its_peers(pair, model):
    (prefill, decode), prompt = pair, random_prompt(20, "frozen")
    hand_off(prefill, decode, greedy(random_prompt(9, "link"), 1))
    before = decode.fallbacks()
    with stopped(prefill.schedulers()[1]):
        oracle_for(model).check_result(prompt, hand_off(prefill, decode, greedy(prompt, 3)), 3)
    assert decode.fallbacks() == before + 1
    prefill.assert_clean()


def test_memory_is_released_and_new_weights_reach_every_node(pair, checkpoint):
    new = checkpoint("deepseek_v3", seed=1)
    for worker in pair:
        assert worker.post("/release_memory_occupation", {"tags": ["kv_cache"]}).ok
        assert worker.post("/update_weights_from_disk", {"model_path": str(new), "weight_version": "2"}).ok
        assert worker.post("/resume_memory_occupation", {"tags": ["kv_cache"]}).ok
    prompts, fallbacks = [random_prompt(20, ("new", number)) for number in range(6)], pair[1].fallbacks()
    for prompt, result in zip(prompts, in_parallel(lambda p: hand_off(*pair, greedy(p, 4)), prompts), strict=True):
        oracle_for(new).check_result(prompt, result, 4)
        assert result["meta_info"]["weight_version"] == "2"
    assert pair[1].fallbacks() == fallbacks


def test_a_stuck_replica_is_not_hidden_by_one_that_makes_progress(checkpoint):
    with running(Nodes(checkpoint(), nnodes=2, dp=2, watchdog_timeout=3)) as worker, ThreadPoolExecutor() as threads:
        worker.ranks()[1].suspend()
        stuck, answered = threads.submit(worker.post, "/generate", greedy([1, 2], 5) | {"routed_dp_rank": 1}), 0
        with suppress(ConnectionError):
            while not stuck.done():
                answered += worker.post("/generate", greedy([1, 2], 2) | {"routed_dp_rank": 0}).ok
        assert answered > 3 and "no progress for 3 s" in stuck.result().text and worker.process.wait(10) == 1
