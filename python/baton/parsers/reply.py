"""One reply's parser: first its reasoning, then its content and calls."""

import re
from dataclasses import dataclass, field

from baton.parsers import harmony
from baton.parsers.calls import CallFormat, CallReader, Schemas
from baton.parsers.parts import Collector, Kind, Part
from baton.parsers.prose import CallFinder, read_thought
from baton.parsers.reasoning import CLOSE, HARMONY, OPEN, THINK_TAGS, ReasoningFormat, Thinking, ThinkingEnd
from baton.parsers.scanner import SPACE, Emit, Reading, Scanner, ignore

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
    reasoning: ReasoningFormat = THINK_TAGS

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that must reach the parser even if they are special tokens."""
        if self.reasoning is HARMONY:
            return harmony.MARKERS
        return (() if self.thinking is Thinking.OVER else (OPEN, CLOSE)) + (self.calls.markers if self.calls else ())

    @property
    def stop_markers(self) -> tuple[str, ...]:
        """The tokens that end a reply, whether the model's configs list them or not."""
        return (harmony.CALL, harmony.RETURN) if self.reasoning is HARMONY else ()


class ReplyParser:
    """The incremental parser of one reply."""

    def __init__(self, syntax: Syntax) -> None:
        self._scanner = Scanner()
        self._out = Collector()
        self._calls = syntax.calls and CallReader(self._scanner, self._out, syntax.calls, syntax.schemas)
        self._is_all_content = False  # from here on
        self._reading = self._read_messages(syntax) if syntax.reasoning is HARMONY else self._read(syntax)
        self.thinking_end: ThinkingEnd | None = None  # set only if it is not the first `</think>`

    @property
    def flawed_calls(self) -> int:
        """A bit for each call that has ended without whole arguments of the types of its schema."""
        return self._calls.flawed if self._calls else 0

    def feed(self, text: str, *, is_last: bool = False, has_stopped: bool = False) -> list[Part]:
        """Returns what has now become certain. The pieces join to the same result, however the text is cut.

        A reply has stopped if the model has ended it. Only then are brackets and tags that it left open closed for it.
        """
        if self._is_all_content:
            return [Part(Kind.CONTENT, text)] if text else []
        self._scanner.feed(text, is_last=is_last, has_stopped=has_stopped)
        next(self._reading, None)
        return self._out.take()

    def _read(self, syntax: Syntax) -> Reading[None]:
        scanner, out, finder = self._scanner, self._out, None
        if syntax.calls and self._calls:
            finder = CallFinder(self._calls, syntax.calls, is_enforced=syntax.is_enforced)
        # White space before a reply without a block stays held.
        has_opened = syntax.thinking is not Thinking.OVER and (yield from scanner.accept(OPEN))
        if has_opened or syntax.thinking is Thinking.OPEN:
            out.content(OPEN if syntax.reasoning.stays_in_content and not has_opened else "")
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
        if syntax.separate_reasoning and not syntax.reasoning.stays_in_content:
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

    def _read_messages(self, syntax: Syntax) -> Reading[None]:
        """Reads a reply in Harmony. The channel `analysis` is reasoning, and the others are content."""
        scanner, out, calls, withheld = self._scanner, self._out, self._calls, list[str]()
        if syntax.thinking is not Thinking.UNDECIDED:  # the prompt has begun the first message
            header = harmony.Header(channel="analysis" if syntax.thinking is Thinking.OPEN else "final")
        else:
            yield from scanner.run_of(SPACE)
            header = yield from harmony.see_header(scanner)
        while (yield from scanner.peek()):
            is_call = False
            if header.recipient and calls:
                count = calls.count
                yield from harmony.CALLS.read(calls)
                is_call = calls.count > count
            else:
                scanner.read(len(header.text))
            # What is held is the header, or what has followed a call. A call that cannot be read stays as it is.
            held, has_header = scanner.release(), bool(header.text) and not header.recipient
            is_syntax = not held.strip() if is_call else has_header and syntax.separate_reasoning
            out.content("" if is_syntax else held)
            channel = "" if header.recipient else header.channel
            emit: Emit = out.content
            if channel == "analysis" and syntax.separate_reasoning:
                emit = out.reasoning if syntax.stream_reasoning else withheld.append
            if channel == "final" and syntax.is_json and not (yield from scanner.sees(harmony.CHANNEL)):
                yield from scanner.until((), emit)
            yield from harmony.read_text(scanner, emit, is_final=channel == "final")
            end = scanner.release()
            out.content("" if syntax.separate_reasoning or is_call else end)
            out.reasoning("".join(withheld))
            withheld.clear()
            yield from scanner.run_of(SPACE)
            header = yield from harmony.see_header(scanner)
        out.content(scanner.release())
