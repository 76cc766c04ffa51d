"""Sparse attention and 4-bit weights on the CUDA path, with graphs and our kernels, against transformers."""

import pytest
import torch

from baton.executor.warm_up import warm_up
from simulated_gpu.state import process
from support.audit import StepAudit
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.quantized import quantize

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

FLAGS = {"device": "cuda", "dtype": "float32", "cuda_graph_max_bs": 2, "max_running_requests": 3}
SPARSE = {"_rotate_heads", "_index_scores", "_top_k", "_attend_sparsely"}
COMPRESSED = SPARSE | {"_compress", "_project_streams", "_weigh_streams", "_mix_streams"}
DENSE = {"_attend_tile", "_attend_split"}


@pytest.mark.parametrize(
    ("family", "format", "kernels"),
    [
        ("deepseek_v4", None, COMPRESSED),
        ("glm_moe_dsa", None, SPARSE),
        ("gpt_oss", "mxfp4", DENSE | {"_grouped_gemm"}),
        ("qwen3_moe", "ct-nvfp4", DENSE | {"_dense_gemm", "_grouped_gemm"}),
    ],
)
def test_chunks_and_decode_steps_through_graphs(checkpoint, tmp_path, monkeypatch, family, format, kernels):
    model, twin = quantize(checkpoint(family), tmp_path, format) if format else [checkpoint(family)] * 2
    audit = StepAudit(engine := InlineEngine(model, chunked_prefill_size=12, **FLAGS))
    warm_up(engine.executor, engine.worker.scheduler_config)
    monkeypatch.setattr(process, "is_warm", True)
    monkeypatch.setattr("simulated_gpu.kernels._ran", ran := set())
    # The longer prompt passes every window and top-k, and its reply ends a group of 4 and one of 16.
    engine.check_greedy(oracle_for(twin), [random_prompt(1), random_prompt(15)], [3, 4], 2e-3, audit)
    assert audit.piecewise_steps and audit.graph_batches and kernels <= ran
    held = {tensor.dtype for tensor in engine.worker.memory_saver._parameters.tensors()}
    assert (torch.uint8 in held) == bool(format)
