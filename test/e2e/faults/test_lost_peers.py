"""A peer that dies, freezes or restarts costs a little latency and nothing else."""

import signal
import socket
import time
from types import SimpleNamespace

import pytest

from support.oracle import random_prompt
from support.servers import bootstrap_fields, events, free_port, greedy, stopped, wait_until
from support.stages import QUICK_INTEGRATION

pytestmark = QUICK_INTEGRATION


def receiving(decode):
    return decode.load()["disaggregation"]["decode_transfer_queue_reqs"]


def test_prefill_dies_during_transfers_while_streams_run(scene, route):
    doomed, survivor, decode = scene.workers("prefill", "prefill", "decode", max_total_tokens=16384)
    relay = scene.relay(doomed)
    router = route([relay, survivor], [decode])
    streams = [scene.same_later(router, random_prompt(20, seed), 1200) for seed in range(8)]
    wait_until(lambda: decode.load()["num_running_reqs"] == 8)
    relay.hold()
    held = [scene.same_later(decode, random_prompt(40, seed), **relay.address(seed)) for seed in range(3)]
    held += [scene.same_later(router, random_prompt(41, seed)) for seed in range(4)]
    wait_until(lambda: relay.is_holding_bytes and receiving(decode) >= 4)
    assert not any(stream.done() for stream in streams)
    doomed.kill()
    assert sum("handoff" not in request.result(5) for request in held) == decode.fallbacks() >= 4
    assert decode.health() == 200
    assert all("handoff" in stream.result() for stream in streams)
    decode.assert_clean()
    survivor.assert_clean()


@pytest.mark.stage("integration")
def test_whatever_restarts_works_on_its_first_request(scene, route):
    prefill, decode = scene.workers("prefill", "decode")
    router = route([prefill], [decode])
    assert "handoff" in scene.same(router, random_prompt(30))
    for seed, server in enumerate((prefill, decode, router), 1):
        server.kill()
        server.start().ready()
        router.wait_for_workers()
        assert "handoff" in scene.same(router, random_prompt(30, seed))
    assert decode.fallbacks() == 0


@pytest.mark.stage("integration")
def test_one_cut_transfer_leaves_no_blacklist(scene, route):
    prefill, decode = scene.workers("prefill", "decode")
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    relay.hold()
    cut = scene.same_later(router, random_prompt(30))
    wait_until(lambda: relay.is_holding_bytes)
    relay.cut()
    assert "handoff" not in cut.result(5)
    assert all("handoff" in scene.same(router, random_prompt(31, seed)) for seed in range(20))
    assert decode.fallbacks() == 1


@pytest.mark.stage("integration")
def test_a_prompt_that_only_prefill_refuses(scene, route):
    prefill, decode = scene.start(scene.worker("prefill", context_length=64), scene.worker("decode"))
    router, prompt = route([prefill], [decode]), random_prompt(100)
    if route.is_gateway:
        scene.same(router, prompt)
    else:
        response = router.post("/generate", greedy(prompt, 4), timeout=5)
        assert response.status_code == 400 and "context length is 64" in response.text
        scene.same(decode, random_prompt(101), **prefill.address(1))
    assert (
        decode.fallbacks(cause="unreachable" if route.is_gateway else "refused") >= 1
        and "takes 64 at most" in decode.log
    )
    decode.assert_clean()


def test_sigterm_lets_prefill_finish_its_hand_off(scene, route):
    prefill, decode = scene.workers("prefill", "decode")
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    relay.hold()
    request = scene.same_later(router, random_prompt(30))
    wait_until(lambda: relay.is_holding_bytes)
    # Decode may ask before the router's copy has come, and sglang-router fails a request whose copy gets 503.
    wait_until(lambda: route.is_gateway or 'endpoint="/generate"' in prefill.get("/metrics").text)
    prefill.signal_all(signal.SIGTERM)
    wait_until(lambda: prefill.health() == 503, 1)
    time.sleep(2)
    relay.release()
    assert "handoff" in request.result(5)
    assert prefill.process.wait(5) == 0 and not prefill.family()


def test_a_frozen_prefill_is_given_up_and_then_welcomed_back(scene):
    prefill, decode = scene.workers("prefill", "decode", disaggregation_peer_timeout=1)
    scene.same(decode, random_prompt(30), **prefill.address(1))
    with prefill.frozen():
        assert "handoff" not in scene.same_later(decode, random_prompt(31), **prefill.address(2)).result(5)
    assert decode.fallbacks(cause="peer_lost") == 1 and "gone silent" in decode.log
    assert "handoff" in scene.same(decode, random_prompt(32), **prefill.address(3))
    prefill.assert_clean()


@pytest.mark.stage("integration")
def test_a_live_engine_does_not_vouch_for_its_frozen_rank(scene):
    prefill, decode = scene.start(
        scene.worker("prefill", tp=2, disaggregation_peer_timeout=1),
        scene.worker("decode", disaggregation_peer_timeout=1),
    )
    assert "handoff" in scene.same(decode, random_prompt(30), **prefill.address(1))
    with stopped(prefill.ranks()[1]):
        for room in (2, 3):  # over the link that was up, and over a new one
            assert "handoff" not in scene.same_later(decode, random_prompt(31, room), **prefill.address(room)).result(5)
    assert decode.fallbacks() == 2 and "a rank of this worker has gone silent" in prefill.log
    prefill.assert_clean()
    assert "handoff" in scene.same(decode, random_prompt(32), **prefill.address(4))


@pytest.mark.stage("integration")
def test_a_path_that_carries_heartbeats_but_no_data_is_given_up(scene):
    prefill, decode = scene.workers("prefill", "decode", disaggregation_peer_timeout=1)
    relay = scene.relay(prefill)
    relay.hold()
    assert "handoff" not in scene.same_later(decode, random_prompt(30), **relay.address(1)).result(15)
    assert "data has stopped coming" in decode.log
    decode.assert_clean()


@pytest.mark.stage("integration")
def test_a_busy_prefill_is_not_taken_for_dead(scene):
    flags = {"disaggregation_peer_timeout": 1, "max_total_tokens": 65536, "chunked_prefill_size": -1}
    prefill, decode = scene.workers("prefill", "decode", **flags)
    prompts = [random_prompt(16000, seed) for seed in range(2)]
    results = decode.generate(greedy(prompts, 1) | prefill.address(1))
    assert max(result["meta_info"]["handoff"]["bootstrap_s"] for result in results) > 1, "prefill was not busy enough"
    assert decode.fallbacks() == 0


@pytest.mark.stage("integration")
def test_dead_and_silent_addresses_delay_no_live_one(scene):
    """The silent address is given a minute, so the live requests can only pass by not waiting for it."""
    prefill, decode = scene.workers("prefill", "decode", disaggregation_peer_timeout=60, max_total_tokens=512)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        lost_ports = [silent.getsockname()[1], free_port()]
        ports = [port for index in range(50) for port in (lost_ports[index % 2], prefill.bootstrap_port)]
        prompts = [random_prompt(30, seed) for seed in range(100)]
        body = greedy(prompts, 2) | bootstrap_fields(ports, list(range(100)), ["127.0.0.1"] * 100)
        batch = scene.background(decode.generate, body)
        wait_until(lambda: decode.metric("baton:handoff_tokens_total") == 50 * 29, 20)
        wait_until(lambda: decode.fallbacks(cause="unreachable") == 25, 20)
        assert not batch.done()
        silent.setblocking(False)
        lookups = []
        while True:
            try:
                lookups.append(silent.accept()[0])
            except BlockingIOError:
                break
        assert len(lookups) == 1
    lookups[0].close()
    for port, prompt, result in zip(ports, prompts, batch.result(20), strict=True):
        scene.oracle.check_result(prompt, result, 2)
        assert ("handoff" in result["meta_info"]) == (port == prefill.bootstrap_port)
    assert [decode.log.count(f"No link to prefill worker 127.0.0.1:{port}") for port in lost_ports] == [1, 1]
    assert decode.log.count("Reading from prefill worker") == 1


@pytest.mark.stage("integration")
def test_fallback_can_be_refused_and_is_bounded(scene):
    strict, bounded = scene.start(
        scene.worker("decode", disaggregation_fallback="error"),
        scene.worker("decode", disaggregation_max_fallback_tokens=100),
    )
    nobody = bootstrap_fields(free_port(), 1)
    response = strict.post("/generate", greedy(random_prompt(30), 2, n=2) | nobody)
    assert response.status_code == 503 and "cannot be reached" in response.text
    assert (strict.metric("sglang:num_bootstrap_failed_reqs_total"), strict.computed_tokens()) == (1, 0)
    response = bounded.post("/generate", greedy([random_prompt(60, seed) for seed in range(5)], 2) | nobody)
    assert response.status_code == 503 and "too many prompts" in response.text
    assert (bounded.fallbacks(), bounded.metric("baton:handoff_failures_total")) == (2, 5)
    scene.same(bounded, random_prompt(300), **nobody)
    for worker in (strict, bounded):
        worker.assert_clean()


@pytest.mark.stage("integration")
def test_a_retracted_request_needs_no_prefill_worker(scene, route):
    prefill, decode = scene.workers("prefill", "decode", max_total_tokens=1024, num_reserved_decode_tokens=0)
    router, prompts = route([prefill], [decode]), [random_prompt(20, seed) for seed in range(3)]
    batch = scene.background(router.generate, greedy(prompts, 900))
    wait_until(lambda: decode.metric("baton:handoff_tokens_total") == 3 * 19)
    prefill.kill()
    for prompt, result in zip(prompts, batch.result(), strict=True):
        scene.oracle.check_result(prompt, result, 900, tolerance=1e-3)
    assert decode.metric("sglang:num_retracted_requests_total") > 0 == decode.fallbacks()


@pytest.mark.stage("integration")
def test_a_silent_bootstrap_address_behind_a_router_delays_no_live_one(scene, route):
    misconfigured, live, decode = scene.workers("prefill", "prefill", "decode", disaggregation_peer_timeout=60)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        router = route([SimpleNamespace(url=misconfigured.url, bootstrap_port=silent.getsockname()[1]), live], [decode])
        requests = [scene.same_later(router, random_prompt(30, seed)) for seed in range(100)]

        def stranded():
            done = sum(request.done() for request in requests)
            waiting = decode.load()["disaggregation"]["decode_prealloc_queue_reqs"]
            return done + waiting == 100 and not decode.load()["num_used_tokens"] and waiting

        waiting = wait_until(stranded, 30)
        assert 25 <= waiting <= 75 and decode.fallbacks() == 0
    assert sum("handoff" not in request.result(20) for request in requests) == waiting
    assert decode.log.count("No link to prefill worker") == decode.log.count("Reading from prefill worker") == 1


@pytest.mark.stage("integration")
def test_a_fallback_runs_in_small_chunks_beside_a_stream(scene):
    """At two tokens a step it outlasts the stream; in ordinary chunks it would take three steps."""
    decode = scene.workers("decode", max_total_tokens=8192, disaggregation_fallback_chunk_size=2)
    body = greedy([random_prompt(5), random_prompt(3000)], 1000) | {"return_logprob": False}
    with decode.stream(body | bootstrap_fields(free_port(), [None, 1], [None, "127.0.0.1"])) as response:
        order = [event["index"] for event in events(response)]
    assert order == [0] * 1000 + [1] * 1000 and decode.fallbacks() == 1
