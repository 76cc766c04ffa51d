"""Turns values as models write them into JSON, with the types of their schema.

JSON that is right passes unchanged. Python's literals are read too, and brackets and commas are mended. A value of
another type is converted where that loses nothing. An empty or null member that its type does not allow is left out.
"""

import re
from dataclasses import dataclass

from baton.parsers.scanner import SPACE, Emit, Reading, Scanner
from baton.parsers.schema import Expected
from baton.parsers.strings import QUOTES, StringReader, escaped, quoted, unescaped

_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_CLOSERS = tuple(_BRACKETS.values())
_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?[0-9])([0-9]*+(?:_[0-9]++)*+)(?:\.([0-9]*+))?([eE][-+]?[0-9]+)?")
_GAP = re.compile(r"[\s,]*")
_JSON_SPACE = " \t\r\n"
_LINE = re.compile(r"[^\n]*")
_BARE_KEY = re.compile(r"[\w$.-]*")
_BARE_VALUE = re.compile(r'[^][{}()<`",\n]*')
_MAX_ENCODINGS = 3  # of a value as a string, one within another


@dataclass
class _Container:
    """An object or array that is still open."""

    closer: str
    expected: Expected
    emit: Emit
    closers: str  # its own, and then those of the containers around it
    is_text: bool  # the schema wants a string, so it is written as one
    size: int = 0


class ValueReader:
    """The parser of a tool call's values, which emits them as JSON."""

    def __init__(self, scanner: Scanner, ends: tuple[str, ...] = (), depth: int = 0) -> None:
        self._scanner = scanner
        self._ends = ends  # markers that close whatever is still open
        self._depth = depth
        self._strings = StringReader(scanner, ends)
        self._open: list[_Container] = []
        self._has_guessed = False  # at something that is neither JSON nor Python
        self.fits = True  # each value has a type that its schema allows
        self.read_to = scanner.position  # what it has read beyond this is no part of the value

    def container(self, expected: Expected, emit: Emit) -> Reading[bool]:
        """Emits the object or array that comes next, and tells whether it is whole.

        What it emits is JSON in any case, unless the text ends in the middle of it.
        """
        scanner = self._scanner
        self._push(expected, emit, is_text=False)
        if self._open[0].closer == "}":
            yield from scanner.accept("{", after=None)  # a template of Qwen2.5 shows doubled braces
        while self._open:
            self.read_to, inner = scanner.position, self._open[-1]
            gap = yield from scanner.run_of(_GAP)
            while (following := (yield from scanner.peek())) == "/" and (yield from scanner.sees("//")):
                yield from scanner.run_of(_LINE)
                gap += yield from scanner.run_of(_GAP)
            if not following:
                self.read_to = scanner.position
                return scanner.has_stopped and inner.size > 0 and "," not in gap and self._close_all()
            if following in inner.closers:
                if following == inner.closer:
                    scanner.read(1)
                    inner.emit("" if gap.strip(_JSON_SPACE) else gap)
                self._has_guessed |= following != inner.closer
                self._pop()
            elif following in _CLOSERS or (following in "<[`" and (yield from scanner.sees(*self._ends))):
                self.read_to = scanner.position
                return self._close_all() and self._strings.has_paired_quotes
            elif not (yield from self._element(inner, gap, following)):
                if (yield from scanner.peek()):
                    self._close_all()
                elif not scanner.has_stopped:
                    self.read_to = scanner.position
                return False
        self.read_to = scanner.position
        return self._strings.has_paired_quotes

    def from_text(self, text: str, expected: Expected) -> str | None:
        """The JSON for a value that was written as plain text. None if there is no value."""
        bare, may_be_text = text.strip(), "string" in expected.types
        inside = bare[1:-1] if len(bare) > 1 and bare[0] == bare[-1] and bare[0] in QUOTES else bare
        for listed in (text, bare, inside):
            if listed in expected.strings:
                return quoted(listed)
        if may_be_text:
            literal = self._embedded(bare, expected) or _scalar(bare, expected.types, is_exact=True)
            return literal if literal and not expected.has_unknown_type else quoted(text)
        if literal := self._embedded(bare, expected) or _scalar(inside, expected.types, is_exact=False):
            return literal
        if inside != bare and self._depth < _MAX_ENCODINGS:
            reader, fragments = self._reader_of(bare), list[str]()
            if _at_once(reader._strings.read(fragments.append, "}")) and reader._scanner.position == len(bare):
                value = reader.from_text(unescaped("".join(fragments)), expected)
                self.fits &= reader.fits
                return value
        if not inside or _scalar(inside, frozenset({"null"}), is_exact=False):
            return None
        self.fits = False
        return quoted(text)

    def _embedded(self, text: str, expected: Expected) -> str | None:
        """Where a string would do as well, only a flawless literal counts as an object or an array."""
        if text[:1] not in _BRACKETS or _type_of(text[0]) not in expected.types or self._depth >= _MAX_ENCODINGS:
            return None
        reader, fragments = self._reader_of(text), list[str]()
        if not _at_once(reader.container(expected, fragments.append)) or text[reader.read_to :].strip("]} \n"):
            return None
        is_flawless = reader.fits and not reader._has_guessed and reader.read_to == len(text) and text[0] != "("
        if "string" in expected.types and not is_flawless:
            return None
        self.fits &= reader.fits
        return "".join(fragments)

    def _reader_of(self, text: str) -> "ValueReader":
        scanner = Scanner()
        scanner.feed(text, is_last=True, has_stopped=True)
        return ValueReader(scanner, depth=self._depth + 1)

    def _push(self, expected: Expected, emit: Emit, *, is_text: bool) -> None:
        closer = _BRACKETS[self._scanner.read(1)]
        closers = closer + (self._open[-1].closers.replace(closer, "") if self._open else "")
        if is_text:
            emit('"')
            self._open.append(_Container(closer, Expected.of(None), lambda text: emit(escaped(text)), closers, True))
        else:
            self._open.append(_Container(closer, expected, emit, closers, False))
        emit("{" if closer == "}" else "[")

    def _pop(self) -> None:
        inner = self._open.pop()
        inner.emit("}" if inner.closer == "}" else "]")
        if inner.is_text:
            self._open[-1].emit('"')

    def _close_all(self) -> bool:
        self._has_guessed = True
        while self._open:
            self._pop()
        return True

    def _element(self, inner: _Container, gap: str, first: str) -> Reading[bool]:
        """Reads a member or an item. False if there is none, or if the text ends in it."""
        separator = "," if inner.size else ""
        if gap.strip(_JSON_SPACE) != separator:
            self._has_guessed = True
            if inner.size and "," not in gap and first not in (*QUOTES, *_BRACKETS):
                return False
            gap = separator and ", "
        if inner.closer != "}":
            return (yield from self._value(inner, gap, inner.expected.item(inner.size)))
        scanner, fragments = self._scanner, list[str]()
        if first in QUOTES:
            yield from self._strings.read(fragments.append)
            key = "".join(fragments)
        elif not (key := (yield from scanner.run_of(_BARE_KEY))):
            return False
        self._has_guessed |= first not in QUOTES
        start = scanner.position
        if not (yield from scanner.accept(":", "=")):
            return False
        yield from scanner.run_of(SPACE)
        if (colon := scanner.since(start)).strip(_JSON_SPACE) != ":":
            colon = ": "
        expected = inner.expected.member(unescaped(key) if "\\" in key else key)
        return (yield from self._value(inner, f'{gap}"{key}"{colon}', expected))

    def _value(self, inner: _Container, head: str, expected: Expected) -> Reading[bool]:
        """The head, which is its comma and its key, is held back until it is clear that there is a value."""
        scanner, types = self._scanner, expected.types
        first = yield from scanner.peek()
        value: str | None
        if first in _BRACKETS and not (first == "[" and (yield from scanner.sees(*self._ends))):
            is_allowed = _type_of(first) in types
            self.fits &= is_allowed or "string" in types
            inner.emit(head)
            inner.size += 1
            self._push(expected, inner.emit, is_text=not is_allowed and "string" in types)
            return True
        if first in QUOTES:
            fragments = [head, '"']
            if is_streamed := "string" in types:
                inner.emit(head + '"')
            if not (yield from self._strings.read(inner.emit if is_streamed else fragments.append, inner.closers)):
                inner.emit("" if is_streamed else "".join(fragments))
                self.read_to = scanner.position
                return False
            value = '"' if is_streamed else self.from_text(unescaped("".join(fragments[2:])), expected)
            head = "" if is_streamed else head
        else:
            start = scanner.position
            word = (yield from scanner.run_of(_BARE_VALUE)).partition(" //")[0].rstrip()
            following = yield from scanner.peek()
            if not following and not scanner.has_stopped:
                inner.emit(head + word)
                return False
            if not word and (inner.closer != "}" or following not in (",", "}")):
                return False
            if " //" in scanner.since(start):
                yield from scanner.run_of(_LINE)
            else:
                scanner.rewind(start + len(word))
            value = self._bare(word, expected)
        if value is None and inner.closer != "}":
            value, self.fits = "null", self.fits and "null" in types
        if value is not None:
            inner.emit(head + value)
            inner.size += 1
        return True

    def _bare(self, word: str, expected: Expected) -> str | None:
        if literal := _scalar(word, expected.types, is_exact=True):
            return literal
        self._has_guessed |= word not in _WORDS and not _JSON_NUMBER.fullmatch(word)
        if not word or _WORDS.get(word) == "null":
            return None
        return _scalar(word, expected.types, is_exact=False) or self.from_text(word, expected)


def _type_of(bracket: str) -> str:
    return "object" if bracket == "{" else "array"


def _scalar(word: str, types: frozenset[str], *, is_exact: bool) -> str | None:
    """The JSON for a boolean, a null or a number of an allowed type. Unless exact, `TRUE`, `+.5` and 1 (true) count."""
    if not is_exact and word in ("0", "1") and "integer" not in types:
        word = str(word == "1")
    if literal := _WORDS.get(word if is_exact else word.capitalize().replace("Null", "None")):
        return literal if ("null" if literal == "null" else "boolean") in types else None
    if not is_exact and (match := _NUMBER.fullmatch(word)):
        sign, whole, fraction, exponent = match.groups("")
        word = sign + (whole.replace("_", "").lstrip("0") or "0") + (fraction and "." + fraction) + exponent
    if "integer" not in types or not (match := _JSON_NUMBER.fullmatch(word)):
        return None
    if "number" in types or not (match[1] or match[2]):
        return word
    if match[2]:
        return str(int(float(word))) if float(word).is_integer() else None
    return None if match[1].strip(".0") else word.partition(".")[0]


def _at_once(reading: Reading[bool]) -> bool:
    try:
        next(reading)
    except StopIteration as end:
        return bool(end.value)
    raise AssertionError("A reader waits although it has all of its text.")
