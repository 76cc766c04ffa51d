"""What grammars allow, by llguidance's own matchers."""

import json
import random

import pytest

from baton.parsers.formats import PLAIN_ARRAY, TOOL_CALL_PARSERS
from baton.parsers.reasoning import Thinking
from baton.parsers.reply import Syntax
from baton.server.grammars.source import CallableTool, Calls, json_part
from baton.server.text.tokenizer import Tokenizer
from baton.utils.grammar import new_matcher, open_vocabulary
from support.stages import in_integration
from unit.text.matching import allowed, model_with
from unit.text.parsing import whole
from unit.text.replies import ENFORCED, MARKERS, VOCAB_SIZE, text_files

FORMATS = {
    name: TOOL_CALL_PARSERS[name] for name in TOOL_CALL_PARSERS.keys() - {"qwen25", "hermes", "glm45", "gpt-oss"}
}
LIKE_ANOTHER = ("deepseekv32", "glm", "kimi_k2", "minimax-m2")
NAMES = [*sorted(FORMATS.keys() - LIKE_ANOTHER), *in_integration(*LIKE_ANOTHER)]
UNIT = {
    "$defs": {"unit": {"enum": ["C", "F"]}},
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
}
CALLEES = [CallableTool("get", {"additionalProperties": False}, True), CallableTool("get_weather", UNIT, True)]
RIGHT_CALLS = [("get", {}), ("get_weather", {"unit": "C"}), ("get_weather", {"unit": "F"})]
ANSWER = json_part({"type": "object", "properties": {"name": {"type": "integer"}}, "additionalProperties": False})


@pytest.fixture(params=[tuple(MARKERS), ()], ids=["markers-are-tokens", "markers-are-text"])
def model(request):
    return model_with(request.param)


def test_masks_are_as_wide_as_the_model_and_never_allow_padding():
    files = text_files(())
    known = Tokenizer(files).added_token("<|other|>") + 1
    for width, end in [(VOCAB_SIZE, known - 2), (VOCAB_SIZE, known + 3), (known - 1, known - 2)]:
        matcher = new_matcher(open_vocabulary(files.tokenizer_json, width, [end]), "start: /(?s:.*)/")
        assert len(matcher.compute_logit_bias()) == width
        assert [token for token in allowed(matcher) if token >= known - 2] == [end]


@pytest.mark.parametrize("name", [*NAMES, None])
@pytest.mark.parametrize("may_be_several", [True, False])
def test_whatever_a_model_says_when_a_call_is_required_parses_as_right_calls(model, name, may_be_several):
    format, rng = FORMATS.get(name, PLAIN_ARRAY), random.Random(0)
    grammar = model.grammar(calls=Calls(format, CALLEES, True, may_be_several))
    syntax, counts = Syntax(calls=format, schemas={callee.name: callee.parameters for callee in CALLEES}), set()
    for _ in range(12):
        parts = whole(syntax, text := model.babble(grammar, rng))
        assert parts.content == "", text
        assert all((call.name, json.loads(call.arguments)) in RIGHT_CALLS for call in parts.calls), text
        counts.add(min(2, len(parts.calls)))
    assert counts == ({1, 2} if may_be_several else {1})


@pytest.mark.parametrize("name", NAMES)
def test_strict_tools_leave_the_text_free_and_bind_only_calls(model, name):
    grammar, write = (
        model.grammar(calls=Calls(FORMATS[name], CALLEES, False, True)),
        ENFORCED[name],
    )
    for prose in ("", "Is a < b, [x] or {y}?\n"):
        assert model.may_say(grammar, prose)
        assert model.may_say(grammar, prose + write(RIGHT_CALLS))
        assert not model.may_say(grammar, prose + write([("get_weather", {"unit": "K"})]))


@pytest.mark.parametrize(
    ("name", "text"), [("llama3", '{"name": "get", "parameters": {"a": 1}}'), ("qwen3_coder", "<function=get>")]
)
def test_a_strict_call_cannot_slip_through_by_another_opener(model, name, text):
    assert not model.may_say(model.grammar(calls=Calls(FORMATS[name], CALLEES, False, True)), text)


def test_an_answer_in_json_or_a_call_although_both_begin_alike(model):
    grammar = model.grammar(answer=ANSWER, calls=Calls(FORMATS["llama3"], CALLEES, False, True))
    assert model.may_say(grammar, '{"name": 1}')
    assert model.may_say(grammar, '{"name": "get", "parameters": {}}')
    assert not model.may_say(grammar, '{"name": "x"}')


@pytest.mark.parametrize(
    ("thinking", "right", "wrong"),
    [
        (Thinking.OPEN, ["Hm {.\n</think>\n\n{}", "</think>{}"], ["Hm.</think>Yes", "</think>a</think>{}"]),
        (Thinking.OPEN, ["<think>Hm.</think>{}", "\n<think></think>{}"], ["", "Hm.", "{}", "Hm.</think>"]),
        (Thinking.UNDECIDED, ["<think>\nHm {.\n</think>\n\n{}", "{}"], ["Yes", "<think>Hm.", "<think></think>Yes"]),
        (Thinking.OVER, ["{}", '{\n  "name": 1\n}'], ["<think></think>{}", "{" + " " * 99 + "}"]),
    ],
)
def test_reasoning_is_free_but_an_answer_must_follow(model, thinking, right, wrong):
    grammar = model.grammar(thinking, ANSWER)
    assert [text for text in right + wrong if model.may_say(grammar, text)] == right


@pytest.mark.parametrize("answer", [None, ANSWER])
def test_a_line_break_may_come_before_the_reasoning_as_glm_writes_it(answer):
    model = model_with(tuple(MARKERS))
    grammar = model.grammar(Thinking.UNDECIDED, answer, Calls(FORMATS["glm"], CALLEES, False, True))
    assert model.may_say(grammar, "\n<think>Hm.</think>\n" + ENFORCED["glm"](RIGHT_CALLS))


def test_reasoning_ends_at_a_marker_that_is_spelled_out_although_it_has_a_token():
    model = model_with(tuple(MARKERS))
    matcher = new_matcher(model.vocabulary, model.grammar(Thinking.OPEN, ANSWER).source)
    assert matcher.consume_tokens([token for letter in "Hm.</think>" for token in model.tokenizer.encode(letter)])
    assert {model.tokenizer.token_text(token)[0] for token in allowed(matcher)} == {"\n", "{"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("thinking", "opening"), [(Thinking.OPEN, ""), (Thinking.UNDECIDED, "<think>")])
@pytest.mark.parametrize(("is_required", "answer"), [(True, None), (False, None), (False, ANSWER)])
def test_a_call_may_end_the_reasoning_and_is_bound_then_too(model, name, thinking, opening, is_required, answer):
    grammar = model.grammar(thinking, answer, Calls(FORMATS[name], CALLEES, is_required, True))
    write = ENFORCED[name]
    for thought in (f"{opening}Is a < b?\n", f"{opening}Hm.</think>\n\n", opening):
        assert model.may_say(grammar, thought + write(RIGHT_CALLS))
        assert not model.may_say(grammar, thought + write([("get_weather", {"unit": "K"})]))
    assert not model.may_say(grammar, f"{opening}Hm.")
    assert not model.may_say(grammar, f"{opening}{write([('other', {})])}</think>{write(RIGHT_CALLS)}")
