"""What holds for every parser, whatever a model writes."""

import json
import random
import re
from itertools import pairwise

import pytest

from baton.parsers.formats import TOOL_CALL_PARSERS
from baton.parsers.reasoning import Thinking
from baton.parsers.reply import ReplyParser
from baton.parsers.scanner import Scanner
from support.stages import in_integration
from unit.text.parsing import calls_of, parsed, syntax_of
from unit.text.replies import CALLS, JSON_VARIANTS, MARKERS, WRITERS

TAGS = ["<function=", "<function=get>", "</function>", "<parameter=", "<parameter=days>", "</parameter>"]
DEBRIS = [*MARKERS, *TAGS, *"{}[]()\"',:;\\<>`\n 3é", "get", '"name"', "null", "True", "```", "\\ud800", '"""']
TYPES = {"city": str, "days": int, "at": list}
WORD = "PRECIOUS"
TWINS = ("deepseekv32", "glm")  # of deepseekv4 and glm47, whose readers they share


def chunks(text, rng):
    density = rng.choice([0.05, 0.3, 1])
    cuts = [0, *(cut for cut in range(len(text)) if rng.random() < density), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def damaged(text, rng):
    debris = DEBRIS + re.findall("<[^<>]*>", text)
    for _ in range(rng.randrange(4)):
        start = rng.choice([match.start() for match in re.finditer(r"\b|\W|$", text)])
        text = text[:start] + rng.choice(["", rng.choice(debris)]) + text[start + rng.choice([0, 0, 1, 1, 5, 999]) :]
    return text


def any_value(rng, depth=0):
    def text():
        return "".join(rng.choices(DEBRIS, k=rng.randrange(5)))

    if depth and (depth > 3 or rng.random() < 0.6):
        return rng.choice([text(), text(), None, True, False, rng.randint(-9, 10**20), rng.random() * 10.0**-9])
    values = [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return values if depth and rng.random() < 0.5 else {text(): value for value in values}


def test_each_parser_has_a_writer():
    written = {TOOL_CALL_PARSERS[variant.split()[0]] for variant in WRITERS}
    assert written == {TOOL_CALL_PARSERS[name] for name in TOOL_CALL_PARSERS if name != "gpt-oss"}  # in test_harmony


@pytest.mark.parametrize("variant", [*(v for v in WRITERS if v not in TWINS), *in_integration(*TWINS)])
def test_a_damaged_reply_streams_the_same_loses_no_text_and_has_sound_calls_or_says_so(variant):
    rng, outcomes = random.Random(variant), set()
    for round in range(2000):
        if round >= 200 and len(outcomes) == 3:
            break
        options = {name: rng.random() < 0.8 for name in ("separate_reasoning", "stream_reasoning")}
        syntax = syntax_of(variant, thinking=rng.choice(list(Thinking)), is_enforced=rng.random() < 0.1, **options)
        opening = rng.choice(["", "<think>\nHm.\n</think>\n\n", "Hm.</think>"]) + rng.choice(["", " ", "Well <", "`"])
        text = damaged(opening + WRITERS[variant](rng.choices(CALLS, k=rng.randint(1, 3))), rng)
        place = rng.randrange(len(text) + 1)
        has_stopped = rng.random() < 0.8
        may_be_in_an_id = re.search('"id"|CALL_ID', text[max(0, place - 30) : place])  # which the server replaces
        if has_word := has_stopped and rng.random() < 0.5 and not may_be_in_an_id:
            text = text[:place] + WORD + text[place:]
        parts, flawed = parsed(syntax, text, chunks(text, rng), has_stopped=has_stopped)

        said = parts.reasoning + parts.content + "".join(call.arguments for call in parts.calls)
        assert said.encode().count(WORD.encode()) == has_word, text
        if not parts.calls and not syntax.separate_reasoning:
            assert parts.content == text
        for call in parts.calls[:flawed]:
            arguments = json.loads(call.arguments)
            types = TYPES if call.name == "get_weather" else {}
            assert all(type(value) is types.get(key, type(value)) for key, value in arguments.items()), text
        assert all(isinstance(json.loads(call.arguments), dict) for call in parts.calls[:-1]), text
        outcomes.add((bool(parts.calls), flawed is None))
    assert outcomes == {(False, True), (True, True), (True, False)}


@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_json_passes_unchanged_and_python_means_what_it_does_to_python(variant):
    rng, syntax = random.Random(variant), syntax_of(variant)
    for _ in range(30):
        value = any_value(rng)
        as_json = json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        for written in (as_json, repr(value)):
            text = WRITERS[variant]([("get", {"?": 0})]).replace('{"?": 0}', written)
            parts, flawed = parsed(syntax, text, chunks(text, rng))
            assert (parts.content, calls_of(parts), flawed) == ("", [("get", value)], None), text
            assert written != as_json or parts.calls[0].arguments == as_json


@pytest.mark.parametrize(
    "variant", ["qwen", "qwen3_coder", "llama3", "mistral args", "deepseekv3", "deepseekv4", "glm47"]
)
def test_no_repetition_is_read_more_than_a_few_times(variant, monkeypatch):
    work, since, rewind = [], Scanner.since, Scanner.rewind
    monkeypatch.setattr(Scanner, "since", lambda self, at: work.append(self.position - at) or since(self, at))
    monkeypatch.setattr(Scanner, "rewind", lambda self, at: work.append(self.position - at) or rewind(self, at))
    rng, call = random.Random(variant), WRITERS[variant](CALLS[:1])
    for _ in range(25):
        start, end = (rng.randrange(len(call) + 1) for _ in range(2))
        unit = rng.choice(["", "\n"]) + rng.choice([call[:end], call[start:], call[start:end]]) + rng.choice(DEBRIS)
        text = rng.choice(["", "a\n```\n", call[:start]]) + rng.choice([unit, damaged(unit, rng)]) * 60
        work.clear()
        ReplyParser(syntax_of(variant, thinking=rng.choice(list(Thinking)))).feed(text, is_last=True, has_stopped=True)
        assert sum(work) <= 10 * len(text), text[:600]


def test_arguments_may_nest_deeper_than_the_interpreters_stack():
    arguments = '{"at": ' + "[" * 5000 + "]" * 5000 + "}"
    parts, flawed = parsed(syntax_of("mistral"), f"[TOOL_CALLS]get_weather[ARGS]{arguments}")
    assert (parts.calls[0].arguments, flawed) == (arguments, None)
