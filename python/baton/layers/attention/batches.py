"""Cutting attention into pieces, and batching those of like size, for the back ends made of torch's operators."""

from collections.abc import Iterator

import numpy as np

from baton.uploads import Indices, positions_in_runs

_FREE_PADDING = 1024  # this many query-key pairs cost less than one more batch


def cut(counts: Indices, most: int) -> tuple[Indices, Indices, Indices]:
    """Cuts runs into parts of at most `most`. Returns each part's run, where in that run it begins, and its size."""
    parts = -(-counts // most)
    owners = np.repeat(np.arange(len(counts)), parts)
    skipped = positions_in_runs(np.zeros_like(parts), parts) * most
    return owners, skipped, np.minimum(counts[owners] - skipped, most)


def group(queries: Indices, keys: Indices, most_keys: int) -> Iterator[list[int]]:
    """Batches pieces so that padding stays a small share of the work, and no batch of several exceeds `most_keys`."""
    batch: list[int] = []
    work = most_queries = longest = 0
    for index in np.argsort(queries * keys).tolist():
        count, length = int(queries[index]), int(keys[index])
        gathered = (len(batch) + 1) * max(longest, length)
        wasteful = gathered * max(most_queries, count) > 1.25 * (work + count * length) + _FREE_PADDING
        if batch and (wasteful or gathered > most_keys):
            yield batch
            batch, work, most_queries, longest = [], 0, 0, 0
        batch.append(index)
        work, most_queries, longest = work + count * length, max(most_queries, count), max(longest, length)
    yield batch
