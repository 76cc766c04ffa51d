"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

from codecs import utf_8_decode
from collections.abc import Sequence

from baton.server.text.tokenizer import Tokenizer


class TextStream:
    """The pieces join to what decoding the whole reply and then cutting it would give."""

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
        self._stop_initials = {text[0] for text in self._stops}
        self._unfinished = b""  # at most three bytes of a character
        self._held = ""  # text that may be the start of a stop string
        # Only the space that opens the whole text is dropped; after a prompt it separates two words.
        self._drop_space = tokenizer.drops_leading_space and not any(map(self._shown_bytes, reversed(prompt)))

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send. Without `may_stop`, stop strings that end here are passed over."""
        if self.matched is not None:
            return ""
        data = self._unfinished + self._shown_bytes(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return self._release(text, may_stop)

    def flush(self) -> str:
        """Returns what was held back, once the reply has ended."""
        if self.matched is not None:
            return ""
        text = self._release(self._unfinished.decode(errors="replace"), may_stop=True) + self._held
        self._unfinished, self._held = b"", ""
        return text

    def _shown_bytes(self, token: int) -> bytes:
        if self._skip_special_tokens and self._tokenizer.is_special(token) and token not in self._never_skipped:
            return b""
        return self._tokenizer.token_bytes(token)

    def _release(self, text: str, may_stop: bool) -> str:
        if not self._held and self._stop_initials.isdisjoint(text):
            return text
        window = self._held + text
        if may_stop and (match := self._first_match(window)):
            end, start = match
            self.matched, self._held = window[start:end], ""
            return window[: end if self._keep_stop else start]
        safe = self._safe_length(window)
        self._held = window[safe:]
        return window[:safe]

    def _first_match(self, window: str) -> tuple[int, int] | None:
        """The (end, start) of the stop string that ends first beyond the held text; the longest of a tie."""
        matches = []
        for stop in self._stops:
            start = window.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start))
        return min(matches, default=None)

    def _safe_length(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self._stop_initials:
                tail = window[start:]
                if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
