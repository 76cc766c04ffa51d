"""The thinking block that may open a reply."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

from baton.parsers import harmony

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Whether a reply is in its reasoning block."""

    UNDECIDED = auto()  # the model opens a block, or does not
    OPEN = auto()
    OVER = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    """A model family's way to set its reasoning apart from its answer."""

    start: Thinking = Thinking.UNDECIDED  # where a reply begins if its template says nothing
    open: str = OPEN
    close: str = CLOSE
    before_answer: str = CLOSE
    stays_in_content: bool = False  # as a whole block, which the model's template reads there in later turns

    def thinking_after(self, prompt: str, *, begun_reply: str = "") -> Thinking:
        """Where a reply begins. Markers count only at the prompt's end or in a begun reply: anyone may write others."""
        if begun_reply.strip():
            block = prompt[: max(0, prompt.rfind(begun_reply.strip()))].rstrip()[-len(self.open) :] + begun_reply
            return Thinking.OPEN if block.rfind(self.open) > block.rfind(self.close) else Thinking.OVER
        ending = prompt.rstrip()
        if ending.endswith(self.open):
            return Thinking.OPEN
        return Thinking.OVER if ending.endswith(self.before_answer) else self.start


THINK_TAGS = ReasoningFormat()
HARMONY = ReasoningFormat(open=harmony.ANALYSIS, close=harmony.END, before_answer=harmony.FINAL)
REASONING_PARSERS = {
    "deepseek-r1": ReasoningFormat(Thinking.OPEN),  # it always thinks, and may leave out the opening marker
    "deepseek-v3": THINK_TAGS,
    "deepseek-v4": THINK_TAGS,
    "glm45": THINK_TAGS,
    "gpt-oss": HARMONY,
    "kimi_k2": THINK_TAGS,
    "minimax": THINK_TAGS,
    "minimax-append-think": ReasoningFormat(stays_in_content=True),
    "qwen3": THINK_TAGS,
    "qwen3-thinking": ReasoningFormat(Thinking.OPEN),
}


class ReasoningCounter:
    """A counter of the tokens in a reply's thinking block, with its markers, however those are tokenized."""

    def __init__(self, thinking: Thinking, format: ReasoningFormat) -> None:
        self.thinking = thinking
        self._open, self._close = format.open.encode(), format.close.encode()
        self.tokens = 0
        self._seen = 0
        self._tail = b""

    def count(self, token_bytes: bytes) -> None:
        """Takes the next token. Call it only until the thinking is over."""
        self._seen += 1
        self._tail = self._tail[-len(self._open + self._close) :] + token_bytes
        if self.thinking is Thinking.UNDECIDED:
            self._tail = self._tail.lstrip()
            if not self._tail.startswith(self._open):
                self.thinking = Thinking.UNDECIDED if self._open.startswith(self._tail) else Thinking.OVER
                return
        self.tokens = self._seen
        self.thinking = Thinking.OVER if self._close in self._tail else Thinking.OPEN


@dataclass(frozen=True)
class ThinkingEnd:
    """The end of a thinking block as a parser found it, where that is not the first `</think>`."""

    marker: str  # `</think>`, the opener of a call, or empty if the block has no end
    earlier: int  # how often the block quotes that marker

    def tokens_before(self, tokens: Sequence[bytes]) -> int:
        """The number of tokens in the block. `</think>` belongs to it, and an opener does not."""
        if not self.marker:
            return len(tokens)
        text, marker = b"".join(tokens), self.marker.encode()
        end = len(text) - len(text.split(marker, self.earlier + 1)[-1]) - (0 if self.marker == CLOSE else len(marker))
        return bisect_left(list(accumulate(map(len, tokens), initial=0)), end)
