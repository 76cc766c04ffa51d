"""Harmony, gpt-oss's format. A reply is a series of messages, each with a header that names a channel or a tool."""

import re
from typing import NamedTuple

from baton.parsers.calls import NAME_CHARACTER, CallFormat, CallReader, Spelling
from baton.parsers.scanner import SPACE, Emit, Reading, Scanner

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
_ENDS = (END, CALL, RETURN)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)
_CHANNELS = ("analysis", "commentary", "final")
ANALYSIS, COMMENTARY, FINAL = _PLAIN_HEADERS = [CHANNEL + channel + MESSAGE for channel in _CHANNELS]
ASSISTANT = START + "assistant"

_NEXT_HEADERS = (ASSISTANT, *(CHANNEL + channel for channel in _CHANNELS))
_HEADER_END = re.compile("|".join(map(re.escape, (MESSAGE, *_ENDS))))
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*({'|'.join(_CHANNELS)})")
_RECIPIENT = re.compile(f"to=({NAME_CHARACTER}+)")
_HEADER_WORDS = re.compile(
    rf"(?:\s*(?:{_RECIPIENT.pattern}|{'|'.join(map(re.escape, (ASSISTANT, CHANNEL, CONSTRAIN, *_CHANNELS, 'json')))}))*"
)


class Header(NamedTuple):
    """What comes before a message's text."""

    text: str = ""
    channel: str = "final"
    recipient: str = ""


def see_header(scanner: Scanner) -> Reading[Header]:
    """The next header, which stays unread. One that lacks `<|message|>` ends at its last known word, or is cut off."""
    if not (yield from scanner.sees(START, CHANNEL, CONSTRAIN, MESSAGE, "to=")):
        return Header()
    text = yield from scanner.look(_HEADER_END)
    if not text.endswith(MESSAGE):
        words = _HEADER_WORDS.match(text)
        assert words is not None
        is_cut = any(header.startswith(text.removeprefix(ASSISTANT)) for header in _PLAIN_HEADERS)
        text = text if is_cut else words[0]
    channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text)
    return Header(text, channel[1] if channel else "final", recipient[1] if recipient else "")


def read_text(scanner: Scanner, emit: Emit, *, is_final: bool) -> Reading[None]:
    """Emits a message's text, and leaves its end marker held. One in the midst of an answer is only quoted."""
    while (marker := (yield from scanner.until((*_ENDS, *_NEXT_HEADERS), emit))) in _ENDS:
        scanner.drop()
        scanner.read(len(marker))
        following = yield from scanner.peek()
        if not following or (yield from scanner.sees(START, CHANNEL)) or not (is_final or following == "`"):
            return
        emit(marker)
    scanner.drop()


def _read_call(reader: CallReader) -> Reading[None]:
    scanner = reader.scanner
    header = yield from see_header(scanner)
    scanner.read(len(header.text))
    if name := reader.tool(header.recipient):
        yield from scanner.run_of(SPACE)
        if not (yield from scanner.peek()) and scanner.has_stopped:  # `<|call|>` is a stop token, which is not shown
            reader.write_call(name, "")
        elif (yield from reader.arguments(name, *_ENDS)):
            yield from reader.close(*_ENDS)


CALLS = CallFormat(
    _read_call,
    (Spelling(f"{CHANNEL}commentary to=functions.", "", before=f"{{name}} {CONSTRAIN}json{MESSAGE}"),),
    inner_markers=MARKERS,
)
