"""The conformance suite on CUDA memory, between two processes."""

import msgspec
import pytest
import torch

from baton.disaggregation.transports.base import TransportError, TransportOptions
from baton.disaggregation.transports.cuda_ipc import CudaIpcDescription
from baton.disaggregation.transports.select import open_transports
from support.stages import missing
from unit.transports import conformance, test_checksum, test_nixl
from unit.transports.peers import HOST, Peer

pytestmark = pytest.mark.stage("1-gpu")


@pytest.fixture(scope="module", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        missing("there is no CUDA device")


class TestTcp(conformance.Conformance):
    """The TCP transport between GPUs."""

    backend = "tcp"
    kind = peer_kind = "cuda:0"


ucx_network = test_nixl.ucx_network


class TestNixl(test_nixl.NixlConformance):
    """The NIXL transport between GPUs."""

    kind = peer_kind = "cuda:0"
    ucx_paths = "cuda_copy,cuda_ipc,tcp"
    reads_while_frozen = True


def test_checksums_of_cuda_memory():
    test_checksum.assert_checksums_on_many_threads("cuda:0")


class TestCudaIpc(conformance.Conformance):
    """The CUDA IPC transport."""

    backend = "cuda_ipc"
    kind = peer_kind = "cuda:0"
    reads_while_frozen = needs_no_peer = True

    def test_another_host_is_refused(self, transport, peer):
        details = msgspec.msgpack.decode(peer.description, type=CudaIpcDescription)
        with pytest.raises(TransportError, match="another host"):
            transport.connect(HOST, msgspec.msgpack.encode(msgspec.structs.replace(details, boot_id="another")))

    def test_auto_prefers_it_and_falls_back_on_tcp(self, memory):
        transports = open_transports("auto", memory, TransportOptions(serve=True))
        for transport in transports:
            transport.close()
        assert (transports[0].name, transports[-1].name) == ("cuda_ipc", "tcp")

    @pytest.mark.stage("2-gpu")
    def test_a_peer_that_numbers_its_gpus_differently(self, connect, memory):
        if torch.cuda.device_count() < 2 or not torch.cuda.can_device_access_peer(0, 1):
            missing("there are not two GPUs with peer access")
        only_second = {"CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(1).uuid}"}
        with Peer(self.backend, "cuda:0", 4, only_second) as peer:
            connect(peer).read(conformance.SECOND_HALF).result(conformance.TIMEOUT_S)
            conformance.assert_holds_only(memory, peer, conformance.SECOND_HALF)
