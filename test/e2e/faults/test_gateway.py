"""What the gateway adds: routing, a changing fleet, and streams that survive their worker."""

from types import SimpleNamespace

import openai
import pytest
import requests

from support.oracle import random_prompt
from support.servers import Gateway, events, free_port, greedy, wait_until
from support.stages import QUICK_INTEGRATION, in_integration

pytestmark = QUICK_INTEGRATION

SAMPLED = {"prompt": "once", "n": 2, "seed": 5, "max_tokens": 1500, "ignore_eos": True, "logprobs": 0}
SAMPLED |= {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.1, "repetition_penalty": 1.05}


@pytest.mark.parametrize("fault", ["killed", *in_integration("frozen", "engine killed")])
def test_a_stream_goes_on_elsewhere_as_it_would_have(scene, fault):
    prefill, *decodes = scene.workers("prefill", "decode", "decode", max_total_tokens=4096)
    gateway = scene.start(Gateway([prefill], decodes, worker_timeout=1))
    expected = prefill.post("/v1/completions", SAMPLED).json()["choices"]
    texts, tokens = ["", ""], [[], []]
    with gateway.stream(SAMPLED, "/v1/completions") as response:
        for count, event in enumerate(events(response)):
            (choice,) = event["choices"]
            texts[choice["index"]] += choice["text"]
            tokens[choice["index"]] += choice["logprobs"]["tokens"]
            if count == 100:
                (victim,) = [decode for decode in decodes if decode.load()["num_running_reqs"]]
                for process in [victim.engine()] if fault == "engine killed" else victim.family():
                    process.suspend() if fault == "frozen" else process.kill()
    assert texts == [choice["text"] for choice in expected]
    assert tokens == [choice["logprobs"]["tokens"] for choice in expected]
    (survivor,) = set(decodes) - {victim}
    assert gateway.metric("baton:resumed_streams_total") == survivor.computed_tokens() == 2
    survivor.assert_clean()


def test_losing_the_only_decode_worker_makes_the_client_raise(scene):
    prefill, decode = scene.workers("prefill", "decode")
    gateway = scene.start(Gateway([prefill], [decode]))
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        messages = [{"role": "user", "content": "hello"}]
        stream = client.chat.completions.create(
            model="m", messages=messages, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        decode.kill()
        with pytest.raises(openai.APIError, match="worker was lost"):
            for chunk in stream:
                assert chunk.choices[0].finish_reason is None
    assert gateway.health() == gateway.post("/generate", greedy([1], 1)).status_code == 503


@pytest.mark.stage("integration")
def test_a_frozen_prefill_worker_is_hidden(scene):
    frozen, other, decode = scene.workers("prefill", "prefill", "decode", disaggregation_peer_timeout=1)
    gateway = scene.start(Gateway([frozen, other], [decode], worker_timeout=1))
    with frozen.frozen():
        assert "handoff" not in scene.same_later(gateway, random_prompt(30)).result(5)
        wait_until(lambda: not gateway.get("/workers").json()["workers"][0]["is_healthy"], 3)
        assert all("handoff" in scene.same(gateway, random_prompt(31, seed)) for seed in range(4))
    gateway.wait_for_workers()
    frozen.assert_clean()


@pytest.mark.stage("integration")
def test_routing_follows_prefixes_and_load(scene):
    workers = scene.workers("prefill", "prefill", "decode", "decode", max_total_tokens=4096)
    gateway = scene.start(Gateway(workers[:2], workers[2:], local_prefill_tokens=20))
    openings = [random_prompt(160, seed) for seed in range(2)]
    assert all("handoff" in scene.same(gateway, opening) for opening in openings)
    assert [worker.metric("baton:handoff_tokens_total") for worker in workers] == [159] * 4
    for turn, index in enumerate((0, 0, 1, 0, 1, 1)):
        info = scene.same(gateway, openings[index] + random_prompt(30, turn))
        assert (info["cached_tokens"], info["handoff"]["tokens"]) == (160, 29)
    # An opening's last page was partial on prefill, which has read it from decode.
    assert [worker.computed_tokens() for worker in workers[:2]] == [159 + 3 * 29] * 2
    assert [worker.metric("baton:prefetched_tokens_total", source="peer") for worker in workers[:2]] == [4, 4]

    for short_or_cached in (random_prompt(20), openings[0] + random_prompt(10)):
        assert "handoff" not in scene.same(gateway, short_or_cached)
    assert sum(worker.metric("baton:handoff_failures_total") for worker in workers) == 0

    gateway.generate(greedy([random_prompt(size, 9) for size in (900, 200, 210, 220)], 1))
    assert sorted(w.metric("baton:handoff_tokens_total") - 159 - 3 * 29 for w in workers[2:]) == [199 + 209 + 219, 899]


@pytest.mark.stage("integration")
def test_a_prompt_that_decode_has_forgotten_is_not_left_to_it(scene):
    prefill, decode = scene.workers("prefill", "decode")
    gateway, prompt = scene.start(Gateway([prefill], [decode])), random_prompt(256)
    for _ in range(2):
        assert scene.same(gateway, prompt)["handoff"]["tokens"] == 255
        assert decode.post("/flush_cache?timeout=5").ok


@pytest.mark.stage("integration")
def test_workers_come_and_go_at_run_time(scene):
    prefill, old, new = scene.workers("prefill", "decode", "decode")
    gateway = scene.start(Gateway([], [old]))
    assert "handoff" not in scene.same(gateway, random_prompt(30))
    stream = scene.same_later(gateway, random_prompt(20), 2000)
    for worker, role in ((prefill, "prefill"), (new, "decode")):
        assert gateway.post("/workers", {"url": worker.url, "worker_type": role}).status_code == 202
    gateway.wait_for_workers()
    first = gateway.get("/workers").json()["workers"][0]
    assert requests.delete(f"{gateway.url}/workers/{first['id']}", timeout=5).status_code == 202
    assert "handoff" in scene.same(gateway, random_prompt(31))
    stream.result()
    assert gateway.metric("baton:resumed_streams_total") == 0
    assert new.computed_tokens() == 1 + gateway.metric("baton:migrations_total", cause="drain")

    assert [gateway.post("/workers", {"url": url}).status_code for url in (new.url, "nonsense")] == [400, 400]
    assert gateway.post("/workers", {"url": old.url, "worker_type": "both"}).status_code == 400
    assert [worker["url"] for worker in gateway.get("/workers").json()["workers"]] == [prefill.url, new.url]


@pytest.mark.stage("integration")
def test_a_retry_takes_another_prefill_worker_and_none_means_a_fallback(scene):
    broken, good, decode = scene.workers("prefill", "prefill", "decode", disaggregation_fallback="error")
    gateway = scene.start(Gateway([SimpleNamespace(url=broken.url, bootstrap_port=free_port()), good], [decode]))
    assert all("handoff" in scene.same(gateway, random_prompt(40, seed)) for seed in range(4))
    assert decode.metric("baton:handoff_failures_total") > 0
    for worker in gateway.get("/workers").json()["workers"][:2]:
        requests.delete(f"{gateway.url}/workers/{worker['id']}", timeout=5)
    response = gateway.post("/generate", greedy(random_prompt(41), 1))
    assert response.status_code == 503 and "no prefill worker is up" in response.text
    assert decode.computed_tokens() == 4
