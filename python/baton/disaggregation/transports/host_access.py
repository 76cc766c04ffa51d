"""Host access to a registered memory, directly or through staging buffers, and the KV checksum that is built on it."""

import ctypes
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from queue import LifoQueue

import numpy as np
from numpy.typing import NDArray

from baton.core.kv_cache.copies import coalesce
from baton.disaggregation.transports.base import Copies, Memory, Staging, split, within

STAGING_BUFFERS = 8
MAX_WINDOW_PIECES = 16384


def host_view(memory: Memory) -> memoryview:
    """Returns a view of host memory. Device memory needs `windows` instead."""
    return memoryview((ctypes.c_ubyte * memory.size_bytes).from_address(memory.address)).cast("B")


def windows(
    offsets: NDArray[np.int64], sizes: NDArray[np.int64], max_bytes: int, done_bytes: int = 0
) -> Iterator[tuple[Copies, int]]:
    """Yields copies that pack the pieces into a staging buffer, a bufferful at a time, with their total size."""
    for window in split(np.column_stack([offsets, offsets, sizes]), MAX_WINDOW_PIECES, max_bytes, done_bytes):
        ends = np.cumsum(window[:, 2])
        window[:, 1] = ends - window[:, 2]
        yield window, int(ends[-1])


class StagingPool:
    """A bounded pool of staging buffers, each of which is made when all earlier ones are in use."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._free: LifoQueue[Staging | None] = LifoQueue()  # None stands for one that has not been made
        for _ in range(STAGING_BUFFERS):
            self._free.put(None)

    @cached_property
    def is_needed(self) -> bool:
        """Whether the memory needs staging. If so, asking makes the first buffer."""
        with self._take() as staging:
            return staging is not None

    @property
    def is_exhausted(self) -> bool:
        return self._free.empty()

    @contextmanager
    def borrow(self) -> Iterator[Staging]:
        """Waits for a buffer, if all are in use."""
        with self._take() as staging:
            assert staging is not None
            yield staging

    @contextmanager
    def _take(self) -> Iterator[Staging | None]:
        staging = self._free.get()
        try:
            yield (staging := staging or self.memory.staging())
        finally:
            self._free.put(staging)


class Checksummer:
    """Computes the CRC-32 by which both ends verify a KV transfer. It is thread-safe, and zlib releases the GIL for all
    but the smallest pieces.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._staging_lock = threading.Lock()

    def checksum(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> int:
        """Returns the CRC-32 of the pieces' bytes in order, however they are cut."""
        if not within(offsets, sizes, self._memory.size_bytes):
            raise ValueError(f"a piece lies outside the memory's {self._memory.size_bytes} bytes")
        pieces = coalesce(np.column_stack([offsets, offsets, sizes]))
        crc = 0
        with self._staging_lock:
            if self._staging is not None:
                for window, size_bytes in windows(pieces[:, 0], pieces[:, 2], len(self._staging.buffer)):
                    self._staging.download(window)
                    crc = zlib.crc32(self._staging.buffer[:size_bytes], crc)
                return crc
        host = host_view(self._memory)
        for offset, _, size_bytes in pieces.tolist():
            crc = zlib.crc32(host[offset : offset + size_bytes], crc)
        return crc

    @cached_property
    def _staging(self) -> Staging | None:
        return self._memory.staging()
