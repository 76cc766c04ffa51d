"""What the formats of tool calls share.

A call begins once it has named a tool of the request, and its arguments stream from then on. Whatever turns out to be
neither a call nor its syntax is content, so a malformed call loses no text.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from baton.parsers.parts import Collector
from baton.parsers.scanner import SPACE, Reading, Scanner

NAME_CHARACTER = r"[\w.:/-]"
_NAME = re.compile(NAME_CHARACTER + "*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")

Schemas = Mapping[str, dict[str, Any]]  # of each tool's parameters, by its name


@dataclass(frozen=True)
class Spelling:
    """One way to write calls, for a grammar to enforce: opening, calls with separators between them, and closing."""

    opening: str
    separator: str
    closing: str = ""
    before: str = ""  # each call's JSON; "{name}" stands for the tool's
    after: str = ""
    arguments_key: str | None = None  # if set, that JSON is an object with the name, and the arguments under this key


@dataclass(frozen=True)
class CallFormat:
    read: Callable[["CallReader"], Reading[object]]  # called at an opener, which it must consume
    spellings: tuple[Spelling, ...]
    openers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()  # the other texts that a tokenizer may have as special tokens
    bare_opener: str = ""  # opens a call only at the start of the content

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.inner_markers


class CallReader:
    def __init__(self, scanner: Scanner, out: Collector, schemas: Schemas) -> None:
        self.scanner = scanner
        self.schemas = schemas
        self._out = out
        self._count = 0

    def read_all(self, format: CallFormat) -> Reading[None]:
        scanner = self.scanner
        if format.bare_opener:
            yield from scanner.run_of(SPACE)
            if (yield from scanner.sees(format.bare_opener)):
                yield from self._read_at_opener(format)
        self._out.content(scanner.release())
        while (yield from scanner.until(format.openers, self._out.content)):
            yield from self._read_at_opener(format)

    def _read_at_opener(self, format: CallFormat) -> Reading[None]:
        yield from format.read(self)
        yield from self.scanner.run_of(SPACE)
        rest = self.scanner.release()
        if rest.strip() or ((yield from self.scanner.peek()) and not (yield from self.scanner.sees(*format.openers))):
            self._out.content(rest)

    def begin(self, name: str) -> None:
        self.scanner.drop()
        self._count += 1
        self._out.call(self._count - 1, name, "")

    def write(self, arguments: str) -> None:
        self._out.call(self._count - 1, None, arguments)

    def close(self, *closers: str) -> Reading[None]:
        """Drops those that are there: a call that lacks one is a call all the same."""
        for closer in closers:
            if (yield from self.scanner.accept(closer)):
                self.scanner.drop()

    def name(self) -> Reading[str]:
        """Empty unless it is a tool's."""
        yield from self.scanner.run_of(SPACE)
        name = yield from self.scanner.run_of(_NAME)
        return name if name in self.schemas else ""

    def arguments(self, name: str, *closers: str) -> Reading[bool]:
        """Begins a call if an object comes next, or a closer in its place."""
        yield from self.scanner.run_of(SPACE)
        if not (found := (yield from self.scanner.sees("{", *closers))):
            return False
        self.begin(name)
        if found == "{":
            yield from self.scanner.json(self.write)
        else:
            self.write("{}")
        return True

    def call_object(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": {...}}`, with its keys in any order."""
        scanner, name, arguments = self.scanner, "", "{}"
        if not (yield from scanner.accept("{")):
            return False
        while (key := (yield from self._key())) in ("name", *_ARGUMENT_KEYS, *_IDLE_KEYS):
            if key in _ARGUMENT_KEYS and name in self.schemas and (yield from self.arguments(name)):
                yield from self._close_object()
                return True
            if (value := (yield from self._value())) is None:
                return False
            if key == "name":
                name = value
            elif key in _ARGUMENT_KEYS:
                arguments = value or "{}"
            if (yield from scanner.accept(",", "}")) == "}":
                if name in self.schemas:
                    self.begin(name)
                    self.write(arguments)
                return name in self.schemas
        return False

    def call_array(self) -> Reading[None]:
        if (yield from self.scanner.accept("[")):
            while (yield from self.call_object()):
                if not (yield from self.scanner.accept(",")):
                    yield from self.close("]")
                    return

    def _close_object(self) -> Reading[None]:
        while (yield from self.scanner.accept(",")):
            if (yield from self._key()) not in _IDLE_KEYS or (yield from self._value()) is None:
                return
        yield from self.close("}")

    def _key(self) -> Reading[str | None]:
        key = yield from self._value()
        return key if key and (yield from self.scanner.accept(":")) else None

    def _value(self) -> Reading[str | None]:
        """An object's text, or what a string stands for: some models write their arguments as one. Null is empty."""
        if (yield from self.scanner.accept("null")):
            return ""
        if not (yield from self.scanner.sees('"', "{")):
            return None
        fragments: list[str] = []
        is_closed = yield from self.scanner.json(fragments.append)
        self.scanner.hold(text := "".join(fragments))
        if is_closed:
            with suppress(msgspec.DecodeError):
                return text if text.startswith("{") else msgspec.json.decode(text, type=str)
        return None
