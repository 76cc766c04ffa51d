"""Tells the calls that a model makes from those that it only drafts in its thinking, or quotes as code.

Such a call is read on trial, and held back. It counts if the reply ends with it, and is text otherwise. Under a grammar
there is nothing to tell: each marker means what it says, since the grammar has taken it so.
"""

import re

from baton.parsers.calls import ARGUMENT_KEYS, FENCE, CallFormat, CallReader
from baton.parsers.markdown import CodeTracker
from baton.parsers.reasoning import CLOSE
from baton.parsers.scanner import LOOKAHEAD, SPACE, Emit, Reading, Scanner

_SPAN_END = re.compile(r"[`\n]")
_LANGUAGE = re.compile(r"\w*")
_UNQUOTED_CLOSE = re.compile(f"(?<!`){CLOSE}|{CLOSE}(?!`)")


def read_thought(
    scanner: Scanner, emit: Emit, finder: "CallFinder | None", *, is_enforced: bool
) -> Reading[tuple[str, int]]:
    """Returns the marker that ends the thinking, and its position. It has read the calls that were on trial, if any."""
    code = CodeTracker(emit)
    markers = ("\n" + CLOSE, CLOSE, *(finder.openers if finder else ()))
    while marker := (yield from scanner.until(markers, code.emit)):
        scanner.drop()
        start = scanner.position
        if not is_enforced and code.is_in_span and (yield from _is_quoted(scanner, marker)):
            code.emit(scanner.read(len(marker)))
        elif finder is None or marker.endswith(CLOSE):
            return CLOSE, start
        elif is_enforced or (yield from finder.last_calls(CLOSE)):
            return marker, start
        else:
            text = scanner.since(start)
            close = _UNQUOTED_CLOSE.search(text)  # a draft that breaks off has been read past it
            scanner.rewind(start)
            code.emit(scanner.read(len(text[: close.start() if close else None].removesuffix("\n"))))
    scanner.drop()
    return "", scanner.position


def _is_quoted(scanner: Scanner, marker: str) -> Reading[bool]:
    """Whether the span of code that the marker is in is closed after it."""
    if marker.endswith(CLOSE):
        return bool((yield from scanner.sees(CLOSE + "`")))
    return (yield from scanner.look(_SPAN_END)).endswith("`")


class CallFinder:
    """The parser of a reply's content, which finds the tool calls in it."""

    def __init__(self, reader: CallReader, format: CallFormat, *, is_enforced: bool) -> None:
        self.openers = format.openers
        self._reader = reader
        self._scanner = reader.scanner
        self._format = format
        self._is_enforced = is_enforced
        self._unmarked_starts = () if is_enforced else format.unmarked_starts
        self._code = CodeTracker(reader.out.content)

    def read_content(self, *, is_json: bool) -> Reading[None]:
        """Reads the rest of the reply. An answer in JSON is all content, whatever its strings quote."""
        scanner, code = self._scanner, self._code
        if self._reader.count:  # they have ended the thinking
            yield from self._release()
        else:
            yield from self._read_start()
        is_answer = is_json and not (yield from scanner.sees(*self.openers))
        markers = () if is_answer else (*self.openers, *self._unmarked_starts)
        while marker := (yield from scanner.until(markers, code.emit)):
            scanner.drop()
            start = scanner.position
            is_opener = marker in self.openers
            if is_opener and (self._is_enforced or not code.is_in_code):
                yield from self._format.read(self._reader)
                yield from self._release()
            elif (code.is_in_code and not is_opener) or (code.is_in_span and (yield from _is_quoted(scanner, marker))):
                code.emit(scanner.read(len(marker)))
            elif (yield from self.last_calls("`" if code.is_in_span else FENCE) if is_opener else self._closed_call()):
                yield from self._release()
            else:
                code.emit(scanner.since(start))

    def last_calls(self, quote_end: str) -> Reading[bool]:
        """Reads calls, and keeps them if the reply ends with them or with a brief remark, but not with `quote_end`."""
        scanner, start = self._scanner, self._scanner.position
        trial = yield from self._try_calls()
        _, has_ended, beyond = scanner.since(start).partition(quote_end)
        if trial.count == self._reader.count or (has_ended and (trial.is_unclosed or self._has_opener(beyond))):
            return False
        rest = yield from scanner.look()
        if len(rest) == LOOKAHEAD or (rest and not scanner.has_stopped):
            return False
        if rest.strip() != CLOSE and ("`" in rest or CLOSE in rest or self._has_opener(rest)):
            return False
        self._reader.adopt(trial)
        return True

    def _read_start(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.run_of(SPACE)
        if (yield from scanner.sees(*self.openers, *filter(None, [self._format.bare_opener]))):
            yield from self._format.read(self._reader)
            yield from self._release()
            return
        space, start = scanner.release(), scanner.position
        if self._is_enforced or not (yield from self._nothing_but_calls()):
            scanner.rewind(start)
            self._code.emit(space)

    def _nothing_but_calls(self) -> Reading[bool]:
        """A reply that has nothing else means its calls, even if they lack their opener or are in a code block."""
        scanner, start = self._scanner, self._scanner.position
        if (yield from scanner.accept(FENCE)):
            yield from scanner.run_of(_LANGUAGE)
            yield from scanner.run_of(SPACE)
        first = yield from scanner.sees(*self.openers, "{", "[", *self._unmarked_starts, *self._reader.named_starts)
        if first in ("{", "["):
            trial = self._reader.on_trial()
            yield from trial.call_objects()
            if not any(key in scanner.since(start) for key in ARGUMENT_KEYS):
                return False
        elif first:
            trial = yield from self._try_calls()
        else:
            return False
        yield from trial.close(FENCE)
        yield from scanner.run_of(SPACE)
        if not trial.count or trial.is_unclosed or scanner.held.strip() or (yield from scanner.peek()):
            return False
        self._reader.adopt(trial)
        return True

    def _closed_call(self) -> Reading[bool]:
        """Reads a call that lacks its opener, and keeps it if it has its closing tag."""
        scanner, start, trial = self._scanner, self._scanner.position, self._reader.on_trial()
        yield from self._format.read(trial)
        is_closed = scanner.since(start).rstrip().endswith(self._format.inner_markers)
        if is_call := is_closed and trial.count > self._reader.count:
            self._reader.adopt(trial)
        return is_call

    def _try_calls(self) -> Reading[CallReader]:
        scanner, trial = self._scanner, self._reader.on_trial()
        while True:
            yield from self._format.read(trial)
            yield from scanner.run_of(SPACE)
            if scanner.held.strip() or not (yield from scanner.sees(*self.openers)):
                return trial

    def _release(self) -> Reading[None]:
        """Emits what is held, except white space between calls or after the last."""
        scanner = self._scanner
        yield from scanner.run_of(SPACE)
        rest = scanner.release()
        if rest.strip() or ((yield from scanner.peek()) and not (yield from scanner.sees(*self.openers))):
            self._code.emit(rest)

    def _has_opener(self, text: str) -> bool:
        return any(opener in text for opener in self.openers)
