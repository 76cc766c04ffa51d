"""Real weights from the hub, through a hand-off, with the flags' defaults."""

import openai
import pytest
import transformers

from baton.models.loader.source import locate
from benchmark.cpu.int4 import linear_bytes, write_int4
from support.oracle import Oracle
from support.servers import ROUTERS, Gateway, Worker, greedy, in_parallel, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
FLAGS = {"page_size": None, "max_total_tokens": None, "chunked_prefill_size": 128}
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about relay races.",
    "Summarise: " + "Rivers run to the sea. " * 40,
]


def test_a_mixture_of_experts():
    """transformers takes 5.3 GB for the model in fp32, so it loads that only after the workers have gone."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(EXPERTS)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    flags = FLAGS | {"max_total_tokens": 2048}
    prefill, decode = Worker(EXPERTS, "prefill", **flags), Worker(EXPERTS, "decode", **flags)
    with running(prefill, decode, timeout_s=600), running(Gateway([prefill], [decode])) as gateway:
        results = in_parallel(lambda prompt: gateway.generate(greedy(prompt, 16)), prompts)
        assert decode.computed_tokens() == len(prompts) and decode.fallbacks() == 0
        for worker in (prefill, decode):
            worker.assert_clean()
    assert "Paris" in results[0]["text"]
    oracle = Oracle(EXPERTS)
    for prompt, result in zip(prompts, results, strict=True):
        oracle.check_result(prompt, result, 16)


def test_int4_weights_answer_sensibly(tmp_path):
    folder = write_int4(locate(MODEL), tmp_path)
    assert linear_bytes(folder) < linear_bytes(locate(MODEL)) / 3
    prefill, decode = Worker(folder, "prefill", **FLAGS), Worker(folder, "decode", **FLAGS)
    with running(prefill, decode, timeout_s=600), running(Gateway([prefill], [decode])) as gateway:
        with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
            messages = [{"role": "user", "content": QUESTIONS[0]}]
            reply = client.chat.completions.create(model=str(folder), messages=messages, temperature=0, max_tokens=16)
        assert decode.computed_tokens() == 1 and decode.fallbacks() == 0
    assert "The capital of France is Paris" in reply.choices[0].message.content


@pytest.fixture(scope="module")
def workers():
    with running(Worker(MODEL, "prefill", **FLAGS), Worker(MODEL, "decode", **FLAGS), timeout_s=600) as workers:
        yield workers


@pytest.mark.parametrize("router", ROUTERS)
def test_the_openai_client_streams_transformers_answer(workers, router):
    oracle, (prefill, decode) = Oracle(MODEL), workers

    def chat(question):
        messages = [{"role": "user", "content": question}]
        stream = client.chat.completions.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=24, logprobs=True, stream=True
        )
        return messages, [chunk.choices[0] for chunk in stream]

    with running(ROUTERS[router]([prefill], [decode])) as server:
        assert server.post("/flush_cache").ok
        computed = decode.computed_tokens()
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            chats = in_parallel(chat, QUESTIONS)
    for messages, choices in chats:
        prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = oracle.greedy(prompt, 24)
        assert "".join(c.delta.content or "" for c in choices) == oracle.tokenizer.decode(
            expected, skip_special_tokens=True
        )
        oracle.check_greedy(
            prompt, expected, [entry.logprob for c in choices if c.logprobs for entry in c.logprobs.content]
        )
    assert "Paris" in "".join(choice.delta.content or "" for choice in chats[0][1])
    assert decode.computed_tokens() - computed == len(QUESTIONS) and decode.fallbacks() == 0
    for worker in workers:
        worker.assert_clean()
