"""A stream that migrates between simulated GPUs, as its workers swap roles."""

from collections import deque

import pytest

from gpu.simulated.test_first_commands import environment
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, events, greedy, running

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]


def test_workers_swap_roles_under_a_stream_and_replay_graphs_in_both(checkpoint, new_host):
    model, host, prompt = checkpoint(), new_host(gpus=2), random_prompt(20)
    flags = {"device": "cuda", "page_size": 16, "max_running_requests": 2, "enable_pd_role_switch": True}
    workers = [
        Worker(model, mode, env=environment(host), base_gpu_id=gpu, chunked_prefill_size=32, **flags)
        for gpu, mode in enumerate(("prefill", "decode"))
    ]
    with (
        running(*workers, timeout_s=600) as (first, second),
        running(Gateway([first], [second], worker_timeout=60)) as gateway,
        gateway.stream(greedy(prompt, 24)) as response,
    ):
        next(stream := events(response))
        graph_steps = first.metric("baton:graph_steps_total")
        for worker, role in ((first, "decode"), (second, "prefill")):
            assert worker.post("/pd_role_switch", {"new_role": role}).ok
        oracle_for(model).check_result(prompt, deque(stream, 1)[0], 24, tolerance=0.25)
        assert gateway.metric("baton:migrations_total", cause="role") == 1 and first.fallbacks() == 0
        assert first.metric("baton:graph_steps_total") > graph_steps and "over cuda_ipc" in first.log
