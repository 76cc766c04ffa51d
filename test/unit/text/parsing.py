"""Short ways to run a reply's parser."""

import json

from baton.parsers.formats import TOOL_CALL_PARSERS
from baton.parsers.parts import Collector
from baton.parsers.reply import ReplyParser, Syntax
from unit.text.replies import SCHEMAS


def syntax_of(variant, schemas=SCHEMAS, **options):
    return Syntax(calls=TOOL_CALL_PARSERS[variant.split()[0]], schemas=schemas, **options)


def whole(syntax, text):
    return ReplyParser(syntax).feed(text, is_last=True)


def parsed(syntax, text, chunks=None, *, has_stopped=True):
    """The parts and the first flawed call, once it is clear that a stream of the chunks says the same."""
    plain, streamed = ReplyParser(syntax), ReplyParser(syntax)
    parts = plain.feed(text, is_last=True, has_stopped=has_stopped)
    joined = Collector()
    for piece in [*map(streamed.feed, chunks or text), streamed.feed("", is_last=True, has_stopped=has_stopped)]:
        joined.add(piece)
    assert joined.take() == parts, text
    assert (streamed.first_flawed_call, streamed.thinking_end) == (plain.first_flawed_call, plain.thinking_end), text
    return parts, plain.first_flawed_call


def calls_of(parts):
    assert [call.index for call in parts.calls] == list(range(len(parts.calls)))
    return [(call.name, json.loads(call.arguments)) for call in parts.calls]
