"""The fields of OpenAI, SGLang and vLLM: each is obeyed, refused, or documented as having no effect."""

import re
from contextlib import closing
from pathlib import Path

import pytest
import requests
from msgspec.structs import replace
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat_create_params

from baton.server.api import chat, completions, embeddings, native
from baton.server.api.chat_request import ChatRequest
from baton.server.api.openai_base import StreamOptions
from baton.server.api.unsupported import UNSUPPORTED
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from unit.api.scripted import CHAT, COMPLETIONS, EMBEDDINGS, ENCODE, GENERATE, MINIMAL, delta
from unit.api.test_frontend import HELLO, LENGTH, Puppet
from unit.text.replies import END, OTHER_SPECIAL, text_files

MANUAL = Path(__file__).parents[3] / "docs" / "api.md"
TOOLS = [{"type": "function", "function": {"name": "lookup"}}]
WITH_BOS = replace(text_files(), special_tokens={"bos_token": OTHER_SPECIAL, "eos_token": END}, needs_bos=True)


def names_taken_by(model):
    for name, field in model.model_fields.items():
        alias = field.validation_alias or name
        yield from getattr(alias, "choices", [alias])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (chat_create_params.CompletionCreateParamsStreaming, ChatRequest),
        (completion_create_params.CompletionCreateParamsStreaming, completions.CompletionRequest),
        (embedding_create_params.EmbeddingCreateParams, embeddings.OpenAIEmbeddingRequest),
        (ChatCompletionStreamOptionsParam, StreamOptions),
    ],
)
def test_every_field_of_openais_client_is_accounted_for(theirs, ours):
    section = MANUAL.read_text().partition("### Fields with no effect")[2].partition("\n#")[0]
    without_effect = set(re.findall(r"`(\w+)`", section))
    assert not without_effect & UNSUPPORTED.keys()
    assert theirs.__annotations__.keys() - {*names_taken_by(ours), *UNSUPPORTED, *without_effect} == set()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, GENERATE, EMBEDDINGS, ENCODE])
@pytest.mark.parametrize(("served", "model"), [("m", "m:sql"), ("m", "base:sql"), ("s3://b/m:1", "s3://b/m:1:sql")])
def test_an_adapter_is_refused_by_name(server, frontend, path, served, model):
    size = None if path in MINIMAL else 2
    frontend.card = replace(frontend.card, served_model_name=served, embedding_size=size)
    error = server.refusal(path, {"model": model})
    assert (error["param"], error["code"]) == ("model", "unsupported_parameter") and "'sql'" in error["message"]


@pytest.mark.parametrize(
    "model", ["org:m", "gpt-4o", "qwen3:8b", "a:8x7b", "a:e4b", "llama3:latest", "s3://bucket/m", "other:"]
)
def test_any_other_name_is_served(server, frontend, model):
    frontend.card = replace(frontend.card, served_model_name="org:m")
    assert server.post(CHAT, {"model": model}).json()["model"] == "org:m"


@pytest.mark.parametrize(
    ("fields", "is_on", "effort"),
    [
        ({}, None, None),
        ({"reasoning_effort": "none"}, False, "none"),
        ({"reasoning_effort": "high"}, True, "high"),
        ({"reasoning_effort": 0}, True, 0),
        ({"reasoning": {"effort": "off"}, "reasoning_effort": "low"}, False, "none"),
        ({"reasoning": {"enabled": True}}, True, None),
        ({"reasoning": "low"}, True, "low"),
        ({"thinking": "disabled"}, False, None),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, False, "low"),
        ({"enable_thinking": False}, False, None),
        ({"thinking": True, "chat_template_kwargs": {"thinking": False, "enable_thinking": False}}, False, None),
    ],
)
def test_thinking_is_switched(server, frontend, fields, is_on, effort):
    server.jobs(CHAT, fields)
    variables = frontend.renderer.options["variables"]
    assert list(map(variables.get, ("thinking", "enable_thinking", "reasoning_effort"))) == [is_on, is_on, effort]


@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out(stage, fields):
    stage.reset("<think>Hm.</think>Yes.", reasoning_parser="qwen3")
    assert stage.chat(**fields) == [("", "Yes.", [], "stop")]


def test_the_empty_values_of_typed_clients_ask_for_nothing(stage):
    stage.reset("Yes.")
    form = {"type": "text", "json_schema": {"name": "", "schema": {}}}
    assert stage.chat(prompt_logprobs=False, response_format=form) == [("", "Yes.", [], "stop")]


def test_a_stop_string_is_kept_whatever_a_router_fills_in(stage):
    stage.reset("ebb flood tide")
    assert stage.chat(stop="flood", include_stop_str_in_output=True, no_stop_trim=False)[0][1] == "ebb flood"


def test_a_stop_string_may_be_a_special_token(stage):
    stage.reset(f"At six.{OTHER_SPECIAL}user")
    assert stage.chat(stop=[OTHER_SPECIAL]) == [("", "At six.", [], "stop")]


def test_a_prefix_is_continued(stage):
    stage.chat([{"role": "assistant", "content": "It is", "prefix": True}])
    assert stage.prompt == "assistant:It is"


def test_tokenize_shapes_a_prompt_as_chat_does_or_refuses(stage):
    def ask(**fields):
        return requests.post(stage.server.url + "/tokenize", json=HELLO | fields, timeout=30).json()

    assert ask(add_generation_prompt=False, reasoning_effort="none", max_tokens=3, ebnf="x")["count"] > ask()["count"]
    for name, value in {"chat_template": "a", "documents": [{"text": "a"}], "truncate_prompt_tokens": 1}.items():
        assert ask(**{name: value})["error"]["param"] == name


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_token_ids_come_whole_even_where_they_have_no_text(server, frontend, path):
    frontend.script = [delta(tokens=[1]), delta("a"), delta(tokens=[2], finish=LENGTH)]
    (choice,) = server.post(path, {"return_token_ids": True}).json()["choices"]
    assert (choice["token_ids"], choice["prompt_token_ids"]) == ([1, 97, 2], list(frontend.jobs[0].prompt))
    events = server.events(path, {"return_token_ids": True})
    assert [event["choices"][0]["token_ids"] for event in events] == [[1], [97], [2]]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_cached_tokens_come_where_sglangs_benchmark_reads_them(server, path):
    fields, expected = (
        {"return_cached_tokens_details": True},
        {"cached_tokens_details": {"device": 1, "host": 0, "storage": 0, "peer": 0}},
    )
    assert server.post(path, fields).json()["sglext"] == server.events(path, fields)[-1]["sglext"] == expected
    assert "sglext" not in server.post(path).json()


def prompt_of(body, prepare, template="", card=None, **options):
    puppet = Puppet(card, replace(WITH_BOS, chat_templates={"default": template}), **options)
    with closing(puppet.frontend):
        (job,) = puppet.prepare(body, prepare).jobs
    return puppet.frontend.tokenizer.decode(job.prompt, skip_special_tokens=False).replace(OTHER_SPECIAL, "^")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "^abcdef"),
        ({"add_special_tokens": False}, "abcdef"),
        ({"truncate_prompt_tokens": 3}, "^ef"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right", "add_special_tokens": False}, "abc"),
        ({"truncate_prompt_tokens": 2**40}, "^abcdef"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 4092}, "^def"),
        ({"truncate_prompt_tokens": 4, "prompt": "x" * 200_000 + "def"}, "^def"),
    ],
)
def test_how_a_text_becomes_tokens(fields, expected):
    assert prompt_of({"prompt": "abcdef"} | fields, completions.prepare) == expected


def test_an_embeddings_input_loses_its_end():
    body = {"input": "ab" + "x" * 200_000, "truncate_prompt_tokens": 3}
    assert prompt_of(body, embeddings.prepare_openai, card={"embedding_size": 2}) == "^ab"


@pytest.mark.parametrize("template", ["{{ bos_token }}hi", "hi"])
def test_a_chat_that_asks_for_special_tokens_has_one_bos(template):
    assert prompt_of(HELLO | {"add_special_tokens": True}, chat.prepare, template) == "^hi"


def test_tools_that_the_template_does_not_show_never_vanish():
    def shown(card=None, mode=Mode.UNIFIED, **fields):
        source = "{{ messages | map(attribute='content') | join('|') }}"
        return prompt_of(HELLO | {"tools": TOOLS} | fields, chat.prepare, source, card, mode=mode)

    with pytest.raises(RequestError, match="does not show tools"):
        shown()
    assert shown(tool_choice="required") == "hi"
    listed = shown({"tool_call_parser": "qwen"})
    assert "lookup" in listed and shown(mode=Mode.PREFILL) == listed


@pytest.mark.parametrize(
    ("body", "prepare", "card"),
    [
        ({"text": ["a", "b", "c" * 5000]}, native.prepare, None),
        ({"text": ["a", "b", "\ud83d"]}, native.prepare, None),
        ({"input_ids": [[1], [1], [10**6]]}, native.prepare, None),
        ({"input_ids": [[1], [1], []]}, native.prepare, None),
        ({"text": ["a"] * 3, "sampling_params": [{}, {}, {"top_p": 2}]}, native.prepare, None),
        ({"text": ["a"] * 3, "sampling_params": [{}, {}, {"json_schema": "{"}]}, native.prepare, None),
        ({"text": ["ab", "ab", "a"], "return_logprob": True, "logprob_start_len": 2}, native.prepare, None),
        ({"prompt": ["a", "b", "c" * 70_000]}, completions.prepare, None),
        ({"input": ["a", "b", "c" * 5000]}, embeddings.prepare_openai, {"embedding_size": 2}),
    ],
)
def test_the_bad_prompt_of_a_batch_is_named(body, prepare, card):
    with pytest.raises(RequestError, match="index 2 "):
        Puppet(card).prepare(body, prepare)


def test_an_overflow_has_the_words_that_clients_look_for(stage):
    assert "This model's maximum context length is 4096" in stage.server.post(CHAT, {"max_tokens": 5000}).text
