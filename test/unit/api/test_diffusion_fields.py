"""A diffusion model refuses what needs tokens in order, and names the field as the client sent it."""

import pytest
import requests

from baton.core.messages import Grammar, SamplingParams, Submit
from baton.core.tokens import packed
from baton.utils.errors import RequestError
from unit.api.scripted import CHAT, COMPLETIONS, GENERATE, MINIMAL

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODIES = MINIMAL | {RESPONSES: {"input": "hi"}, MESSAGES: MINIMAL[CHAT] | {"max_tokens": 4}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
STRICT = {"type": "function", "function": {"name": "f", "strict": True}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"presence_penalty": 0.5}, "presence_penalty"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tools": [F], "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [F, G], "tool_choice": {"type": "allowed_tools", "tools": [F]}}, "tool_choice"),
        (CHAT, {"tools": [STRICT]}, "tools"),
        (COMPLETIONS, {"logprobs": 1, "echo": True}, "logprobs"),
        (COMPLETIONS, {"regex": "a"}, "regex"),
        (GENERATE, {"return_logprob": True}, "return_logprob"),
        (GENERATE, {"sampling_params": {"json_schema": '{"type": "object"}'}}, "json_schema"),
        (RESPONSES, {"text": {"format": FORMAT}}, "text.format"),
    ],
)
def test_the_error_names_the_clients_field(stage, path, fields, param):
    stage.reset(is_diffusion=True, tool_call_parser="qwen25")
    response = requests.post(stage.server.url + path, json=BODIES[path] | fields, timeout=30)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, param, "unsupported_parameter")
    assert "has no meaning for a diffusion model" in error["message"] and not stage.submits


@pytest.mark.parametrize("field", ["output_config.format", "output_format"])
def test_a_message_names_the_place_in_which_its_format_came(stage, field):
    format = {"type": "json_schema", "schema": {"type": "thing"}}
    fields = {field: format} if field == "output_format" else {"output_config": {"format": format}}
    response = requests.post(stage.server.url + MESSAGES, json=BODIES[MESSAGES] | fields, timeout=30)
    assert response.json()["error"]["message"].startswith(f"{field} cannot be enforced")


def test_a_grammar_from_the_relay_is_refused_too(stage):
    stage.reset(is_diffusion=True)
    with pytest.raises(RequestError, match="no meaning for a diffusion model"):
        stage.frontend.check_tokens(Submit(0, packed([1]), SamplingParams(4, grammar=Grammar("{}"))))
