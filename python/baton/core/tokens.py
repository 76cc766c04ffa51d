"""Token ids as they travel and are kept: packed as int32, like the rows of the request table.

A list of them would take ten times the memory, and every hop, comparison and garbage collection would walk it.
"""

from array import array
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    TokenIds = array[int]
else:
    TokenIds = array  # which takes no subscript before Python 3.12


def packed(tokens: Iterable[int] = ()) -> TokenIds:
    return array("i", tokens)


def packed_bias(bias: Mapping[int, float]) -> bytes:
    """A `logit_bias`, which may name the whole vocabulary, as rows of (token, bias) in float64."""
    return np.array([[*bias], [*bias.values()]], np.float64).T.tobytes() if bias else b""


def bias_rows(bias: bytes) -> NDArray[np.float64]:
    return np.frombuffer(bias, np.float64, count=len(bias) // 16 * 2).reshape(-1, 2)


def are_in_vocabulary(tokens: TokenIds, vocab_size: int) -> bool:
    return bool(np.frombuffer(tokens, np.uint32).max(initial=0) < vocab_size)  # a negative id reads as a huge one


def common_length(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    return int(differs.argmax()) if differs.any() else length


def page_keys(tokens: TokenIds, page_size: int, lookahead: int = 0) -> Iterable[bytes]:
    """The bytes of each full page, with those of the `lookahead` tokens after it."""
    data, step, width = tokens.tobytes(), page_size * tokens.itemsize, (page_size + lookahead) * tokens.itemsize
    return (data[start : start + width] for start in range(0, len(data) - width + 1, step))


class Tokens:
    """A sample's tokens: the prompt, which all samples share and none changes, and then its own reply."""

    __slots__ = ("prompt", "reply")

    def __init__(self, prompt: TokenIds, reply: Iterable[int] = ()) -> None:
        self.prompt = prompt
        self.reply = packed(reply)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.reply)

    def between(self, start: int, stop: int) -> TokenIds:
        if stop <= (given := len(self.prompt)):
            return self.prompt[start:stop]
        return self.prompt[start:] + self.reply[max(0, start - given) : stop - given]
