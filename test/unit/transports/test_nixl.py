import subprocess
from concurrent.futures import wait
from pathlib import Path

import msgspec
import pytest

from baton.disaggregation.transports import nixl
from baton.disaggregation.transports.base import TransportError
from baton.disaggregation.transports.nixl import NixlDescription
from support.netns import private_network
from support.stages import missing
from unit.transports import conformance
from unit.transports.peers import HOST


@pytest.fixture(scope="module")
def ucx_network():
    """UCX notes its network namespace once for each process, and reaches no peer in another."""
    with private_network() as private:
        yield private


class NixlConformance(conformance.Conformance):
    backend = "nixl"
    ucx_paths: str

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def network(cls, ucx_network):
        return ucx_network

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def library(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("UCX_TLS", cls.ucx_paths)
            try:
                nixl.load_bindings()
            except TransportError as error:
                missing(str(error))
            yield


class TestBetweenProcesses(NixlConformance):
    """What UCX picks on one host: the reader copies out of the peer's address space."""

    ucx_paths = "cma,tcp"
    reads_while_frozen = True


class TestOverTcp(NixlConformance):
    ucx_paths = "tcp"

    def test_a_closed_read_from_a_frozen_peer_stays_open_until_the_peer_dies(self, connect, victim, memory):
        channel = connect(victim)
        victim.freeze()
        future = channel.read(conformance.FIRST_HALF)
        assert not wait([future], timeout=0.3).done
        channel.close()
        assert not wait([future], timeout=0.3).done
        victim.kill()
        self.assert_failed(future)

    def test_metadata_that_nixl_cannot_load_is_refused(self, transport, peer):
        details = msgspec.msgpack.decode(peer.description, type=NixlDescription)
        with pytest.raises(TransportError, match="NIXL_ERR"):
            transport.connect(HOST, msgspec.msgpack.encode(msgspec.structs.replace(details, metadata=b"nonsense")))

    def test_a_worker_bound_to_loopback_listens_nowhere_else(self, network):
        if not network:
            pytest.skip("only a private network can be given another interface")
        for command in [
            "link add near type veth peer name far",
            "address add 192.0.2.1/24 dev near",
            "link set near up",
            "link set far up",
        ]:
            subprocess.run(["ip", *command.split()], check=True)
        with self.start_peer(seed=0) as peer:
            sockets = subprocess.run(["ss", "-Hltnp"], check=True, capture_output=True, text=True).stdout.splitlines()
            assert {line.split()[3].rpartition(":")[0] for line in sockets if f"pid={peer.pid}," in line} == {HOST}

    def test_a_process_that_uses_it_needs_no_torch_and_exits_cleanly(self):
        with self.start_peer(seed=0) as peer:
            assert "libtorch" not in Path(f"/proc/{peer.pid}/maps").read_text()
            assert peer.stop() == 0


def test_a_missing_library_is_explained(monkeypatch):
    monkeypatch.setattr(nixl, "_builds", lambda: ["nixl_absent"])
    with pytest.raises(TransportError, match=r"baton-llm\[nixl\]"):
        nixl.load_bindings()
