"""The calls of slime's external mode, in its order. slime has no package, so this follows its source."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.oracle import as_reply, oracle_for, random_prompt
from support.servers import SglangRouter, Worker, running, wait_until
from support.trainer import Trainer
from support.variants import read_tensors

pytestmark = pytest.mark.stage("integration")

PROMPT = random_prompt(30)
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "stop": None, "stop_token_ids": None}
SAMPLING |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
ASSERTED = {
    "prefill": {"enable_memory_saver": False, "load_balance_method": "follow_bootstrap_room"},
    "decode": {"enable_memory_saver": False, "prefill_round_robin_balance": True},
}


def attach(worker, router):
    """Checks a worker's settings and gives it to the router. Returns its number of ranks."""
    info = worker.get("/server_info").json()
    role = info["disaggregation_mode"]
    assert ASSERTED[role].items() <= info.items()
    port = {"bootstrap_port": info["disaggregation_bootstrap_port"]} if role == "prefill" else {}
    assert router.post("/workers", {"url": worker.url, "worker_type": role, **port}).ok
    return info["num_gpus"]


def poster(worker):
    def post(route, body):
        response = worker.post(route, body)
        assert response.ok, response.text
        return response.json()

    return post


def unfinished(worker):
    loads = worker.get("/v1/loads?include=core").json()["loads"]
    return sum(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads)


def test_it_attaches_rolls_out_aborts_and_updates(checkpoint):
    old, new = (checkpoint(seed=seed, max_position_embeddings=2048) for seed in range(2))

    def roll_out(new_tokens):
        sampling = SAMPLING | {"max_new_tokens": new_tokens, "ignore_eos": True}
        return router.generate({"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True})

    with (
        running(Worker(old, "prefill", tp=2), Worker(old, "decode")) as workers,
        SglangRouter([], [], disable_circuit_breaker=True) as router,
        ThreadPoolExecutor(1) as pool,
    ):
        wait_until(router.health, 60)
        members = {poster(worker): attach(worker, router) for worker in workers}
        wait_until(lambda: sum(each["is_healthy"] for each in router.get("/workers").json()["workers"]) == 2, 30)
        oracle_for(old).check_sampled(*as_reply(PROMPT, roll_out(8)))

        partial = pool.submit(roll_out, 2000)
        wait_until(lambda: workers[1].load()["num_used_tokens"] > 2 * len(PROMPT))
        assert unfinished(workers[1]) == 1
        for worker in workers:
            assert worker.post("/abort_request", {"abort_all": True}).ok
            wait_until(lambda worker=worker: not unfinished(worker))
        assert partial.result()["meta_info"]["finish_reason"]["type"] == "abort"
        oracle_for(old).check_sampled(*as_reply(PROMPT, partial.result()))

        with closing(Trainer(members)) as trainer:
            for worker, post in zip(workers, members, strict=True):
                post("/pause_generation", {})
                assert worker.get("/flush_cache").ok
                post("/post_process_weights", {"restore_weights_before_load": True, "post_process_quantization": False})
            trainer.send(read_tensors(new), flush_cache=False, weight_version="1")
            for post in members:
                post("/continue_generation", {})
        result = roll_out(8)
        oracle_for(new).check_sampled(*as_reply(PROMPT, result))
        assert result["meta_info"]["weight_version"] == "1" and result["meta_info"]["handoff"]["size_bytes"]
        assert workers[1].fallbacks() == 0
        for worker in workers:
            worker.assert_clean()
