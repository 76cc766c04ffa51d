"""A worker of several ranks rests when it is idle, and lives and dies as one."""

import ctypes
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running, wait_until
from support.topologies import dp_attention, hand_off

integration = pytest.mark.stage("integration")
_PR_SET_CHILD_SUBREAPER = 36


def assert_fails_when_killed(worker, rank):
    worker.ranks()[rank].kill()
    wait_until(lambda: not worker.family(), 5, "an end to every process")
    assert worker.process.wait() != 0 and re.search(f"Rank {rank} (was killed by signal 9|has gone)", worker.log)


@pytest.mark.parametrize(
    ("topology", "rank"),
    [
        pytest.param(dp_attention(2, 2, ep=2), 1, id="an idle attention group"),
        pytest.param({"tp": 2}, 0, id="a shard", marks=integration),
        pytest.param({"pp": 2}, 1, id="a stage", marks=integration),
        pytest.param({"dp": 2}, 1, id="an idle replica", marks=integration),
    ],
)
def test_losing_a_decode_rank_fails_its_requests_and_spares_prefill(checkpoint, topology, rank):
    model = checkpoint("qwen3_moe")
    with running(Worker(model, "prefill"), Worker(model, "decode", **topology)) as (prefill, decode):
        with ThreadPoolExecutor() as threads:
            request = threads.submit(decode.post, "/generate", greedy(random_prompt(9), 500) | prefill.address(1))
            wait_until(lambda: decode.loads()[0]["num_running_reqs"])
            assert_fails_when_killed(decode, rank)
        assert request.result().status_code == 503 and prefill.health() == 200
        prefill.assert_clean()


@integration
@pytest.mark.parametrize(("topology", "rank"), [({"tp": 2}, 1), ({"pp": 2}, 0)], ids=["a shard", "a stage"])
def test_losing_a_prefill_rank_costs_decode_a_fallback(checkpoint, topology, rank):
    model, prompt = checkpoint(max_position_embeddings=16384), random_prompt(2000)
    prefill, decode = Worker(model, "prefill", chunked_prefill_size=2, **topology), Worker(model, "decode")
    with running(prefill, decode), ThreadPoolExecutor() as threads:
        request = threads.submit(hand_off, prefill, decode, greedy(prompt, 4))
        wait_until(lambda: prefill.computed_tokens() > 20)
        assert_fails_when_killed(prefill, rank)
        oracle_for(model).check_result(prompt, request.result(), 4, tolerance=1e-3)
        assert decode.fallbacks() == 1 and decode.health() == 200
        decode.assert_clean()


@integration
def test_losing_a_rank_ends_start_up(checkpoint):
    with Worker(checkpoint(), tp=2) as worker:
        wait_until(lambda: len(worker.ranks()) == 2, 60)
        assert_fails_when_killed(worker, 1)


@integration
def test_ranks_listen_only_on_loopback_and_idle_without_spinning(checkpoint):
    def cpu_s():
        return [sum(process.cpu_times()[:2]) for process in processes]

    model = checkpoint("qwen3_moe")
    with running(Worker(model, "prefill", **dp_attention(2, 2, pp=2)), Worker(model, "decode", tp=2)) as workers:
        hand_off(*workers, greedy(random_prompt(30), 4))
        assert {host for worker in workers for host, _ in worker.listeners()} == {"127.0.0.1"}
        processes = [process for worker in workers for process in worker.family()]
        before = cpu_s()
        time.sleep(5)
        assert max(now - then for now, then in zip(cpu_s(), before, strict=True)) < 0.1


@integration
@pytest.mark.parametrize("victim", ["launcher", "front end"])
def test_ranks_are_forked_from_one_process_and_do_not_outlive_it_even_if_stopped(checkpoint, victim):
    with running(Worker(checkpoint(), tp=2)) as worker:
        (launcher,) = {rank.parent() for rank in worker.ranks()}
        assert [rank.name() for rank in worker.ranks()] == ["baton-rank-0", "baton-rank-1"]
        assert launcher.name() == "baton-launcher" and "torch" in str(launcher.memory_maps())
        for rank in worker.ranks():
            rank.suspend()
        (launcher if victim == "launcher" else worker.process).kill()
        wait_until(lambda: not worker.family(), 5, "an end to every process")
        assert victim != "launcher" or "The rank launcher was killed by signal 9" in worker.log


@integration
@pytest.mark.parametrize("ending", ["a rank is killed", "SIGTERM"])
def test_no_rank_is_left_for_init_to_reap(checkpoint, ending):
    """In a container, the first process may be one that reaps nothing."""
    with running(Worker(checkpoint(), tp=2)) as worker:
        ranks, prctl = worker.ranks(), ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1)
        try:
            worker.process.terminate() if ending == "SIGTERM" else ranks[1].kill()
            worker.process.wait(20)
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0)
        assert not any(rank.is_running() for rank in ranks)  # a zombie would be
