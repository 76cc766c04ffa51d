"""CRC-32 of scattered memory, by which both ends of a read can tell that they hold the same bytes."""

import threading
import zlib
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from baton.core.copies import coalesce
from baton.disaggregation.transports.base import Memory, Staging
from baton.disaggregation.transports.copies import within
from baton.disaggregation.transports.host_access import host_view, windows


class Checksummer:
    """Safe on any thread. zlib releases the GIL for all but the smallest pieces."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._staging_lock = threading.Lock()

    def checksum(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> int:
        """Of the pieces' bytes in order, however they are cut."""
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
