"""Host access to a registered memory, directly or through staging, and the KV checksum that is built on it."""

import ctypes
import threading
import zlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from baton.core.kv_cache.copies import coalesce
from baton.disaggregation.transports.base import Copies, Memory, Staging, split, within

_MAX_WINDOW_PIECES = 16384


def host_view(memory: Memory) -> memoryview:
    """Returns a view of host memory. Device memory needs `windows` instead."""
    return memoryview((ctypes.c_ubyte * memory.size_bytes).from_address(memory.address)).cast("B")


def windows(
    staging: Staging, offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> Iterator[tuple[Copies, memoryview]]:
    """Yields copies that pack the pieces into the staging buffer, a bufferful at a time, with the filled part."""
    for window in split(np.column_stack([offsets, offsets, sizes]), _MAX_WINDOW_PIECES, len(staging.buffer)):
        ends = np.cumsum(window[:, 2])
        window[:, 1] = ends - window[:, 2]
        yield window, staging.buffer[: int(ends[-1])]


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
                for window, view in windows(self._staging, pieces[:, 0], pieces[:, 2]):
                    self._staging.download(window)
                    crc = zlib.crc32(view, crc)
                return crc
        host = host_view(self._memory)
        for offset, _, size_bytes in pieces.tolist():
            crc = zlib.crc32(host[offset : offset + size_bytes], crc)
        return crc

    @cached_property
    def _staging(self) -> Staging | None:
        return self._memory.staging()
