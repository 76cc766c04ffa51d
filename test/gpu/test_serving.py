"""The whole engine on a GPU, in bf16, against transformers in fp32."""

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.servers import Gateway, Worker, greedy, in_parallel, running

pytestmark = [pytest.mark.stage("1-gpu"), pytest.mark.timeout(1200)]  # FlashInfer compiles at first use

# Room for rounding every activation to bf16 on these checkpoints.
TOLERANCE = 0.25
BACKENDS = ["triton", "flashinfer", "fa3"]
PROMPTS = [random_prompt(length) for length in (1, 2, 15, 16, 17, 33, 70, 129, 200)]
NEW_TOKENS = [20, 3, 18, 9, 40, 1, 25, 7, 12]
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "page_size": 16, "cuda_graph_max_bs": 16}


@pytest.fixture
def model(checkpoint, request):
    return checkpoint(getattr(request, "param", "qwen3"), dtype="bfloat16", head_dim=64)


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "fa3" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("fa3 runs only on Hopper")
    return request.param


@pytest.mark.parametrize("model", ["llama", "qwen2", "qwen3"], indirect=True)
@pytest.mark.parametrize("graphs", [True, False])
def test_one_worker(model, backend, graphs):
    flags = {"attention_backend": backend, "disable_cuda_graph": not graphs, "chunked_prefill_size": 48}
    engine = InlineEngine(model, max_total_tokens=320, num_reserved_decode_tokens=0, **ON_GPU, **flags)
    for _ in ("cold", "with prefix hits"):
        engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS, TOLERANCE)
    assert (engine.executor.graph_steps > 0) == graphs


def test_a_step_never_waits_for_the_device(model, backend, monkeypatch):
    engine = InlineEngine(model, attention_backend=backend, **ON_GPU)
    params = SamplingParams(20, 5, top_k=9, top_p=0.9, frequency_penalty=1, stop_token_ids=(1,), top_logprobs=2, seed=1)
    submits = [Submit(id, prompt, params, n=2) for id, prompt in enumerate(PROMPTS[:6])]
    engine.run(submits)  # compiles
    waits, synchronize = [], torch.cuda.Event.synchronize

    def launch(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            with monkeypatch.context() as patch:  # the debug mode does not see a wait on an event
                patch.setattr(torch.cuda.Event, "synchronize", lambda event: (waits.append(plan), synchronize(event)))
                return engine.executor.launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert len(engine.run(submits, launch)) == 12
    assert [plan for plan in waits if not plan.joins] == []


@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
@pytest.mark.parametrize("graphs", [True, False])
def test_two_processes_on_one_gpu(model, transport, graphs):
    flags = ON_GPU | {"disaggregation_transfer_backend": transport, "chunked_prefill_size": 48, "max_total_tokens": 320}
    flags |= {"num_reserved_decode_tokens": 0, "disable_cuda_graph": None if graphs else True}
    with (
        running(Worker(model, "prefill", **flags), Worker(model, "decode", **flags), timeout_s=900) as (
            prefill,
            decode,
        ),
        running(Gateway([prefill], [decode])) as gateway,
    ):
        oracle = oracle_for(model)
        oracle.check_result(PROMPTS[-1], gateway.generate(greedy(PROMPTS[-1], 4)), 4, TOLERANCE)
        assert decode.computed_tokens() == 1
        results = in_parallel(lambda prompt: gateway.generate(greedy(prompt, 100)), PROMPTS)
        for prompt, result in zip(PROMPTS, results, strict=True):
            oracle.check_result(prompt, result, 100, TOLERANCE)
        assert decode.metric("sglang:num_retracted_requests_total") > 0
        assert decode.metric("baton:handoff_bytes_total") == prefill.metric("baton:handoff_bytes_total") > 0
        assert decode.fallbacks() == 0 and f"over {transport}" in decode.log
        assert (decode.metric("baton:graph_steps_total") > 0) == graphs
        for worker in (prefill, decode):
            worker.assert_clean()
