"""Which blocks one decode worker may read."""

from threading import Lock

import numpy as np
from numpy.typing import NDArray


class Grants:
    """It works on whole arrays, and sorts nothing: while it holds the GIL, the rank launches no kernels."""

    def __init__(self, block_bytes: int, memory_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._leases: dict[int, list[NDArray[np.int64]]] = {}
        self._counts = np.zeros(memory_bytes // block_bytes, np.int64)  # leases may share a cached prefix
        self._lock = Lock()

    def add(self, lease: int, blocks: list[int]) -> None:
        granted = np.array(blocks, np.int64)
        with self._lock:
            self._leases.setdefault(lease, []).append(granted)
            self._counts[granted] += 1

    def remove(self, lease: int) -> None:
        with self._lock:
            for granted in self._leases.pop(lease, ()):
                self._counts[granted] -= 1

    def allow(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> bool:
        """Transports call this from their own threads."""
        # Offset plus size could overflow.
        if ((offsets < 0) | (sizes <= 0) | (sizes > len(self._counts) * self._block_bytes - offsets)).any():
            return False
        firsts, lasts = offsets // self._block_bytes, (offsets + sizes - 1) // self._block_bytes
        long = lasts - firsts > 1
        with self._lock:
            between = (self._counts[first:last].all() for first, last in zip(firsts[long], lasts[long], strict=True))
            return bool(self._counts[firsts].all() and self._counts[lasts].all()) and all(between)
