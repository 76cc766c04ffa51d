"""Tiny models on the CUDA path, with graphs and our kernels, against transformers."""

import logging
from dataclasses import replace

import pytest
import torch

from baton.executor import startup_checks
from baton.executor.warm_up import warm_up
from baton.selection.selector import Selector
from simulated_gpu.state import DeviceFault, process
from support.audit import StepAudit
from support.checkpoints import build_checkpoint, with_overflow
from support.inline import InlineEngine
from support.non_finite import check_only_the_overflowing_fail
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running
from support.topologies import check_hand_offs, hand_off

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

QUICK = pytest.mark.quick
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.25}
SMALL = {"device": "cuda", "page_size": 4, "cuda_graph_max_bs": 4, "chunked_prefill_size": 12, "max_total_tokens": 256}
PROMPTS = [random_prompt(length) for length in (1, 3, 2, 13)]
NEW_TOKENS = [3, 5, 4, 4]  # they end at different steps, so the padding changes between replays


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        pytest.param("llama", "bfloat16", marks=QUICK),
        ("gemma3", "float32"),
        ("deepseek_v3", "float32"),
        ("qwen3_next", "float32"),
    ],
)
def test_every_kind_of_cache_through_graphs(checkpoint, family, dtype):
    model = checkpoint(family)
    audit = StepAudit(InlineEngine(model, dtype=dtype, **SMALL))
    audit.engine.check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS, TOLERANCES[dtype], audit)
    audit.assert_padding_changed()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_is_named_with_no_wait(checkpoint, tmp_path, monkeypatch):
    engine = InlineEngine(with_overflow(checkpoint(), tmp_path), **SMALL)
    warm_up(engine.executor, engine.worker.scheduler_config)
    monkeypatch.setattr(process, "is_warm", True)
    check_only_the_overflowing_fail(engine)
    assert engine.executor.graph_steps > 0


def test_a_step_that_waits_for_the_device_is_a_fault(checkpoint, host, monkeypatch):
    engine = InlineEngine(checkpoint(), dtype="float32", **SMALL)
    engine.sample(PROMPTS[1], max_new_tokens=1, top_logprobs=1)
    monkeypatch.setattr(process, "is_warm", True)
    monkeypatch.setattr("baton.executor.sampler.download", torch.Tensor.cpu)
    with pytest.raises(DeviceFault, match="makes the host wait in a step"):
        engine.sample(PROMPTS[1], max_new_tokens=1, top_logprobs=1)
    assert len(host.take("faults")) == 1


class TestAStartThatCompares:
    """Starts that run the references beside the kernels, as on a real GPU."""

    FLAGS = SMALL | {"context_length": 20, "max_running_requests": 4, "dtype": "bfloat16"}

    @pytest.fixture(autouse=True)
    def compares(self, host, monkeypatch, tmp_path):
        monkeypatch.setattr(process, "host", replace(host, compares=True))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(
            startup_checks, "every_size", lambda *sizes, real=startup_checks.every_size: real(*sizes)[:5]
        )

    @pytest.mark.timeout(900)
    @pytest.mark.parametrize("family", ["llama", "qwen3_next"])
    def test_keeps_every_kernel_and_graph(self, checkpoint, family, caplog):
        with caplog.at_level(logging.DEBUG, "baton.selection"):
            kernels = InlineEngine(checkpoint(family), **self.FLAGS).worker.kernels
        chosen = {name: kernels[name].implementation for name in ("decode_attention", "sample", "step_launch")}
        assert chosen == {"decode_attention": "triton", "sample": "triton", "step_launch": "graph"}
        assert "triton for decode_attention: error" in caplog.text and "gemm_" in caplog.text

    def test_keeps_those_of_compressed_attention(self, tmp_path, monkeypatch):
        """The compressor writes four fields, whose views of the KV pool overlap."""
        monkeypatch.setenv("BATON_FUSE_PRODUCTS", "0")
        layers = {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"], "num_hidden_layers": 1}
        model = build_checkpoint(tmp_path / "model", "deepseek_v4", **layers)
        kernels = InlineEngine(model, **self.FLAGS).worker.kernels
        chosen = [kernels[name].implementation for name in ("compress", "top_k", "sparse_attention", "step_launch")]
        assert chosen == ["triton", "triton", "triton", "graph"]

    def test_gives_up_a_wrong_kernel(self, checkpoint, monkeypatch):
        monkeypatch.setenv("BATON_FUSE_PRODUCTS", "0")
        monkeypatch.setattr("baton_kernel.silu_and_mul.fused.silu_and_mul", lambda x: x[:, : x.shape[1] // 2].clone())
        engine = InlineEngine(checkpoint(), selector_type=Selector, **self.FLAGS)
        assert [name for name, choice in engine.worker.kernels.items() if choice.rejected] == ["silu_and_mul"]
        engine.check_greedy(oracle_for(checkpoint()), PROMPTS[:2], [3, 3], TOLERANCES["bfloat16"])


@pytest.mark.parametrize(
    ("family", "dtype", "transport", "decode_gpu"),
    [
        pytest.param("qwen3", "bfloat16", "cuda_ipc", 0, marks=QUICK),
        ("qwen3_next", "float32", "cuda_ipc", 1),
        ("gemma3", "float32", "tcp", 1),
    ],
)
def test_a_hand_off_between_servers(checkpoint, new_host, family, dtype, transport, decode_gpu):
    model, host = checkpoint(family), new_host(gpus=1 + decode_gpu)
    flags = SMALL | {"dtype": dtype, "disaggregation_transfer_backend": transport, "env": host.environment()}
    flags |= {"disaggregation_enable_kv_checksum": True, "disaggregation_peer_timeout": 60}
    workers = Worker(model, "prefill", **flags), Worker(model, "decode", base_gpu_id=decode_gpu, **flags)
    with running(*workers, timeout_s=600) as (prefill, decode):
        check_hand_offs(prefill, decode, oracle_for(model), TOLERANCES[dtype], lengths=(3, 14), new_tokens=3)
        drawn = hand_off(prefill, decode, greedy(PROMPTS[2], 2) | {"return_logprob": False})["output_ids"]
        assert drawn == hand_off(prefill, decode, greedy(PROMPTS[2], 2))["output_ids"]
        assert decode.fallbacks() == 0 and f"over {transport}" in decode.log
        assert decode.metric("baton:graph_steps_total") > 0
        for worker in workers:
            assert not any(choice["rejected"] for choice in worker.get("/server_info").json()["kernels"].values())
        assert [len(host.held_bytes(gpu)) for gpu in range(host.gpus)] == ([1, 1] if decode_gpu else [2])
    assert host.take("kernels").keys() >= {"_copy_pieces", "_attend_tile", "_attend_split", "_best_of_chunk"}
