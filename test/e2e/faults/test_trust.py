"""What a worker's own sockets accept, and whom it will talk to."""

import contextlib
import random
import socket
import struct

import msgspec
import numpy as np
import pytest
import requests

from baton.core.handoff.protocol import Confirmed, Envelope, Pulled, Want
from baton.core.messages import Weights
from baton.core.tokens import packed
from baton.disaggregation.bootstrap import Listing
from baton.disaggregation.connection import Challenge, ChecksumQuery, Hello
from baton.disaggregation.kv_transfer import Grants
from baton.utils.auth import prove
from baton.utils.rpc import encode
from support.digests import digest_of
from support.netns import private_network
from support.oracle import random_prompt
from support.servers import Gateway, bootstrap_fields, greedy, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION

SECRET = "correct-horse-battery"


def test_junk_closes_its_own_connection_and_no_other(scene):
    prefill, decode = scene.workers("prefill", "decode")
    scene.same(decode, random_prompt(30), **prefill.address(1))
    junk = random.Random(0).randbytes(4096)
    frames = [junk, struct.pack(">I", 2**31) + junk, struct.pack(">I", 100) + junk[:100], struct.pack(">I", 900) + b"x"]
    listeners = prefill.listeners() | decode.listeners()
    assert {host for host, _ in listeners} == {"127.0.0.1"} and len(listeners) == 7  # 3 each, and the bootstrap server
    for address in listeners:
        for frame in frames:
            with socket.create_connection(address, timeout=5) as connection, contextlib.suppress(ConnectionError):
                connection.sendall(frame)
                with contextlib.suppress(OSError):  # the server may have hung up already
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


@pytest.mark.stage("integration")
def test_a_key_guards_the_hand_off_too(scene):
    prefill, member, stranger = scene.start(
        scene.worker("prefill", api_key="user"),
        scene.worker("decode", env={"BATON_API_KEY": "user", "BATON_ADMIN_API_KEY": "admin"}),
        scene.worker("decode"),
    )
    prefill.key = member.key = "user"
    assert "handoff" not in scene.same(stranger, random_prompt(30), **prefill.address(1))
    assert "no key in common" in stranger.log and prefill.computed_tokens() == 0
    assert "handoff" in scene.same(member, random_prompt(30), **prefill.address(2))
    assert "serves only the requests that name that worker" in member.log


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


@pytest.mark.stage("integration")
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

    grants = Grants(block_bytes=100, memory_bytes=1000)
    grants.add(1, [2, 3])
    grants.add(2, [2, 7])
    assert readable(200, 200) and readable(799, 1)
    assert not any(readable(*piece) for piece in [(199, 2), (399, 2), (200, 600), (-1, 1), (200, 2**63 - 1)])
    grants.remove(1)
    assert readable(200, 100) and not readable(300, 1)
    grants.remove(2)
    assert not readable(200, 1)


def test_a_greeted_peer_that_breaks_the_rules_loses_only_its_own_link(scene):
    def send(frame):
        body = encode(frame)
        connection.sendall(struct.pack(">I", len(body)) + body)

    def receive():
        head = incoming.read(4)
        return head and incoming.read(*struct.unpack(">I", head))

    prefill, decode = scene.workers("prefill", "decode", disaggregation_peer_timeout=600)
    text = requests.get(f"http://127.0.0.1:{prefill.bootstrap_port}/baton/worker", timeout=5).content
    listing = msgspec.json.decode(text, type=Listing)
    weights = Weights(digest=digest_of(scene.model))
    incarnation, want = listing.identity.incarnation, Want(1, 1, packed([1, 2, 3]), "", (0,), weights=weights)
    wrong = [Pulled(1, -1), Pulled(2, 0), Confirmed(1), want]
    wrong += [Want(2, 1, packed(), "", (0,), weights=weights), Want(2, 1, packed([1, 2]), "", (0, 0), weights=weights)]
    frames = [Envelope(incarnation, 1, message) for message in wrong]
    for frame in [*frames, Envelope(incarnation, 5, None), Envelope(0, 1, None), ChecksumQuery(0, b"x")]:
        with (
            socket.create_connection(("127.0.0.1", listing.port), timeout=5) as connection,
            connection.makefile("rb") as incoming,
        ):
            challenge = msgspec.msgpack.decode(receive(), type=Challenge)
            send(Hello(listing.identity, b"", prove("", "decode", challenge.nonce, b"")))
            send(Envelope(incarnation, 0, want))
            assert b"Welcome" in receive() and b"Offer" in receive()
            send(frame)
            with contextlib.suppress(ConnectionResetError):
                assert not receive()
        prefill.assert_clean()
    assert "handoff" in scene.same(decode, random_prompt(30), **prefill.address(2))


@pytest.mark.stage("integration")
def test_a_host_has_one_spelling_and_a_malformed_one_is_refused(scene):
    prefill, decode = scene.workers("prefill", "decode")
    for host in ("localhost..", "[127.0.0.1", "a b", "", "::1::", "x" * 64, "localhost\n"):
        response = decode.post("/generate", greedy([1, 2], 1) | bootstrap_fields(prefill.bootstrap_port, 1, host))
        assert response.status_code == 400 and "bootstrap_host" in response.text
    for seed, host in enumerate(("localhost", "LocalHost", "[localhost]")):
        assert "handoff" in scene.same(
            decode, random_prompt(30, seed), **bootstrap_fields(prefill.bootstrap_port, seed, host)
        )
    assert decode.log.count("Reading from prefill worker") == 1


@pytest.mark.stage("integration")
def test_the_gateways_workers_cannot_be_changed_or_joined_without_the_secret(scene):
    member, stranger = scene.start(scene.worker("decode", disaggregation_secret=SECRET), scene.worker("decode"))
    gateway = scene.start(Gateway([], [member], disaggregation_secret=SECRET))
    (listed,) = gateway.get("/workers").json()["workers"]
    assert gateway.post("/workers", {"url": stranger.url}, headers={"authorization": "Bearer guess"}).status_code == 401
    assert requests.delete(f"{gateway.url}/workers/{listed['id']}", timeout=5).status_code == 401
    assert gateway.get("/workers").json()["total"] == 1
    added = gateway.post("/workers", {"url": stranger.url}, headers={"authorization": f"Bearer {SECRET}"}).json()
    wait_until(lambda: "does not know" in gateway.get(f"/workers/{added['worker_id']}").json()["problem"])
    for seed in range(3):
        scene.same(gateway, random_prompt(30, seed))
    assert stranger.computed_tokens() == 0 and SECRET not in gateway.log
