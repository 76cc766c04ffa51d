"""The whole engine on a GPU, against transformers in fp32."""

import statistics

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from support.audit import StepAudit, assert_holds_fp8_weights
from support.inline import InlineEngine
from support.oracle import as_reply, oracle_for, random_prompt
from support.rounding import greedy_replies
from support.servers import Gateway, Worker, greedy, in_parallel, running
from support.stages import missing
from support.variants import as_fp8, as_rounded_on_load

pytestmark = [pytest.mark.stage("1-gpu"), pytest.mark.timeout(1200)]  # FlashInfer compiles at first use

# Room for rounding every activation to bf16 on these checkpoints.
TOLERANCE = 0.25
BACKENDS = ["triton", "flashinfer", "fa3"]
PROMPTS = [random_prompt(length) for length in (1, 2, 15, 16, 17, 33, 70, 129, 200)]
NEW_TOKENS = [20, 3, 18, 9, 40, 1, 25, 7, 12]
ON_GPU = {"device": "cuda", "dtype": "bfloat16", "page_size": 16, "cuda_graph_max_bs": 16}
ROOMY = {"chunked_prefill_size": 48, "max_total_tokens": 16_384}  # for every prompt's state and its checkpoint

# Heads of the published sizes, so that kernels are compiled as they will be in use.
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.06}
_HYBRID = _WIDE | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 256}
SIZES = {
    "gemma3": _WIDE | {"head_dim": 128, "sliding_window": 40, "tie_word_embeddings": False},
    "deepseek_v3": _WIDE | _MLA | {"moe_intermediate_size": 128},
    "qwen3_next": _HYBRID | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128},
}


@pytest.fixture
def model(checkpoint, request):
    family = getattr(request, "param", "qwen3")
    return checkpoint(family, dtype="bfloat16", **SIZES.get(family, {"head_dim": 64}))


def assert_mostly_close(oracle, replies, tolerance):
    """Rounding now and then sends a token to another expert. With a wrong cache, errors are about 1."""
    errors = [oracle.errors(*reply) for reply in replies]
    assert statistics.median(error for each in errors for error in each) <= tolerance, errors
    assert all(statistics.median(each) <= 5 * tolerance for each in errors if len(each) > 5), errors


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "fa3" and torch.cuda.get_device_capability()[0] != 9:
        missing("fa3 runs only on Hopper")
    return request.param


@pytest.mark.parametrize("model", ["llama", "qwen2", "qwen3"], indirect=True)
@pytest.mark.parametrize("graphs", [True, False])
def test_one_worker(model, backend, graphs):
    flags = {"attention_backend": backend, "disable_cuda_graph": not graphs, "chunked_prefill_size": 48}
    engine = InlineEngine(model, max_total_tokens=320, num_reserved_decode_tokens=0, **ON_GPU, **flags)
    for _ in ("cold", "with prefix hits"):
        engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS, TOLERANCE)
    assert (engine.executor.graph_steps > 0) == graphs


@pytest.mark.parametrize("model", SIZES, indirect=True)
def test_in_fp32_every_kind_of_cache_is_exact_through_padded_graphs(model):
    audit = StepAudit(InlineEngine(model, **ON_GPU | ROOMY | {"dtype": "float32"}))
    for _ in ("cold", "with prefix hits"):
        audit.engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS, 2e-3, audit)
    assert audit.engine.core.counters().cached_tokens > 0
    audit.assert_padding_changed()


@pytest.mark.parametrize("model", SIZES, indirect=True)
@pytest.mark.parametrize(
    ("flags", "tolerance"), [({}, 0.05), ({"kv_cache_dtype": "fp8_e4m3", "mamba_ssm_dtype": "bfloat16"}, 0.15)]
)
def test_in_bf16_every_kind_of_cache_stays_close(model, backend, flags, tolerance):
    audit = StepAudit(InlineEngine(model, attention_backend=backend, **ON_GPU, **ROOMY, **flags))
    for _ in ("cold", "with prefix hits"):
        assert_mostly_close(oracle_for(model), greedy_replies(audit.engine, PROMPTS, NEW_TOKENS, audit), tolerance)
    audit.assert_padding_changed()


@pytest.mark.parametrize("model", SIZES, indirect=True)
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_fp8_weights_stay_fp8(model, tmp_path, quantization):
    if quantization:
        twin = as_rounded_on_load(model, tmp_path)
    else:
        model, twin = as_fp8(model, tmp_path, block=(128, 128))
    with assert_holds_fp8_weights(model, "cuda"):
        audit = StepAudit(InlineEngine(model, quantization=quantization, **ON_GPU, **ROOMY))
    assert_mostly_close(oracle_for(twin), greedy_replies(audit.engine, PROMPTS, NEW_TOKENS, audit), 0.25)
    audit.assert_padding_changed()


@pytest.mark.parametrize("model", ["qwen3", *SIZES], indirect=True)
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_step_never_waits_for_the_device(model, backend, quantization, monkeypatch):
    engine = InlineEngine(model, attention_backend=backend, quantization=quantization, **ON_GPU, **ROOMY)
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
    assert [plan for plan in waits if not plan.new_requests] == []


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


@pytest.mark.parametrize("model", SIZES, indirect=True)
@pytest.mark.parametrize("transport", ["cuda_ipc", "tcp"])
def test_every_kind_of_cache_between_two_processes(model, transport):
    flags = ON_GPU | {"disaggregation_transfer_backend": transport, "chunked_prefill_size": 48}
    small = {"page_size": 32, "max_total_tokens": 320, "num_reserved_decode_tokens": 0}
    prefill, decode = Worker(model, "prefill", **flags), Worker(model, "decode", **flags | small)
    with running(prefill, decode, timeout_s=900), running(Gateway([prefill], [decode])) as gateway:
        replies = in_parallel(lambda prompt: as_reply(prompt, gateway.generate(greedy(prompt, 100))), PROMPTS)
        assert_mostly_close(oracle_for(model), replies, 0.05)
        assert decode.metric("baton:handoff_tokens_total") == sum(len(prompt) - 1 for prompt in PROMPTS)
        assert decode.metric("sglang:num_retracted_requests_total") > 0
        assert decode.fallbacks() == 0 and f"over {transport}" in decode.log
        assert decode.metric("baton:graph_steps_total") > 0
        for worker in (prefill, decode):
            worker.assert_clean()
