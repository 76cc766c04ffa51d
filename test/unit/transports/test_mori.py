"""MORI needs ROCm, so these run on a double of `mori.io`."""

import os
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest

from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.mori import MoriDescription, MoriTransport
from unit.transports import conformance
from unit.transports.peers import HOST, HostMemory, describe

MEMORY = HostMemory(np.zeros(64, np.uint8))


@pytest.fixture(scope="module", autouse=True)
def double():
    """Peers inherit the path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "doubles")
        yield
    for name in ("mori", "mori.io"):
        sys.modules.pop(name, None)


class TestOnTheDouble(conformance.Conformance):
    backend = "mori"
    reads_while_frozen = True

    def test_a_description_that_mori_cannot_unpack_is_refused(self, transport):
        with pytest.raises(TransportError, match="malformed"):
            transport.connect(HOST, msgspec.msgpack.encode(MoriDescription(b"", b"")))


def test_gpu_memory_devices_and_the_advertised_address_reach_mori(monkeypatch):
    monkeypatch.setattr(MEMORY, "cuda_device", 3)
    monkeypatch.setenv("MORI_RDMA_DEVICES", "")
    options = TransportOptions(serve=True, bind_host="0.0.0.0", advertised_host="localhost", ib_devices=("a0", "a1"))
    with closing(MoriTransport(MEMORY, options)) as transport:
        description = msgspec.msgpack.decode(describe(transport), type=MoriDescription)
    library = sys.modules["mori.io"]
    region = library.MemoryDesc.unpack(description.region)
    assert (region.device_id, region.loc) == (3, library.MemoryLocationType.GPU)
    assert library.EngineDesc.unpack(description.engine).host == HOST
    assert os.environ["MORI_RDMA_DEVICES"] == "a0,a1"


def test_what_mori_cannot_do_safely_is_refused(monkeypatch):
    with pytest.raises(TransportError, match="needs an IPv4 address"):
        MoriTransport(MEMORY, TransportOptions(serve=True, bind_host="::1"))
    monkeypatch.setenv("MORI_IO_QP_PER_TRANSFER", "4")
    with pytest.raises(TransportError, match="one queue pair"):
        MoriTransport(MEMORY, TransportOptions(serve=True))


def test_a_missing_library_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "mori.io", None)
    with pytest.raises(TransportError, match="needs ROCm"):
        MoriTransport(MEMORY, TransportOptions(serve=True))
