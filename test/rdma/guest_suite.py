"""The conformance suite on Mooncake's RDMA path. It runs inside the virtual machine, so its name is not a test's."""

from pathlib import Path

import numpy as np
import pytest

from baton.disaggregation.transports import channel
from rdma.vm import DEVICE
from unit.transports import conformance

MAX_PACKET_BYTES = 4096


def received_packets():
    return int(Path(f"/sys/class/infiniband/{DEVICE}/ports/1/hw_counters/rcvd_pkts").read_text())


class TestOverRdma(conformance.Conformance):
    backend = "mooncake"
    ib_devices = (DEVICE,)
    reads_while_frozen = True
    # Small pieces, since a full window of large ones would take minutes to drain here.
    long_read = np.repeat([[0, 0, 64 << 10]], 100_000, axis=0)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def network(cls):
        """The guest is private as it is, and the device belongs to its first network namespace."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(channel, "CONNECT_TIMEOUT_S", conformance.TIMEOUT_S)
            yield False

    def test_the_bytes_cross_the_rdma_device(self, connect, peer, memory):
        reader = connect(peer)
        before = received_packets()
        reader.read(conformance.FIRST_HALF).result(conformance.TIMEOUT_S)
        conformance.assert_holds_only(memory, peer, conformance.FIRST_HALF)
        assert received_packets() - before >= conformance.HALF_BYTES / MAX_PACKET_BYTES
