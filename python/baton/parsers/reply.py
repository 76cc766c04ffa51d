"""One reply's parser: first its reasoning, then its content and calls."""

from dataclasses import dataclass, field

from baton.parsers.calls import CallFormat, CallReader, Schemas
from baton.parsers.parts import Collector, Parts
from baton.parsers.reasoning import CLOSE, OPEN, Thinking, read_reasoning
from baton.parsers.scanner import Reading, Scanner


@dataclass(frozen=True)
class Syntax:
    """What to look for in the replies to one request."""

    thinking: Thinking = Thinking.OVER
    separate_reasoning: bool = True  # if not, it stays in the content as it was written
    stream_reasoning: bool = True  # if not, it comes in one piece at its end
    calls: CallFormat | None = None
    schemas: Schemas = field(default_factory=dict)

    @property
    def markers(self) -> tuple[str, ...]:
        """They must reach the parser even if they are special tokens."""
        return (() if self.thinking is Thinking.OVER else (OPEN, CLOSE)) + (self.calls.markers if self.calls else ())


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self._scanner = Scanner()
        self._out = Collector()
        self._is_all_content = False  # from here on
        self._reading = self._read(syntax)

    def feed(self, text: str, *, is_last: bool = False) -> Parts:
        """Returns what has now become certain. The pieces join to the same result, however the text is cut."""
        if self._is_all_content:
            return Parts("", text)
        self._scanner.feed(text, is_last=is_last)
        next(self._reading, None)
        return self._out.take()

    def _read(self, syntax: Syntax) -> Reading[None]:
        scanner, out = self._scanner, self._out
        if syntax.separate_reasoning:
            withheld: list[str] = []
            emit = out.reasoning if syntax.stream_reasoning else withheld.append
            yield from read_reasoning(scanner, syntax.thinking, emit, lambda markers: None)
            out.reasoning("".join(withheld))
        else:
            yield from read_reasoning(scanner, syntax.thinking, out.content, out.content)
        if syntax.calls is not None:
            yield from CallReader(scanner, out, syntax.schemas).read_all(syntax.calls)
        else:
            out.content(scanner.release())
            self._is_all_content = True
            yield from scanner.until((), out.content)
