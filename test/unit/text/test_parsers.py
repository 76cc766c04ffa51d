import pytest

from baton.parsers.reasoning import REASONING_PARSERS, THINK_TAGS, Thinking
from baton.parsers.reply import ReplyParser, Syntax
from unit.text.parsing import ParsedReply, by_kind, calls_of, syntax_of, whole
from unit.text.replies import CALLS, WRITERS


@pytest.mark.parametrize("variant", WRITERS)
@pytest.mark.parametrize("prose", ["", "Let me see: a < b, [x] {y}.\n"])
def test_all_of_the_text_and_then_the_calls(variant, prose):
    parts = whole(syntax_of(variant), prose + WRITERS[variant](CALLS) + "\n")
    assert (parts.content, calls_of(parts)) == (prose, CALLS)
    assert whole(syntax_of(variant), WRITERS[variant](CALLS) + " Done.").content == " Done."


@pytest.mark.parametrize("variant", WRITERS)
def test_a_call_that_is_cut_off_is_text_or_the_start_of_its_arguments(variant):
    text, syntax = WRITERS[variant]([("get_weather", {"city": "Rome", "days": 3})]), syntax_of(variant)
    (complete,) = whole(syntax, text).calls
    for length in range(len(text)):
        parts = whole(syntax, text[:length])
        if not parts.calls:
            assert parts.content == text[:length]
        else:
            assert parts.calls[0].name == complete.name
            assert ("Rome" in parts.calls[0].arguments) == ("Rome" in text[:length])
            assert "3" in text[:length].replace("c3", "") or not parts.calls[0].arguments.endswith("}")


@pytest.mark.parametrize("variant", WRITERS)
def test_a_call_of_an_unknown_tool_is_text(variant):
    text = WRITERS[variant]([("get_wealth", {"of": "me"})])
    assert whole(syntax_of(variant), text) == ParsedReply(content=text)


@pytest.mark.parametrize("variant", [variant for variant in WRITERS if "name-last" not in variant])
def test_arguments_stream_and_nothing_piles_up_to_be_read_again(variant):
    parser = ReplyParser(syntax_of(variant))
    start, _ = WRITERS[variant]([("get_weather", {"city": "CUT"})]).split("CUT")
    assert by_kind(parser.feed(start)).calls[0].name == "get_weather"
    for _ in range(100):
        assert by_kind(parser.feed("abc")).calls[0].arguments == "abc"
    assert len(parser._scanner._text) == 3


@pytest.mark.parametrize(
    ("variant", "text", "content", "calls"),
    [
        ("qwen", '<tool_call>{"name": "get"}</tool_call>', "", [("get", {})]),
        ("qwen", '<tool_call>{"name": "get", "arguments": null}', "", [("get", {})]),
        ("qwen", '<tool_call>{"name": "get", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("get", {"a": 1})]),
        ("qwen", '<tool_call>{"name": "get", "arguments": {}</tool_call>', "", [("get", {})]),
        ("qwen", '<tool_call>oops<tool_call>{"name": "get"}', "<tool_call>oops", [("get", {})]),
        ("llama3", ' {"type": "function", "name": "get", "parameters": {}}', "", [("get", {})]),
        ("llama3", '{"name": "get", "age": 3}', '{"name": "get", "age": 3}', []),
        ("llama3", 'Say {"name": "get"}', 'Say {"name": "get"}', []),
        (
            "qwen3_coder",
            "<function=get>\n<parameter=a>\n1\n<parameter=b>\nx\n</function>",
            "",
            [("get", {"a": 1, "b": "x"})],
        ),
    ],
)
def test_what_models_get_slightly_wrong(variant, text, content, calls):
    parts = whole(syntax_of(variant), text)
    assert (parts.content, calls_of(parts)) == (content, calls)


def test_a_missing_bracket_does_not_swallow_the_next_call():
    text = '<tool_call>{"name": "get", "arguments": {"a": [1</tool_call>' + WRITERS["qwen"]([("get", {})])
    assert [call.arguments for call in whole(syntax_of("qwen"), text).calls] == ['{"a": [1]}', "{}"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, " a\n\nb\n", " a\n\nb\n"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/digit"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": [{}], "anyOf": 3}, "1", "1"),
    ],
)
def test_tagged_arguments_take_their_types_from_the_schema(schema, text, value):
    schemas = {"f": {"properties": {"x": schema}, "$defs": {"digit": {"enum": ["0", "1"]}}}}
    parts = whole(syntax_of("qwen3_coder", schemas), WRITERS["qwen3_coder"]([("f", {"x": text})]))
    assert calls_of(parts) == [("f", {"x": value})]


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "reasoning", "content"),
    [
        ("qwen3", "assistant\n", "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("qwen3", "user: <think> assistant\n", " Yes <think>.", "", " Yes <think>."),
        ("qwen3", "assistant\n<think>\n", "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", "<think>Yes.", "", "<think>Yes."),
        ("deepseek-r1", "Assistant", "Hm.</think>Yes </think>.", "Hm.", "Yes </think>."),
        ("deepseek-r1", "Assistant<think>\n", "<think>\nCut off\n</thi", "Cut off\n</thi", ""),
        ("deepseek-v3", "Assistant<think>", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("deepseek-v3", "Assistant</think>", "Yes.", "", "Yes."),
        ("glm45", "<|assistant|>", "\n<think>Hm.</think>\nYes.", "Hm.", "Yes."),
        ("kimi_k2", "<|im_middle|><think></think>", "Yes.", "", "Yes."),
    ],
)
def test_reasoning_begins_where_the_prompt_left_it(parser, prompt, text, reasoning, content):
    thinking = REASONING_PARSERS[parser].thinking_after(prompt)
    assert whole(Syntax(thinking), text) == ParsedReply(reasoning, content)
    assert whole(Syntax(thinking, separate_reasoning=False), text) == ParsedReply(content=text)


@pytest.mark.parametrize(
    ("opening", "begun", "expected"),
    [
        ("<think> a: ", "So", Thinking.OVER),
        ("a: ", "<think>So", Thinking.OPEN),
        ("a: <think>\n", "So", Thinking.OPEN),
        ("a: <think>\n", "So.</think>It", Thinking.OVER),
    ],
)
def test_a_continued_reply_goes_on_where_it_was(opening, begun, expected):
    assert THINK_TAGS.thinking_after(opening + begun, begun_reply=begun) is expected


def test_a_call_inside_the_reasoning_is_only_a_thought():
    call = WRITERS["qwen"](CALLS)
    assert whole(syntax_of("qwen", thinking=Thinking.OPEN), f"{call}</think>No.") == ParsedReply(call, "No.")
