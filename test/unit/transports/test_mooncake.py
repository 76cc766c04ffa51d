import os
from pathlib import Path

import msgspec
import pytest

from baton.disaggregation.transports.base import TransportError
from baton.disaggregation.transports.mooncake import MooncakeDescription
from baton.utils.mooncake import explain_import_error
from support.stages import require
from unit.transports import conformance
from unit.transports.peers import HOST


def details(peer):
    return msgspec.msgpack.decode(peer.description, type=MooncakeDescription)


class TestOverTcp(conformance.Conformance):
    backend = "mooncake_tcp"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def library(cls):
        require("mooncake.engine")

    def test_a_peer_on_another_protocol_is_refused(self, transport, peer):
        description = msgspec.msgpack.encode(msgspec.structs.replace(details(peer), protocol="rdma"))
        with pytest.raises(TransportError, match="it uses rdma"):
            transport.connect(HOST, description)

    @pytest.mark.stage("integration")
    def test_a_read_ends_while_the_peer_stays_frozen_and_nothing_lands_later(self, connect, victim, memory):
        future, blanked = self.start_long_read(connect(victim), memory)
        victim.freeze()
        self.assert_failed(future)
        assert blanked.wait(conformance.TIMEOUT_S)
        victim.thaw()
        conformance.assert_stays_blank(memory)
        connect(victim).read(conformance.FIRST_HALF).result(conformance.TIMEOUT_S)
        conformance.assert_holds_only(memory, victim, conformance.FIRST_HALF)

    @pytest.mark.stage("integration")
    def test_a_new_peer_on_old_ports_is_not_taken_for_the_old_one(self, network, connect, memory):
        """Each peer draws its two ports from a range of three, so every kind of repeat comes up."""
        time_wait_limit = Path("/proc/sys/net/ipv4/tcp_max_tw_buckets")
        if not (network and os.access(time_wait_limit, os.W_OK)):
            pytest.skip("only a private network can be told to free ports at once")
        time_wait_limit.write_text("0")
        narrow = {"MC_MIN_RPC_PORT": "18000", "MC_MAX_RPC_PORT": "18002"}
        for seed in range(12):
            with self.start_peer(seed, narrow) as peer:
                assert 18000 <= details(peer).port <= 18002
                channel = connect(peer)
                channel.read(conformance.FIRST_HALF).result(conformance.TIMEOUT_S)
                conformance.assert_holds_only(memory, peer, conformance.FIRST_HALF)
                channel.close()

    def test_it_prints_nothing(self, capfd, monkeypatch):
        monkeypatch.delenv("MC_LOG_LEVEL", raising=False)
        with self.start_peer(seed=0):
            assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (ModuleNotFoundError("No module named 'mooncake'"), "baton-llm[mooncake-cpu]"),
        (ImportError("libibverbs.so.1: cannot open shared object file"), "libibverbs1"),
        (ImportError("libcudart.so.12: cannot open\nshared object file"), "baton-llm[mooncake-cuda12]"),
    ],
)
def test_a_missing_library_is_explained_in_one_line(error, advice):
    (line,) = explain_import_error(error).splitlines()
    assert advice in line
