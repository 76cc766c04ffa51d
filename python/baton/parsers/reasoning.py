"""The thinking block that may open a reply."""

import re
from enum import Enum, auto

from baton.parsers.scanner import Emit, Reading, Scanner

OPEN, CLOSE = "<think>", "</think>"
_NEWLINES = re.compile(r"\n*")


class Thinking(Enum):
    """Where a reply begins."""

    UNDECIDED = auto()  # the model opens a block, or does not
    OPEN = auto()
    OVER = auto()


# Where each kind of model begins if its template says nothing. R1 always thinks, and may leave out the opening marker.
REASONING_PARSERS = {"deepseek-r1": Thinking.OPEN, "deepseek-v3": Thinking.UNDECIDED, "qwen3": Thinking.UNDECIDED}


def thinking_after(prompt: str, otherwise: Thinking, *, begun_reply: str = "") -> Thinking:
    """Markers count only at the prompt's end, or in the reply that it has begun: anyone may write them elsewhere."""
    if begun_reply.strip():
        block = prompt[: max(0, prompt.rfind(begun_reply.strip()))].rstrip()[-len(OPEN) :] + begun_reply
        return Thinking.OPEN if block.rfind(OPEN) > block.rfind(CLOSE) else Thinking.OVER
    ending = prompt.rstrip()
    return Thinking.OPEN if ending.endswith(OPEN) else Thinking.OVER if ending.endswith(CLOSE) else otherwise


class ReasoningCounter:
    """Counts the tokens of a reply's thinking block, with its markers, however they are cut into tokens."""

    def __init__(self, thinking: Thinking) -> None:
        self.thinking = thinking
        self.tokens = 0
        self._seen = 0
        self._tail = b""

    def count(self, token_bytes: bytes) -> None:
        """Until the thinking is over."""
        self._seen += 1
        self._tail = self._tail[-len(CLOSE) :] + token_bytes
        if self.thinking is Thinking.UNDECIDED:
            self._tail = self._tail.lstrip()
            if not self._tail.startswith(OPEN.encode()):
                self.thinking = Thinking.UNDECIDED if OPEN.encode().startswith(self._tail) else Thinking.OVER
                return
        self.tokens = self._seen
        self.thinking = Thinking.OVER if CLOSE.encode() in self._tail else Thinking.OPEN


def read_reasoning(scanner: Scanner, thinking: Thinking, emit: Emit, emit_syntax: Emit) -> Reading[None]:
    """The syntax is the markers and the newlines around them. White space before a reply without a block stays held."""
    if thinking is Thinking.OVER or not ((yield from scanner.accept(OPEN)) or thinking is Thinking.OPEN):
        return
    yield from scanner.run_of(_NEWLINES)
    emit_syntax(scanner.release())
    end = yield from scanner.until(("\n" + CLOSE, CLOSE), emit)
    yield from scanner.accept(end, after=None)
    yield from scanner.run_of(_NEWLINES)
    emit_syntax(scanner.release())
