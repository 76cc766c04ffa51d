"""A paused worker holds up nothing that another could do."""

import itertools

import pytest

from support.oracle import random_prompt
from support.servers import Gateway, events, greedy, wait_until

pytestmark = pytest.mark.stage("integration")


def pause(worker, mode="abort"):
    assert worker.post("/pause_generation", {"mode": mode}).ok


def ask(scene, server, prompt, stream):
    def last_event():
        with server.stream(greedy(prompt, 4)) as response:
            *_, last = events(response)
        scene.oracle.check_result(prompt, last, 4, tolerance=1e-3)
        return last["meta_info"]

    return scene.background(last_event) if stream else scene.same_later(server, prompt)


def wait_for_a_hand_off(decode):
    wait_until(lambda: decode.metric("sglang:num_queue_reqs") == 1)


def wait_until_it_is_used(scene, gateway, worker):
    before, seeds = worker.computed_tokens(), itertools.count()
    wait_until(
        lambda: scene.same(gateway, random_prompt(9, (before, next(seeds)))) and worker.computed_tokens() > before
    )


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_requests_go_to_the_worker_that_is_not_paused(scene, role):
    paused, *others = scene.workers(role, "prefill", "decode")
    fleet = [[w for w in (paused, *others) if w.options["disaggregation_mode"] == m] for m in ("prefill", "decode")]
    gateway = scene.start(Gateway(*fleet))
    for mode in ("abort", "retract", "in_place"):
        pause(paused, mode)
        replies = [ask(scene, gateway, random_prompt(30, (mode, seed)), seed % 2) for seed in range(8)]
        assert all("handoff" in reply.result(20) for reply in replies)
        assert paused.post("/continue_generation").ok
        for worker in (paused, *others):
            worker.assert_clean()
        wait_until_it_is_used(scene, gateway, paused)  # so the next pause is news to the gateway


def test_a_paused_prefill_worker_does_not_hold_up_the_hand_offs_of_another(scene):
    paused, healthy, decode = scene.workers("prefill", "prefill", "decode", max_total_tokens=4096)
    pause(paused)
    waiting = scene.same_later(decode, random_prompt(2000), **paused.address(1))
    wait_for_a_hand_off(decode)
    replies = [scene.same_later(decode, random_prompt(n), **healthy.address(n)) for n in (30, 200, 500, 1000, 1200)]
    assert all("handoff" in reply.result(30) for reply in replies) and not waiting.done()
    assert paused.post("/continue_generation").ok
    assert waiting.result(30)["handoff"]["tokens"] == 1999 and decode.fallbacks() == 0


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("ended", ["decode", "gateway", "decode gateway"])
def test_a_drain_does_not_wait_for_a_paused_prefill_worker(scene, ended, stream):
    prefill, decode = scene.workers("prefill", "decode")
    gateway = scene.start(Gateway([prefill], [decode]))
    pause(prefill)
    reply = ask(scene, gateway, random_prompt(30), stream)
    wait_for_a_hand_off(decode)
    servers = [{"decode": decode, "gateway": gateway}[name] for name in ended.split()]
    for server in servers:
        server.process.terminate()
    assert "handoff" not in reply.result(20)
    assert [server.process.wait(20) for server in servers] == [0] * len(servers)
