"""Short ways to run a reply's parser."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from baton.parsers.formats import TOOL_CALL_PARSERS
from baton.parsers.parts import Collector, Kind
from baton.parsers.reply import ReplyParser, Syntax
from unit.text.replies import SCHEMAS


@dataclass
class ParsedCall:
    index: int
    name: str | None
    arguments: str


@dataclass
class ParsedReply:
    reasoning: str = ""
    content: str = ""
    calls: list[ParsedCall] = field(default_factory=list)


def by_kind(parts):
    texts = ("".join(part.text for part in parts if part.kind is kind) for kind in (Kind.REASONING, Kind.CONTENT))
    calls = [ParsedCall(part.index, part.name, part.text) for part in parts if part.kind is Kind.CALL]
    assert all(call.index > before.index and call.name for before, call in pairwise(calls)), "a call is interrupted"
    return ParsedReply(*texts, calls)


def syntax_of(variant, schemas=SCHEMAS, **options):
    return Syntax(calls=TOOL_CALL_PARSERS[variant.split()[0]], schemas=schemas, **options)


def whole(syntax, text):
    return by_kind(ReplyParser(syntax).feed(text, is_last=True))


def parsed(syntax, text, chunks=None, *, has_stopped=True):
    """The parts and the first flawed call, once it is clear that a stream of the chunks says the same."""
    plain, streamed = ReplyParser(syntax), ReplyParser(syntax)
    parts = plain.feed(text, is_last=True, has_stopped=has_stopped)
    joined = Collector()
    for piece in [*map(streamed.feed, chunks or text), streamed.feed("", is_last=True, has_stopped=has_stopped)]:
        joined.add(piece)
    assert joined.take() == parts, text
    assert (streamed.flawed_calls, streamed.thinking_end) == (plain.flawed_calls, plain.thinking_end), text
    return by_kind(parts), next((i for i in range(len(parts)) if plain.flawed_calls >> i & 1), None)


def calls_of(parts):
    assert [call.index for call in parts.calls] == list(range(len(parts.calls)))
    return [(call.name, json.loads(call.arguments)) for call in parts.calls]
