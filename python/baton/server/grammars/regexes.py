"""Reads a regular expression in JavaScript's syntax, which is that of JSON Schema, and writes it in Rust's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from baton.server.grammars.keywords import Unenforceable

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends
LAST_CODE_POINT = 0x10FFFF
_MAX_CHARACTERS = 10_000


@dataclass(frozen=True)
class Characters:
    """A character class."""

    ranges: Ranges
    properties: str = ""  # of Unicode, as written
    is_negated: bool = False


@dataclass(frozen=True)
class Concatenation:
    """Expressions that match one after another."""

    items: tuple["Regex", ...]


@dataclass(frozen=True)
class Either:
    """An alternation."""

    items: tuple["Regex", ...]


@dataclass(frozen=True)
class Repeat:
    """A repetition, which has no upper bound if `maximum` is None."""

    item: "Regex"
    minimum: int
    maximum: int | None


@dataclass(frozen=True)
class Look:
    """A lookahead or a lookbehind. Anchors and word boundaries are made of these."""

    item: "Regex"
    is_ahead: bool
    is_negated: bool


Regex = Characters | Concatenation | Either | Repeat | Look


def complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for first, last in (*sorted(ranges), (LAST_CODE_POINT + 1, 0)):
        if start < first:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return tuple(gaps)


def _ranges(*spans: str) -> Ranges:
    return tuple((ord(span[0]), ord(span[-1])) for span in spans)


ANY = Characters(((0, LAST_CODE_POINT),))
ANY_TEXT = Repeat(ANY, 0, None)
START, END = Look(ANY, False, True), Look(ANY, True, True)

_CLASSES = {
    "d": _ranges("09"),
    "w": _ranges("09", "AZ", "_", "az"),
    "s": _ranges("\t\r", " ", "\xa0", "\u1680", "\u2000\u200a", "\u2028\u2029", "\u202f", "\u205f", "\u3000", "\ufeff"),
}
_DOT = Characters(complement(_ranges("\n", "\r", "\u2028\u2029")))
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "b": "\b", "0": "\0"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def _boundary(is_there: bool) -> Regex:
    word = Characters(_CLASSES["w"])
    sides = ((False, is_there), (True, not is_there))
    return Either(tuple(Concatenation((Look(word, False, before), Look(word, True, after))) for before, after in sides))


_ASSERTIONS = {
    **dict.fromkeys(("^", r"\A"), START),
    **dict.fromkeys(("$", r"\z", r"\Z"), END),
    r"\b": _boundary(True),
    r"\B": _boundary(False),
}


def read(pattern: str) -> Regex:
    if len(pattern) > _MAX_CHARACTERS:
        raise Unenforceable(f"it needs rewriting, and is longer than {_MAX_CHARACTERS} characters")
    reader = _RegexParser(pattern)
    regex = reader.either()
    if reader.take(r"\)"):
        raise Unenforceable("it closes a group that is not open")
    return regex


class _RegexParser:
    """A recursive-descent parser of JavaScript's regular expressions."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0

    def take(self, syntax: str) -> re.Match[str] | None:
        if found := re.compile(syntax, re.DOTALL | re.ASCII).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def either(self) -> Regex:
        choices: list[list[Regex]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                choices.append([])
            else:
                choices[-1].append(self._repeated(self._atom()))
        alternatives = tuple(items[0] if len(items) == 1 else Concatenation(tuple(items)) for items in choices)
        return alternatives[0] if len(alternatives) == 1 else Either(alternatives)

    def _repeated(self, item: Regex) -> Regex:
        if sign := self.take(r"([*+?])\??"):
            return Repeat(item, *_REPEATS[sign[1]])
        if counts := self.take(r"\{(?=,?\d)(\d{0,9})(?:,(\d{0,9}))?\}\??"):  # Python's may lack the least
            maximum = counts[1] if counts[2] is None else counts[2]
            return Repeat(item, int(counts[1] or 0), int(maximum) if maximum else None)
        return item

    def _atom(self) -> Regex:
        if assertion := self.take(r"[$^]|\\[AzZbB]"):
            return _ASSERTIONS[assertion[0]]
        if group := self.take(r"\((?:\?(?:(<?)([=!])|:|P?<\w+>))?"):
            inner = self.either()
            if not self.take(r"\)"):
                raise Unenforceable("it has an unclosed group")
            return Look(inner, not group[1], group[2] == "!") if group[2] else inner
        if opening := self.take(r"\[(\^?)"):
            return self._class(is_negated=bool(opening[1]))
        if self.take(r"[*+?]"):
            raise Unenforceable("it has a flag, or repeats nothing")
        return _DOT if self.take(r"\.") else self._character()

    def _class(self, is_negated: bool) -> Characters:
        members = []
        while not self.take(r"\]"):
            members.append(first := self._character())
            if _is_single(first) and self.take(r"-(?!\]|\\[dDwWsSpP])"):
                members.append(Characters(((first.ranges[0][0], self._character().ranges[0][1]),)))
        ranges = tuple(span for member in members for span in member.ranges)
        if any(first > last for first, last in ranges):
            raise Unenforceable("it has a range that ends before it begins")
        return Characters(ranges, "".join(member.properties for member in members), is_negated)

    def _character(self) -> Characters:
        if name := self.take(r"\\([dDwWsS])"):
            ranges = _CLASSES[name[1].lower()]
            return Characters(ranges if name[1].islower() else complement(ranges))
        if name := self.take(r"\\[pP]\{[\w=]+\}"):
            return Characters((), name[0])
        if pair := self.take(r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"):
            point = ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        elif code := self.take(
            r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{(10[0-9a-fA-F]{4}|0?[0-9a-fA-F]{1,5})\})"
        ):
            point = int(code[1] or code[2] or code[3], 16)
        elif control := self.take(r"\\([tnvfrb0])"):
            point = ord(_CONTROLS[control[1]])
        elif plain := self.take(r"\\([^0-9A-Za-z])|([^\\])"):
            point = ord(plain[1] or plain[2])
        else:
            raise Unenforceable("it has a backreference or an unknown escape, or ends too soon")
        return Characters(((point, point),))


def _is_single(characters: Characters) -> bool:
    return len(characters.ranges) == 1 and characters.ranges[0][0] == characters.ranges[0][1]


def has_looks(regex: Regex) -> bool:
    if isinstance(regex, Concatenation | Either):
        return any(map(has_looks, regex.items))
    return has_looks(regex.item) if isinstance(regex, Repeat) else isinstance(regex, Look)


def written(regex: Regex) -> str:
    """Writes in Rust's syntax an expression that has no lookarounds but anchors."""
    match regex:
        case Characters(ranges, properties, is_negated):
            return written_class(ranges, properties, is_negated)
        case Concatenation(items):
            return "".join(map(written, items))
        case Either(items):
            return f"(?:{'|'.join(map(written, items))})"
        case Repeat(item, minimum, maximum):
            return f"(?:{written(item)}){{{minimum},{'' if maximum is None else maximum}}}"
    return {START: "^", END: "$"}[regex]


def written_class(ranges: Iterable[tuple[int, int]], properties: str = "", is_negated: bool = False) -> str:
    spans = complement((*complement(tuple(ranges)), (0xD800, 0xDFFF)))  # a surrogate is no character
    members = "".join("-".join(map(_written_point, dict.fromkeys(span))) for span in spans) + properties
    if not members:
        return r"[\s\S]" if is_negated else r"[^\s\S]"
    return members if len(members) == 1 and not is_negated else f"[{'^' * is_negated}{members}]"


def _written_point(point: int) -> str:
    return chr(point) if point < 0x80 and chr(point).isalnum() else f"\\x{{{point:x}}}"
