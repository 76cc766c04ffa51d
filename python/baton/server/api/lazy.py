"""Long arrays of a reply, which are made while they are written: whole, they would take gigabytes and stall streams."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

NUMBERS_AT_ONCE = 2000  # formatting more on the event loop would hold up every stream
_GAP = b"\0"  # which JSON never holds


class LazyArray:
    """It can be read once."""

    def __init__(self, items: Iterable[Any], at_once: int) -> None:
        self._items = iter(items)
        self._at_once = at_once

    def slices(self) -> Iterator[list[Any]]:
        return iter(lambda: list(islice(self._items, self._at_once)), [])


def array_of(items: Iterable[Any], count: int, numbers_each: int = 1) -> list[Any] | LazyArray:
    if count * numbers_each <= NUMBERS_AT_ONCE:
        return list(items)
    return LazyArray(items, max(1, NUMBERS_AT_ONCE // numbers_each))


def encode(value: Any) -> bytes | Iterator[bytes]:
    """As JSON: at once, or in parts if it has lazy arrays."""
    arrays: list[LazyArray] = []

    def leave_gap(array: LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    data = msgspec.json.encode(value, enc_hook=leave_gap)
    return _filled(data.split(_GAP), arrays) if arrays else data


def _filled(texts: list[bytes], arrays: list[LazyArray]) -> Iterator[bytes]:
    for text, array in zip(texts, arrays, strict=False):
        yield text + b"["
        for number, items in enumerate(array.slices()):
            encoded = encode(items)
            parts = iter((encoded,)) if isinstance(encoded, bytes) else encoded
            held = b"," * (number > 0) + next(parts)[1:]  # without the slice's own brackets
            for part in parts:
                yield held
                held = part
            yield held[:-1]
        yield b"]"
    yield texts[-1]


def expanded(value: Any) -> Any:
    """With lists in place of its lazy arrays."""
    return msgspec.to_builtins(value, enc_hook=lambda array: [item for items in array.slices() for item in items])
