"""Strings as models write them: in JSON's quotes or Python's, and with too few escapes."""

import json
import re
import sys

from baton.parsers.scanner import LOOKAHEAD, Emit, Reading, Scanner

QUOTES = ('"', "'")
_BREAKS = (*QUOTES, "\\", *map(chr, range(0x20)))
_CODE_DIGITS = {"u": 4, "x": 2, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]*")
_NOT_SPACE = re.compile(r"\S")
_COLON = re.compile(":")
# What may follow a member's value, as far as the next colon. It holds for all that JSON allows there.
_NEXT_MEMBER = re.compile(
    r"""
      ,\s* (?: (["']) (?:(?!\1)[^\\]|\\.)* (?:\1\s*:?|\\)? | \w+\s*: | []}].* )?
    | (["']) [\w-]+ \2 \s*:  # without its comma
    | (?:,\s*)? //\s.*
    """,
    re.VERBOSE | re.DOTALL,
)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def unescaped(text: str) -> str:
    """Decodes a JSON string's text. Half a surrogate pair is replaced, since no reply could be encoded with it."""
    decoded: str = json.loads(f'"{text}"')
    return decoded.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


class StringReader:
    """The parser of one quoted string."""

    def __init__(self, scanner: Scanner, ends: tuple[str, ...]) -> None:
        self._scanner = scanner
        self._ends = ends  # markers that no value goes past
        self.has_paired_quotes = True  # if not, a string may have taken in more than was meant

    def read(self, emit: Emit, closers: str = "") -> Reading[bool]:
        """Emits what is between the quotes, escaped as in JSON, and tells whether the string was closed.

        `closers` are the brackets that may follow it, its own container's first. Without any, the first quote ends it.
        """
        scanner = self._scanner
        quote = scanner.read(1)
        if (yield from scanner.peek()) == quote and (yield from scanner.accept(quote * 2, after=None)):
            quote *= 3
        is_in_pair = False
        while found := (yield from scanner.until(_BREAKS, emit)):
            if found == "\\":
                emit((yield from self._escape(quote)))
            elif found != quote[0] or not (yield from scanner.accept(quote, after=None)):
                emit(escaped(scanner.read(1)))
            elif len(quote) > 1 or not closers or (yield from self._is_over(closers, is_in_pair)):
                self.has_paired_quotes &= not is_in_pair
                return True
            else:
                is_in_pair = quote == '"' and not is_in_pair  # an apostrophe comes alone
                emit(escaped(quote))
        return False

    def _escape(self, quote: str) -> Reading[str]:
        """A backslash that escapes nothing stands for itself, as in a path or a pattern."""
        scanner = self._scanner
        scanner.read(1)
        letter = yield from scanner.peek()
        if letter == "'":
            return scanner.read(1)
        if letter and letter in '"\\/bfnrt':
            return "\\" + scanner.read(1)
        if letter == "u" or (letter in _CODE_DIGITS and quote[0] == "'"):
            length = 1 + _CODE_DIGITS[letter]
            code = yield from scanner.look(limit=length)
            if len(code) == length and _HEX.fullmatch(code, 1) and (point := int(code[1:], 16)) <= sys.maxunicode:
                scanner.read(length)
                return "\\" + code if letter == "u" else json.dumps(chr(point))[1:-1]
        return "\\\\"

    def _is_over(self, closers: str, is_in_pair: bool) -> Reading[bool]:
        """Whether a quote ends the string. One that lacks its backslash is told by what follows it."""
        is_item = closers[0] != "}"
        following = (yield from self._scanner.look(_NOT_SPACE)).strip()
        if not is_in_pair and (following in closers or (following == "," and is_item)):
            return True
        ahead = yield from self._scanner.look(_COLON)
        past_brackets = ahead.lstrip("]}, \t\r\n")
        if past_brackets.startswith(self._ends) or (not past_brackets and len(ahead) < LOOKAHEAD):
            return True
        return not is_in_pair and _NEXT_MEMBER.fullmatch(ahead.lstrip()) is not None
