"""The smg router, sglang-router's successor, in front of a pair of workers."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.oracle import random_prompt
from support.servers import SglangRouter, events, greedy, running, wait_until
from support.tools import OFFLINE

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

CLIENT = "smg"
TEXT = "Tell me, in your own words, how the weather is."
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Smg(SglangRouter):
    """It takes the same flags."""

    def __init__(self, tool, pair, ranks=1, **options):
        self._python = str(tool.python)
        super().__init__([pair.prefill], [pair.decode], **options)
        self._workers *= ranks

    def start(self):
        self._command[:3] = self._python, "-m", "smg.launch_router"
        self._env |= OFFLINE
        return super().start()


@pytest.fixture(scope="module")
def router(tool, shared_pair):
    with running(Smg(tool, shared_pair)) as router:
        assert {host for host, _ in router.listeners()} == {"127.0.0.1"}
        yield router


@pytest.fixture
def client(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def check_reply(create, oracle, prompt, stream, text_of, /, **fields):
    """Both samples are transformers' greedy reply, and the prompt counts once."""
    fields |= {"model": "tiny", "temperature": 0, "max_tokens": 12, "n": 2}
    parts = (
        list(create(stream=True, stream_options={"include_usage": True}, **fields)) if stream else [create(**fields)]
    )
    reply = oracle.greedy(prompt, 12)
    for index in range(2):
        choices = [choice for part in parts for choice in part.choices if choice.index == index]
        assert "".join(map(text_of, choices)) == oracle.tokenizer.decode(reply, skip_special_tokens=True)
        assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (len(prompt), 24)


@streamed_and_not
def test_a_chat(client, pair, stream):
    def text_of(choice):
        return (choice.delta if stream else choice.message).content or ""

    messages = [{"role": "user", "content": TEXT}]
    prompt = pair.oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    check_reply(client.chat.completions.create, pair.oracle, prompt, stream, text_of, messages=messages)


@streamed_and_not
def test_a_completion(client, pair, stream):
    prompt = pair.oracle.tokenizer.encode(TEXT)
    check_reply(client.completions.create, pair.oracle, prompt, stream, lambda choice: choice.text, prompt=TEXT)


def greedy_text(oracle, messages):
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return oracle.tokenizer.decode(oracle.greedy(prompt, 16), skip_special_tokens=True)


@streamed_and_not
def test_a_response_goes_on_from_one_that_only_decode_has_stored(client, pair, stream):
    messages, previous = [], openai.omit
    for text in (TEXT, "And tomorrow?"):
        fields = {"input": text, "previous_response_id": previous, "temperature": 0, "max_output_tokens": 16}
        response = client.responses.create(model="tiny", stream=stream, **fields)
        response = list(response)[-1].response if stream else response
        messages.append({"role": "user", "content": text})
        assert response.output_text == greedy_text(pair.oracle, messages)
        messages.append({"role": "assistant", "content": response.output_text})
        previous = response.id


@streamed_and_not
def test_a_message(router, pair, stream):
    body = {"model": "tiny", "messages": [{"role": "user", "content": TEXT}]}
    response = router.post("/v1/messages", body | {"max_tokens": 16, "temperature": 0, "stream": stream})
    assert response.status_code == 200, response.text
    if stream:
        sent = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith(b"data: ")]
        assert sent[-1]["type"] == "message_stop"
        usage, blocks = sent[0]["message"]["usage"], [e["delta"] for e in sent if e["type"] == "content_block_delta"]
    else:
        usage, blocks = response.json()["usage"], response.json()["content"]
    assert "".join(block["text"] for block in blocks) == greedy_text(pair.oracle, body["messages"])
    assert router.post("/v1/messages/count_tokens", body).json()["input_tokens"] == usage["input_tokens"]


@streamed_and_not
def test_generate(router, pair, stream):
    prompt = random_prompt(40)
    with router.post("/generate", greedy(prompt, 10) | {"stream": stream}) as response:
        assert response.status_code == 200, response.text
        result = list(events(response))[-1] if stream else response.json()
    pair.oracle.check_result(prompt, result, 10)
    assert result["meta_info"]["handoff"]["tokens"] == 39


def test_a_flush_reaches_both_workers(router, pair):
    def computed_and_moved():
        computed = pair.prefill.computed_tokens()
        info = router.generate(greedy(random_prompt(40), 1))["meta_info"]
        for worker in (pair.prefill, pair.decode):
            worker.assert_clean()
        return pair.prefill.computed_tokens() - computed, info["handoff"]["tokens"]

    assert [computed_and_moved(), computed_and_moved()] == [(39, 39), (7, 7)]
    assert router.post("/flush_cache").status_code == 200
    assert computed_and_moved() == (39, 39)


def test_a_salt_keeps_the_caches_of_chats_apart(client, pair):
    def cached_tokens(salt):
        messages, extra = [{"role": "user", "content": TEXT * 3}], {"cache_salt": salt, "routed_dp_rank": 0}
        reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=1, extra_body=extra)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(salt) > 0 for salt in "aab"] == [False, True, False]


def test_it_reads_the_load_of_each_rank(tool, pair):
    def on_decode():
        loads = (load for load in router.get("/get_loads").json()["loads"] if load["worker"] == pair.decode.url)
        return sorted((load["num_total_reqs"], load["max_total_num_tokens"]) for load in loads)

    with running(Smg(tool, pair, load_monitor_interval=1)) as router, ThreadPoolExecutor(1) as pool:
        assert pair.prefill.post("/pause_generation", {"mode": "in_place"}).ok
        try:
            reply = pool.submit(router.generate, greedy(random_prompt(40), 2))
            wait_until(lambda: on_decode() == [(0, 65536), (1, 65536)], 30, on_decode, period_s=0.2)
        finally:
            assert pair.prefill.post("/continue_generation").ok
        reply.result()


def test_a_profile_reaches_both_workers(router, pair, tmp_path):
    response = router.post("/start_profile", {"output_dir": str(tmp_path)})
    assert response.status_code == 200, response.text
    router.generate(greedy([random_prompt(40, seed) for seed in range(4)], 3))
    response = router.post("/stop_profile")
    assert response.status_code == 200, response.text
    wait_until(lambda: len(list(tmp_path.glob("*.json.gz"))) == 4, 60, "a trace for each rank of both workers")


def test_dp_aware_routing_names_the_ranks(tool, pair):
    """Left to themselves, the workers would give each long prompt a rank of its own."""

    def computed():
        return [[worker.computed_tokens(dp_rank=rank) for rank in "01"] for worker in (pair.prefill, pair.decode)]

    prompts, before = [random_prompt(length) for length in (400, 20, 401, 21)], computed()
    with running(Smg(tool, pair, ranks=2, dp_aware=True, policy="round_robin")) as router:
        for prompt in prompts:
            pair.oracle.check_result(prompt, router.generate(greedy(prompt, 4)), 4)
    on_prefill, on_decode = (sorted(map(float.__sub__, *counts)) for counts in zip(computed(), before, strict=True))
    assert (on_prefill, on_decode) == ([19 + 20, 399 + 400], [2, 2])
