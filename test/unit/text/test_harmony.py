"""gpt-oss's replies, and the grammars for them."""

import json
import random

import pytest

from baton.parsers import harmony
from baton.parsers.reasoning import HARMONY, Thinking
from baton.parsers.reply import ReplyParser, Syntax
from baton.parsers.scanner import Scanner
from baton.server.grammars.source import Calls
from unit.text.matching import model_with
from unit.text.parsing import ParsedReply, by_kind, calls_of, parsed
from unit.text.replies import CALLS, MARKERS, SCHEMAS
from unit.text.test_damaged_replies import WORD, chunks, damaged
from unit.text.test_grammars import ANSWER, CALLEES, RIGHT_CALLS

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL, PREAMBLE = "<|channel|>final<|message|>", f"<|channel|>commentary<|message|>I look.{NEXT}"
HEADERS = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    " to=functions.NAME<|channel|>commentary json<|message|>",
    "<|channel|>analysis to=functions.NAME code<|message|>",
    "<|channel|>commentary to=NAME<|channel|>commentary<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.NAME json",
]


def call(name, arguments, header=HEADERS[0]):
    return header.replace("NAME", name) + json.dumps(arguments)


def syntax(thinking=Thinking.UNDECIDED, **options):
    return Syntax(thinking, calls=harmony.CALLS, schemas=SCHEMAS, reasoning=HARMONY, **options)


def sound(text, *thinking, **options):
    parts, flawed = parsed(syntax(*thinking, **options), text)
    assert flawed is None
    return parts.reasoning, parts.content, calls_of(parts)


@pytest.mark.parametrize("header", HEADERS)
def test_reasoning_a_preamble_and_calls(header):
    calls = "<|call|><|start|>assistant".join(call(*each, header) for each in CALLS)
    assert sound(calls) == ("", "", CALLS)
    assert sound(f"{THOUGHT}{PREAMBLE}{calls}<|call|>") == ("Hm.", "I look.", CALLS)


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n<|return|>", "Hm.", " Yes.\n"),
        (f"{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>{{}}", "Hm.", "{}"),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|>Yes.", "Hm.", "Yes."),
        (f"{THOUGHT}<|channel|>finalYes.", "Hm.", "Yes."),
        (f"{THOUGHT}<|channel|>fin", "Hm.", ""),
        (f"<|channel|>analysis<|message|>`<|end|>`{NEXT}{FINAL}Use <|end|> here.", "`<|end|>`", "Use <|end|> here."),
        (" Yes.", "", " Yes."),
        (THOUGHT + call("other", {}), "Hm.", "<|start|>assistant" + call("other", {})),
    ],
)
def test_channels_go_to_their_fields(text, reasoning, content):
    assert sound(text) == (reasoning, content, [])
    assert sound(text, stream_reasoning=False) == (reasoning, content, [])
    assert sound(text, separate_reasoning=False) == ("", text, [])


def test_arguments_get_their_types_and_may_be_missing():
    assert sound(call("get_weather", {"days": "3"})) == ("", "", [("get_weather", {"days": 3})])
    assert sound(call("get", {}).removesuffix("{}")) == ("", "", [("get", {})])


@pytest.mark.parametrize(
    ("prompt", "begun", "text", "reasoning"),
    [
        ("<|channel|>analysis<|message|>", "", f"Hm.{NEXT}{FINAL}to=you", "Hm."),
        (FINAL, "", "to=you", ""),
        (FINAL + "Up ", "Up ", "to=you", ""),
    ],
)
def test_a_prompt_may_begin_the_first_message(prompt, begun, text, reasoning):
    assert sound(text, HARMONY.thinking_after(prompt, begun_reply=begun)) == (reasoning, "to=you", [])


def test_each_field_streams():
    parser = ReplyParser(syntax())
    assert by_kind(parser.feed("<|channel|>analysis<|message|>Hm")) == ParsedReply("Hm")
    assert by_kind(parser.feed(f"{NEXT}<|channel|>commentary<|message|>I")) == ParsedReply("", "I")
    assert by_kind(parser.feed(NEXT + call("get_weather", {"city": "Rome"})[:-3])).calls[0].arguments == '{"city": "Rom'


def test_a_damaged_reply_streams_the_same_and_loses_nothing_of_its_messages():
    rng = random.Random(0)
    for _ in range(300):
        last = rng.choice([f"{FINAL}Yes.", call(*CALLS[0], rng.choice(HEADERS))])
        text = damaged(rng.choice(["", THOUGHT, THOUGHT + PREAMBLE]) + last, rng) + rng.choice(["", WORD])
        options = {name: rng.random() < 0.8 for name in ("separate_reasoning", "stream_reasoning")}
        parts, flawed = parsed(syntax(rng.choice(list(Thinking)), **options), text, chunks(text, rng))
        said = parts.reasoning + parts.content + "".join(each.arguments for each in parts.calls)
        assert said.count(WORD) == text.count(WORD), text
        assert all(isinstance(json.loads(each.arguments), dict) for each in parts.calls[:flawed]), text


@pytest.mark.parametrize("text", ['"a', "{", "", "<|end|>"])
def test_no_repeated_message_is_read_more_than_a_few_times(text, monkeypatch):
    work, take = [], Scanner._take
    monkeypatch.setattr(Scanner, "_take", lambda self, end: work.append(end - self._at) or take(self, end))
    reply = (call("get", {}).removesuffix("{}") + text) * 100
    ReplyParser(syntax()).feed(reply, is_last=True, has_stopped=True)
    assert sum(work) <= 3 * len(reply)


@pytest.mark.parametrize("markers", [tuple(MARKERS), ()], ids=["markers-are-tokens", "markers-are-text"])
@pytest.mark.parametrize(
    ("answer", "is_required", "right"),
    [
        (None, True, "call"),
        (None, False, "call announced text json"),
        (ANSWER, False, "call json"),
        (ANSWER, None, "json"),
    ],
)
def test_a_grammar_binds_the_call_or_the_answer_after_free_reasoning(markers, answer, is_required, right):
    model, good = model_with(markers), call(*RIGHT_CALLS[1])
    calls = None if is_required is None else Calls(harmony.CALLS, CALLEES, is_required, True)
    lines = {"call": good, "announced": PREAMBLE + good, "text": FINAL + "Yes.", "json": FINAL + "{}"}
    lines |= {"wrong call": call("get_weather", {"unit": "K"}), "nothing": "", "no channel": "{}"}
    for thinking, before in [(Thinking.UNDECIDED, ""), (Thinking.UNDECIDED, THOUGHT), (Thinking.OPEN, "Hm." + NEXT)]:
        grammar = model.grammar(thinking, answer, calls, HARMONY)
        assert [name for name, line in lines.items() if model.may_say(grammar, before + line)] == right.split()


def test_an_answer_in_json_may_quote_any_marker():
    answer = json.dumps({"example": THOUGHT + call("get", {})})
    assert sound(THOUGHT + FINAL + answer, is_enforced=True, is_json=True) == ("Hm.", answer, [])
