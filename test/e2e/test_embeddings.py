"""Embeddings from a real worker, by every way in, against transformers' last hidden state."""

import asyncio

import openai
import pytest
import torch

import baton
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Server, Worker, free_port, greedy, running, wait_until

CONTEXT_LENGTH = 64
OPTIONS = {"is_embedding": True, "chunked_prefill_size": 8, "context_length": CONTEXT_LENGTH}


class RegularRouter(Server):
    """sglang-router serves embeddings only without `--pd-disaggregation`."""

    health_route = "/readiness"

    def __init__(self, worker):
        loopback = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        super().__init__(["-m", "sglang_router.launch_router", "--worker-urls", worker.url, *loopback], free_port())


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3")


@pytest.fixture(scope="module")
def check(model):
    oracle = oracle_for(model)

    @torch.inference_mode()
    def check(prompts, vectors, dimensions=None):
        for prompt, vector in zip(prompts, vectors, strict=True):
            tokens = oracle.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            hidden = oracle.model.model(torch.tensor([tokens])).last_hidden_state[0, -1, :dimensions]
            assert vector == pytest.approx((hidden / hidden.norm()).tolist(), abs=2e-5)

    return check


@pytest.fixture(scope="module")
def servers(model):
    worker = Worker(model, "prefill", **OPTIONS)  # a mode that an embedding worker must ignore
    with running(worker, Gateway([], [worker])) as (_, gateway), running(RegularRouter(worker)) as router:
        yield {"worker": worker, "gateway": gateway, "sglang-router": router}


@pytest.fixture
def worker(servers):
    yield servers["worker"]
    servers["worker"].assert_clean()


def embed(server, input, **options):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        reply = client.embeddings.create(model="any", input=input, **options)
    return [item.embedding for item in reply.data], reply.usage


def listed(gateway, worker, role):
    """What the gateway holds against a worker, once it has heard from it."""
    id = gateway.post("/workers", {"url": worker.url, "worker_type": role}).json()["worker_id"]
    wait_until(lambda: gateway.get(f"/workers/{id}").json()["problem"] != "it has not answered yet")
    return gateway.get(f"/workers/{id}").json()["problem"]


@pytest.mark.parametrize("name", ["worker", "gateway", "sglang-router"])
def test_the_sdk_gets_the_last_hidden_state(servers, worker, check, name):
    prompts = [random_prompt(length, name) for length in (1, 5, 8, 9, 30, CONTEXT_LENGTH)]
    for cached_tokens in (0, sum((len(prompt) - 1) // 4 * 4 for prompt in prompts)):
        vectors, usage = embed(servers[name], prompts)
        check(prompts, vectors)
        assert usage.prompt_tokens == sum(map(len, prompts))
        assert usage.prompt_tokens_details == {"cached_tokens": cached_tokens}
    texts = ["hello", "the world is longer than one chunk"]
    check(texts, embed(servers[name], texts, encoding_format="float", dimensions=16)[0], dimensions=16)


@pytest.mark.parametrize("name", ["worker", "gateway"])
def test_encode_ignores_bootstrap_fields_and_is_counted(servers, worker, check, name):
    server, prompt = servers[name], random_prompt(21, name)

    def encode(**fields):
        reply = server.post("/encode", {"input_ids": prompt, **worker.address(7), **fields}).json()
        check([prompt], [reply["embedding"]])
        return reply["meta_info"]["cached_tokens"]

    def counts():
        kinds = ("num_requests", "prompt_tokens", "cached_tokens", "generation_tokens")
        return [server.metric(f"sglang:{kind}_total") for kind in kinds]

    assert encode() == 0
    before = counts()
    assert (encode(), encode(cache_salt="other")) == (20, 0)
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [2, 42, 20, 0]


@pytest.mark.parametrize("name", ["worker", "gateway"])
def test_it_says_what_it_serves(servers, worker, name):
    server = servers[name]
    assert server.get("/model_info").json()["is_generation"] is False
    assert server.get("/server_info").json()["max_req_input_len"] == CONTEXT_LENGTH
    assert server.get("/health_generate").status_code == 200
    assert server.post("/generate", {"text": "hi"}).status_code == 400
    error = server.post("/v1/embeddings", {"input": random_prompt(CONTEXT_LENGTH + 1)}).json()["error"]
    assert error["code"] == "context_length_exceeded"


@pytest.mark.stage("integration")
def test_the_gateway_does_not_mix_the_two_kinds(model, worker, check):
    generating, prefill, spare = Worker(model), Worker(model, "prefill"), Worker(model, "prefill", **OPTIONS)
    embeds, generates = Gateway([prefill], [worker]), Gateway([], [generating])
    with running(generating, prefill, spare, embeds, generates):
        embeds.wait_for_workers()
        assert "--is-embedding is on here and off there" in listed(embeds, generating, "decode")
        assert "--is-embedding is off here and on there" in listed(generates, worker, "decode")
        assert "need no hand-off" in listed(embeds, spare, "prefill")
        check(["hello"], embed(embeds, "hello")[0])
        assert prefill.computed_tokens() == 0
        oracle_for(model).check_result([1, 2], generates.generate(greedy([1, 2], 3)), 3)
        assert generates.post("/v1/embeddings", {"input": "hello"}).status_code == 400


@pytest.mark.stage("integration")
def test_up_makes_every_worker_a_whole_one(model, check):
    arguments = ["-m", "baton.cli", "up", "--model", model, "--is-embedding", "--device", "cpu"]
    with running(Server(arguments, free_port())) as up:
        workers = up.get("/workers").json()["workers"]
        assert [(each["worker_type"], each["is_healthy"]) for each in workers] == [("decode", True)] * 2
        prompts = [random_prompt(length) for length in (3, 20, 40)]
        check(prompts, embed(up, prompts)[0])


@pytest.mark.stage("integration")
def test_the_engine_encodes(model, check):
    with baton.Engine(model, device="cpu", max_total_tokens=2048, **OPTIONS) as engine:
        results = [*engine.encode(["hello", "world"]), asyncio.run(engine.async_encode(input_ids=[1, 2]))]
        check(["hello", "world", [1, 2]], [result["embedding"] for result in results])
        with pytest.raises(baton.RequestError, match="--is-embedding"):
            engine.generate("hello")
