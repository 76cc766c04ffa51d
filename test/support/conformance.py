"""Asks an OpenAI route for a plain reply and for a stream, and insists that they say the same."""

import itertools

import pytest

from support.servers import events

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_ROOMS = itertools.count(0, 100)


class Direct:
    """A pair of workers with no router: both get the body, with bootstrap fields."""

    def __init__(self, prefill, decode):
        self._prefill, self._decode = prefill, decode
        self.url = decode.url

    def post(self, route, body, **options):
        body = body | self._prefill.address(next(_ROOMS))
        self._prefill.post(route, body)
        return self._decode.post(route, body, **options)


def ask(server, route, **fields):
    """Returns each choice as a flat dictionary, and the counts of prompt, reply and reasoning tokens."""
    body = {"model": "any", "temperature": 0} | fields
    response = server.post(route, body)
    assert response.status_code == 200, response.text
    plain = response.json()
    assert [choice["index"] for choice in plain["choices"]] == list(range(len(plain["choices"])))
    choices = [_joined([choice]) for choice in plain["choices"]]

    *chunks, last = events(server.post(route, body | {"stream": True, "stream_options": {"include_usage": True}}))
    assert last["choices"] == [] and _counts(last) == _counts(plain)
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    parts = [choice for chunk in chunks for choice in chunk["choices"]]
    assert {part["index"] for part in parts} == set(range(len(choices)))
    for index, choice in enumerate(choices):
        assert _joined([part for part in parts if part["index"] == index]) == _roughly(choice)
    return choices, _counts(plain)


def _counts(reply):
    usage = reply["usage"]
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return usage["prompt_tokens"], usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]


def _joined(parts):
    assert [part["finish_reason"] is not None for part in parts] == [False] * (len(parts) - 1) + [True]
    whole = {"text": "", "reasoning": "", "calls": [], "finish": parts[-1]["finish_reason"]}
    for part in parts:
        message = part.get("message") or part.get("delta") or {"content": part["text"]}
        whole["text"] += message.get("content") or ""
        whole["reasoning"] += message.get("reasoning_content", "")
        for call in message.get("tool_calls", ()):
            if "id" in call:
                whole["calls"].append([call["function"]["name"], ""])
            assert call.get("index", len(whole["calls"]) - 1) == len(whole["calls"]) - 1
            whole["calls"][-1][1] += call["function"]["arguments"]
        for name, column in (part["logprobs"] or {}).items():
            whole.setdefault(name, []).extend(column)
        if "prompt_token_ids" in part:
            whole["prompt"] = whole.get("prompt", []) + part["prompt_token_ids"]
    return whole


def _roughly(value):
    """A second request finds its prompt cached, which changes the last digits."""
    if isinstance(value, dict):
        return {key: _roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_roughly, value))
    return pytest.approx(value, abs=2e-4) if isinstance(value, float) else value
