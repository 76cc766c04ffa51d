"""Arithmetic on batches of copies: rows of (source offset, destination offset, size)."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import Copies, ReadRefused


def within(offsets: NDArray[np.int64], sizes: NDArray[np.int64], limit_bytes: int) -> bool:
    # Offset plus size could overflow.
    return bool(((offsets >= 0) & (sizes >= 0) & (offsets <= limit_bytes - sizes)).all())


def check(copies: Copies, source_bytes: int, destination_bytes: int) -> None:
    if copies.dtype != np.int64 or copies.ndim != 2 or copies.shape[1] != 3:
        raise ReadRefused(f"copies must be int64 of shape [n, 3], not {copies.dtype} of shape {list(copies.shape)}")
    if not within(copies[:, 0], copies[:, 2], source_bytes):
        raise ReadRefused(f"a read lies outside the peer's {source_bytes} bytes")
    if not within(copies[:, 1], copies[:, 2], destination_bytes):
        raise ReadRefused(f"a read would land outside our {destination_bytes} bytes")


def cut(copies: Copies, max_piece_bytes: int) -> Copies:
    """A new batch with the same bytes in the same order, in which no piece is larger than the limit."""
    counts = -(-copies[:, 2] // max_piece_bytes)
    pieces = np.repeat(copies, counts, axis=0)
    skipped_bytes = (np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)) * max_piece_bytes
    pieces[:, :2] += skipped_bytes[:, None]
    pieces[:, 2] = np.minimum(pieces[:, 2] - skipped_bytes, max_piece_bytes)
    return pieces


def split(copies: Copies, max_pieces: int, max_bytes: int) -> Iterator[Copies]:
    """The same bytes in the same order, in batches within both limits. A piece is cut where a batch fills."""
    ends = np.cumsum(copies[:, 2])
    total_bytes = int(ends[-1]) if len(ends) else 0
    done_bytes = 0
    while done_bytes < total_bytes:
        first = int(np.searchsorted(ends, done_bytes, side="right"))
        stop_bytes = min(done_bytes + max_bytes, int(ends[min(first + max_pieces, len(ends)) - 1]))
        last = int(np.searchsorted(ends, stop_bytes, side="left"))
        batch = copies[first : last + 1].copy()
        skipped_bytes = done_bytes - (ends[first] - copies[first, 2])
        batch[0] += (skipped_bytes, skipped_bytes, -skipped_bytes)
        batch[-1, 2] -= ends[last] - stop_bytes
        yield batch
        done_bytes = stop_bytes
