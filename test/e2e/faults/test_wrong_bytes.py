"""Late, stale or damaged bytes never reach a reply, and neither do those of another model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import Worker, bootstrap_fields, greedy, in_parallel, wait_until
from support.stages import QUICK_INTEGRATION, in_integration
from support.variants import read_tensors, rewrite

pytestmark = QUICK_INTEGRATION


def test_late_bytes_of_an_aborted_request_land_in_nobodys_blocks(scene, route):
    slow, other, decode = scene.workers("prefill", "prefill", "decode", max_total_tokens=64)
    relay = scene.relay(slow)
    slow_router, other_router = route([relay], [decode]), route([other], [decode])
    relay.hold()
    client = scene.client(slow_router, greedy(random_prompt(50), 4))
    wait_until(lambda: relay.is_holding_bytes)
    client.close()
    wait_until(lambda: decode.metric("baton:quarantined_tokens") > 0)
    survivor = scene.same_later(other_router, random_prompt(51), 12)
    wait_until(lambda: decode.load()["disaggregation"]["decode_prealloc_queue_reqs"] == 1)
    relay.release()
    assert "handoff" in survivor.result(5)


@pytest.mark.parametrize("asker", ["prefill", *in_integration("decode")])
def test_a_flipped_byte_is_caught_by_the_checksum(scene, route, asker):
    prefill, decode = scene.start(
        *(scene.worker(mode, disaggregation_enable_kv_checksum=mode == asker or None) for mode in ("prefill", "decode"))
    )
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    relay.flip_a_byte()
    assert "handoff" not in scene.same(router, random_prompt(30))
    assert decode.fallbacks(cause="read_failed") == 1 and "checksum" in decode.log
    assert "handoff" in scene.same(router, random_prompt(31))


@pytest.mark.stage("integration")
def test_a_lease_that_prefill_dropped_is_never_used(scene, route):
    prefill, decode = scene.start(
        scene.worker("prefill", max_total_tokens=64, disaggregation_peer_timeout=1),
        scene.worker("decode", disaggregation_peer_timeout=1),
    )
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    relay.hold()
    request = scene.same_later(router, random_prompt(50))
    wait_until(lambda: relay.is_holding_bytes)
    with decode.frozen():
        prefill.assert_clean()
        scene.same(prefill, random_prompt(60))  # overwrites every block that was on offer
        relay.release()
    assert "handoff" not in request.result(5)
    assert prefill.metric("baton:handoff_failures_total", cause="peer_lost") == 1


@pytest.mark.stage("integration")
def test_offered_blocks_outlast_churn_and_a_flush(scene, route):
    prefill, decode = scene.workers("prefill", "decode", max_total_tokens=128)
    relay = scene.relay(prefill)
    router = route([relay], [decode])
    scene.same(prefill, random_prompt(50))  # so the offer comes out of the prefix cache
    relay.hold()
    request = scene.same_later(router, random_prompt(50))
    wait_until(lambda: relay.is_holding_bytes)
    for seed in range(5):
        scene.same(prefill, random_prompt(70, seed))
        assert prefill.post("/flush_cache").status_code == 400
    relay.release()
    assert request.result(5).keys() >= {"handoff"} and prefill.metric("sglang:evicted_tokens_total") > 0


@pytest.mark.stage("integration")
def test_page_sizes_may_differ(scene, route):
    sizes = [("prefill", 16), ("prefill", 4), ("decode", 4), ("decode", 16), ("decode", 6)]
    flags = {"chunked_prefill_size": 10, "disaggregation_enable_kv_checksum": True}
    p16, p4, d4, d16, d6 = scene.start(*(scene.worker(mode, page_size=size, **flags) for mode, size in sizes))
    for prefill, decode in ((p16, d4), (p4, d16), (p4, d6)):
        router, prompt = route([prefill], [decode], local_prefill_tokens=0), random_prompt(90)
        assert all("handoff" in scene.same(router, prompt[:length]) for length in (3, 17, 23, 50, 90))


@pytest.mark.stage("integration")
def test_requests_that_arrive_crosswise_do_not_deadlock(scene, route):
    flags = {"max_total_tokens": 64, "disaggregation_peer_timeout": 600}
    workers = scene.workers("prefill", "prefill", "decode", "decode", **flags)
    (prefill, _, decode, _), first, second = workers, random_prompt(50), random_prompt(51)
    prefill.generate(greedy(first, 4) | prefill.address(1))
    assert "handoff" in scene.same(decode, second, **prefill.address(2))
    assert prefill.metric("sglang:num_prefill_retries_total") == 1  # it gave way, and did not wait to expire
    assert "handoff" in scene.same(decode, first, **prefill.address(1))

    router = route(workers[:2], workers[2:])
    assert all(
        "handoff" in info for info in in_parallel(lambda seed: scene.same(router, random_prompt(52, seed)), range(50))
    )
    assert router.post("/generate", greedy(random_prompt(50), 15)).status_code == 400
    for worker in workers:
        worker.assert_clean()


@pytest.mark.stage("integration")
def test_a_cache_of_another_meaning_is_named_and_never_used(scene, route, checkpoint):
    other_weights = checkpoint(seed=1, max_position_embeddings=16384)
    bf16, retrained, fp32, fp16 = scene.start(
        scene.worker("prefill", dtype="bfloat16"),
        Worker(other_weights, "prefill"),
        scene.worker("decode"),
        scene.worker("decode", dtype="float16"),
    )
    scene.same(route([bf16], [fp32]), random_prompt(30))
    assert "dtype is float32 here and bfloat16 there" in fp32.log
    scene.same(fp32, random_prompt(31), **retrained.address(1))
    assert "the weights are version 'default' with digest" in fp32.log
    assert fp32.fallbacks(cause="mismatch") == 2 - route.is_gateway  # which names no such peer
    fp16.generate(greedy(random_prompt(30), 2) | bf16.address(2))
    assert "dtype is float16 here and bfloat16 there" in fp16.log
    assert bf16.health() == retrained.health() == 200
    assert fp32.metric("baton:handoff_bytes_total") == fp16.metric("baton:handoff_bytes_total") == 0


@pytest.mark.stage("integration")
def test_one_edited_row_parts_a_pair_until_both_have_it(scene, tmp_path):
    tensors, prompt = read_tensors(scene.model), [5, 70, 6, 7, 8]
    tensors["model.embed_tokens.weight"][70] = tensors["model.embed_tokens.weight"][71]
    edited = rewrite(scene.model, tmp_path, tensors)
    prefill, decode = scene.start(scene.worker("prefill", tp=2), Worker(edited, "decode"))
    oracle_for(edited).check_result(prompt, decode.generate(greedy(prompt, 4) | prefill.address(1)), 4, 1e-3)
    assert decode.fallbacks(cause="mismatch") == 1
    assert prefill.post("/update_weights_from_disk", {"model_path": str(edited)}).ok
    result = decode.generate(greedy(prompt[1:], 4) | prefill.address(2))
    oracle_for(edited).check_result(prompt[1:], result, 4, 1e-3)
    assert "handoff" in result["meta_info"] and decode.fallbacks() == 1


STRANGERS = {
    "is SGLang's": {"/route": {"attn_tp_size": 1}, "/health": "OK"},
    "speaks hand-off protocol 99": {"/baton/worker": {"identity": {"protocol": 99}}},
    "not a Baton bootstrap server": {},
}


def test_a_stranger_at_the_bootstrap_port_is_named(scene):
    class Stranger(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = routes.get(self.path.partition("?")[0])
            self.send_response(404 if answer is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    decode = scene.workers("decode")
    with ThreadingHTTPServer(("127.0.0.1", 0), Stranger) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for phrase in STRANGERS:
            routes = STRANGERS[phrase]
            scene.same(decode, random_prompt(9), **bootstrap_fields(server.server_port, 1))
            assert phrase in decode.log
        server.shutdown()
    assert decode.fallbacks(cause="mismatch") == len(STRANGERS)
