"""Writes one llguidance grammar for a whole reply: its reasoning, its tool calls, and the form of its answer."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from baton.parsers.calls import CallFormat, Spelling
from baton.parsers.reasoning import CLOSE, OPEN, Thinking
from baton.server.grammars.keywords import Json
from baton.server.grammars.references import base_of

_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/\n{1,2}/?"  # what models write after their reasoning
_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,64}"  # bounded, or a model that is at a loss writes nothing else


@dataclass(frozen=True)
class CallableTool:
    """A tool that the model may call, with the JSON schema of its arguments."""

    name: str
    parameters: Json
    is_strict: bool  # if not, what llguidance cannot enforce of its schema is passed over


@dataclass(frozen=True)
class Calls:
    """The tool calls that a reply may or must make, and their format."""

    format: CallFormat
    callees: Sequence[CallableTool]
    is_required: bool
    may_be_several: bool
    are_some_barred: bool = False  # of the tools that the model is shown

    @property
    def need_grammar(self) -> bool:
        return self.is_required or self.are_some_barred or any(callee.is_strict for callee in self.callees)


def json_part(schema: Json, *, is_strict: bool = True) -> Json:
    return {"json_schema": schema | {"x-guidance": {"whitespace_pattern": _WHITE_SPACE, "lenient": not is_strict}}}


def lark_part(lark: str) -> Json:
    return {"lark_grammar": lark}


def regex_part(regex: str) -> Json:
    return lark_part(f"start: {_regex(regex)}")


def write_grammar(
    token_of: Callable[[str], int | None], thinking: Thinking, answer: Json | None, calls: Calls | None
) -> str:
    """Writes the source of a reply's grammar, with its schemas still as the client wrote them.

    `answer` is one of the parts above, or None for any text. `token_of` finds a marker that is a single token.
    """
    writer = _GrammarWriter(token_of)
    if calls is None:
        assert answer is not None
        body = writer.part(answer)
    elif calls.is_required or answer is not None:
        choices = [writer.calls(calls, spelling) for spelling in calls.format.spellings]
        body = " | ".join(choices if calls.is_required or answer is None else [*choices, writer.part(answer)])
    else:
        body = writer.text_then_calls(thinking, calls)
    body = writer.rule(body)
    return writer.source(body if thinking is Thinking.OVER else writer.after_reasoning(thinking, body, calls))


class _GrammarWriter:
    """The builder of a Lark grammar. Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        self._token_of = token_of
        self._rules: list[str] = []
        self._parts: dict[str, str] = {}  # names by JSON
        self._calls: dict[Spelling, str] = {}  # the rule of one call

    def source(self, start: str) -> str:
        reply = json.dumps(lark_part("\n".join([f"start: {start}", *self._rules])))
        parts = [f'{{"name": "{name}", {part[1:]}' for part, name in self._parts.items()]
        return f'{{"grammars": [{", ".join([reply, *parts])}]}}'

    def rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def part(self, part: Json) -> str:
        return "@" + self._parts.setdefault(msgspec.json.encode(part).decode(), f"part{len(self._parts)}")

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

        def call_of(callee: CallableTool) -> str:
            return f"{literal(spelling.before.format(name=callee.name))} {self.part(_call_part(callee, spelling))}"

        if (call := self._calls.get(spelling)) is None:
            named = self.rule(" | ".join(map(call_of, calls.callees)))
            call = self._calls[spelling] = self.rule(f"{named} {literal(spelling.after)}")
        more = f"({literal(spelling.separator)} {call})*" if calls.may_be_several else ""
        return f"{literal(spelling.opening.removeprefix(opened_by))} {call} {more} {literal(spelling.closing)}"

    def text_without(self, name: str, anywhere: Sequence[str], first: Sequence[str] = ()) -> str:
        """Text in which the parser finds none of these markers, some of which count only at its start."""
        starts = [f"(?s:.*){re.escape(marker)}" for marker in anywhere]
        starts += [rf"\s*{re.escape(marker)}" for marker in first if marker]
        if not starts:
            return _ANY_TEXT
        with_a_marker = _regex(f"({'|'.join(starts)})(?s:.*)")
        self._rules.append(f"{name}: {_ANY_TEXT} & ~{with_a_marker}")
        return name

    def calls_after(self, text: str, calls: Calls, spelling: Spelling) -> str:
        opener = _opener(calls.format, spelling)
        return f"{self.text_through(text, opener) if opener else ''} {self.calls(calls, spelling, opener)}"

    def text_then_calls(self, thinking: Thinking, calls: Calls) -> str:
        """Any text, and then, if the model likes, calls that are right."""
        first = (calls.format.bare_opener, OPEN if thinking is Thinking.UNDECIDED else "")
        prose = self.text_without("PROSE", calls.format.openers, first)
        return " | ".join([f"{prose}?", *(self.calls_after(prose, calls, each) for each in calls.format.spellings)])

    def after_reasoning(self, thinking: Thinking, body: str, calls: Calls | None) -> str:
        """No end token is text, so the reply cannot end in the block. A call ends the block, as its marker does."""
        thought = self.text_without("THOUGHT", calls.format.openers if calls else ())
        endings = [f"{self.text_through(thought, CLOSE)} {_GAP} {body}"]
        if calls is not None:
            spellings = [spelling for spelling in calls.format.spellings if _opener(calls.format, spelling)]
            endings += [self.calls_after(thought, calls, spelling) for spelling in spellings]
        block, opening = self.rule(" | ".join(endings)), self.literal(OPEN, (OPEN,))
        if thinking is Thinking.UNDECIDED:
            return f"{opening} {block} | {body}"
        # A model may open a block that counts as open already.
        return block if self._token_of(OPEN) is None else f"({self.rule(thought)}? {opening})? {block}"


def _opener(format: CallFormat, spelling: Spelling) -> str:
    return next(filter(spelling.opening.startswith, format.openers), "")


def _call_part(callee: CallableTool, spelling: Spelling) -> Json:
    schema = callee.parameters | {"type": "object", "nullable": False}
    if spelling.arguments_key is not None:
        # With an id of their own, the parameters are still the root that their references start from.
        own_id = {} if base_of(schema) else {"$id": "urn:baton:tool"}
        properties = {"name": {"const": callee.name}, spelling.arguments_key: schema | own_id}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return json_part(schema, is_strict=callee.is_strict)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(regex: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex)}/"
