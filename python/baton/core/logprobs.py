"""Logprobs as they travel and are kept. A request may have millions, which as Python objects would take gigabytes.

Each position is a row of little-endian float32: the logprob of its token; the likeliest tokens, whose ids that type
holds exactly; their logprobs; and the logprobs of the request's chosen tokens. Rows are joined by joining their bytes.
They are the model's own, before penalties, bias and truncation.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry
_TYPE = np.dtype("<f4")
_NUMBERS_AT_ONCE = 4096


def pack(own: ArrayLike, top_tokens: ArrayLike = (), top: ArrayLike = (), chosen: ArrayLike = ()) -> bytes:
    """Packs the logprobs of one position, or of several with a row in each argument."""
    rows = np.asarray(own)[..., None]
    parts = (np.reshape(part, (*rows.shape[:-1], -1)) for part in (top_tokens, top, chosen) if np.size(part))
    return np.concatenate((rows, *parts), axis=-1).astype(_TYPE).tobytes()


class Logprobs:
    """Unpacks logprobs, a few thousand at a time. None comes out below LOWEST_LOGPROB."""

    def __init__(self, data: bytes, positions: int, chosen: int = 0) -> None:
        self._rows = np.frombuffer(data, _TYPE).reshape(positions, -1 if positions else 1 + chosen)
        self._tops = (self._rows.shape[1] - 1 - chosen) // 2

    def own(self) -> Iterator[float]:
        return self._values(0)

    def top(self) -> Iterator[Iterator[tuple[int, float]]]:
        """For each position its (token, logprob) pairs, likeliest first."""
        ids = (row for part in self._parts() for row in part[:, 1 : 1 + self._tops].astype(np.int64).tolist())
        return map(zip, ids, self._values(slice(1 + self._tops, 1 + 2 * self._tops)))

    def chosen(self) -> Iterator[list[float]]:
        return self._values(slice(1 + 2 * self._tops, None))

    def _values(self, columns: int | slice) -> Iterator[Any]:
        for part in self._parts():
            yield from np.fmax(part[:, columns], LOWEST_LOGPROB).tolist()

    def _parts(self) -> Iterator[np.ndarray]:
        step = max(1, _NUMBERS_AT_ONCE // self._rows.shape[1])
        return (self._rows[start : start + step] for start in range(0, len(self._rows), step))
