import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baton.disaggregation.transports.host_access import Checksummer
from unit.transports.conformance import scattered
from unit.transports.peers import SIZE_BYTES, StagedMemory, content, make_memory

VALUES = content(0)


def assert_checksums_on_many_threads(kind):
    checksummer = Checksummer(make_memory(kind, VALUES))
    batches = [scattered(count, 400_000)[:, [0, 2]] for count in range(30, 38)]
    batches += [np.array([[3, 900_000]]), np.array([[3, 1], [9, 0], [4, 899_999]]), np.empty((0, 2), np.int64)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda batch: checksummer.checksum(*batch.T), batches))
    assert found == [zlib.crc32(b"".join(VALUES[start : start + size] for start, size in batch)) for batch in batches]


@pytest.mark.parametrize("kind", ["host", "staged"])
def test_it_is_the_crc_of_the_bytes_in_order(kind):
    assert_checksums_on_many_threads(kind)


def test_one_staging_is_made_on_first_use(monkeypatch):
    memory = StagedMemory(VALUES)
    stagings = [memory.staging()]
    monkeypatch.setattr(memory, "staging", stagings.pop)
    checksummer = Checksummer(memory)
    assert stagings
    for _ in range(2):
        assert checksummer.checksum(np.array([0]), np.array([9])) == zlib.crc32(VALUES[:9])


def test_a_piece_outside_the_memory_is_an_error():
    with pytest.raises(ValueError, match="outside"):
        Checksummer(make_memory("host", VALUES)).checksum(np.array([SIZE_BYTES - 1]), np.array([2]))
