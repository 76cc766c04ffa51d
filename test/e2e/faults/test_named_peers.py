"""Whom the pages serve that come from a prefill worker which a client has named."""

import pytest

from support.oracle import random_prompt
from support.servers import Gateway

pytestmark = pytest.mark.stage("integration")


def cached_after_a_hand_off(scene, decode, prefill, seed):
    """How much of that prompt the next request finds, if it names no peer."""
    prompt = random_prompt(41, seed)
    assert scene.same(decode, prompt, **prefill.address(seed))["handoff"]["tokens"] == 40
    return scene.same(decode, prompt)["cached_tokens"]


def test_with_only_the_clients_key_they_serve_requests_that_name_that_peer(scene):
    own, other, decode = scene.workers("prefill", "prefill", "decode", api_key="user")
    gateway = scene.start(Gateway([other], [decode], api_key="user"))
    own.key = other.key = decode.key = gateway.key = "user"
    assert cached_after_a_hand_off(scene, decode, own, 1) == 0

    prompt = random_prompt(41, "shared")
    for server, fields in ((decode, own.address(2)), (gateway, own.address(3))):  # the gateway names the other
        first, second = (scene.same(server, prompt + random_prompt(8, turn), **fields) for turn in range(2))
        assert (first["cached_tokens"], first["handoff"]["tokens"]) == (0, 48)
        assert (second["cached_tokens"], second["handoff"]["tokens"]) == (40, 8)
    assert scene.same(decode, prompt)["cached_tokens"] == decode.fallbacks() == 0


@pytest.mark.parametrize(
    "proof",
    [{"disaggregation_secret": "peers"}, {"admin_api_key": "admin"}, {"disaggregation_allowed_peers": "127.0.0.1"}],
    ids=["secret", "admin key", "allow-list"],
)
def test_those_of_a_trusted_peer_serve_all(scene, proof):
    prefill, decode = scene.workers("prefill", "decode", api_key="user", **proof)
    decode.key = "user"
    assert cached_after_a_hand_off(scene, decode, prefill, 1) == 40


def test_a_peer_without_the_admin_key_is_not_trusted_by_a_worker_that_has_one(scene):
    prefill, decode = scene.start(
        scene.worker("prefill", api_key="user"), scene.worker("decode", api_key="user", admin_api_key="admin")
    )
    decode.key = "user"
    assert cached_after_a_hand_off(scene, decode, prefill, 1) == 0
