"""What a worker's own sockets accept, and whom it will talk to."""

import contextlib
import random
import socket
import struct

import numpy as np
import pytest

from baton.core.handoff.protocol import Cancel, Confirmed, Offer
from baton.core.layout import Extent
from baton.disaggregation.grants import Grants
from support.netns import private_network
from support.oracle import random_prompt
from support.servers import bootstrap_fields, greedy

SECRET = "correct-horse-battery"


def test_junk_closes_its_own_connection_and_no_other(scene):
    prefill, decode = scene.workers("prefill", "decode")
    scene.same(decode, random_prompt(30), **prefill.address(1))
    junk = random.Random(0).randbytes(4096)
    frames = [junk, struct.pack(">I", 2**31) + junk, struct.pack(">I", 100) + junk[:100], struct.pack(">I", 900) + b"x"]
    listeners = prefill.listeners() | decode.listeners()
    assert {host for host, _ in listeners} == {"127.0.0.1"} and len(listeners) == 5
    for address in listeners:
        for frame in frames:
            with socket.create_connection(address, timeout=5) as connection, contextlib.suppress(ConnectionError):
                connection.sendall(frame)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(1 << 16):
                    pass
    assert "handoff" in scene.same(decode, random_prompt(31), **prefill.address(2))
    assert decode.log.count("Reading from prefill worker") == 1


def test_peers_must_know_the_secret_and_nobody_is_told_it(scene):
    prefill, trusted, stranger = scene.start(
        scene.worker("prefill", disaggregation_secret=SECRET),
        scene.worker("decode", env={"BATON_DISAGGREGATION_SECRET": SECRET}),
        scene.worker("decode"),
    )
    assert "handoff" not in scene.same(stranger, random_prompt(30), **prefill.address(1))
    assert "--disaggregation-secret" in stranger.log and prefill.computed_tokens() == 0
    assert "handoff" in scene.same(trusted, random_prompt(30), **prefill.address(2))
    for worker in (prefill, trusted):
        told = [worker.get(route).text for route in ("/server_info", "/model_info", "/metrics", "/v1/loads")]
        assert SECRET not in "".join([worker.log, *told])


def test_a_request_cannot_make_a_worker_dial_an_unlisted_host(scene):
    prefill, decode = scene.workers("prefill", "decode", disaggregation_allowed_peers="127.0.0.0/31,prefill-0")
    with socket.create_server(("127.0.0.2", 0)) as listener:
        response = decode.post(
            "/generate", greedy([1, 2], 1) | bootstrap_fields(listener.getsockname()[1], 1, "127.0.0.2")
        )
        assert (response.status_code, response.json()["error"]["param"]) == (400, "bootstrap_host")
        assert "handoff" in scene.same(decode, random_prompt(30), **prefill.address(2))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_listening_beyond_loopback_without_a_secret_warns(scene):
    with private_network() as is_private:
        if not is_private:
            pytest.skip("this would open ports on the host's own network")
        bare, guarded = scene.start(
            scene.worker("prefill", host="0.0.0.0"),
            scene.worker("prefill", host="0.0.0.0", disaggregation_secret=SECRET),
        )
    assert ["without --disaggregation-secret" in worker.log for worker in (bare, guarded)] == [True, False]


def test_a_block_is_readable_only_while_a_lease_offers_it():
    def readable(offset, size):
        return grants.allow(np.array([offset]), np.array([size]))

    grants = Grants(block_bytes=100)
    grants.observe(Offer(1, (Extent(0, 8, (2, 3)),), 0))
    grants.observe(Offer(2, (Extent(0, 8, (2, 7)),), 0))
    assert readable(200, 200) and readable(799, 1)
    assert not any(readable(*piece) for piece in [(199, 2), (399, 2), (200, 600), (-1, 1), (200, 2**63 - 1)])
    grants.observe(Confirmed(1))
    assert readable(200, 100) and not readable(300, 1)
    grants.observe(Cancel(2, 0, ""))
    assert not readable(200, 1)
