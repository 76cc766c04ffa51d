"""Keeps the temporaries of work on logits within a fixed size, whatever the batch, the vocabulary and the context."""

from collections.abc import Iterator

SCRATCH_BYTES = 512 << 20


def slices(start: int, stop: int, bytes_each: int) -> Iterator[slice]:
    """Cuts a range of rows, each of which needs that much, into runs that fit in `SCRATCH_BYTES`."""
    step = max(1, SCRATCH_BYTES // max(1, bytes_each))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))
