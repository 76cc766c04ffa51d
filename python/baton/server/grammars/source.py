"""Writes one llguidance grammar for a whole reply: its reasoning, its tool calls, and the form of its answer."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from baton.core.messages import Grammar
from baton.parsers.calls import CallFormat, Spelling
from baton.parsers.reasoning import CLOSE, OPEN, Thinking

Json = dict[str, Any]

_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/\n{1,2}/?"  # what models write after their reasoning
_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,64}"  # bounded, or a model that is at a loss writes nothing else


@dataclass(frozen=True)
class Callee:
    name: str
    parameters: Json
    is_strict: bool  # if not, what llguidance cannot enforce of its schema is passed over


@dataclass(frozen=True)
class Calls:
    format: CallFormat
    callees: Sequence[Callee]
    is_required: bool
    may_be_several: bool

    @property
    def need_grammar(self) -> bool:
        return self.is_required or any(callee.is_strict for callee in self.callees)


def json_part(schema: Json, *, is_strict: bool = True) -> Json:
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": not is_strict, "coerce_one_of": not is_strict}
    return {"json_schema": schema | {"x-guidance": options}}


def lark_part(lark: str) -> Json:
    return {"lark_grammar": lark}


def regex_part(regex: str) -> Json:
    return lark_part(f"start: {_regex(regex)}")


def write_grammar(
    token_of: Callable[[str], int | None], thinking: Thinking, answer: Json | None, calls: Calls | None
) -> Grammar:
    """`answer` is one of the parts above, or None for any text. `token_of` finds a marker that is a single token."""
    writer = _Writer(token_of)
    if calls is None:
        assert answer is not None
        body = writer.part(answer)
    elif calls.is_required or answer is not None:
        choices = [writer.calls(calls, spelling) for spelling in calls.format.spellings]
        body = " | ".join(choices if calls.is_required or answer is None else [*choices, writer.part(answer)])
    else:
        body = writer.text_then_calls(calls)
    body = writer.rule(body)

    # The engine can wait only for an end that is sure to come, and that has one spelling in tokens.
    if thinking is Thinking.OPEN and (end := token_of(CLOSE)) is not None:
        return Grammar(writer.source(f"{_GAP} {body}"), after=(end,))
    if thinking is Thinking.OVER:
        return Grammar(writer.source(body))
    reasoning = f"{writer.text_through(_ANY_TEXT, CLOSE)} {_GAP}"
    if thinking is Thinking.UNDECIDED:
        reasoning = f"({writer.literal(OPEN, (OPEN,))} {reasoning})?"
    return Grammar(writer.source(f"{reasoning} {body}"))


class _Writer:
    """Its methods return Lark expressions, and keep the rules and parts that those refer to."""

    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        self._token_of = token_of
        self._rules: list[str] = []
        self._parts: dict[str, str] = {}  # names by JSON

    def source(self, start: str) -> str:
        reply = json.dumps(lark_part("\n".join([f"start: {start}", *self._rules])))
        parts = [f'{{"name": "{name}", {part[1:]}' for part, name in self._parts.items()]
        return f'{{"grammars": [{", ".join([reply, *parts])}]}}'

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def part(self, part: Json) -> str:
        return "@" + self._parts.setdefault(json.dumps(part), f"part{len(self._parts)}")

    def literal(self, text: str, markers: Sequence[str]) -> str:
        """To llguidance a special token is no text, so a marker that is one has to be given by its id."""
        tokens = {marker: token for marker in markers if (token := self._token_of(marker)) is not None}
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else _quoted(piece) for piece in pieces if piece)

    def text_through(self, text: str, marker: str) -> str:
        """Text up to and with the first `marker`, be that spelled out or its token."""
        spelled = self.rule(f"{text} {_quoted(marker)}", "[lazy]")
        token = self._token_of(marker)
        return spelled if token is None else f"({spelled} | {self.rule(text)}? <[{token}]>)"

    def calls(self, calls: Calls, spelling: Spelling, opened_by: str = "") -> str:
        def literal(text: str) -> str:
            return self.literal(text, calls.format.markers)

        call = self.rule(
            " | ".join(
                f"{literal(spelling.before.format(name=callee.name))} {self.part(_call_part(callee, spelling))}"
                for callee in calls.callees
            )
        )
        call = self.rule(f"{call} {literal(spelling.after)}")
        more = f"({literal(spelling.separator)} {call})*" if calls.may_be_several else ""
        return f"{literal(spelling.opening.removeprefix(opened_by))} {call} {more} {literal(spelling.closing)}"

    def text_then_calls(self, calls: Calls) -> str:
        """Any text in which the parser finds no call, and then, if the model likes, calls that are right."""
        format = calls.format
        openers = [f"(?s:.*){re.escape(opener)}" for opener in format.openers]
        if format.bare_opener:
            openers.append(rf"\s*{re.escape(format.bare_opener)}")
        with_a_call = _regex(f"({'|'.join(openers)})(?s:.*)")
        self._rules.append(f"PROSE: {_ANY_TEXT} & ~{with_a_call}")
        choices = ["PROSE?"]
        for spelling in format.spellings:
            opener = next(filter(spelling.opening.startswith, format.openers), "")
            prose = self.text_through("PROSE", opener) if opener else ""
            choices.append(f"{prose} {self.calls(calls, spelling, opener)}")
        return " | ".join(choices)


def _call_part(callee: Callee, spelling: Spelling) -> Json:
    schema = {"type": "object"} | callee.parameters
    if spelling.arguments_key is not None:
        # With an id of their own, the parameters are still the root that their references start from.
        properties = {"name": {"const": callee.name}, spelling.arguments_key: {"$id": "urn:baton:tool"} | schema}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return json_part(schema, is_strict=callee.is_strict)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(regex: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex)}/"
