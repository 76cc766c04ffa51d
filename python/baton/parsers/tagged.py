"""Qwen3-Coder's calls. Each argument is plain text in a tag of its own, and only the tool's schema tells its type.

Nothing is escaped in that text, and any closing tag may be missing. So a tag in a value is told from one that ends it
by the tags that follow.
"""

import re

from baton.parsers.calls import CallReader
from baton.parsers.scanner import SPACE, Emit, Reading, ignore
from baton.parsers.strings import escaped, quoted
from baton.parsers.values import ValueReader

TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
FUNCTION, FUNCTION_END = "<function=", "</function>"
_PARAMETER_END = "</parameter>"
_PARAMETERS = ("<parameter=", "<parameter name=")
_CALL_STARTS = (TOOL_CALL, FUNCTION)
_CALL_ENDS = (FUNCTION_END, TOOL_CALL_END)
_TAGS = (*_PARAMETERS, _PARAMETER_END, *_CALL_ENDS, *_CALL_STARTS)
_TAGS_IN_A_VALUE = (*("\n" + tag for tag in _TAGS), *_TAGS)
_AFTER_AN_EXAMPLE = (_PARAMETER_END, FUNCTION, *_PARAMETERS)
_OPENING = re.compile(r"<(?:function|parameter)(?: name)?=([^<>\n]*)[>\n]")
_NAME_IN_A_TAG = re.compile(r"[^<>\n]*")
_OPENING_END = re.compile(r"[>\n]")
_LINE_END = re.compile(r"\n")
_SENTENCE = re.compile(r""" *<parameter[^<>]*>(?:[,.;:"')]+\s| +\w)(?!.*</)""")  # that only mentions the opening tags


def read_function(reader: CallReader, *, is_marked: bool) -> Reading[bool]:
    """Reads from the tag that names the tool up to its closing tag. It is marked if `<tool_call>` came before it."""
    scanner = reader.scanner
    if not (name := reader.tool((yield from _opening(reader)))):
        return False
    if not scanner.held.endswith("\n") and _SENTENCE.match((yield from scanner.look(_LINE_END))):
        return False
    yield from scanner.run_of(SPACE)
    if (following := (yield from scanner.peek())) == "{":
        return (yield from reader.arguments(name))
    is_complete = is_marked and not following and scanner.has_stopped
    if not (is_complete or (yield from scanner.sees(*_PARAMETERS, *_CALL_ENDS))):
        return False
    reader.begin(name)
    if not (yield from _TaggedArguments(reader, name).read()):
        reader.note_flaw()
    return True


def _opening(reader: CallReader) -> Reading[str]:
    """Reads an opening tag, and returns the name in it. If it is malformed, it reads only its first character."""
    match = _OPENING.fullmatch((yield from reader.scanner.look(_OPENING_END)))
    reader.scanner.read(len(match[0]) if match else 1)
    return match[1].strip().strip("\"'") if match else ""


class _TaggedArguments:
    """The parser of one call's `<parameter>` tags, which writes them as a JSON object."""

    def __init__(self, reader: CallReader, name: str) -> None:
        self._reader = reader
        self._scanner = reader.scanner
        self._expected = reader.expected(name)
        self._values = ValueReader(reader.scanner)
        self._keys: set[str] = set()
        self._comma = ""

    def read(self) -> Reading[bool]:
        """Reads the arguments, and tells whether they are whole and of the right types."""
        reader, scanner = self._reader, self._scanner
        reader.write("{")
        has_lost_one = False
        while (tag := (yield from self._next_tag())) in _PARAMETERS:
            scanner.drop()
            if key := (yield from _opening(reader)):
                yield from self._parameter(key)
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
        """Reads up to the next tag. Text between the parameters is content."""
        reader, scanner = self._reader, self._scanner
        yield from reader.close(_PARAMETER_END)
        if tag := (yield from scanner.sees(*_TAGS)):
            if scanner.held.strip():
                reader.out.content(scanner.release())
        elif (yield from scanner.accept_cut(*_TAGS)) or not (yield from scanner.peek()):
            if not scanner.held.strip() or not scanner.has_stopped:
                scanner.drop()
            return ""
        if tag in ("", _PARAMETER_END):
            reader.out.content(scanner.release())
            tag = yield from scanner.until((*_PARAMETERS, *_CALL_ENDS, *_CALL_STARTS), reader.out.content)
            scanner.drop()
        return tag

    def _parameter(self, key: str) -> Reading[None]:
        reader, expected = self._reader, self._expected.member(key)
        self._keys.add(key)
        head = f"{self._comma}{quoted(key)}: "
        if expected.types == {"string"} and not expected.strings:
            reader.write(head + '"')
            is_whole = yield from self._text(lambda text: reader.write(escaped(text)))
            reader.write('"' if is_whole else "")
        else:
            fragments: list[str] = []
            if not (yield from self._text(fragments.append)):
                value: str | None = '"' * ("string" in expected.types) + escaped("".join(fragments))
            elif (value := self._values.from_text("".join(fragments), expected)) is None:
                return
            reader.write(f"{head}{value}")
        self._comma = ", "

    def _text(self, emit: Emit) -> Reading[bool]:
        """Emits a value, without the line breaks that set it off from its tags, and tells whether it is whole."""
        scanner = self._scanner
        is_block = scanner.held.endswith("\n") or bool((yield from scanner.accept("\n", after=None)))
        start, has_quoted_opening = scanner.position, False
        while found := (yield from scanner.until(_TAGS_IN_A_VALUE, emit, but_last="\n")):
            at, tag = scanner.position, found.lstrip("\n")
            scanner.read(len(found) - len(tag))
            is_in_place = not is_block or found != tag or at == start  # where the model would put a tag of its own
            if tag in _PARAMETERS:
                is_over = (yield from self._opens_another(tag)) and is_in_place
                has_quoted_opening = True
            elif tag in _CALL_STARTS:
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
        key = yield from _opening(self._reader)
        self._scanner.rewind(start)
        self._scanner.read(len(tag))
        return bool(key) and key not in self._keys and (self._expected.names(key) or not self._expected.names_members)

    def _opens_a_call(self, tag: str, is_in_place: bool) -> Reading[bool]:
        reader, scanner = self._reader, self._scanner
        start = scanner.position
        yield from scanner.accept(TOOL_CALL)
        yield from scanner.run_of(SPACE)
        name = (yield from _opening(reader)) if (yield from scanner.sees(FUNCTION)) else ""
        is_call = bool(name) and bool((yield from scanner.accept(*_PARAMETERS, FUNCTION_END)))
        scanner.rewind(start)
        if is_call and start >= reader.searched.get(_AFTER_AN_EXAMPLE, 0):
            following = FUNCTION
            while following == FUNCTION and (yield from scanner.until((FUNCTION_END,), ignore)):
                following = yield from scanner.until(_AFTER_AN_EXAMPLE, ignore)
            if following == _PARAMETER_END:  # which closes this value, so those calls are examples in it
                scanner.rewind(start + scanner.since(start).rindex(FUNCTION_END) + len(FUNCTION_END))
                return False
            reader.searched[_AFTER_AN_EXAMPLE] = scanner.position
            scanner.rewind(start)
        scanner.read(len(tag))
        return is_call and is_in_place and bool(reader.tool(name))

    def _closes(self, tag: str, is_block: bool, is_in_place: bool, has_quoted_opening: bool) -> Reading[bool]:
        reader, scanner = self._reader, self._scanner
        scanner.read(len(tag))
        end = scanner.position
        if tag == _PARAMETER_END:
            following = yield from scanner.accept(*_TAGS)
            if following in _PARAMETERS or (following and is_in_place and not has_quoted_opening):
                return True
            scanner.rewind(end)
        # It is text if the value is closed later, before another one is opened.
        tags = (_PARAMETER_END, *("\n" * is_block + opening for opening in (*_PARAMETERS, FUNCTION)))
        if end < reader.searched.get(tags, 0):
            return True
        if (yield from scanner.until(tags, ignore)) != _PARAMETER_END:
            reader.searched[tags] = scanner.position
            return True
        scanner.rewind(end + len(scanner.since(end).removesuffix("\n")))
        return False
