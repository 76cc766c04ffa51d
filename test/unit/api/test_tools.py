"""Tool calls and reasoning, as the `openai` client sees them."""

import asyncio
import json

import openai
import pydantic
import pytest

from baton.parsers.reasoning import Thinking
from baton.server.api.constraints import checked_grammar
from baton.server.api.conversation import ToolFields
from unit.api.actor import FORBIDDEN
from unit.text.matching import model_with
from unit.text.replies import CALLS, MARKERS, OTHER_SPECIAL, SCHEMAS, WRITERS

TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
WRITTEN = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in CALLS]
NAMED = {"type": "function", "function": {"name": "get"}}
hermes = WRITERS["qwen"]


def array(calls):
    return json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls], ensure_ascii=False)


@pytest.mark.parametrize(
    "variant",
    ["deepseekv3", "deepseekv31", "deepseekv4", "glm47", "minimax-m2", "qwen", "qwen3_coder", "llama3", "mistral id"],
)
def test_a_sentence_and_then_two_calls_although_the_markers_are_special_tokens(stage, variant):
    stage.reset(f"I will{OTHER_SPECIAL} look." + WRITERS[variant](CALLS), tool_call_parser=variant.split()[0])
    assert stage.chat(tools=TOOLS) == [("", "I will look.", WRITTEN, "tool_calls")]
    assert stage.submits[-1].params.grammar is None


def test_kimis_call_ids_name_the_tool_and_count_through_the_chat(stage):
    stage.reset(WRITERS["kimi_k2"](CALLS), tool_call_parser="kimi_k2")
    earlier = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "get"}}]}
    assert stage.chat([earlier], tools=TOOLS) == [("", "", WRITTEN, "tool_calls")]
    ids = [call.id for delta in stage.deltas[0] for call in delta.tool_calls or () if call.id]
    assert ids == ["functions.get_weather:1", "functions.get:2"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_harmony_reasons_and_calls_in_special_tokens_and_stops_at_its_call(stage, choice):
    line = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    line += "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}"
    stage.reset(line, tool_call_parser="gpt-oss", reasoning_parser="gpt-oss")
    assert stage.chat(tools=TOOLS, tool_choice=choice) == [("Hm.", "", WRITTEN[1:], "tool_calls")]
    assert stage.frontend.tokenizer.added_token("<|call|>") in stage.submits[-1].params.stop_token_ids
    assert reasoning_tokens(stage, tools=TOOLS) == 3 + len("analysisHm.")


def test_minimax_append_think_leaves_a_whole_block_in_the_content(stage):
    stage.reset("Hm.</think>Yes.", reasoning_parser="minimax-append-think")
    assert stage.chat(enable_thinking=True) == [("", "<think>Hm.</think>Yes.", [], "stop")]


def test_each_sample_has_its_own_calls_and_finish_reason(stage):
    stage.reset(hermes(CALLS[1:]), "No.", hermes(CALLS), tool_call_parser="qwen")
    assert stage.chat(tools=TOOLS, n=3, max_tokens=45) == [
        ("", "", WRITTEN[1:], "tool_calls"),
        ("", "No.", [], "stop"),
        ("", "", [("get_weather", '{"city": "Z')], "length"),
    ]


def test_without_parallel_calls_only_the_first_counts(stage):
    stage.reset(hermes(CALLS), tool_call_parser="qwen")
    assert stage.chat(tools=TOOLS, parallel_tool_calls=False) == [("", "", WRITTEN[:1], "tool_calls")]


@pytest.mark.parametrize(("parser", "choice"), [("llama3", "none"), (None, "auto")])
def test_calls_stay_text_with_no_choice_or_no_parser(stage, parser, choice):
    stage.reset(line := '{"name": "get", "parameters": {}}', tool_call_parser=parser)
    assert stage.chat(tools=TOOLS, tool_choice=choice) == [("", line, [], "stop")]
    assert ("get_weather" in stage.prompt) == (choice == "auto")


@pytest.mark.parametrize(("parser", "write"), [(None, array), ("qwen", hermes), ("deepseekv3", WRITERS["deepseekv3"])])
def test_required_and_named_calls_are_enforced(stage, parser, write):
    wrong_type = [("get_weather", {"days": "3"})]
    stage.reset(write(CALLS), write(CALLS[1:]), write(CALLS[:1]), write(wrong_type), "No.", tool_call_parser=parser)

    def permitted(**fields):
        return [calls for _, _, calls, end in stage.chat(tools=TOOLS, n=5, **fields) if end != FORBIDDEN]

    assert permitted(tool_choice="required") == [WRITTEN, WRITTEN[1:], WRITTEN[:1]]
    assert permitted(tool_choice="required", parallel_tool_calls=False) == [WRITTEN[1:], WRITTEN[:1]]
    assert permitted(tool_choice=NAMED) == [WRITTEN[1:]]


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(stage):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    stage.reset(array([("f", {"a": []})]))
    assert stage.chat(tools=[{"function": function}], tool_choice="required")[0][3] == "tool_calls"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        stage.chat(tools=[{"function": function | {"strict": True}}], tool_choice="required")


LOOSE = {
    "type": "object",
    "properties": {"to": {"type": "string", "pattern": r"^(a)\1$", "maxLength": 3}, "n": {"type": "integer"}},
}


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tools": [{"function": {"name": "g", "strict": True}}]},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_the_rest_of_a_loose_tool_still_holds_beside_whatever_needs_a_grammar(stage, fields):
    stage.reset(*(hermes([("f", each)]) for each in ({"to": "b"}, {"to": "long"}, {"n": "1"})), tool_call_parser="qwen")
    tools = [{"function": {"name": "f", "parameters": LOOSE}}, *fields.get("tools", ())]
    assert [choice[3] for choice in stage.chat(**fields | {"tools": tools}, n=3)] == [
        "tool_calls",
        FORBIDDEN,
        FORBIDDEN,
    ]


def test_a_loose_tool_that_is_too_large_keeps_the_types_of_its_parameters(stage):
    parameters = {"properties": {"a": {"type": "string", "enum": ["x" * 2**20]}}, "required": ["a"]}
    fields = ToolFields(tools=[{"name": "f", "parameters": parameters}], tool_choice="required")
    grammar = asyncio.run(checked_grammar(stage.frontend, Thinking.OVER, None, fields.calls(stage.frontend.card)))
    model = model_with(tuple(MARKERS))
    assert [model.may_say(grammar, array([("f", each)])) for each in ({"a": "y"}, {"a": 1}, {})] == [True, False, False]


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "name": "f", "parameters": LOOSE},
        {"name": "f", "input_schema": LOOSE},
        {"type": "function", "function": {"name": "f", "inputSchema": LOOSE}},
        {"type": "function", "function": {"name": "f"}, "parameters": LOOSE},
    ],
)
def test_a_tool_is_shown_and_enforced_wherever_its_schema_is(stage, tool):
    stage.reset(array([("f", {"n": 1})]), array([("f", {"n": "1"})]))
    choices = stage.chat(tools=[tool], tool_choice={"type": "function", "name": "f"}, n=2)
    assert [choice[3] for choice in choices] == ["tool_calls", FORBIDDEN]
    shown = [{"type": "function", "function": {"name": "f", "description": "", "parameters": LOOSE}}]
    assert stage.prompt.startswith(json.dumps(shown))


@pytest.mark.parametrize(("mode", "end_of_text"), [("auto", "stop"), ("required", FORBIDDEN)])
@pytest.mark.parametrize("is_flat", [False, True])
def test_allowed_tools_are_the_only_ones_called_although_all_are_shown(stage, mode, end_of_text, is_flat):
    stage.reset(hermes(CALLS[1:] * 2), hermes(CALLS[:1]), "No.", tool_call_parser="qwen")
    allowed = {"mode": mode, "tools": [{"type": "function", "name": "get"} if is_flat else NAMED]}
    choice = {"type": "allowed_tools"} | (allowed if is_flat else {"allowed_tools": allowed})
    twice, barred, text = stage.chat(tools=TOOLS, tool_choice=choice, n=3)
    assert (twice[2:], barred[3], text[3]) == ((WRITTEN[1:] * 2, "tool_calls"), FORBIDDEN, end_of_text)
    assert "get_weather" in stage.prompt


@pytest.mark.parametrize("allowed", [{"tools": [{"function": {"name": "other"}}]}, {"mode": "required", "tools": []}])
def test_allowed_tools_must_be_among_the_tools(stage, allowed):
    with pytest.raises(openai.BadRequestError, match="not among tools"):
        stage.chat(tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})


def test_a_tool_loop_of_two_turns_with_the_clients_own_helpers(stage):
    class Weather(pydantic.BaseModel):
        city: str

    request = {"model": "tiny", "tools": [openai.pydantic_function_tool(Weather)]}
    messages = [{"role": "user", "content": "Rome?"}]
    stage.reset(hermes([("Weather", {"city": "Rome"})]), tool_call_parser="qwen")
    with stage.client.chat.completions.stream(messages=messages, **request) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Rome")
    assert stage.submits[-1].params.grammar is not None  # the helper makes the tool strict

    stage.reset("It is warm.", tool_call_parser="qwen")
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "25"}]
    assert stage.client.chat.completions.parse(messages=messages, **request).choices[0].message.content == "It is warm."
    assert stage.prompt.endswith('assistant:[{"name": "Weather", "arguments": {"city": "Rome"}}];tool:25;assistant:')


def test_replayed_turns_with_no_calls_or_no_arguments(stage):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": ""}}
    stage.chat([{"role": "assistant", "content": None, "tool_calls": calls} for calls in ([], None, [call])])
    assert stage.prompt == 'assistant:;assistant:;assistant:[{"name": "get", "arguments": {}}];assistant:'


def test_reasoning_and_then_a_required_call(stage):
    stage.reset(f"<think>\nHm.\n</think>\n\n{array(CALLS)}", reasoning_parser="qwen3")
    assert stage.chat(tools=TOOLS, tool_choice="required") == [("Hm.", "", WRITTEN, "tool_calls")]


def test_the_options_for_reasoning(stage):
    stage.reset(line := "<think>Hm.</think>Yes.", reasoning_parser="qwen3")

    def thoughts():
        return [delta.reasoning_content for delta in stage.deltas[0] if "reasoning_content" in delta.model_extra]

    assert (stage.chat(), thoughts()) == ([("Hm.", "Yes.", [], "stop")], ["H", "m", "."])
    assert (stage.chat(stream_reasoning=False), thoughts()) == ([("Hm.", "Yes.", [], "stop")], ["Hm."])
    assert stage.chat(stream_reasoning=False, max_tokens=3) == [("Hm", "", [], "length")]
    assert stage.chat(separate_reasoning=False) == [("", line, [], "stop")]


def reasoning_tokens(stage, **fields):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], **fields}
    *_, last = stage.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    counts = {
        reply.usage.completion_tokens_details.reasoning_tokens
        for reply in (last, stage.client.chat.completions.create(**request))
    }
    (count,) = counts
    return count


@pytest.mark.parametrize(
    ("thought", "ending", "count"),
    [("Hm.", "", 4), ("Hm.", "</think>", 4), ("Use `<tool_call>`.", "", 9), ("Not `</think>`.", "", 9)],
)
def test_a_call_that_begins_before_the_thinking_is_closed(stage, thought, ending, count):
    stage.reset(f"<think>{thought}{hermes(CALLS)}{ending}", tool_call_parser="qwen", reasoning_parser="qwen3")
    assert stage.chat(tools=TOOLS) == [(thought, "", WRITTEN, "tool_calls")]
    assert reasoning_tokens(stage, tools=TOOLS) == count


def test_a_quoted_end_of_thinking_counts_as_reasoning(stage):
    stage.reset("<think>`</think>`</think>Yes.", reasoning_parser="qwen3")
    assert (stage.chat(), reasoning_tokens(stage)) == ([("`</think>`", "Yes.", [], "stop")], 5)


@pytest.mark.parametrize(
    ("written", "fields", "arguments", "end"),
    [
        ("{'days': '3',", {}, '{"days": 3', "stop"),
        ("{'days': '3'", {}, '{"days": 3}', "tool_calls"),
        ('{"days": 3</tool_call>', {"stop": "</tool_call>"}, '{"days": 3}', "tool_calls"),
        ('{"days": 31}}', {"stop": "1"}, '{"days": 3', "stop"),
        ('{"days": "three"}}', {}, '{"days": "three"}', "stop"),
    ],
)
def test_only_whole_arguments_of_the_right_types_finish_with_tool_calls(stage, written, fields, arguments, end):
    line = '<tool_call>{"name": "get_weather", "arguments": ' + written
    stage.reset(line, hermes(CALLS[1:]) + line, tool_call_parser="qwen")
    assert stage.chat(tools=TOOLS, **fields) == [("", "", [("get_weather", arguments)], end)]
    if not fields:
        assert stage.chat(tools=TOOLS, n=2, parallel_tool_calls=False)[1] == ("", "", WRITTEN[1:], "tool_calls")


def test_a_call_without_its_markers_cannot_escape_a_strict_schema(stage):
    stage.reset(line := '{"name": "get", "arguments": {}}', tool_call_parser="qwen")
    assert stage.chat(tools=TOOLS) == [("", "", WRITTEN[1:], "tool_calls")]
    assert stage.chat(tools=[{"function": {"name": "get", "strict": True}}]) == [("", line, [], "stop")]
