"""A guess at which prefixes a worker has cached, from what it was sent."""

from collections import OrderedDict
from collections.abc import Sequence

_STRIDE = 16


def prefix_hashes(salt: str, tokens: Sequence[int]) -> list[int]:
    return _chained(hash(salt), tokens)


def further_hashes(salt: str, hashes: Sequence[int], prompt: list[int], reply: list[int]) -> list[int]:
    """Those that a reply adds to its prompt's."""
    return _chained(hashes[-1] if hashes else hash(salt), prompt[len(hashes) * _STRIDE :] + reply)


def _chained(running: int, tokens: Sequence[int]) -> list[int]:
    hashes = []
    for start in range(0, len(tokens) - _STRIDE + 1, _STRIDE):
        running = hash((running, *tokens[start : start + _STRIDE]))
        hashes.append(running)
    return hashes


class Affinity:
    """A wrong guess costs only time."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()  # least recently sent first

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        return _STRIDE * next((i for i, prefix in enumerate(hashes) if prefix not in self._hashes), len(hashes))

    def record(self, hashes: Sequence[int], capacity_tokens: int) -> None:
        for prefix in reversed(hashes):
            self._hashes[prefix] = None
            self._hashes.move_to_end(prefix)
        while len(self._hashes) > capacity_tokens // _STRIDE:
            self._hashes.popitem(last=False)

    def clear(self) -> None:
        self._hashes.clear()
