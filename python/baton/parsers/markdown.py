"""Follows the backticks in a text, to tell where it quotes code."""

import re

from baton.parsers.scanner import Emit

_PIECES = re.compile(r"`+|[^`]+")
_FENCE_LENGTH = 3


class CodeTracker:
    """A tracker of Markdown code in the text that it passes on.

    A span of code ends with its line at the latest, and a block only at its fence.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._opened_by = 0  # backticks
        self._run = 0  # the backticks at the end of the text so far

    @property
    def is_in_code(self) -> bool:
        return self._settled() > 0

    @property
    def is_in_span(self) -> bool:
        return 0 < self._settled() < _FENCE_LENGTH

    def emit(self, text: str) -> None:
        self._emit(text)
        if self._run or self._opened_by or "`" in text:
            for piece in _PIECES.findall(text):
                if piece[0] == "`":
                    self._run += len(piece)
                else:
                    self._opened_by, self._run = 0 if self.is_in_span and "\n" in piece else self._settled(), 0

    def _settled(self) -> int:
        if not self._opened_by:
            return self._run
        is_closed = self._run == self._opened_by or self._run > self._opened_by >= _FENCE_LENGTH
        return 0 if is_closed else self._opened_by
