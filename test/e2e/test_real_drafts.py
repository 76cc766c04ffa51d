"""SmolLM2-360M-Instruct from the hub gives the same replies through a hand-off, whether or not it speculates."""

import pytest

from support.servers import Gateway, Worker, in_parallel, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(1800)]

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = {"dtype": "float32", "page_size": None, "max_total_tokens": 1024}
QUESTIONS = ["Repeat three times: the baton passes from hand to hand.", "Why is the sky blue?"]
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.1, "seed": 7}]


def chat(prefill, **flags):
    """Returns each reply's tokens with their logprobs, and the tokens gained by a verification."""
    bodies = [
        {"model": MODEL, "messages": [{"role": "user", "content": question}], "max_tokens": 24, "logprobs": True} | own
        for question in QUESTIONS
        for own in SAMPLINGS
    ]
    with (
        running(Worker(MODEL, "decode", **FLAGS, **flags), timeout_s=900) as decode,
        running(Gateway([prefill], [decode])) as gateway,
    ):
        gateway.wait_for_workers()
        replies = in_parallel(lambda body: gateway.post("/v1/chat/completions", body, timeout=900).json(), bodies)
        assert decode.fallbacks() == 0 and decode.metric("baton:handoff_tokens_total") > 0
        decode.assert_clean(timeout_s=60)
        accept_length = decode.metric("sglang:spec_accept_length")
    return [reply["choices"][0]["logprobs"]["content"] for reply in replies], accept_length


@pytest.fixture(scope="module")
def prefill():
    with running(Worker(MODEL, "prefill", **FLAGS), timeout_s=900) as worker:
        yield worker


@pytest.fixture(scope="module")
def plain_replies(prefill):
    return chat(prefill)[0]


@pytest.mark.parametrize(("algorithm", "draft", "min_length"), [("STANDALONE", DRAFT, 2.0), ("NGRAM", None, 1.1)])
def test_greedy_and_seeded_replies_are_those_without_speculation(prefill, plain_replies, algorithm, draft, min_length):
    replies, accept_length = chat(
        prefill, speculative_algorithm=algorithm, speculative_draft_model_path=draft, disable_adaptive_speculation=True
    )
    for reply, plain in zip(replies, plain_replies, strict=True):
        assert [entry["token"] for entry in reply] == [entry["token"] for entry in plain]
        assert [entry["logprob"] for entry in reply] == pytest.approx([entry["logprob"] for entry in plain], abs=1e-3)
    assert accept_length > min_length
