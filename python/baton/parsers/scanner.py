"""Reads text that arrives in pieces as if it were all there.

A parser is a generator that reads straight through, with `yield from`. It is suspended wherever the text so far does
not settle a question, so its result cannot depend on where the pieces were cut. To stay linear, one that rewinds must
see to it that no stretch is read more than a few times.
"""

import io
import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = re.compile(r"\s*")
LOOKAHEAD = 256  # characters


class Scanner:
    """A cursor over text that is still arriving.

    What has been read is held, until the parser drops it as dealt with or releases it as text after all.
    """

    def __init__(self) -> None:
        self._all = io.StringIO(newline="")
        self._text = ""  # the end of it, from `_base` on
        self._base = 0
        self._at = 0
        self._held_from = 0
        self._has_ended = False
        self.has_stopped = False  # by the model's own choice; ask only at the end of the text

    def feed(self, text: str, *, is_last: bool, has_stopped: bool = False) -> None:
        self._all.write(text)
        self._text, self._base, self._at = self._text[self._at :] + text, self._base + self._at, 0
        self._has_ended, self.has_stopped = is_last, has_stopped

    @property
    def position(self) -> int:
        return self._base + self._at

    def since(self, position: int) -> str:
        if position >= self._base:
            return self._text[position - self._base : self._at]
        self._all.seek(position)
        text = self._all.read(self.position - position)
        self._all.seek(0, io.SEEK_END)
        return text

    def rewind(self, position: int) -> None:
        if position < self._base:
            self._text, self._base = self.since(position) + self._text[self._at :], position
        self._at = position - self._base
        self._held_from = min(self._held_from, position)

    @property
    def held(self) -> str:
        return self.since(self._held_from)

    def drop(self, up_to: int | None = None) -> None:
        self._held_from = self.position if up_to is None else up_to

    def release(self) -> str:
        text = self.held
        self.drop()
        return text

    def read(self, length: int) -> str:
        """Reads characters that a look ahead has shown to be there."""
        return self._take(self._at + length)

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def look(self, through: re.Pattern[str] | None = None, limit: int = LOOKAHEAD) -> Reading[str]:
        """What comes next, up to and with the first character that matches. It stays unread."""
        while (match := through and through.search(self._text, self._at, self._at + limit)) is None:
            if self._has_ended or len(self._text) >= self._at + limit:
                break
            yield
        return self._text[self._at : match.end() if match else self._at + limit]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of the literals that comes next, if any does. It stays unread."""
        for literal in literals:
            while not self._text.startswith(literal, self._at):
                if self._has_ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                    break
                yield
            else:
                return literal
        return ""

    def accept(self, *literals: str, after: re.Pattern[str] | None = SPACE) -> Reading[str]:
        """Reads white space, and then one of the literals if it is there."""
        if after is not None:
            yield from self.run_of(after)
        return self.read(len((yield from self.sees(*literals))))

    def accept_cut(self, *literals: str) -> Reading[bool]:
        """Reads the rest of a text that was cut off before or within one of the literals."""
        if (yield from self.sees(*literals)) or not self._has_ended or self.has_stopped:
            return False
        rest = self._text[self._at : self._at + LOOKAHEAD]
        if is_cut := any(literal.startswith(rest) for literal in literals):
            self.read(len(rest))
        return is_cut

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads what a pattern of the form `[...]*` matches."""
        start = self._base + self._at
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            self._at = match.end()
            if self._at < len(self._text) or self._has_ended:
                return match[0] if start == self._base + match.start() else self.since(start)
            yield

    def until(self, markers: tuple[str, ...], emit: Emit, *, but_last: str = "") -> Reading[str]:
        """Emits the text before the first marker, and returns that marker, unread.

        Without one it emits it all, except `but_last` at its very end, which must be the start of a marker.
        """
        whole, begun, longest = _patterns(markers)
        while (match := whole.search(self._text, self._at)) is None and not self._has_ended:
            tail = begun.search(self._text, max(self._at, len(self._text) - longest))
            emit(self._take(tail.start() if tail else len(self._text)))
            yield
        emit(self._take(match.start()) if match else self._take(len(self._text)).removesuffix(but_last))
        return match[0] if match else ""

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text


def ignore(text: str) -> None:
    """Where to emit what is not wanted."""


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Patterns for any marker, and for the start of one at a text's end.

    A marker may lie in another only at its end.
    """
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z"), max(map(len, markers), default=0)
