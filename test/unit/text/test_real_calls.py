"""Tool calls as models really write them."""

import json
from typing import Literal

import pydantic
import pytest

from baton.parsers.reasoning import Thinking
from baton.parsers.reply import ReplyParser, Syntax
from unit.text.parsing import ParsedReply, by_kind, calls_of, parsed, syntax_of
from unit.text.replies import (
    CALL_BEGIN,
    CALL_END,
    CALLS,
    CALLS_BEGIN,
    DSML,
    INLINE_VARIANTS,
    JSON_VARIANTS,
    KIMI,
    MARKERS,
    SEP,
    WRITERS,
    tagged,
)

ROME = [("get_weather", {"city": "Rome"})]
OBJECT = '{"name": "get_weather", "arguments": {"city": "Rome"}}'
FUNCTION = "<function=get_weather>\n<parameter=city>\nRome\n</parameter>\n</function>"
ABSENT = object()


def sound(syntax, text):
    parts, flawed = parsed(syntax, text)
    assert flawed is None
    return parts.reasoning, parts.content, calls_of(parts)


def with_arguments(variant, text, name="get_weather"):
    return WRITERS[variant]([(name, {"?": 0})]).replace('{"?": 0}', text)


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("{'city': 'Rome', 'at': [True, False, None, (1, 2,)]}", {"city": "Rome", "at": [True, False, None, [1, 2]]}),
        (r"""{'city': 'L\'Aquila "AQ" \xe9', 'a': "it's"}""", {"city": 'L\'Aquila "AQ" é', "a": "it's"}),
        ("{'city': 'L'Aquila', 'days': 3}", {"city": "L'Aquila", "days": 3}),
        ('{"city": """a\n"b" c"""}', {"city": 'a\n"b" c'}),
        ('{"at": [1, 2,], "days": 3,\n}', {"at": [1, 2], "days": 3}),
        ('{"city": "Rome"\n"days": 3 "at": []}', {"city": "Rome", "days": 3, "at": []}),
        ('{city: "Rome", days: 3}', {"city": "Rome", "days": 3}),
        ('{"city": "Rome", // here\n"days": 3 // or 4, say\n}', {"city": "Rome", "days": 3}),
        ('{"city": "a\n\tb"}', {"city": "a\n\tb"}),
        (r'{"city": "C:\dir\users \d+"}', {"city": r"C:\dir\users \d+"}),
        ('{"city": "get("a", "b")["c"]", "days": 3}', {"city": 'get("a", "b")["c"]', "days": 3}),
        ('{"at": [1, {"a": 2}}', {"at": [1, {"a": 2}]}),
        ('{{"days": 3}}', {"days": 3}),
        ('{"days": 3}}', {"days": 3}),
        (json.dumps('{"city": "Rome", "days": "3"}'), {"city": "Rome", "days": 3}),
        (json.dumps(json.dumps('{"days": 3}')), {"days": 3}),
        ("\"{'days': 3}\"", {"days": 3}),
        ('{"city": 10115, "days": "3", "at": "[1]"}', {"city": "10115", "days": 3, "at": [1]}),
        ('{"city": {"a": ["b"]}, "days": 3.0}', {"city": '{"a": ["b"]}', "days": 3}),
        ('{"days": "", "city": null, "at": [], "other": null}', {"at": [], "other": None}),
        ('""', {}),
        ("null", {}),
    ],
)
def test_arguments_that_are_not_quite_json_or_not_quite_their_type(text, arguments):
    for variant in JSON_VARIANTS:
        if variant == "hermes name-last" and text.endswith("3}}"):
            continue  # that brace closes the call before it has a name
        reply = with_arguments(variant, text)
        assert sound(syntax_of(variant), reply) == ("", "", [("get_weather", arguments)]), reply


@pytest.mark.parametrize(
    ("variant", "text"),
    [
        ("qwen", f"<tool_call>{OBJECT}"),
        ("qwen", f"<tool_call>{OBJECT[:-2]}"),
        ("qwen", f"<tool_call>{OBJECT[:-2]}\n</tool_call>"),
        ("qwen", f"{OBJECT}\n</tool_call>"),
        ("qwen", OBJECT),
        ("qwen", f"```json\n{json.dumps(json.loads(OBJECT), indent=2)}\n```"),
        ("qwen", f"```xml\n<tool_call>{OBJECT}</tool_call>\n```\n"),
        ("qwen", f"<tool_call>\n```json\n{OBJECT}\n```\n</tool_call>"),
        ("qwen", f"<tool_call>\n<tool_call>{{{OBJECT}}}</tool_call></tool_call>"),
        ("qwen", f"<tool_call>{OBJECT[:-2]}]}}}}</tool_call>"),
        ("qwen", f"<tool_call>[{OBJECT},]</tool_call>"),
        ("qwen", f"<tool_call>{json.loads(OBJECT)}</tool_call>"),
        ("qwen", f"<tool_call>{OBJECT[:-1]},}}</tool_call>"),
        ("qwen", f'<tool_call>{{"type": "function", "function": {OBJECT}, "id": 1}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "functions.get_weather", "parameters": {"city": "Rome"}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "get_weather", "arguments": "{"city": "Rome"}"}</tool_call>'),
        ("qwen", f"<tool_call>\n{OBJECT}\n<tool_call>"),
        ("qwen", f'<tool_call>{OBJECT[:-1]}, "call_id": 0}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "get_weather", "call_id": "a", "arguments": {"city": "Rome"}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "get_weather", "input": {"city": "Rome"}}</tool_call>'),
        ("qwen", '<tool_call>get_weather\n{"city": "Rome"}</tool_call>'),
        ("qwen", f"<tool_call>{FUNCTION}</tool_call>"),
        ("qwen3_coder", f"{FUNCTION}\n</tool_call>"),
        ("qwen3_coder", FUNCTION.replace("</parameter>\n", "")),
        ("qwen3_coder", FUNCTION.replace("</parameter>\n", "</parameter>\n" * 2)),
        ("qwen3_coder", "<function=get_weather>\n<parameter=city>\nRome\n"),
        ("qwen3_coder", "<function=get_weather>\n<parameter=city>\nRome\n</parameter>"),
        ("qwen3_coder", "<tool_call><function=get_weather>\n<parameter=city>\nRome\n</tool_call>"),
        ("qwen3_coder", "<function=get_weather><parameter=days><parameter=city>Rome</function>"),
        ("qwen3_coder", "<function=\"get_weather\"><parameter='city'>Rome</parameter></function>"),
        ("qwen3_coder", '<tool_call><function name="get_weather"><parameter name="city">Rome</parameter></function>'),
        ("qwen3_coder", "<function=get_weather\n<parameter=city\nRome\n</parameter></function>"),
        ("qwen3_coder", "<tool_call>\n" + FUNCTION.replace("<function=", "<parameter=")),
        ("qwen3_coder", '<function=get_weather>{"city": "Rome"}</function>'),
        ("llama3", '<function=get_weather>{"city": "Rome"}</function>'),
        ("llama3", '{"type": "function", "function": "get_weather", "parameters": {"city": "Rome"}};'),
        ("llama3", f"<|python_tag|>[{OBJECT}]"),
        ("mistral", f"[{OBJECT}]"),
        ("mistral", f"[TOOL_CALLS]{OBJECT}"),
        ("mistral", f"[TOOL_CALLS][{OBJECT[:-2]}]"),
        ("mistral", '[TOOL_CALLS]get_weather{"city": "Rome"'),
        ("mistral", 'get_weather[ARGS]{"city": "Rome"}'),
        *((name, WRITERS[name](ROME).removeprefix(CALLS_BEGIN + CALL_BEGIN)) for name in ("deepseekv3", "deepseekv31")),
        ("deepseekv3", WRITERS["deepseekv31"](ROME)),
        ("deepseekv31", WRITERS["deepseekv3"](ROME)),
        ("deepseekv31", f'{CALLS_BEGIN}get_weather{SEP}{{"city": "Rome"{CALL_END}'),
        ("deepseekv31", f'{CALL_BEGIN}get_weather {{"city": "Rome"}}'),
        ("deepseekv32", WRITERS["deepseekv4"](ROME)),
        ("deepseekv4", f'<{DSML}invoke name="get_weather">\n<{DSML}parameter name="city">Rome\n</{DSML}invoke>'),
        ("deepseekv4", WRITERS["deepseekv4"](ROME).replace('"true"', '"false"')),
        ("glm", WRITERS["glm47"](ROME)),
        ("glm47", WRITERS["glm"](ROME)),
        ("glm47", "<tool_call>get_weather<arg_key>city<arg_value>Rome</tool_call>"),
        ("glm47", "<tool_call>\nget_weather <arg_key> city </arg_key><arg_value>Rome"),
        ("kimi_k2", f'{KIMI[1]} functions.get_weather:0 {KIMI[2]} {{"city": "Rome"}}'),
        ("kimi_k2", f'{KIMI[0]}get_weather{{"city": "Rome"{KIMI[4]}'),
        ("minimax-m2", "<invoke name=get_weather><parameter name='city'>Rome\n</minimax:tool_call>"),
    ],
)
def test_syntax_that_is_missing_doubled_or_borrowed(variant, text):
    assert sound(syntax_of(variant), text) == ("", "", ROME)


@pytest.mark.parametrize(
    ("variant", "text", "content", "count"),
    [
        ("qwen", f"Well.\n{OBJECT}\n</tool_call> Done.", "Well.\n Done.", 1),
        ("qwen", f"<tool_call>{OBJECT}\n{OBJECT}</tool_call>", "", 2),
        ("qwen", f"<tool_call>{OBJECT[:-2]}\n<tool_call>{OBJECT}", "", 2),
        ("qwen", f"<tool_call>{OBJECT}\n```sh\nls\n```", "\n```sh\nls\n```", 1),
        ("qwen", "<tool_call>" + OBJECT.replace('"arg', '"reason": "Rain.", "arg'), '"reason": "Rain."', 1),
        ("qwen", f"A stray ` here <tool_call>{OBJECT}</tool_call>", "A stray ` here ", 1),
        ("qwen", f"```sh\nls\n<tool_call>{OBJECT}</tool_call>", "```sh\nls\n", 1),
        ("qwen3_coder", "<tool_call>\n<function=get_weather>\n<parameter=city>\nRome\n" * 3, "", 3),
        ("qwen3_coder", FUNCTION.replace("</function>", "Done."), "\nDone.", 1),
        ("qwen3_coder", f"Well. {FUNCTION}{FUNCTION}", "Well. ", 2),
        ("qwen3_coder", f"{FUNCTION} I wrote </parameter>.", " I wrote </parameter>.", 1),
        ("mistral", '[TOOL_CALLS]get_weather[ARGS]{"city": "Rome"' * 2, "", 2),
    ],
)
def test_text_and_calls_around_missing_tags(variant, text, content, count):
    assert sound(syntax_of(variant), text) == ("", content, ROME * count)


@pytest.mark.parametrize("variant", WRITERS)
def test_a_quoted_marker_or_call_is_text_and_hides_no_real_call(variant):
    call = WRITERS[variant](ROME)
    for prose in (
        *(f"I write {marker} or '{marker}' or `{marker}`.\n" for marker in [*MARKERS, "<function=get>"]),
        f"Write `{' '.join(call.split())}` for that.\n",
        "Begin with `<function=get_weather><parameter=city>`.\n",
        "Begin with <function=get_weather><parameter=city> and go on.\n",
        f"An example:\n```\n{call}\n```\n",
        f"The JSON is {OBJECT}\n",
        '{"name": "get", "age": 3}\n',
        '{"name": "get_weather", "age": 3}\n',
        '{"name": "get_weather", "description": "Tells it.", "parameters": {"type": "object"}}\n',
    ):
        assert sound(syntax_of(variant), prose) == ("", prose, [])
        assert sound(syntax_of(variant), prose + call) == ("", prose, ROME)
        thinker = syntax_of(variant, thinking=Thinking.OPEN)
        if "</think>" not in prose:
            assert sound(thinker, f"{prose}\n</think>\n\nNo.") == (prose, "No.", [])
            assert sound(thinker, prose + call) == (prose, "", ROME)


@pytest.mark.parametrize("variant", WRITERS)
def test_a_marker_in_a_string_argument_is_part_of_it(variant):
    example = tagged("get_weather", {"city": "Oslo", "days": 1})
    tags = [*MARKERS, "</parameter>", "</function>", "<parameter=days>", "<function=get>", "```"]
    for city in (
        *(f"a {tag} b" for tag in tags),
        *(f"a\n{tag}\nb" for tag in tags if tag != "<parameter=days>"),
        "<parameter=x>\n1\n</parameter>",
        "Ends with </parameter></function>",
        f"Thus:\n{example}\nor:\n{example}",
        WRITERS[variant](ROME),
    ):
        calls = [("get_weather", {"city": city, "days": 3}), ("get_weather", {"city": city})]
        assert sound(syntax_of(variant), WRITERS[variant](calls)) == ("", "", calls)


@pytest.mark.parametrize("variant", WRITERS)
def test_a_call_ends_the_thinking_only_if_the_reply_ends_with_it(variant):
    syntax, call = syntax_of(variant, thinking=Thinking.UNDECIDED), WRITERS[variant](CALLS)
    draft = WRITERS[variant](ROME).lstrip()
    for ending, content in [("", ""), ("\n</think>\n\n", ""), (" Done.", " Done.")]:
        assert sound(syntax, f"<think>Hm.\n{call}{ending}") == ("Hm.\n", content, CALLS)
    for thought in (draft, f"{draft} Or not.", draft[: draft.index("Rome") + 2]):
        assert sound(syntax, f"<think>{thought}\n</think>\n\nNo.") == (thought, "No.", [])
        assert sound(syntax, f"<think>{thought}</think>{call}") == (thought, "", CALLS)
    assert sound(syntax, f"<think>{draft} Rather: {call}") == (f"{draft} Rather: ", "", CALLS)
    assert parsed(syntax, f"<think>{draft} Or", has_stopped=False) == (ParsedReply(f"{draft} Or"), None)


@pytest.mark.parametrize("variant", INLINE_VARIANTS)
def test_white_space_at_the_ends_of_a_value_is_part_of_it(variant):
    calls = [("get_weather", {"city": city}) for city in ("\n  a\n\n", "\n", "", " a ")]
    assert sound(syntax_of(variant), WRITERS[variant](calls)) == ("", "", calls)


@pytest.mark.parametrize(
    ("schema", "written", "arguments"),
    [
        *(({}, value, {"x": value}) for value in ("12", 12, "null", None, "[1]", [1], "True", True)),
        ({"type": "integer"}, "12", {"x": 12}),
        ({"type": "string"}, 12, {"x": "12"}),
        ({"type": "string"}, None, {}),
    ],
)
def test_dsml_tells_the_type_that_a_schema_leaves_open(schema, written, arguments):
    syntax = syntax_of("deepseekv4", {"f": {"properties": {"x": schema}}})
    assert sound(syntax, WRITERS["deepseekv4"]([("f", {"x": written})])) == ("", "", [("f", arguments)])


@pytest.mark.parametrize(("variant", "tag"), [("deepseekv4", f"{DSML}invoke"), ("minimax-m2", "invoke")])
def test_a_call_without_arguments_may_close_its_own_tag(variant, tag):
    text = WRITERS[variant](ROME).replace(f"<{tag}", f'<{tag} name="get"/>\n<{tag}')
    assert sound(syntax_of(variant), text) == ("", "", [("get", {}), *ROME])


def test_thinking_streams_on_after_a_draft():
    parser = ReplyParser(syntax_of("qwen", thinking=Thinking.OPEN))
    thought = WRITERS["qwen"](ROME) + " No." * 100
    assert by_kind(parser.feed(thought)) == ParsedReply(thought)


def test_a_quoted_end_of_thinking():
    assert sound(Syntax(Thinking.OPEN), "I end with `</think>`.</think>Yes.") == ("I end with `</think>`.", "Yes.", [])


def test_under_a_grammar_a_marker_means_what_the_grammar_took_it_for():
    syntax = syntax_of("qwen", thinking=Thinking.OPEN, is_enforced=True)
    assert by_kind(ReplyParser(syntax).feed(f"Hm `<tool_call>{OBJECT[:-4]}")).calls[0].arguments == '{"city": "Rom'
    assert sound(syntax, f"</think>{OBJECT}</tool_call>") == ("", f"{OBJECT}</tool_call>", [])
    answer = json.dumps({"example": FUNCTION.replace("\n", "")})
    assert sound(syntax_of("qwen3_coder", is_enforced=True, is_json=True), answer) == ("", answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, "['ebb', 'flood']", ["ebb", "flood"]),
        ({"type": "object"}, "{'deep': True, 'cap': None}", {"deep": True, "cap": None}),
        ({"type": "array", "items": {"type": "integer"}}, '["1", 2.0]', [1, 2]),
        ({"prefixItems": [{"type": "string"}], "items": {"type": "bool"}}, "[1, 'true']", ["1", True]),
        ({"additionalProperties": {"type": "number"}}, "{'a': '.5'}", {"a": 0.5}),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": "Optional[int]"}, "NULL", None),
        ({"type": "int | None"}, "+007", 7),
        ({"type": "integer"}, "1e3", 1000),
        ({"type": "integer"}, '"4"', 4),
        ({"type": "integer"}, "", ABSENT),
        ({"type": "List[str]"}, " ", ABSENT),
        ({"type": "boolean"}, "None", ABSENT),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "boolean"}, "0", False),
        ({"type": ["boolean", "integer"]}, "'1'", 1),
        ({"type": "object"}, "{0.5: 'a'}", {"0.5": "a"}),
        ({"type": "float"}, "1.5", 1.5),
        ({"type": "str"}, "1.5", "1.5"),
        ({"type": "date"}, "2024", "2024"),
        ({"type": ["string", "null"]}, "", ""),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "array"]}, "[INFO]", "[INFO]"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "['a']", ["a"]),
        ({"allOf": [{"type": "string"}, {"description": "Any."}]}, "1", "1"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/properties/x"}] * 2}, "1", 1),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["None", None]}, "None", "None"),
        ({"const": "C"}, ' "C" ', "C"),
    ],
)
def test_plain_text_takes_the_type_of_its_schema(schema, text, value):
    syntax = syntax_of("qwen3_coder", {"f": {"properties": {"x": schema}}})
    arguments = {"y": 1} if value is ABSENT else {"x": value, "y": 1}
    assert parsed(syntax, tagged("f", {"x": text, "y": 1}))[0].calls[0].arguments == json.dumps(arguments)


@pytest.mark.parametrize("variant", WRITERS)
def test_arguments_in_strings_pass_pydantics_strict_check(variant):
    class Node(pydantic.BaseModel, strict=True):
        level: Literal[1, 2]
        share: float | None
        flags: dict[str, bool]
        children: list["Node"]

    leaf = {"level": "2", "share": "None", "flags": {}, "children": "[]"}
    arguments = {"level": "1", "share": "0.5", "flags": {"a": "False"}, "children": [leaf]}
    parts, _ = parsed(syntax_of(variant, {"f": Node.model_json_schema()}), WRITERS[variant]([("f", arguments)]))
    child = Node(level=2, share=None, flags={}, children=[])
    assert Node.model_validate_json(parts.calls[0].arguments) == Node(
        level=1, share=0.5, flags={"a": False}, children=[child]
    )


@pytest.mark.parametrize(
    ("text", "arguments", "content"),
    [
        ('{"days": "three"}}', '{"days": "three"}', ""),
        ('{"days": 2 * 3}}', '{"days": "2 * 3"}', ""),
        ('{"city": "/home/me/tm', '{"city": "/home/me/tm', ""),
        ('{"city": "Rome, "a": "b"}}', r'{"city": "Rome, \"a\": \"b"}', ""),
        ('{"days": 3\nDone.', '{"days": 3}', "\nDone."),
        ('{"days": 3}, "city": "Rome"}', '{"days": 3}', ', "city": "Rome"}'),
    ],
)
def test_a_call_that_cannot_be_mended_is_flawed_and_loses_nothing(text, arguments, content):
    parts, flawed = parsed(syntax_of("qwen"), '<tool_call>{"name": "get_weather", "arguments": ' + text)
    assert (parts.calls[0].arguments, parts.content, flawed) == (arguments, content, 0)
