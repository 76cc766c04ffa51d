"""Calls whose arguments are plain text, each in a tag of its own: Qwen3-Coder's, GLM's, MiniMax's and DeepSeek's DSML.

Nothing is escaped in that text, the tool's schema tells its type, and any closing tag may be missing. So a tag in a
value is told from one that ends it by the tags that follow.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from baton.parsers.calls import CallReader
from baton.parsers.scanner import SPACE, Emit, Reading, Scanner, ignore
from baton.parsers.strings import escaped, quoted
from baton.parsers.values import ValueReader

_NAME_IN_A_TAG = re.compile(r"[^<>\n]*")
_LINE_END = re.compile(r"\n")
_SENTENCE = re.compile(r""" *<parameter[^<>]*>(?:[,.;:"')]+\s| +\w)(?!.*</)""")  # that only mentions the opening tags


@dataclass(frozen=True)
class Tag:
    """The tag of a call or of an argument, whose opening has a name in it."""

    starts: tuple[str, ...]  # how the opening begins
    end: str
    opening: re.Pattern[str]  # with the group `name`, and perhaps `string`, which says whether the value is one
    opening_end: re.Pattern[str] = re.compile(r"[>\n]")  # how far to look for it


@dataclass(frozen=True)
class Tags:
    """The tags of one format."""

    function: Tag
    parameter: Tag
    sections: tuple[str, ...] = ()  # each opens one or more calls
    section_ends: tuple[str, ...] = ()
    has_blocks: bool = False  # a line break at either end of a value is no part of it

    @cached_property
    def call_starts(self) -> tuple[str, ...]:
        return (*self.sections, *self.function.starts)

    @cached_property
    def call_ends(self) -> tuple[str, ...]:
        return (self.function.end, *self.section_ends)

    @cached_property
    def every(self) -> tuple[str, ...]:
        return (*self.parameter.starts, self.parameter.end, *self.call_ends, *self.call_starts)

    @cached_property
    def in_a_value(self) -> tuple[str, ...]:
        on_own_line = (tag for tag in self.every if self.has_blocks or tag != self.parameter.end)
        return (*("\n" + tag for tag in on_own_line), *self.every)


def read_function(reader: CallReader, tags: Tags, is_marked: bool) -> Reading[bool]:
    """Reads from the tag that names the tool up to its closing tag. It is marked if a call's opener came with it."""
    scanner = reader.scanner
    opening = yield from _opening(scanner, tags.function)
    if opening is None or not (name := reader.tool(_name_in(opening))):
        return False
    if opening[0].endswith("/>"):
        return reader.write_call(name, "")
    if tags.has_blocks and opening[0].endswith(">") and _SENTENCE.match((yield from scanner.look(_LINE_END))):
        return False
    yield from scanner.run_of(SPACE)
    if (following := (yield from scanner.peek())) == "{":
        return (yield from reader.arguments(name))
    is_complete = is_marked and not following and scanner.has_stopped
    if not (is_complete or (yield from scanner.sees(*tags.parameter.starts, *tags.call_ends))):
        return False
    reader.begin(name)
    if not (yield from _TaggedArguments(reader, tags, name).read()):
        reader.note_flaw()
    return True


def _opening(scanner: Scanner, tag: Tag) -> Reading[re.Match[str] | None]:
    """Reads a tag's opening. If it is malformed, it reads only its first character."""
    match = tag.opening.match((yield from scanner.look(tag.opening_end)))
    scanner.read(len(match[0]) if match else 1)
    return match


def _name_in(opening: re.Match[str] | None) -> str:
    return opening["name"].strip().strip("\"'") if opening else ""


class _TaggedArguments:
    """The parser of one call's tagged arguments, which writes them as a JSON object."""

    def __init__(self, reader: CallReader, tags: Tags, name: str) -> None:
        self._reader = reader
        self._tags = tags
        self._scanner = reader.scanner
        self._expected = reader.expected(name)
        self._values = ValueReader(reader.scanner)
        self._keys: set[str] = set()
        self._comma = ""
        self._strays: list[str] = []

    def read(self) -> Reading[bool]:
        """Reads the arguments, and tells whether they are whole and of the right types."""
        are_sound = yield from self._parameters()
        self._reader.out.content("".join(self._strays))
        return are_sound

    def _parameters(self) -> Reading[bool]:
        reader, scanner, parameter = self._reader, self._scanner, self._tags.parameter
        reader.write("{")
        has_lost_one = False
        while (tag := (yield from self._next_tag())) in parameter.starts:
            scanner.drop()
            if (opening := (yield from _opening(scanner, parameter))) and (key := _name_in(opening)):
                yield from self._parameter(key, opening.groupdict().get("string"))
            else:
                has_lost_one = True
                yield from scanner.run_of(_NAME_IN_A_TAG)
        if not tag:
            reader.is_unclosed = True
            if not scanner.has_stopped:
                return False
        reader.write("}")
        return self._values.fits and not has_lost_one

    def _next_tag(self) -> Reading[str]:
        """Reads up to the next tag. Text between the parameters is content, which follows the call."""
        reader, scanner, tags = self._reader, self._scanner, self._tags
        yield from reader.close(tags.parameter.end)
        if tag := (yield from scanner.sees(*tags.every)):
            if scanner.held.strip():
                self._strays.append(scanner.release())
        elif (yield from scanner.accept_cut(*tags.every)) or not (yield from scanner.peek()):
            if not scanner.held.strip() or not scanner.has_stopped:
                scanner.drop()
            return ""
        if tag in ("", tags.parameter.end):
            self._strays.append(scanner.release())
            others = (*tags.parameter.starts, *tags.call_ends, *tags.call_starts)
            tag = yield from scanner.until(others, self._strays.append)
            scanner.drop()
        return tag

    def _parameter(self, key: str, is_string: str | None) -> Reading[None]:
        """`is_string` is what the tag says, "true" or "false". It settles only what the schema leaves open."""
        reader, expected = self._reader, self._expected.member(key)
        self._keys.add(key)
        head = f"{self._comma}{quoted(key)}: "
        is_text = {"true": "string" in expected.types, "false": False, None: expected.types == {"string"}}[is_string]
        if is_text and not expected.strings:
            reader.write(head + '"')
            is_whole = yield from self._text(lambda text: reader.write(escaped(text)))
            reader.write('"' if is_whole else "")
        else:
            fragments: list[str] = []
            is_whole = yield from self._text(fragments.append)
            text = "".join(fragments)
            if not is_whole:
                value: str | None = '"' * ("string" in expected.types) + escaped(text)
            elif is_string == "false" and text == "null":
                value = text if "null" in expected.types else None
            else:
                value = self._values.from_text(text, expected)
            if value is None:
                return
            reader.write(head + value)
        self._comma = ", "

    def _text(self, emit: Emit) -> Reading[bool]:
        """Emits a value, without the line breaks that set it off from its tags, and tells whether it is whole."""
        scanner, tags = self._scanner, self._tags
        is_block = tags.has_blocks and (
            scanner.held.endswith("\n") or bool((yield from scanner.accept("\n", after=None)))
        )
        start, has_quoted_opening = scanner.position, False
        while found := (yield from scanner.until(tags.in_a_value, emit, but_last="\n")):
            at, tag = scanner.position, found.lstrip("\n")
            scanner.read(len(found) - len(tag))
            is_in_place = not is_block or found != tag or at == start  # where the model would put a tag of its own
            if tag in tags.parameter.starts:
                is_over = (yield from self._opens_another(tag)) and is_in_place
                has_quoted_opening = True
            elif tag in tags.call_starts:
                is_over = yield from self._opens_a_call(tag, is_in_place)
            else:
                is_over = yield from self._closes(tag, is_block, is_in_place, has_quoted_opening)
            if is_over:
                scanner.rewind(at + len(found) - len(tag))
                scanner.drop()
                return True
            emit(scanner.since(at))
        scanner.drop()
        return scanner.has_stopped

    # Each of the following tells whether the tag that comes next ends the value. If not, what it has read is text.

    def _opens_another(self, tag: str) -> Reading[bool]:
        start = self._scanner.position
        key = _name_in((yield from _opening(self._scanner, self._tags.parameter)))
        self._scanner.rewind(start)
        self._scanner.read(len(tag))
        return bool(key) and key not in self._keys and (self._expected.names(key) or not self._expected.names_members)

    def _opens_a_call(self, tag: str, is_in_place: bool) -> Reading[bool]:
        reader, scanner, function, parameter = self._reader, self._scanner, self._tags.function, self._tags.parameter
        start, after_an_example = scanner.position, (parameter.end, *function.starts, *parameter.starts)
        yield from scanner.accept(*self._tags.sections)
        yield from scanner.run_of(SPACE)
        name = _name_in((yield from _opening(scanner, function))) if (yield from scanner.sees(*function.starts)) else ""
        is_call = bool(name) and bool((yield from scanner.accept(*parameter.starts, function.end)))
        scanner.rewind(start)
        if is_call and start >= reader.searched.get(after_an_example, 0):
            following = function.starts[0]
            while following in function.starts and (yield from scanner.until((function.end,), ignore)):
                following = yield from scanner.until(after_an_example, ignore)
            if following == parameter.end:  # which closes this value, so those calls are examples in it
                scanner.rewind(start + scanner.since(start).rindex(function.end) + len(function.end))
                return False
            reader.searched[after_an_example] = scanner.position
            scanner.rewind(start)
        scanner.read(len(tag))
        return is_call and is_in_place and bool(reader.tool(name))

    def _closes(self, tag: str, is_block: bool, is_in_place: bool, has_quoted_opening: bool) -> Reading[bool]:
        reader, scanner, parameter = self._reader, self._scanner, self._tags.parameter
        scanner.read(len(tag))
        end = scanner.position
        if tag == parameter.end:
            following = yield from scanner.accept(*self._tags.every)
            is_its_own = is_in_place and not has_quoted_opening and (following != tag or self._tags.has_blocks)
            if following in parameter.starts or (following and is_its_own):
                return True
            scanner.rewind(end)
        # It is text if the value is closed later, before another one is opened.
        openings = (*parameter.starts, *self._tags.function.starts * self._tags.has_blocks)
        tags = (parameter.end, *("\n" * is_block + opening for opening in openings))
        if end < reader.searched.get(tags, 0):
            return True
        if (yield from scanner.until(tags, ignore)) != parameter.end:
            reader.searched[tags] = scanner.position
            return True
        scanner.rewind(end + len(scanner.since(end).removesuffix("\n")))
        return False
