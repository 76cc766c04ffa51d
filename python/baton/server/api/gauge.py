"""Measures a JSON document as it arrives. A parser holds the interpreter, and so every stream, until it is done."""

from array import array
from itertools import accumulate

from baton.errors import RequestError

MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 2**21  # of all arrays and objects together
MAX_JSON_PARTS = 2**18  # arrays, objects and keys: each takes as long to build as several numbers

_SLICE_BYTES = 2**18
_UNMARKED = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class JsonGauge:
    """Counts the punctuation outside strings. Whether the document is valid is for the parser to say."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._depth = self._items = self._parts = 0
        self._is_in_string = False
        self._escape = b""  # a backslash that ended the last slice

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            self._count(self._punctuation(data[start : start + _SLICE_BYTES]))

    def _punctuation(self, data: bytes) -> bytes:
        data = (self._escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if data.endswith(b"\\") else b""
        pieces = data.translate(None, _UNMARKED).split(b'"')
        outside = b"".join(pieces[self._is_in_string :: 2])
        self._is_in_string ^= len(pieces) % 2 == 0
        return outside

    def _count(self, punctuation: bytes) -> None:
        steps = punctuation.translate(_STEPS, b",:")
        depths = list(accumulate(array("b", steps), initial=self._depth))
        self._depth = depths[-1]
        self._items += punctuation.count(b",")
        self._parts += punctuation.count(b":") + steps.count(1)
        if max(depths) > MAX_JSON_DEPTH:
            raise RequestError(f"{self._what} is nested more than {MAX_JSON_DEPTH} levels deep.")
        if min(depths) < 0:
            raise RequestError(f"{self._what} is not valid JSON: it closes a bracket that it never opened.")
        if self._items >= MAX_JSON_ITEMS:
            raise RequestError(f"{self._what} has more than {MAX_JSON_ITEMS} items.", code="request_too_large")
        if self._parts > MAX_JSON_PARTS:
            message = f"{self._what} has more than {MAX_JSON_PARTS} arrays, objects and keys."
            raise RequestError(message, code="request_too_large")
