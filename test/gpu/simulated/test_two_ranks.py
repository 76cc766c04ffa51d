"""A worker with a rank on each of two GPUs, so that its collectives are NCCL's and its graphs hold them."""

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running
from support.topologies import dp_attention

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

SMALL = {"device": "cuda", "dtype": "float32", "page_size": 4, "chunked_prefill_size": 12, "max_total_tokens": 256}
SMALL |= {"cuda_graph_max_bs": 2, "max_running_requests": 4}


def collectives_in_a_request(worker, host, model):
    host.take("collectives")
    steps = worker.metric("baton:graph_steps_total")
    oracle_for(model).check_result(prompt := random_prompt(4), worker.generate(greedy(prompt, 3)), 3, 2e-3)
    assert worker.metric("baton:graph_steps_total") > steps
    worker.assert_clean()
    return host.take("collectives")


def test_graphs_sum_in_symmetric_memory_also_after_memory_was_lent(new_host, checkpoint):
    host, model = new_host(gpus=2), checkpoint()
    with running(Worker(model, tp=2, env=host.environment(), **SMALL), timeout_s=600) as worker:
        kernel = worker.get("/server_info").json()["kernels"]["all_reduce_at_16_kib"]["implementation"]
        assert kernel in (before := collectives_in_a_request(worker, host, model)) and "all_reduce" not in before
        for route in ("/release_memory_occupation", "/resume_memory_occupation"):
            assert worker.post(route, {}).status_code == 200
        assert collectives_in_a_request(worker, host, model) == before


def test_an_idle_attention_group_runs_its_part_of_the_lm_head(new_host, checkpoint):
    host, model = new_host(gpus=2), checkpoint()
    with running(Worker(model, **dp_attention(2, 2), env=host.environment(), **SMALL), timeout_s=600) as worker:
        # The model is dense, so only the head has collectives: on both ranks, in each of two decode steps.
        assert collectives_in_a_request(worker, host, model)["all_to_all_single"] == 4


def test_experts_move_under_captured_graphs(new_host, checkpoint):
    host, model, prompt = new_host(gpus=2), checkpoint("qwen3_moe"), random_prompt(4)
    flags = dp_attention(2, 2, ep=2, ep_num_redundant_experts=2, enable_eplb=True, eplb_rebalance_num_iterations=2)
    with running(Worker(model, **flags, env=host.environment(), **SMALL), timeout_s=600) as worker:
        oracle_for(model).check_result(prompt, worker.generate(greedy(prompt, 8)), 8, 2e-3)
        assert "Rebalanced" in worker.log and worker.metric("baton:graph_steps_total") >= 7
        worker.assert_clean()
