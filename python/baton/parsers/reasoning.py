"""The thinking block that may open a reply."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    """Whether a reply is in its reasoning block."""

    UNDECIDED = auto()  # the model opens a block, or does not
    OPEN = auto()
    OVER = auto()


# Where each kind of model begins if its template says nothing. R1 always thinks, and may leave out the opening marker.
REASONING_PARSERS = {"deepseek-r1": Thinking.OPEN, "deepseek-v3": Thinking.UNDECIDED, "qwen3": Thinking.UNDECIDED}


def thinking_after(prompt: str, otherwise: Thinking, *, begun_reply: str = "") -> Thinking:
    """Where a reply begins. Markers count only at the prompt's end or in a begun reply: anyone may write others."""
    if begun_reply.strip():
        block = prompt[: max(0, prompt.rfind(begun_reply.strip()))].rstrip()[-len(OPEN) :] + begun_reply
        return Thinking.OPEN if block.rfind(OPEN) > block.rfind(CLOSE) else Thinking.OVER
    ending = prompt.rstrip()
    return Thinking.OPEN if ending.endswith(OPEN) else Thinking.OVER if ending.endswith(CLOSE) else otherwise


class ReasoningCounter:
    """A counter of the tokens in a reply's thinking block, with its markers, however those are tokenized."""

    def __init__(self, thinking: Thinking) -> None:
        self.thinking = thinking
        self.tokens = 0
        self._seen = 0
        self._tail = b""

    def count(self, token_bytes: bytes) -> None:
        """Takes the next token. Call it only until the thinking is over."""
        self._seen += 1
        self._tail = self._tail[-len(CLOSE) :] + token_bytes
        if self.thinking is Thinking.UNDECIDED:
            self._tail = self._tail.lstrip()
            if not self._tail.startswith(OPEN.encode()):
                self.thinking = Thinking.UNDECIDED if OPEN.encode().startswith(self._tail) else Thinking.OVER
                return
        self.tokens = self._seen
        self.thinking = Thinking.OVER if CLOSE.encode() in self._tail else Thinking.OPEN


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
