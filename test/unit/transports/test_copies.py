import numpy as np
import pytest

from baton.core.kv_cache.copies import coalesce
from baton.disaggregation.transports.base import TransportError, check, cut, split


def byte_moves(copies):
    return [(source + step, target + step) for source, target, size in copies.tolist() for step in range(size)]


def random_batches():
    random = np.random.default_rng(0)
    return [random.integers(0, 9, (random.integers(0, 30), 3)) for _ in range(200)]


def test_coalescing_joins_only_pieces_that_adjoin_on_both_sides():
    copies = np.array([[0, 10, 2], [9, 9, 0], [2, 12, 3], [5, 20, 1], [7, 21, 1]])
    assert coalesce(copies).tolist() == [[0, 10, 5], [5, 20, 1], [7, 21, 1]]


@pytest.mark.parametrize("limit_bytes", [1, 3, 100])
def test_cutting_keeps_the_bytes_and_the_limit(limit_bytes):
    for copies in random_batches():
        pieces = cut(copies, limit_bytes)
        assert byte_moves(pieces) == byte_moves(copies)
        assert (pieces[:, 2] <= limit_bytes).all()


@pytest.mark.parametrize(("max_pieces", "max_bytes"), [(1, 100), (100, 1), (3, 7)])
def test_splitting_keeps_the_bytes_and_both_limits(max_pieces, max_bytes):
    for copies in random_batches():
        batches = list(split(copies, max_pieces, max_bytes))
        assert [move for batch in batches for move in byte_moves(batch)] == byte_moves(copies)
        assert all(len(batch) <= max_pieces and 0 < batch[:, 2].sum() <= max_bytes for batch in batches)


@pytest.mark.parametrize("copies", [np.zeros((1, 3), np.int32), np.zeros((1, 2), np.int64), np.zeros(3, np.int64)])
def test_a_batch_of_another_type_is_refused(copies):
    with pytest.raises(TransportError, match="int64 of shape"):
        check(copies, 10, 10)
