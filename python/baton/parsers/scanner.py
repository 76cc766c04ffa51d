"""Reads text that arrives in pieces as if it were all there.

A parser is a generator that reads straight through, with `yield from`. It is suspended wherever the text so far does
not settle a question, so its result cannot depend on where the pieces were cut. Nothing is ever read twice.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = re.compile(r"\s*")
_JSON_STRUCTURE = re.compile(r'[][{}"<`]')
_JSON_STRING_BREAK = re.compile(r'["\\]')


class Scanner:
    """What is read and not emitted is held, until the parser drops it as syntax or releases it as text after all."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._has_ended = False
        self._held: list[str] = []

    def feed(self, text: str, *, is_last: bool) -> None:
        self._text, self._at, self._has_ended = self._text[self._at :] + text, 0, is_last

    def hold(self, text: str) -> None:
        self._held.append(text)

    def drop(self) -> None:
        self._held.clear()

    def release(self) -> str:
        text = "".join(self._held)
        self.drop()
        return text

    def peek(self) -> Reading[str]:
        """The next character; empty at the end."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + 1]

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
        literal = yield from self.sees(*literals)
        self.hold(self._take(self._at + len(literal)))
        return literal

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads what a pattern of the form `[...]*` matches."""
        parts = []
        while (yield from self.peek()):
            match = characters.match(self._text, self._at)
            assert match is not None
            parts.append(self._take(match.end()))
            if self._at < len(self._text):
                break
        self.hold(run := "".join(parts))
        return run

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emits the text before the first marker, and returns that marker, unread. Without one it emits it all."""
        whole, begun = _patterns(markers)
        while (match := whole.search(self._text, self._at)) is None and not self._has_ended:
            tail = begun.search(self._text, max(self._at, len(self._text) - max(map(len, markers), default=0)))
            emit(self._take(tail.start() if tail else len(self._text)))
            yield
        emit(self._take(match.start() if match else len(self._text)))
        return match[0] if match else ""

    def json(self, emit: Emit) -> Reading[bool]:
        """Emits the object, array or string that comes next, and tells whether it was closed. It checks nothing else.

        Between strings, the first character of a closing marker ends a value that lacks a bracket.
        """
        depth = 0
        while found := (yield from self._emit_up_to(_JSON_STRUCTURE, emit)):
            if found in "<`":
                break
            emit(self._take(self._at + 1))
            if found != '"':
                depth += 1 if found in "[{" else -1
            elif not (yield from self._rest_of_string(emit)):
                break
            if depth == 0:
                return True
        return False

    def _rest_of_string(self, emit: Emit) -> Reading[bool]:
        while found := (yield from self._emit_up_to(_JSON_STRING_BREAK, emit)):
            emit(self._take(self._at + 1))
            if found == '"':
                return True
            escaped = yield from self.peek()
            emit(self._take(self._at + len(escaped)))
        return False

    def _emit_up_to(self, character: re.Pattern[str], emit: Emit) -> Reading[str]:
        while (yield from self.peek()):
            match = character.search(self._text, self._at)
            emit(self._take(match.start() if match else len(self._text)))
            if match:
                return match[0]
        return ""

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any marker, and for the start of one at the end of a text. No marker may lie strictly inside another."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) or "(?!)" for texts in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
