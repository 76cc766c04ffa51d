"""Writes one llguidance grammar for a whole reply: its reasoning, its tool calls, and the form of its answer."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec

from baton.parsers import harmony
from baton.parsers.calls import CallFormat, Spelling
from baton.parsers.reasoning import CLOSE, HARMONY, OPEN, THINK_TAGS, ReasoningFormat, Thinking
from baton.server.grammars.keywords import Json
from baton.server.grammars.references import base_of

_ANY_TEXT = "/(?s:.*)/"
_GAP = r"/\n{1,2}/?"  # what models write around their reasoning, and before calls
_NUMBER = "/[0-9]{1,6}/"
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
    token_of: Callable[[str], int | None],
    thinking: Thinking,
    answer: Json | None,
    calls: Calls | None,
    reasoning: ReasoningFormat = THINK_TAGS,
) -> str:
    """Writes the source of a reply's grammar, with its schemas still as the client wrote them.

    `answer` is one of the parts above, or None for any text. `token_of` finds a marker that is a single token.
    """
    writer = _GrammarWriter(token_of)
    if reasoning is HARMONY:
        return writer.source(writer.messages(thinking, answer, calls))
    if calls is None:
        assert answer is not None
        body = writer.part(answer)
    elif calls.is_required or answer is not None:
        choices = [
            f"{_GAP if _opener(calls.format, each) else ''} {writer.calls(calls, each)}"
            for each in calls.format.spellings
        ]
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

    def terminal(self, expression: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def part(self, part: Json) -> str:
        return "@" + self._parts.setdefault(msgspec.json.encode(part).decode(), f"part{len(self._parts)}")

    def literal(self, text: str, markers: Sequence[str]) -> str:
        """To llguidance a special token is no text, so a marker that is one has to be given by its id."""
        tokens = {marker: token for marker in markers if (token := self._token_of(marker)) is not None}
        pieces = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else _quoted(piece) for piece in pieces if piece)

    def text_through(self, text: str, marker: str, markers: Sequence[str] = ()) -> str:
        """Text up to and with the first `marker`, be that spelled out, a token, or around one of `markers` that is."""
        spelled = self.rule(f"{text} {_quoted(marker)}", "[lazy]")
        token = next((each for each in (marker, *markers) if each in marker and self._token_of(each) is not None), None)
        if token is None:
            return spelled
        lead = marker[: marker.index(token)]  # the lexer is greedy, so this has to be part of the text
        before = self.terminal(f"{text} {_quoted(lead)}") if lead else self.rule(text) + "?"
        return f"({spelled} | {before} {self.literal(marker.removeprefix(lead), (token,))})"

    def calls(self, calls: Calls, spelling: Spelling, opened_by: str = "") -> str:
        def literal(text: str) -> str:
            return self.literal(text, calls.format.markers)

        def call_of(callee: CallableTool) -> str:
            before = spelling.before.replace("{name}", callee.name).split("{number}")
            return f"{f' {_NUMBER} '.join(map(literal, before))} {self.part(_call_part(callee, spelling))}"

        if (call := self._calls.get(spelling)) is None:
            named = self.rule(" | ".join(map(call_of, calls.callees)))
            call = self._calls[spelling] = self.rule(f"{named} {literal(spelling.after)}")
        more = f"({literal(spelling.separator)} {call})*" if calls.may_be_several else ""
        return f"{literal(spelling.opening.removeprefix(opened_by))} {call} {more} {literal(spelling.closing)}"

    def text_without(self, anywhere: Sequence[str], first: Sequence[str] = ()) -> str:
        """Text in which the parser finds none of these markers, some of which count only at its start."""
        starts = [f"(?s:.*){re.escape(marker)}" for marker in anywhere]
        starts += [rf"\s*{re.escape(marker)}" for marker in first if marker]
        if not starts:
            return _ANY_TEXT
        with_a_marker = _regex(f"({'|'.join(starts)})(?s:.*)")
        return self.terminal(f"{_ANY_TEXT} & ~{with_a_marker}")

    def calls_after(self, text: str, calls: Calls, spelling: Spelling) -> str:
        opener = _opener(calls.format, spelling)
        before = self.text_through(text, opener, calls.format.markers) if opener else ""
        return f"{before} {self.calls(calls, spelling, opener)}"

    def text_then_calls(self, thinking: Thinking, calls: Calls) -> str:
        """Any text, and then, if the model likes, calls that are right."""
        first = (calls.format.bare_opener, OPEN if thinking is Thinking.UNDECIDED else "")
        prose = self.text_without(calls.format.openers, first)
        return " | ".join([f"{prose}?", *(self.calls_after(prose, calls, each) for each in calls.format.spellings)])

    def after_reasoning(self, thinking: Thinking, body: str, calls: Calls | None) -> str:
        """No end token is text, so the reply cannot end in the block. A call ends the block, as its marker does."""
        thought = self.text_without(calls.format.openers if calls else ())
        endings = [f"{self.text_through(thought, CLOSE)} {_GAP} {body}"]
        if calls is not None:
            spellings = [spelling for spelling in calls.format.spellings if _opener(calls.format, spelling)]
            endings += [self.calls_after(thought, calls, spelling) for spelling in spellings]
        block, opening = self.rule(" | ".join(endings)), self.literal(OPEN, (OPEN,))
        if thinking is Thinking.UNDECIDED:
            return f"{_GAP} {opening} {block} | {body}"
        # A model may open a block that counts as open already.
        return block if self._token_of(OPEN) is None else f"({self.rule(thought)}? {opening})? {block}"

    def messages(self, thinking: Thinking, answer: Json | None, calls: Calls | None) -> str:
        """A reply in Harmony: perhaps an analysis, and then the answer or one call. An end token follows either."""

        def literal(text: str) -> str:
            return self.literal(text, harmony.MARKERS)

        text = self.text_without(harmony.MARKERS)
        to_next_message = self.rule(f"{self.text_through(text, harmony.END)} {literal(harmony.ASSISTANT)}")
        choices = []
        if calls is None or not calls.is_required:
            header = "" if thinking is Thinking.OVER else literal(harmony.FINAL)
            choices.append(f"{header} {f'{text}?' if answer is None else self.part(answer)}")
        if calls is not None:
            may_announce = answer is None and not calls.is_required
            preamble = f"({literal(harmony.COMMENTARY)} {to_next_message})?" if may_announce else ""
            choices.append(f"{preamble} {self.calls(replace(calls, may_be_several=False), calls.format.spellings[0])}")
        analysis = {
            Thinking.UNDECIDED: f"({literal(harmony.ANALYSIS)} {to_next_message})?",
            Thinking.OPEN: to_next_message,
            Thinking.OVER: "",
        }
        return f"{analysis[thinking]} {self.rule(' | '.join(choices))}"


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
