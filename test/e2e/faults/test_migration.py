"""Streams that move between workers while they run, and workers that change their role under load."""

import json
import random
import signal
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import pytest
import requests

from support.covering import CACHE_KINDS, SPARSE_KINDS
from support.drafts import good_pair
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, SglangRouter, Worker, events, greedy, running, wait_until
from support.stages import QUICK_INTEGRATION
from support.topologies import hand_off

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(240)]

LONG = {"max_position_embeddings": 16384}
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.1, "repetition_penalty": 1.05, "sampling_seed": 5}
SWITCHES = {"enable_pd_role_switch": True}


def sampled(prompt, tokens, **params):
    return {"input_ids": prompt, "sampling_params": SAMPLING | {"max_new_tokens": tokens, "ignore_eos": True} | params}


def stream_through(gateway, body, disturb):
    """The tokens of a stream, whose gateway is disturbed after its tenth event."""
    with gateway.stream(body) as response:
        stream = events(response)
        list(islice(stream, 10))
        disturb()
        (event,) = deque(stream, 1)
    assert event["meta_info"]["finish_reason"]["type"] != "abort", event
    return event["output_ids"]


def busy_one(workers):
    (worker,) = [each for each in workers if any(load["num_running_reqs"] for load in each.loads())]
    return worker


def remove(gateway, worker):
    (id,) = [each["id"] for each in gateway.get("/workers").json()["workers"] if each["url"] == worker.url]
    assert requests.delete(f"{gateway.url}/workers/{id}", timeout=5).status_code == 202


def switch(worker, role):
    reply = worker.post("/pd_role_switch", {"new_role": role}).json()
    assert reply["success"] and reply["new_role"] == role, reply


def check_a_move(model, bodies, flags=({}, {})):
    """Each stream leaves its worker, which is then listed again. Nothing is computed twice."""
    workers = Worker(model, "prefill", **flags[0]), *(Worker(model, "decode", **own) for own in flags)
    with running(*workers) as (prefill, *decodes), running(Gateway([prefill], decodes)) as gateway:
        sources = []

        def remove_its_worker():
            sources.append(busy_one(decodes))
            remove(gateway, sources[-1])

        for moves, body in enumerate(bodies, 1):
            tokens = stream_through(gateway, body, remove_its_worker)
            assert gateway.metric("baton:migrations_total", cause="drain") == moves
            assert sum(decode.computed_tokens() for decode in decodes) <= 2 * moves  # the first step of each attempt
            assert tokens == prefill.generate(body)["output_ids"]
            gateway.post("/workers", {"url": sources[-1].url, "worker_type": "decode"})
            gateway.wait_for_workers()
        for decode in decodes:
            assert decode.fallbacks() == 0
            decode.assert_clean()
        assert gateway.metric("baton:resumed_streams_total") == 0
        return sum(decode.metric("baton:prefetched_tokens_total", source="peer") for decode in decodes)


@pytest.mark.parametrize("family", ["llama", *CACHE_KINDS, *SPARSE_KINDS])
def test_a_stream_moves_with_every_kind_of_cache(checkpoint, family):
    copied_ahead = check_a_move(checkpoint(family), [sampled(random_prompt(200), 250)])
    assert copied_ahead >= 128


def test_a_stream_moves_with_its_grammar_and_between_topologies(checkpoint):
    bodies = [sampled(random_prompt(50, seed), 300, regex="(ab|cd[0-9]){200}") for seed in range(2)]
    check_a_move(checkpoint(**LONG), bodies, ({}, {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}))


@pytest.mark.parametrize(("algorithm", "family"), [("eagle", "llama"), ("nextn", "qwen3_5")])
def test_a_stream_moves_with_its_drafts(checkpoint, tmp_path, algorithm, family):
    pair = good_pair(algorithm, checkpoint(family), tmp_path)
    flags = pair.flags | {"disable_adaptive_speculation": True}
    check_a_move(pair.target, [sampled(random_prompt(60), 400, temperature=0)], (flags, flags))


@pytest.mark.parametrize("mode", [pytest.param("decode", marks=QUICK_INTEGRATION), "null"])
def test_sigterm_ends_a_worker_long_before_its_replies(checkpoint, mode):
    body = sampled(random_prompt(30), 7000)
    workers = [Worker(checkpoint(**LONG), mode, max_total_tokens=8192, context_length=8192) for _ in range(2)]
    with running(*workers), running(Gateway([], workers)) as gateway, gateway.stream(body) as response:
        stream = events(response)
        next(stream)
        (leaving := busy_one(workers)).process.send_signal(signal.SIGTERM)
        while leaving.process.poll() is None:
            last = next(stream)
        assert leaving.process.returncode == 0 and last["meta_info"]["finish_reason"] is None
        assert gateway.metric("baton:migrations_total", cause="drain") == 1
        response.close()
        tokens = last["output_ids"][:400]
        assert tokens == gateway.generate(sampled(body["input_ids"], len(tokens)))["output_ids"]


def test_a_stream_ends_well_when_every_worker_is_told_to_stop(checkpoint):
    workers, body = [Worker(checkpoint(**LONG), "decode") for _ in range(2)], sampled(random_prompt(30), 1500)

    def stop_both():
        first = busy_one(workers)
        for worker in sorted(workers, key=lambda each: each is not first):
            worker.process.send_signal(signal.SIGTERM)
            time.sleep(0.06)

    with running(*workers), running(Gateway([], workers)) as gateway:
        expected = gateway.generate(body)["output_ids"]
        assert stream_through(gateway, body, stop_both) == expected
        assert [worker.process.wait(20) for worker in workers] == [0, 0]


def test_a_worker_that_is_short_of_memory_sheds_streams_and_preempts_none(checkpoint):
    small = Worker(checkpoint(**LONG), "decode", max_total_tokens=2048, num_reserved_decode_tokens=0)
    large = Worker(checkpoint(**LONG), "decode", max_total_tokens=8192)
    bodies = [sampled(random_prompt(20, seed), 900) for seed in range(4)]
    with running(small, large), running(Gateway([], [small])) as gateway, ThreadPoolExecutor(4) as pool:
        replies = pool.map(gateway.generate, bodies)
        wait_until(lambda: small.load()["num_running_reqs"] == 4)
        gateway.post("/workers", {"url": large.url, "worker_type": "decode"})
        assert [reply["output_ids"] for reply in replies] == [r["output_ids"] for r in pool.map(large.generate, bodies)]
        assert gateway.metric("baton:migrations_total", cause="memory") == 2
        assert small.metric("sglang:num_retracted_requests_total") == 0


def under_load(router, model, disturb):
    """Checks every reply of four clients against transformers, until `disturb` has returned."""

    def client(seed):
        rng, replies = random.Random(seed), []
        while not done.done():
            prompt = random_prompt(rng.randint(5, 80), rng.random())
            replies.append((prompt, router.generate(greedy(prompt, 400))))
        return replies

    with ThreadPoolExecutor(5) as pool:
        done = pool.submit(disturb)
        replies = [reply for own in pool.map(client, range(4)) for reply in own]
        done.result()
    for prompt, reply in replies:
        oracle_for(model).check_result(prompt, reply, 400)


@pytest.mark.parametrize("flags", [{}, {"tp_size": 2, "speculative_algorithm": "ngram"}], ids=["plain", "tp-drafts"])
def test_roles_change_under_load_behind_the_gateway(checkpoint, flags):
    model = checkpoint()
    workers = Worker(model, "prefill", **SWITCHES), Worker(model, "decode", **SWITCHES, **flags)

    def swap_twice():
        """The first swap passes through two decode workers, and the second through none."""
        for roles in (("decode", "prefill"), ("prefill", "decode")):
            for worker, role in zip(workers, roles, strict=True):
                time.sleep(0.7)
                switch(worker, role)
            moved = partial(workers[roles.index("decode")].metric, "baton:handoff_tokens_total", engine_type="decode")
            wait_until(lambda moved=moved, before=moved(): moved() > before + 300, 60)  # noqa: B008

    with running(*workers), running(Gateway(workers[:1], workers[1:], local_prefill_tokens=0)) as gateway:
        under_load(gateway, model, swap_twice)
        assert gateway.metric("baton:role_changes_total") == 4
        assert gateway.metric("baton:migrations_total", cause="role") > 0
        assert gateway.metric("baton:resumed_streams_total") == 0
        for worker in workers:
            worker.assert_clean()


def test_a_router_that_has_not_heard_of_a_switch_still_gets_whole_replies(checkpoint):
    model, prompt = checkpoint(), random_prompt(40)
    with running(Worker(model, "prefill", **SWITCHES), Worker(model, "decode", **SWITCHES)) as (first, second):

        def swap():
            for worker, role in ((second, "prefill"), (first, "decode")):
                time.sleep(0.5)
                switch(worker, role)
            time.sleep(0.5)

        with running(SglangRouter([first], [second])) as router:
            under_load(router, model, swap)
        assert second.get("/server_info").json()["disaggregation_mode"] == "prefill"
        result = hand_off(second, first, greedy(prompt, 5))
        oracle_for(model).check_result(prompt, result, 5)
        assert result["meta_info"]["handoff"]["tokens"] == 39 and first.fallbacks() == second.fallbacks() == 0


def test_a_switch_that_cannot_be_made_says_why_and_changes_nothing(checkpoint):
    fixed = Worker(checkpoint(**LONG), "prefill")
    other = Worker(checkpoint(**LONG), "null", disaggregation_bootstrap_port=fixed.bootstrap_port, **SWITCHES)
    with running(fixed, other):
        for worker, role, cause in [
            (fixed, "decode", "--enable-pd-role-switch"),
            (other, "both", "new_role"),
            (other, "prefill", "--disaggregation-bootstrap-port"),
        ]:
            response = worker.post("/pd_role_switch", {"new_role": role})
            assert response.status_code == 400 and cause in json.dumps(response.json())
            assert worker.get("/server_info").json()["disaggregation_mode"] == worker.options["disaggregation_mode"]
        switch(other, "decode")
        assert hand_off(fixed, other, greedy(random_prompt(40), 2))["meta_info"]["handoff"]["tokens"] == 39
