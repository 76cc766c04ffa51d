"""How the host gets at a memory's bytes: directly, or a staging bufferful at a time."""

import ctypes
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import Copies, Memory, Staging
from baton.disaggregation.transports.copies import split

_MAX_WINDOW_PIECES = 16384


def host_view(memory: Memory) -> memoryview:
    """Only for a memory that has no staging."""
    return memoryview((ctypes.c_ubyte * memory.size_bytes).from_address(memory.address)).cast("B")


def windows(
    staging: Staging, offsets: NDArray[np.int64], sizes: NDArray[np.int64]
) -> Iterator[tuple[Copies, memoryview]]:
    """Copies that pack the pieces into the staging buffer, a bufferful at a time, and the part that they fill."""
    for window in split(np.column_stack([offsets, offsets, sizes]), _MAX_WINDOW_PIECES, len(staging.buffer)):
        ends = np.cumsum(window[:, 2])
        window[:, 1] = ends - window[:, 2]
        yield window, staging.buffer[: int(ends[-1])]
