"""However a request ends, its blocks come back, with no further traffic."""

import random
import signal
import time

import pytest

from support.oracle import random_prompt
from support.servers import greedy, wait_until
from support.stages import QUICK_INTEGRATION, in_integration

pytestmark = QUICK_INTEGRATION

POOL = 4096


def queued(worker, name):
    return worker.load()["disaggregation"][f"{name}_queue_reqs"]


def assert_all_clean(scene, router, *workers):
    for worker in workers:
        worker.assert_clean()
    assert "handoff" in scene.same(router, random_prompt(POOL - 1), 1)


@pytest.mark.stage("integration")
def test_a_client_leaves_at_each_stage(scene, route):
    prefill, decode = scene.start(
        scene.worker("prefill", max_total_tokens=POOL, chunked_prefill_size=8),
        scene.worker("decode", max_total_tokens=POOL, num_reserved_decode_tokens=0, max_running_requests=2),
    )
    relay = scene.relay(prefill)
    router, seeds = route([relay], [decode]), iter(range(100))

    def arrive(length, new_tokens, until):
        client = scene.client(router, greedy(random_prompt(length, next(seeds)), new_tokens))
        wait_until(until, 30)
        return client

    def leave(*clients):
        for client in clients:
            client.close()
        wait_until(lambda: decode.load()["num_running_reqs"] == decode.load()["num_waiting_reqs"] == 0, 3)
        relay.release()
        prefill.assert_clean()
        decode.assert_clean()

    mid_chunk = arrive(3000, 1, until=lambda: prefill.computed_tokens() > 0 and queued(decode, "decode_transfer"))
    without_blocks = arrive(3000, 1, until=lambda: queued(decode, "decode_prealloc"))
    leave(without_blocks, mid_chunk)
    assert prefill.computed_tokens() < 3000

    relay.hold()
    leave(arrive(40, 1, until=lambda: relay.is_holding_bytes))

    first = arrive(1900, 2000, until=lambda: decode.load()["num_running_reqs"] == 1)
    second = arrive(20, 4000, until=lambda: decode.load()["num_running_reqs"] == 2)
    moved = decode.metric("baton:handoff_tokens_total")
    transferred = arrive(20, 4000, until=lambda: decode.metric("baton:handoff_tokens_total") > moved)
    transferred.close()
    wait_until(lambda: decode.metric("sglang:num_retracted_requests_total") > 0, 30)
    leave(second, first)
    assert decode.metric("sglang:num_aborted_requests_total") == 6
    assert_all_clean(scene, router, prefill, decode)


@pytest.mark.stage("integration")
def test_hundreds_of_clients_leave_at_random_times(scene, route):
    prefill, decode = scene.workers("prefill", "decode", max_total_tokens=POOL, num_reserved_decode_tokens=0)
    router, chance = route([prefill], [decode]), random.Random(0)
    survivors = []
    for round in range(5):
        bodies = [greedy(random_prompt(chance.randint(2, 200), round), 1000) for _ in range(100)]
        clients = [scene.client(router, body | {"stream": chance.random() < 0.5}) for body in bodies]
        survivors += [scene.same_later(router, random_prompt(length, -round), 20) for length in (7, 90)]
        chance.shuffle(clients)
        for client in clients:
            time.sleep(chance.uniform(0, 0.01))
            client.close()
    assert all("handoff" in survivor.result() for survivor in survivors)
    assert_all_clean(scene, router, prefill, decode)
    assert decode.fallbacks() == 0


@pytest.mark.parametrize("number", [signal.SIGSTOP, *in_integration(signal.SIGKILL)])
def test_an_abandoned_read_is_quarantined_until_its_peer_is_fenced(scene, route, number):
    prefill, decode = scene.workers("prefill", "decode")
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    relay.hold()
    client = scene.client(router, greedy(random_prompt(41), 4))
    wait_until(lambda: relay.is_holding_bytes)
    client.close()
    wait_until(lambda: decode.metric("baton:quarantined_tokens") == 40)
    assert decode.metric("sglang:num_decode_deferred_kv_release_reqs") == 1
    released = decode.metric("sglang:decode_deferred_kv_release_total")
    assert decode.load()["num_used_tokens"] == 40
    prefill.signal_all(number)
    decode.assert_clean()
    assert decode.metric("baton:quarantined_tokens") == 0
    assert decode.metric("sglang:decode_deferred_kv_release_total") == released + 1
    assert decode.metric("sglang:decode_deferred_kv_release_seconds_sum") > 0


@pytest.mark.stage("integration")
def test_prefill_lets_go_when_decode_never_takes_a_prompt(scene, route):
    prefill, decode = scene.start(scene.worker("prefill"), scene.worker("decode", context_length=64))
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    assert router.post("/generate", greedy(random_prompt(100), 4)).status_code == 400
    prefill.assert_clean()

    relay.hold()
    for seed, victim in enumerate((router, decode)):
        scene.client(router, greedy(random_prompt(40, seed), 4))
        wait_until(lambda: queued(prefill, "prefill_inflight") == 1)
        victim.kill()
        prefill.assert_clean()
        if victim is router:
            router.start().ready()


def test_prefill_stops_computing_for_a_client_that_has_left(scene, route):
    prefill, decode = scene.workers("prefill", "decode", max_total_tokens=16384, chunked_prefill_size=8)
    router = route([prefill], [decode])
    client = scene.client(router, greedy(random_prompt(16000), 4))
    wait_until(lambda: prefill.computed_tokens() > 0)
    client.close()
    assert "handoff" in scene.same(router, random_prompt(10))
    assert prefill.computed_tokens() < 2000
    prefill.assert_clean()
