"""Health, the watchdog, signals, and the death of any process."""

import signal
import tempfile
import time
from pathlib import Path

import pytest

from baton.server.frontend import DRAIN_PAUSE_LIMIT_S
from support.oracle import random_prompt
from support.servers import Gateway, events, greedy, in_parallel, running, wait_until
from support.stages import QUICK_INTEGRATION, in_integration

pytestmark = QUICK_INTEGRATION


@pytest.mark.stage("integration")
def test_health_is_good_under_full_load_and_takes_no_slot(scene, route):
    flags = {"max_total_tokens": 65536, "chunked_prefill_size": 64, "watchdog_timeout": 1}
    prefill, decode = scene.workers("prefill", "decode", **flags)
    prompts = [random_prompt(16000, seed) for seed in range(2)]
    work = scene.background(route([prefill], [decode]).generate, greedy(prompts, 1))
    wait_until(lambda: prefill.computed_tokens() > 0)
    probes = 0
    while prefill.computed_tokens() < 30_000:
        assert [prefill.get(path, timeout=2).status_code for path in ("/health", "/health_generate")] == [200, 200]
        probes += 1
        time.sleep(0.1)
    assert work.result()[1]["meta_info"]["e2e_latency"] > 1 and probes > 3, "it was not slower than the watchdog"
    assert prefill.computed_tokens() == 2 * 15_999 and decode.fallbacks() == 0


@pytest.mark.stage("integration")
def test_the_watchdog_spares_an_idle_or_waiting_engine_and_ends_a_stuck_one(scene, route):
    prefill, decode = scene.workers("prefill", "decode", watchdog_timeout=1)
    relay = scene.relay(prefill)
    time.sleep(2)
    relay.hold()
    waiting = scene.same_later(decode, random_prompt(30), **relay.address(1))
    time.sleep(2)
    relay.release()
    assert "handoff" in waiting.result(5)

    router = route([prefill], [decode])
    decode.engine().suspend()
    with router.stream(greedy([1], 4)) as response:
        (failure,) = events(response)
    assert "error" in failure
    assert decode.process.wait(5) == 1 and not decode.family() and "--watchdog-timeout" in decode.log


def test_when_the_engine_dies_every_request_gets_an_error(scene, route):
    prefill, worker = scene.workers("prefill", "decode", max_total_tokens=16384)
    router = route([prefill], [worker])
    whole = scene.background(worker.post, "/generate", greedy([1], 4000))
    with router.stream(greedy([2], 4000) | {"return_logprob": False}) as response:
        wait_until(lambda: worker.load()["num_running_reqs"] == 2)
        worker.engine().kill()
        assert "error" in list(events(response))[-1]
    assert whole.result(2).status_code == 503 and "killed by signal 9" in whole.result().text
    assert worker.process.wait(3) == 1 and worker.health() is None


@pytest.mark.parametrize("when", ["serving", *in_integration("starting", "its engine is stopped")])
def test_nothing_outlives_a_killed_parent(scene, when):
    with tempfile.TemporaryDirectory() as folder, scene.worker("prefill", env={"TMPDIR": folder}) as worker:
        wait_until(lambda: len(worker.family()) == 3, 30)
        if when != "starting":
            worker.ready()
        if when == "its engine is stopped":
            worker.engine().suspend()
        worker.process.kill()
        wait_until(lambda: not worker.family(), 5)
        assert not list(Path(folder).glob("baton*"))
        scene.same(worker.start().ready(), random_prompt(9))


@pytest.mark.stage("integration")
def test_sigterm_lets_decode_finish_its_streams(scene, route):
    prefill, decode = scene.workers("prefill", "decode")
    router = route([prefill], [decode])
    stream = scene.same_later(router, random_prompt(20), 2000)
    wait_until(lambda: decode.load()["num_running_reqs"] == 1)
    decode.process.send_signal(signal.SIGTERM)
    wait_until(lambda: decode.health() == 503, 1)
    assert decode.post("/generate", greedy([1], 1)).status_code == 503
    assert "handoff" in stream.result()
    assert decode.process.wait(5) == 0 and not decode.family()


@pytest.mark.stage("integration")
def test_bad_clients_do_not_take_the_fleet_out(scene, route):
    prefill, decode = scene.workers("prefill", "decode", max_total_tokens=256)
    router = route([prefill], [decode])
    assert set(in_parallel(lambda _: router.post("/generate", greedy([1] * 300, 1)).status_code, range(100))) == {400}
    for seed in range(100):
        scene.client(router, greedy(random_prompt(50, seed), 200)).close()
    assert "handoff" in scene.same(router, random_prompt(30))
    prefill.kill()
    if route.is_gateway:
        scene.same(router, random_prompt(31))
        assert decode.fallbacks() == 1
    else:
        assert router.post("/generate", greedy(random_prompt(31), 4), timeout=5).status_code in (500, 502, 503)
    decode.assert_clean()


@pytest.mark.stage("integration")
def test_sigterm_waits_for_a_slow_reader(scene):
    worker = scene.workers("null")
    with worker.stream(greedy([1], 400) | {"top_logprobs_num": 200}) as response:  # far more than sockets buffer
        worker.process.send_signal(signal.SIGTERM)
        wait_until(lambda: worker.health() == 503 and worker.load()["num_running_reqs"] == 0)
        time.sleep(2)
        assert worker.process.poll() is None
        *_, last = events(response)  # what a reader has fallen behind by comes in fewer events
        assert len(last["output_ids"]) == 400 and last["meta_info"]["finish_reason"]["type"] == "length"
    assert worker.process.wait(5) == 0


@pytest.mark.stage("integration")
@pytest.mark.parametrize("ends", ["worker", "gateway"])
def test_a_pause_does_not_hold_up_a_drain_for_good(scene, ends):
    workers = scene.workers("null", "null", max_total_tokens=4096)
    with running(Gateway([], workers)) as gateway:
        body = greedy(random_prompt(20, 0), 1500) | {"return_logprob": False}
        stream = events(gateway.stream(body))
        next(stream)
        (paused,) = [worker for worker in workers if worker.load()["num_running_reqs"]]
        assert paused.post("/pause_generation", {"mode": "in_place"}).ok
        server = {"worker": paused, "gateway": gateway}[ends]
        server.process.terminate()
        assert server.process.wait(DRAIN_PAUSE_LIMIT_S + 30) == 0 and "still paused" in server.log
        *_, last = stream
        if ends == "gateway":
            assert "error" in last
        else:
            assert last["output_ids"] == gateway.generate(body)["output_ids"]
            assert gateway.metric("baton:resumed_streams_total") == 1
