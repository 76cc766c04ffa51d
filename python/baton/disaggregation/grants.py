"""Which blocks one decode worker may read."""

from collections import Counter
from threading import Lock

import numpy as np
from numpy.typing import NDArray


class Grants:
    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._leases: dict[int, list[int]] = {}
        self._blocks: Counter[int] = Counter()  # leases may share a cached prefix
        self._lock = Lock()

    def add(self, lease: int, blocks: list[int]) -> None:
        with self._lock:
            self._leases.setdefault(lease, []).extend(blocks)
            self._blocks.update(blocks)

    def remove(self, lease: int) -> None:
        with self._lock:
            for block in self._leases.pop(lease, ()):
                self._blocks[block] -= 1
                if not self._blocks[block]:
                    del self._blocks[block]

    def allow(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> bool:
        """Transports call this from their own threads."""
        if (offsets < 0).any() or (sizes <= 0).any() or (sizes > np.iinfo(np.int64).max - offsets).any():
            return False
        spans = np.stack([offsets, offsets + sizes - 1], axis=1) // self._block_bytes
        touched = np.unique(spans, axis=0).tolist()
        with self._lock:
            return all(block in self._blocks for first, last in touched for block in range(first, last + 1))
