"""The HTTP API as clients and routers use it, on a pair of workers."""

import openai
import pytest
import requests

from support.oracle import oracle_for, random_prompt
from support.servers import ROUTERS, Worker, events, greedy, running, wait_until

MESSAGES = [{"role": "user", "content": "hello there"}]
EOS = 274


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return oracle_for(checkpoint("qwen2"))


@pytest.fixture(scope="module")
def servers(checkpoint):
    model = checkpoint("qwen2")
    workers = {mode: Worker(model, mode, served_model_name="tiny") for mode in ("prefill", "decode", "null")}
    with running(*workers.values()):
        routers = {name: kind([workers["prefill"]], [workers["decode"]]) for name, kind in ROUTERS.items()}
        with running(*routers.values()):
            yield workers | routers


@pytest.fixture(params=["null", *ROUTERS])
def server(request, servers):
    yield servers[request.param]
    for mode in ("prefill", "decode", "null"):
        servers[mode].assert_clean()
    assert servers["decode"].fallbacks() == 0


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_streamed_chat_is_transformers_greedy_reply(client, oracle):
    prompt = oracle.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = oracle.greedy(prompt, 12)
    options = {"model": "any", "messages": MESSAGES, "temperature": 0, "max_tokens": 12, "logprobs": True}
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == oracle.tokenizer.decode(expected, skip_special_tokens=True)
    logprobs = [
        entry.logprob for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content
    ]
    oracle.check_greedy(prompt, expected, logprobs)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 12)
    assert chunks[-1].choices[0].finish_reason == "length"


def test_seeded_samples_are_the_same_with_and_without_a_hand_off(client, server, servers):
    options = {
        "model": "any",
        "prompt": ["one", "another one"],
        "n": 3,
        "seed": 4,
        "max_tokens": 8,
        "frequency_penalty": 1,
    }
    expected = [choice["text"] for choice in servers["null"].post("/v1/completions", options).json()["choices"]]
    assert servers["gateway"].post("/flush_cache?timeout=5").ok
    computed = servers["prefill"].computed_tokens()
    streamed = [""] * 6
    for chunk in client.completions.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    prompt_tokens = servers["null"].post("/v1/completions", options).json()["usage"]["prompt_tokens"]
    assert servers["prefill"].computed_tokens() - computed == (0 if server is servers["null"] else prompt_tokens - 2)
    assert [choice.text for choice in client.completions.create(**options).choices] == streamed == expected
    assert len(set(expected)) == 6


def test_chat_samples_share_one_of_the_routers_rooms(client):
    reply = client.chat.completions.create(model="any", messages=MESSAGES, n=3, max_tokens=4)
    assert [choice.index for choice in reply.choices] == [0, 1, 2]


def test_the_first_token_is_like_any_other(client, oracle):
    def complete(token, max_tokens=8, **options):
        reply = client.completions.create(
            model="any", prompt="go", max_tokens=max_tokens, logit_bias={token: 100}, **options
        )
        return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens

    a = oracle.tokenizer.convert_tokens_to_ids("a")
    assert complete(EOS) == ("", "stop", 1)
    assert complete(a, extra_body={"stop_token_ids": [a]}) == ("", "stop", 1)
    assert complete(a, stop="aa") == ("", "stop", 2)
    assert complete(a, stop="ab", max_tokens=2) == ("aa", "length", 2)
    assert complete(a, max_tokens=1) == ("a", "length", 1)
    assert complete(EOS, extra_body={"min_tokens": 5})[1:] == ("stop", 6)
    assert complete(EOS, extra_body={"ignore_eos": True}) == ("", "length", 8)


BAD_REQUESTS = [
    ("/generate", {"input_ids": [1, 288]}, "288"),
    ("/generate", {"input_ids": [5] * 513}, "context length"),
    ("/generate", {"input_ids": [5] * 510, "sampling_params": {"max_new_tokens": 3}}, "context length"),
    ("/generate", {"text": "x", "sampling_params": {"stop_token_ids": [999]}}, "stop_token_ids"),
    ("/v1/completions", {"model": "m", "prompt": "x", "logit_bias": {"9999": 1}}, "logit_bias"),
    ("/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": "z" * 600}]}, "context length"),
]
BAD_TO_BATON_ALONE = [  # sglang-router refuses these itself
    ("/generate", {"input_ids": [-1]}, "-1"),
    ("/generate", {"text": ""}, "empty"),
    ("/generate", {"text": "word " * 5_000_000}, "needs over"),  # without tokenizing all of it
    ("/generate", {"text": "x", "sampling_params": {"top_p": 0}}, "top_p"),
    ("/generate", {"text": "x", "sampling_params": {"sampling_seed": 10**30}}, "seed"),
    ("/generate", {"text": "x", "sampling_params": {"n": 10**6}}, "n must be at most 1024"),
    ("/generate", {"text": ["x"] * 17, "sampling_params": {"n": 1024}}, "samples"),
    ("/v1/completions", {"prompt": "x", "logit_bias": {"5": 1e300}}, "logit_bias"),
    ("/v1/completions", {"prompt": "x", "temperature": -1}, "temperature"),
    ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
    ("/v1/chat/completions", {"messages": "hello"}, "messages"),
]


def test_bad_requests_get_400_and_harm_no_other(server, servers, oracle):
    prompt, is_baton = random_prompt(9), server is not servers["sglang-router"]
    with server.stream(greedy(prompt, 400)) as bystander:
        for route, body, named in BAD_REQUESTS + BAD_TO_BATON_ALONE * is_baton:
            for stream in (False, True):
                response = server.post(route, body | {"stream": stream})
                assert response.status_code == 400 and named in response.text, (body, response.text)
                if is_baton:
                    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
        assert requests.post(server.url + "/generate", data=b'{"text": ', timeout=5).status_code in (400, 415)
        oracle.check_result(prompt, list(events(bystander))[-1], 400)


@pytest.mark.parametrize("name", ["prefill", "decode", "null", "gateway"])
def test_a_server_describes_itself(servers, name):
    server = servers[name]
    for route in ("server_info", "model_info"):
        assert server.get(f"/{route}").json()["served_model_name"] == "tiny"
        assert server.get(f"/get_{route}").json().keys() == server.get(f"/{route}").json().keys()
    (model,) = server.get("/v1/models").json()["data"]
    assert (model["id"], model["owned_by"], model["max_model_len"]) == ("tiny", "sglang", 512)
    assert server.get("/health_generate").status_code == 200
    wait_until(lambda: server.get("/get_load").json()[0]["num_tokens"] == 0)
    assert server.metric("sglang:max_total_num_tokens", model_name="tiny") >= 2048


def test_a_decode_worker_serves_a_request_that_names_no_peer(servers, oracle):
    for seed, fields in enumerate([{}, {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0, "bootstrap_port": None}]):
        prompt, computed = random_prompt(20, seed), servers["decode"].computed_tokens()
        oracle.check_result(prompt, servers["decode"].generate(greedy(prompt, 3) | fields), 3)
        assert servers["decode"].computed_tokens() - computed == 20
    assert servers["decode"].fallbacks() == 0


def test_want_alone_starts_a_prefill(servers, oracle):
    prompt = random_prompt(21)
    result = servers["decode"].generate(greedy(prompt, 3) | servers["prefill"].address(2**63 - 1))
    oracle.check_result(prompt, result, 3)
    assert result["meta_info"]["handoff"]["tokens"] == 20


def test_prefill_answers_without_decode_and_its_optimistic_prefill_is_used(servers, oracle):
    prefill, prompt = servers["prefill"], random_prompt(23)
    body = greedy(prompt, 3) | prefill.address(77)
    assert prefill.generate(body)["output_ids"] == []
    computed = prefill.computed_tokens()
    oracle.check_result(prompt, servers["decode"].generate(body), 3)
    assert prefill.computed_tokens() == computed


def test_an_optimistic_prefill_that_was_tokenized_differently_is_not_used(servers, oracle):
    prefill, prompt = servers["prefill"], random_prompt(24)
    prefill.generate(greedy(random_prompt(24, seed=1), 3) | prefill.address(78))
    oracle.check_result(prompt, servers["decode"].generate(greedy(prompt, 3) | prefill.address(78)), 3)
    prefill.assert_clean(timeout_s=1)


@pytest.mark.parametrize("name", ["null", "gateway"])
def test_abort_and_flush(servers, name):
    server, prompt = servers[name], random_prompt(12, seed=name)
    with server.stream(greedy(prompt, 500, n=64) | {"rid": "doomed-1"}) as response:
        stream = events(response)
        next(stream)
        assert server.post("/flush_cache").status_code == 400
        assert server.post("/abort_request", {"rid": "doomed"}).ok
        finishes = [finish["type"] for event in stream if (finish := event["meta_info"]["finish_reason"])]
    assert len(finishes) == 64 and "abort" in finishes
    assert server.generate(greedy(prompt, 1))["meta_info"]["cached_tokens"] == 8
    assert server.post("/flush_cache?timeout=5").text.startswith("Cache flushed.")
    assert server.generate(greedy(prompt, 1))["meta_info"]["cached_tokens"] == 0


def test_a_salt_keeps_prefixes_apart_on_both_sides(servers):
    body = greedy(random_prompt(27), 1)
    cached = [servers["gateway"].generate(body | {"cache_salt": salt})["meta_info"]["cached_tokens"] for salt in "aba"]
    assert cached == [0, 0, 24]


def test_the_gateway_ignores_a_clients_bootstrap_fields(servers):
    fields = {"bootstrap_host": "127.0.0.1", "bootstrap_port": servers["null"].port, "bootstrap_room": 1}
    assert "handoff" in servers["gateway"].generate(greedy(random_prompt(28), 1) | fields)["meta_info"]


def test_request_metrics_count_what_was_served(servers):
    worker = servers["null"]
    names = [
        "num_requests_total",
        "prompt_tokens_total",
        "generation_tokens_total",
        "time_to_first_token_seconds_count",
    ]
    worker.generate(greedy([1], 1))
    before = [worker.metric(f"sglang:{name}", engine_type="unified", is_streaming="false") for name in names]
    worker.generate(greedy(random_prompt(10), 7))
    after = [worker.metric(f"sglang:{name}", engine_type="unified", is_streaming="false") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [1, 10, 7, 1]
    assert worker.load()["num_used_tokens"] == 0 < worker.metric("sglang:kv_evictable_tokens")
