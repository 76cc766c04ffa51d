"""What sgl-router adds to a request: a rank in a header, a chat's tokens, and fields of `/generate` for a chat."""

import pytest
import requests

from baton.server.checks import longest_with_logprobs
from unit.api import servers
from unit.api.scripted import CHAT, CONTEXT_LENGTH, GENERATE, MINIMAL

HEADER = "X-Data-Parallel-Rank"


@pytest.fixture(scope="module")
def worker():
    with servers.worker() as running:
        yield running


def rank_sent(worker, path, header=None, **fields):
    """The rank that the engine is asked for, or the message of the refusal."""
    body = MINIMAL[path] | fields
    reply = requests.post(worker.url + path, json=body, headers={HEADER: header}, timeout=10)
    if reply.ok:
        return worker.service.frontend.backend.submits[-1].dp_rank
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("path", MINIMAL)
def test_the_header_names_the_rank_of_its_own_request_whatever_the_body_says(worker, path):
    assert rank_sent(worker, path, "0") == rank_sent(worker, path, "0", routed_dp_rank=9) == 0
    assert rank_sent(worker, path) is None


@pytest.mark.parametrize(
    ("header", "cause"),
    [("1", "from 0 to 0, not 1"), ("-1", "not -1"), *((text, "whole number") for text in ("", "a", "0_0", "9" * 5000))],
    ids=lambda text: text[:12],
)
def test_a_bad_header_is_named(worker, header, cause):
    message = rank_sent(worker, GENERATE, header)
    assert HEADER in message and cause in message


def test_the_gateway_refuses_the_header(worker):
    with servers.gateway(worker) as gateway:
        message = rank_sent(gateway, GENERATE, "0")
    assert HEADER in message and "the gateway chooses" in message


def test_a_chats_own_tokens_are_its_prompt(stage):
    assert stage.server.post(CHAT, MINIMAL[CHAT] | {"input_ids": [5, 6, 7]}).ok
    assert list(stage.submits[-1].prompt) == [5, 6, 7]
    refusal = stage.server.post(CHAT, MINIMAL[CHAT] | {"input_ids": [10**6]})
    assert refusal.status_code == 400 and refusal.json()["error"]["param"] == "input_ids"


def test_a_null_limit_is_the_rest_of_each_prompts_context(server):
    def limits(sampling, **fields):
        body = {"text": None, "input_ids": [[1], [1, 2, 3]], "sampling_params": sampling, **fields}
        return [job.params.max_new_tokens for job in server.jobs(GENERATE, body)]

    assert limits({"max_new_tokens": None}) == [CONTEXT_LENGTH - 1, CONTEXT_LENGTH - 3]
    assert limits([{"max_new_tokens": None}, {}]) == [CONTEXT_LENGTH - 1, 128]
    assert limits({"max_new_tokens": None}, return_logprob=True, top_logprobs_num=100_000) == (
        [longest_with_logprobs(1, 100_000)] * 2
    )


@pytest.mark.parametrize(("is_required", "text"), [(True, "so</think>42"), (False, "42")])
def test_required_reasoning_comes_before_a_constraint(stage, is_required, text):
    stage.reset(text, reasoning_parser="qwen3")
    body = {"text": "hi", "sampling_params": {"regex": "[0-9]+"}, "require_reasoning": is_required}
    info = stage.server.post(GENERATE, body).json()["meta_info"]
    assert info["finish_reason"]["type"] == "stop" and bool(info["reasoning_tokens"]) == is_required
