"""The interface of a storage back end, which keeps objects under keys and knows nothing of pages."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from baton.core.kv_cache.tier_calls import Fault

Bytes = NDArray[np.uint8]


def cut(memory: Bytes, sizes: Iterable[int]) -> list[Bytes]:
    return [memory[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


class StoreError(Exception):
    """A store has failed in a way that a later call may not."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


class Backend(Protocol):
    """A store of objects. Its methods block, may be called from several threads at once, and raise StoreError."""

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Says which objects exist, and makes those recently used."""

    def read(self, buffers: Mapping[bytes, Bytes]) -> dict[bytes, Bytes]:
        """Reads as much of each object as fits its buffer, and returns those parts. It too makes them recently used."""

    def write(self, objects: Mapping[bytes, Bytes]) -> None:
        """Adds objects, each of which appears whole or not at all. One that exists may stay as it is."""

    def remove(self, keys: Sequence[bytes]) -> None: ...

    def clear(self) -> None:
        """Removes all of Baton's objects, and nothing else."""

    def close(self) -> None: ...
