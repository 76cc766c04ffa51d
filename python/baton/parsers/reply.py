"""One reply's parser: first its reasoning, then its content and calls."""

import re
from dataclasses import dataclass, field

from baton.parsers.calls import CallFormat, CallReader, Schemas
from baton.parsers.parts import Collector, ParsedReply
from baton.parsers.prose import CallFinder, read_thought
from baton.parsers.reasoning import CLOSE, OPEN, Thinking, ThinkingEnd
from baton.parsers.scanner import Emit, Reading, Scanner, ignore

_NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class Syntax:
    """The reasoning and tool-call syntax to look for in the replies to one request."""

    thinking: Thinking = Thinking.OVER
    separate_reasoning: bool = True  # if not, it stays in the content as it was written
    stream_reasoning: bool = True  # if not, it comes in one piece at its end
    calls: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)
    is_enforced: bool = False  # by a grammar
    is_json: bool = False  # the grammar allows either calls or an answer in JSON

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that must reach the parser even if they are special tokens."""
        return (() if self.thinking is Thinking.OVER else (OPEN, CLOSE)) + (self.calls.markers if self.calls else ())


class ReplyParser:
    """The incremental parser of one reply."""

    def __init__(self, syntax: Syntax) -> None:
        self._scanner = Scanner()
        self._out = Collector()
        self._calls: CallReader | None = None
        self._is_all_content = False  # from here on
        self._reading = self._read(syntax)
        self.thinking_end: ThinkingEnd | None = None  # set only if it is not the first `</think>`

    @property
    def first_flawed_call(self) -> int | None:
        """Once the reply has ended, all calls before this one have whole arguments, with the types of their schema."""
        return self._calls.first_flawed if self._calls else None

    def feed(self, text: str, *, is_last: bool = False, has_stopped: bool = False) -> ParsedReply:
        """Returns what has now become certain. The pieces join to the same result, however the text is cut.

        A reply has stopped if the model has ended it. Only then are brackets and tags that it left open closed for it.
        """
        if self._is_all_content:
            return ParsedReply("", text)
        self._scanner.feed(text, is_last=is_last, has_stopped=has_stopped)
        next(self._reading, None)
        return self._out.take()

    def _read(self, syntax: Syntax) -> Reading[None]:
        scanner, out, finder = self._scanner, self._out, None
        if syntax.calls is not None:
            self._calls = CallReader(scanner, out, syntax.calls, syntax.schemas)
            finder = CallFinder(self._calls, syntax.calls, is_enforced=syntax.is_enforced)
        # White space before a reply without a block stays held.
        has_opened = syntax.thinking is not Thinking.OVER and (yield from scanner.accept(OPEN))
        if has_opened or syntax.thinking is Thinking.OPEN:
            yield from self._read_reasoning(syntax, finder)
        if finder is not None:
            yield from finder.read_content(is_json=syntax.is_json)
        else:
            out.content(scanner.release())
            self._is_all_content = True
            yield from scanner.until((), out.content)

    def _read_reasoning(self, syntax: Syntax, finder: CallFinder | None) -> Reading[None]:
        scanner, out, withheld = self._scanner, self._out, list[str]()
        emit: Emit = out.content
        emit_markers: Emit = out.content  # with the newlines around them
        if syntax.separate_reasoning:
            emit, emit_markers = out.reasoning if syntax.stream_reasoning else withheld.append, ignore
        yield from scanner.run_of(_NEWLINES)
        emit_markers(scanner.release())
        marker, end = yield from read_thought(scanner, emit, finder, is_enforced=syntax.is_enforced)
        out.reasoning("".join(withheld))
        earlier = scanner.since(0).count(marker or CLOSE, 0, end)
        if earlier or marker not in ("", CLOSE):
            self.thinking_end = ThinkingEnd(marker, earlier)
        if not scanner.held.strip() and (yield from scanner.accept(CLOSE)):
            yield from scanner.run_of(_NEWLINES)
            emit_markers(scanner.release())
