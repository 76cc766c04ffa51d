"""One request, or the loss of one worker, does not harm the many others."""

import pytest

from support.oracle import random_prompt
from support.servers import Gateway, events, greedy, wait_until

pytestmark = pytest.mark.stage("integration")

ENDLESS = 8000  # tokens of a reply that outlasts its test


def endless(prompt, **fields):
    return greedy(prompt, ENDLESS) | {"return_logprob": False} | fields


def completions(server, body, on_event=lambda count: None):
    """The text, tokens and logprobs of each sample."""
    texts, tokens, values = ([[] for _ in range(body["n"])] for _ in range(3))
    with server.post("/v1/completions", body, stream=True) as response:
        assert response.status_code == 200, response.text
        for count, part in enumerate(events(response) if body["stream"] else [response.json()]):
            for choice in part["choices"]:
                texts[choice["index"]] += choice["text"]
                tokens[choice["index"]] += choice["logprobs"]["tokens"]
                values[choice["index"]] += choice["logprobs"]["token_logprobs"]
            on_event(count)
    return texts, tokens, [value for own in values for value in own]


@pytest.mark.parametrize(
    "fields",
    [{"stream": True}, {"stream": False}, {"stream": True, "regex": "[a-z ]{150}"}, {"stream": True, "echo": True}],
    ids=["streamed", "whole", "grammar", "echo"],
)
def test_many_samples_of_a_long_prompt_go_on_elsewhere_as_they_would_have(scene, fields):
    prefill, *decodes = scene.workers("prefill", "decode", "decode", max_total_tokens=16384, max_running_requests=16)
    gateway = scene.start(Gateway([prefill], decodes))
    body = {"prompt": random_prompt(1000), "n": 40, "seed": 5, "max_tokens": 60, "ignore_eos": True, "logprobs": 2}
    body |= {"temperature": 0.8, "frequency_penalty": 0.1, **fields}
    *expected, values = completions(prefill, body | {"stream": False})

    def busy():
        """Some samples have ended, some run, and some have not begun. A pause keeps it so while metrics are read."""
        for each in decodes:
            assert each.post("/continue_generation").ok and each.post("/pause_generation", {"mode": "in_place"}).ok
        return [each for each in decodes if each.metric("sglang:realtime_tokens_total", mode="decode") > 1100]

    reply = scene.background(completions, gateway, body)
    (victim,) = wait_until(busy, 120)
    (survivor,) = set(decodes) - {victim}
    assert survivor.post("/continue_generation").ok
    victim.kill()
    *got, got_values = reply.result()
    assert got == expected and got_values == pytest.approx(values, abs=1e-3)
    assert gateway.metric("baton:resumed_streams_total") > 1
    assert survivor.computed_tokens() + survivor.metric("baton:handoff_tokens_total") < 4 * 1000
    survivor.assert_clean()


@pytest.mark.parametrize("prefills", [1, 2])
def test_no_queued_request_fails_with_its_prefill_worker(scene, prefills):
    lost, *others, decode = scene.workers(*["prefill"] * prefills, "decode", max_total_tokens=32768)
    gateway = scene.start(Gateway([lost, *others], [decode]))
    prompts = [random_prompt(4000, seed) for seed in range(100)]

    def ask(index):
        with gateway.post("/generate", greedy(prompts[index], 2) | {"stream": index % 2 == 1}) as response:
            assert response.status_code == 200, response.text
            return list(events(response))[-1] if index % 2 else response.json()

    for prefill in (lost, *others):
        assert prefill.post("/pause_generation").ok
    replies = [scene.background(ask, index) for index in range(100)]
    wait_until(lambda: decode.metric("sglang:num_decode_prealloc_queue_reqs") >= 90, 30)
    lost.kill()
    assert all(prefill.post("/continue_generation").ok for prefill in others)
    results = [reply.result() for reply in replies]
    assert [result for result in results if "error" in result] == []
    for index in (0, 51, 99):
        scene.oracle.check_result(prompts[index], results[index], 2, tolerance=1e-3)
    decode.assert_clean()


def test_no_request_waits_on_one_dp_rank_while_another_has_free_rows(scene):
    worker = scene.workers("null", dp=2, max_running_requests=32, max_total_tokens=65536)
    scene.client(worker, endless(random_prompt(8000)))
    wait_until(lambda: worker.metric("sglang:num_running_reqs") == 1)
    for seed in range(50):
        scene.client(worker, endless(random_prompt(10, seed)))
    wait_until(lambda: sum(load["num_running_reqs"] for load in worker.loads()) == 51, 30, worker.loads)


@pytest.mark.parametrize("way", ["unified", "gateway"])
def test_a_higher_priority_preempts(scene, way):
    flags = {"enable_priority_scheduling": True, "max_running_requests": 2, "max_total_tokens": 32768}
    server = worker = scene.workers("null" if way == "unified" else "decode", **flags)
    if way == "gateway":
        server = scene.start(Gateway([scene.workers("prefill", **flags)], [worker]))
    prompts = [random_prompt(20, seed) for seed in range(2)]
    low = [scene.background(server.generate, greedy(prompt, 2000) | {"priority": -5}) for prompt in prompts]
    wait_until(lambda: worker.load()["num_running_reqs"] == 2)
    assert ("handoff" in scene.same(server, random_prompt(30), priority=100)) == (way == "gateway")
    assert not any(reply.done() for reply in low)
    for prompt, reply in zip(prompts, low, strict=True):
        scene.oracle.check_result(prompt, reply.result(), 2000, tolerance=1e-3)
    worker.assert_clean()


@pytest.mark.parametrize("way", ["unified", "gateway"])
def test_a_short_request_passes_a_long_one_that_waits_for_room(scene, way):
    server = worker = scene.workers("null" if way == "unified" else "decode", max_total_tokens=12000)
    if way == "gateway":
        server = scene.start(Gateway([scene.workers("prefill", max_total_tokens=12000)], [worker]))
    holder = scene.client(server, endless(random_prompt(3500)))
    wait_until(lambda: worker.metric("sglang:realtime_tokens_total", mode="decode") > 0, 30)
    long = scene.same_later(server, random_prompt(9000))
    queues = "sglang:num_queue_reqs", "sglang:num_decode_prealloc_queue_reqs"
    wait_until(lambda: sum(map(worker.metric, queues)) > 0)
    scene.same(server, [1, 2, 3])
    assert not long.done() and worker.load()["num_running_reqs"] >= 1
    holder.close()
    long.result(60)
    worker.assert_clean()
