"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import NamedTuple

from baton.server.text.tokenizer import Tokenizer


class TextStream:
    """The pieces join to what decoding the whole reply and then cutting it would give.

    A special token that is skipped counts only for the stop strings that spell it out in full.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        *,
        stop: Sequence[str] = (),
        keep_stop: bool = False,
        skip_special_tokens: bool = True,
        markers: Sequence[str] = (),
    ) -> None:
        self.matched: str | None = None
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._never_skipped = {tokenizer.added_token(marker) for marker in markers}
        self._keep_stop = keep_stop
        self._stops = [text for text in stop if text]
        self._search = _Search(self._stops)
        self._searches_with_skipped: dict[str, _Search] = {}  # by stop string, from its first skipped token on
        self._unfinished = b""  # at most three bytes of a character
        self._held = ""  # text that may be the start of a stop string
        # Only the space that opens the whole text is dropped; after a prompt it separates two words.
        self._drop_space = tokenizer.drops_leading_space and not any(map(self._shown_bytes, reversed(prompt)))

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. Without `may_stop`, stop strings that end here are passed over."""
        if self.matched is not None:
            return ""
        shown = self._shown_bytes(token)
        if not shown and self._stops:
            return self._skip(self._tokenizer.token_text(token), may_stop)
        data = self._unfinished + shown
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._show(text, may_stop)

    def flush(self) -> str:
        """Returns what was held back, once the reply has ended."""
        if self.matched is not None:
            return ""
        text = self._show(self._unfinished.decode(errors="replace"), may_stop=True) + self._held
        self._unfinished, self._held = b"", ""
        return text

    def _shown_bytes(self, token: int) -> bytes:
        if self._skip_special_tokens and self._tokenizer.is_special(token) and token not in self._never_skipped:
            return b""
        return self._tokenizer.token_bytes(token)

    def _show(self, text: str, may_stop: bool) -> str:
        if not (self._held or self._searches_with_skipped) and self._search.initials.isdisjoint(text):
            return text
        self._held += text
        searches = (self._search, *self._searches_with_skipped.values())
        return self._release([search.feed(text, True, may_stop) for search in searches])

    def _skip(self, text: str, may_stop: bool) -> str:
        searches, stops = self._searches_with_skipped, [stop for stop in self._stops if text and text in stop]
        for stop in stops:
            searches.setdefault(stop, _Search([stop], self._search.tail))
        return self._release([searches[stop].feed(text, False, may_stop) for stop in stops])

    def _release(self, matches: "list[_Match | None]") -> str:
        held = self._held
        if match := max(filter(None, matches), default=None):
            self.matched, self._held = match.stop, ""
            return held[: len(held) - (match.after_end if self._keep_stop else match.after_start)]
        safe = len(held) - max(search.held for search in (self._search, *self._searches_with_skipped.values()))
        self._held = held[safe:]
        return held[:safe]


class _Match(NamedTuple):
    """Counts shown characters up to the text's end, so the greatest ends first, and is the longest of a tie."""

    after_end: int
    after_start: int
    stop: str


class _Search:
    """Follows a text, parts of which may not be shown, for the first of some stop strings."""

    def __init__(self, stops: Sequence[str], tail: str = "") -> None:
        self.tail = tail  # from where a stop string may have begun
        self._is_shown = b"\1" * len(tail)  # for each of its characters
        self._stops = stops
        self.initials = {stop[0] for stop in stops}

    @property
    def held(self) -> int:
        return self._is_shown.count(1)

    def feed(self, text: str, is_shown: bool, may_stop: bool) -> _Match | None:
        """Only a stop string that ends in `text` matches."""
        window, shown = self.tail + text, self._is_shown + bytes([is_shown]) * len(text)
        starts = ((stop, window.find(stop, max(0, len(self.tail) - len(stop) + 1))) for stop in self._stops)
        matches = [_Match(shown.count(1, at + len(stop)), shown.count(1, at), stop) for stop, at in starts if at >= 0]
        safe = self._safe_length(window)
        self.tail, self._is_shown = window[safe:], shown[safe:]
        return max(matches) if matches and may_stop else None

    def _safe_length(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self.initials:
                tail = window[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
