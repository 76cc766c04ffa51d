"""The gateway renders and parses a request as the worker that answers it would."""

import pytest
import requests

from support.oracle import random_prompt
from support.servers import Gateway, Worker, events, in_parallel

pytestmark = pytest.mark.stage("integration")

MESSAGES = [{"role": "user", "content": "hello"}]
CHAT = {"messages": MESSAGES, "temperature": 0, "max_tokens": 8, "ignore_eos": True}
THINKING = "{% for message in messages %}{{ message.role }} says {{ message.content }}. {% endfor %}<think>"


@pytest.fixture
def thinking(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(THINKING)
    return {"chat_template": template, "served_model_name": "new"}


def chat(server, stream=False):
    """The length of the prompt, the reasoning and the content."""
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with server.post("/v1/chat/completions", CHAT | options) as response:
        assert response.status_code == 200, response.text
        parts = list(events(response)) if stream else [response.json()]
    messages = [choice["delta" if stream else "message"] for part in parts for choice in part["choices"]]
    texts = ("".join(message.get(key) or "" for message in messages) for key in ("reasoning_content", "content"))
    return parts[-1]["usage"]["prompt_tokens"], *texts


def manners(server):
    return {
        "whole": chat(server),
        "streamed": chat(server, stream=True),
        "tokens": server.post("/tokenize", {"messages": MESSAGES}).json(),
        "models": [model["id"] for model in server.get("/v1/models").json()["data"]],
        "path": server.get("/model_info").json()["model_path"],
    }


def test_it_follows_a_worker_that_restarts_with_another_template_or_parser(scene, thinking):
    prefill, decode = scene.workers("prefill", "decode")
    gateway = scene.start(Gateway([prefill], [decode]))
    seen = [manners(decode)]
    assert manners(gateway) == seen[0]
    for flags in (thinking, thinking | {"reasoning_parser": "qwen3"}):
        decode.kill()
        decode = scene.start(scene.worker("decode", port=decode.port, **flags))
        gateway.wait_for_workers()
        assert manners(decode)["whole"] not in [each["whole"] for each in seen]
        seen.append(manners(decode))
        assert manners(gateway) == seen[-1]
    assert "handoff" in scene.same(gateway, random_prompt(30))


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["other weights", "another architecture"])
def test_it_follows_a_new_model_once_the_old_one_is_removed(scene, checkpoint, thinking, family):
    model = checkpoint(family, seed=1, max_position_embeddings=16384)
    old, new = scene.start(scene.worker("decode"), Worker(model, "decode", **thinking))
    gateway = scene.start(Gateway([], [old]))
    (listed,) = gateway.get("/workers").json()["workers"]
    assert gateway.post("/workers", {"url": new.url, "worker_type": "decode"}).ok
    gateway.wait_for_workers()
    assert manners(old) != manners(new)
    assert manners(gateway) == manners(old) | {"models": [*manners(old)["models"], "new"]}
    assert requests.delete(f"{gateway.url}/workers/{listed['id']}", timeout=5).status_code == 202
    assert manners(gateway) == manners(new)


def test_workers_with_different_templates_serve_side_by_side(scene, thinking):
    prefill, *decodes = scene.start(
        scene.worker("prefill"), scene.worker("decode"), scene.worker("decode", reasoning_parser="qwen3", **thinking)
    )
    gateway = scene.start(Gateway([prefill], decodes))
    expected = [chat(decode) for decode in decodes]
    before = [decode.metric("sglang:num_requests_total") for decode in decodes]
    replies = in_parallel(lambda index: chat(gateway, stream=index % 2), range(16))
    replies += [chat(gateway, stream) for stream in (False, False, True, True)]
    answered = [each.metric("sglang:num_requests_total") - then for each, then in zip(decodes, before, strict=True)]
    assert list(map(replies.count, expected)) == answered and sum(answered) == 20 and min(answered) > 0

    assert decodes[0].post("/pause_generation", {"mode": "in_place"}).ok
    # One that was rendered before the gateway heard of the pause moves with its prompt and its parser.
    assert set(in_parallel(lambda index: chat(gateway, stream=index % 2), range(8))) <= set(expected)
    assert in_parallel(lambda index: chat(gateway, stream=index % 2), range(8)) == [expected[1]] * 8
