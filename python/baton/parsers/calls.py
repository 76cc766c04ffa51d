"""The reader of tool calls that all formats share.

A call begins once it has named a tool of the request, and its arguments stream from then on. Whatever turns out to be
neither a call nor its syntax is content, so a malformed call loses no text.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from baton.parsers.parts import Collector
from baton.parsers.scanner import SPACE, Reading, Scanner, ignore
from baton.parsers.schema import Expected
from baton.parsers.strings import QUOTES, StringReader, unescaped
from baton.parsers.values import ValueReader

NAME_CHARACTER = r"[\w.:/-]"
FENCE = "```"
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NAME_KEYS = ("name", "function")
_IDLE_KEYS = ("id", "call_id", "tool_call_id", "type")
_NAME = re.compile(NAME_CHARACTER + "*")
_KEY = re.compile(r"\w*")
_WORD = re.compile(r"""[^"'<[\n]*""")
_GAP = re.compile(r"[\s,]*")

Schemas = Mapping[str, dict[str, Any]]  # of each tool's parameters, by its name


@dataclass(frozen=True)
class Spelling:
    """One way to write calls, for a grammar to enforce: opening, calls with separators between them, and closing."""

    opening: str
    separator: str
    closing: str = ""
    before: str = ""  # each call's JSON; "{name}" stands for the tool's, and "{number}" for any number
    after: str = ""
    arguments_key: str | None = None  # if set, that JSON is an object with the name, and the arguments under this key


@dataclass(frozen=True)
class CallFormat:
    """A model family's format of tool calls: how to find them, read them and enforce them."""

    read: Callable[["CallReader"], Reading[object]]  # called at an opener, which it must consume
    spellings: tuple[Spelling, ...]
    openers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()  # the other texts that a tokenizer may have as special tokens
    bare_opener: str = ""  # opens a call only at the start of the content
    unmarked_starts: tuple[str, ...] = ()  # how a call that lacks its opener begins
    after_name: str = ""  # if set, such a call may also begin with a tool's name and this marker
    call_id: str = ""  # if the model reads ids, their form, with "{name}" and the call's "{number}" in the chat

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.inner_markers


class CallReader:
    """The parser of one reply's tool calls, with the steps of which each format's reader is made."""

    def __init__(self, scanner: Scanner, out: Collector, format: CallFormat, schemas: Schemas) -> None:
        self.scanner = scanner
        self.out = out
        self.ends = (*format.markers, FENCE)  # no arguments go past these
        self.count = 0
        self.flawed = 0  # a bit for each call whose arguments are not whole, or are of a wrong type
        self.is_unclosed = False  # the reply has ended inside a call
        self.searched: dict[tuple[str, ...], int] = {}  # how far each search ahead has gone in vain
        self.named_starts = tuple(name + format.after_name for name in schemas) if format.after_name else ()
        self._schemas = schemas
        self._expected: dict[str, Expected] = {}

    def on_trial(self) -> "CallReader":
        """A reader whose calls count only if they are adopted."""
        trial = copy(self)
        trial.out, trial.is_unclosed = Collector(), False
        return trial

    def adopt(self, trial: "CallReader") -> None:
        self.out.add(trial.out.take())
        self.count, self.flawed = trial.count, trial.flawed

    def expected(self, name: str) -> Expected:
        if name not in self._expected:
            self._expected[name] = Expected.of(self._schemas[name])
            self._expected[name].types = frozenset({"object"})
        return self._expected[name]

    def tool(self, name: str) -> str:
        """The name of the tool that is meant, or an empty one. Some models put a namespace before it."""
        return next(filter(self._schemas.__contains__, (name, name.removeprefix("functions."))), "")

    def begin(self, name: str) -> None:
        self.scanner.drop()
        self.count += 1
        self.out.call(self.count - 1, name, "")

    def write(self, arguments: str) -> None:
        self.out.call(self.count - 1, None, arguments)

    def note_flaw(self) -> None:
        self.flawed |= 1 << self.count - 1

    def close(self, *closers: str) -> Reading[None]:
        """Drops the closers that are there, however often: a call that lacks one is a call all the same."""
        scanner = self.scanner
        if not scanner.held.strip():
            for closer in closers:
                while (yield from scanner.accept(closer)):
                    scanner.drop()
                    if closer == FENCE:  # a second one would open a block
                        break
            if (yield from scanner.accept_cut(*closers)):
                scanner.drop()

    def name(self) -> Reading[str]:
        """Reads a name, with or without quotes."""
        scanner = self.scanner
        if not (quote := (yield from scanner.accept(*QUOTES))):
            return (yield from scanner.run_of(_NAME))
        name = yield from scanner.run_of(_WORD)
        with suppress(ValueError):
            return unescaped(name) if (yield from scanner.accept(quote, after=None)) else ""
        return ""

    def arguments(self, name: str, *closers: str) -> Reading[bool]:
        """Begins a call if its arguments come next, or a closer in their place."""
        scanner = self.scanner
        yield from scanner.run_of(SPACE)
        if (found := (yield from scanner.sees("{", *closers))) == "{":
            self.begin(name)
            values = ValueReader(scanner, self.ends)
            is_whole = yield from values.container(self.expected(name), self.write)
            scanner.drop(values.read_to)
            self.is_unclosed = not is_whole and not (yield from scanner.peek())
            if not (is_whole and values.fits):
                self.note_flaw()
            yield from self.close("}")
            return True
        text = "" if found else (yield from self._arguments_text())
        return text is not None and self.write_call(name, text)

    def call_objects(self) -> Reading[bool]:
        """Reads one or more, in an array or not."""
        scanner = self.scanner
        yield from scanner.run_of(SPACE)
        is_array = (yield from scanner.sees(*self.ends, "[")) == "[" and (yield from scanner.accept("["))
        count = self.count
        while (yield from self._call_object()) and not scanner.held.strip():
            yield from scanner.accept(",", ";")
            yield from scanner.run_of(SPACE)
            if (yield from scanner.sees("{")):
                continue
            if scanner.held.strip() and ((yield from scanner.sees("]", *self.ends)) or not (yield from scanner.peek())):
                scanner.drop()
            if is_array:
                yield from self.close("]")
            break
        return self.count > count

    def _call_object(self) -> Reading[bool]:
        """Reads `{"name": ..., "arguments": {...}}`, with its keys in any order, also as the value of "function".

        Other keys after the name are content if "arguments" follows. Otherwise it may be data, or a definition.
        """
        scanner, name, strays = self.scanner, "", list[str]()
        arguments: str | None = ""
        if not (yield from scanner.accept("{")):
            return False
        yield from scanner.accept("{")
        start = scanner.position
        while key := (yield from self._key()):
            if key == "function" and (yield from scanner.accept("{")):
                continue
            if key in (*_NAME_KEYS, *_IDLE_KEYS):
                value = yield from self.name()
                name = self.tool(value) if key in _NAME_KEYS else name
            elif key not in ARGUMENT_KEYS:
                if not (name and (yield from self._stray(name, key))):
                    return False
                strays.append(scanner.since(start))
            elif strays and key != "arguments":
                return False
            elif name:
                if is_call := (yield from self.arguments(name)):
                    self.out.content(", ".join(strays))
                return is_call and (yield from self._close_object(name))
            else:
                arguments = yield from self._arguments_text()
            if arguments is None:
                return False
            yield from scanner.run_of(_GAP)
            start = scanner.position
            if (yield from scanner.accept("}")) or (yield from scanner.sees(*self.ends)):
                is_call = bool(name) and not strays
                return is_call and self.write_call(name, arguments) and (yield from self._close_object(name))
        return False

    def _close_object(self, name: str) -> Reading[bool]:
        scanner = self.scanner
        while not scanner.held.strip():
            start = scanner.position
            if (yield from scanner.accept(",")) and (key := (yield from self._key())):
                if key in _IDLE_KEYS:
                    yield from self.name()
                    scanner.drop()
                    continue
                if self.expected(name).names(key):  # the arguments were closed too early
                    self.note_flaw()
            scanner.rewind(start)
            if not (yield from scanner.accept("}", after=_GAP)):
                scanner.rewind(start)
                break
            scanner.drop()
        return True

    def _stray(self, name: str, key: str) -> Reading[bool]:
        """Reads a plain value that the model has added to a call, such as its reason, unless it may be an argument."""
        if self.expected(name).names(key):
            return False
        yield from self.scanner.run_of(SPACE)
        if (yield from self.scanner.peek()) in QUOTES:
            return (yield from StringReader(self.scanner, self.ends).read(ignore))
        return bool((yield from self.scanner.run_of(_NAME)))

    def _key(self) -> Reading[str]:
        scanner = self.scanner
        quote = yield from scanner.accept(*QUOTES)
        key = yield from scanner.run_of(_KEY)
        yield from scanner.accept(quote, after=None)
        return key if key and (yield from scanner.accept(":")) else ""

    def _arguments_text(self) -> Reading[str | None]:
        """An object's text, or what a string stands for: some models write their arguments as one."""
        scanner = self.scanner
        if (yield from scanner.accept("null", "None", "[]")):
            return ""
        start, fragments = scanner.position, list[str]()
        if (first := (yield from scanner.peek())) == "{":
            if (yield from ValueReader(scanner, self.ends).container(Expected.of(None), ignore)):
                return scanner.since(start)
        elif first in QUOTES and (yield from StringReader(scanner, self.ends).read(fragments.append, "}")):
            return unescaped("".join(fragments))
        self.is_unclosed = not (yield from scanner.peek())
        return None

    def write_call(self, name: str, text: str) -> bool:
        """Emits a call with this text for its arguments, unless the text is something other than an object."""
        values = ValueReader(self.scanner)
        arguments = values.from_text(text, self.expected(name)) or "{}"
        if is_call := arguments.startswith("{"):
            self.begin(name)
            self.write(arguments)
            if not values.fits:
                self.note_flaw()
        return is_call
