"""HiSparse on the CUDA path, where the pool is in pinned host memory: its replies, and the streams that it holds."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from baton.core.kv_cache.layout import FIRST_BLOCK
from baton.core.messages import SamplingParams, Submit
from baton.executor import startup_checks
from baton.executor.warm_up import warm_up
from baton.utils.admin_messages import MemoryTag
from simulated_gpu.host import GIB, KINDS, MIB
from simulated_gpu.state import process
from support.checkpoints import build_checkpoint
from support.drafts import good_pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running, wait_until
from support.topologies import hand_off

pytestmark = [pytest.mark.stage("sim-gpu"), pytest.mark.timeout(900)]

FLAGS = {"device": "cuda", "dtype": "float32", "enable_hisparse": True, "chunked_prefill_size": 12}
FLAGS |= {"cuda_graph_max_bs": 4, "max_running_requests": 3, "context_length": 64}
TOLERANCE = 2e-3
SHARED_INDEXER = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}
BOTH_RATIOS = {"num_hidden_layers": 2, "mlp_layer_types": ["moe"] * 2}
BOTH_RATIOS |= {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}


@torch.inference_mode()
def warmed_up(engine, monkeypatch):
    warm_up(engine.executor, engine.worker.scheduler_config)
    monkeypatch.setattr(process, "is_warm", True)
    engine.executor.kv_pool.wipe()  # and with it the counts
    return engine


@pytest.mark.parametrize(("family", "layers"), [("glm_moe_dsa", SHARED_INDEXER), ("deepseek_v4", BOTH_RATIOS)])
@torch.inference_mode()
def test_graphs_swap_in_and_a_prefix_comes_back_from_host_memory(tmp_path, monkeypatch, family, layers):
    model, prompt = build_checkpoint(tmp_path / "model", family, **layers), random_prompt(17)
    engine = warmed_up(InlineEngine(model, **FLAGS), monkeypatch)
    pool, oracle = engine.executor.kv_pool, oracle_for(model)
    assert pool.blocks.is_cpu and pool.blocks.is_pinned() and all(each.is_cuda for each in pool.device_tensors)
    engine.check_greedy(oracle, [random_prompt(1), random_prompt(2, 1), prompt], [5, 6, 3], TOLERANCE)
    assert engine.executor.graph_steps == engine.core.counters().steps and min(pool.hits_and_misses().tolist()) > 20

    saved, held_bytes = pool.blocks.clone(), torch.cuda.memory_allocated()
    engine.worker.memory_saver.keep_released({MemoryTag.CACHE})
    assert torch.cuda.memory_allocated() <= held_bytes - 0.95 * sum(each.nbytes for each in pool.device_tensors)
    engine.worker.memory_saver.keep_released(set())
    engine.worker.memory_saver.record_graphs()
    torch.cuda.synchronize()
    pool.blocks.copy_(saved)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(pool.mark_filled, range(FIRST_BLOCK, len(saved))).result()
    params = SamplingParams(3, temperature=0, top_logprobs=0)
    replies = engine.run([Submit(0, turn := [*prompt, 7], params, n=2)])
    assert replies[0, 0].report.cached_tokens == 16
    oracle.check_greedy(turn, replies[0, 1].tokens, replies[0, 1].values, TOLERANCE)


def test_an_mtp_head_has_hot_buffers_of_its_own(checkpoint, tmp_path, monkeypatch):
    pair = good_pair("nextn", checkpoint("deepseek_v32", num_hidden_layers=2), tmp_path)
    engine = InlineEngine(pair.target, disable_adaptive_speculation=True, **FLAGS, **pair.flags)
    warmed_up(engine, monkeypatch).check_greedy(oracle_for(pair.target), [random_prompt(9)], [8], TOLERANCE)
    assert engine.core.counters().accepted_drafts and engine.executor.graph_steps
    assert (engine.executor.drafter.runner.caches.pages[0].hot["latent"].counts[0] > 0).all()


def test_a_start_that_compares_keeps_the_kernels(host, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "host", replace(host, compares=True))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BATON_FUSE_PRODUCTS", "0")
    monkeypatch.setattr(startup_checks, "every_size", lambda *sizes, real=startup_checks.every_size: real(*sizes)[:2])
    model = build_checkpoint(tmp_path / "model", "deepseek_v32", num_hidden_layers=1)
    flags = FLAGS | {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "context_length": 16, "max_running_requests": 2}
    kernels = InlineEngine(model, **flags).worker.kernels
    chosen = [kernels[name].implementation for name in ("swap_in", "sparse_attention", "step_launch")]
    assert chosen == ["triton", "triton", "graph"]


LAYER = {"num_hidden_layers": 1, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
TOKENS, NEW_TOKENS, STREAMS = 1024, 4, 16
BOTH = {"dtype": "float32", "page_size": 16, "max_total_tokens": None, "disaggregation_peer_timeout": 120}
DECODE = {"device": "cuda", "num_reserved_decode_tokens": 0, "max_running_requests": 16, "log_level": "debug"}
DECODE |= {"cuda_graph_max_bs": 16, "cuda_graph_max_prefill_tokens": 0, "chunked_prefill_size": 16}
DECODE |= {"decode_log_interval": 1, "mem_fraction_static": (GIB + 10.6 * MIB) / KINDS["H100"].memory_bytes}


def serve(model, prefill, host, prompts, **flags):
    """Returns the replies, the most streams in a step, the tokens in the pool, the GPU's bytes, and the log."""
    worker = Worker(model, "decode", env=host.environment(), **BOTH, **DECODE, **flags)
    with running(worker, timeout_s=600), ThreadPoolExecutor(len(prompts)) as pool:
        (held_bytes,) = host.held_bytes(0).values()
        worker.post("/pause_generation", {})
        replies = [pool.submit(hand_off, prefill, worker, greedy(each, NEW_TOKENS)) for each in prompts]
        wait_until(lambda: worker.load()["num_waiting_reqs"] == len(prompts), 30, worker.load, period_s=0.2)
        worker.post("/continue_generation", {})
        replies = [reply.result() for reply in replies]
        assert worker.fallbacks() == 0 and worker.computed_tokens() == len(prompts)
        tokens = worker.get("/server_info").json()["max_total_num_tokens"]
        return replies, max(host.take("steps")), tokens, held_bytes, worker.log


def test_four_times_the_streams_run_in_the_same_memory_with_equal_output(tmp_path, new_host):
    """Two decode workers with the same share of a GPU are handed the same prompts, all at once.

    The cache has DeepSeek-V3.2's widths. A stream is 64 times the top-k, as 131,072 tokens are there.
    """
    model = build_checkpoint(tmp_path / "model", "deepseek_v32", **LAYER, index_topk=16, max_position_embeddings=TOKENS)
    prompts = [random_prompt(TOKENS - NEW_TOKENS - 1, seed) for seed in range(STREAMS)]
    hisparse = {"enable_hisparse": True, "hisparse_config": json.dumps({"host_to_device_ratio": 32})}
    with running(Worker(model, "prefill", **BOTH)) as prefill:
        for prompt in prompts:  # so that the hand-offs end together
            prefill.generate(greedy(prompt, 1))
        plain, sparse = (
            serve(model, prefill, new_host(absent_weight_bytes=GIB), prompts, **flags) for flags in ({}, hisparse)
        )
    replies, streams, tokens, held_bytes, logs = zip(plain, sparse, strict=True)
    print(f"Without and with HiSparse: {streams} streams, {tokens} tokens, {held_bytes} bytes of the GPU")
    assert streams[1] >= 4 * streams[0] and tokens[1] >= 4 * tokens[0] and held_bytes[1] <= held_bytes[0]
    for prompt, expected, reply in zip(prompts, *replies, strict=True):
        assert reply["output_ids"] == expected["output_ids"]
        oracle_for(model).check_result(prompt, reply, NEW_TOKENS, TOLERANCE)
    counts = [tuple(map(int, each)) for each in re.findall(r"had (\d+) hits and (\d+) misses", logs[1])]
    assert all(last > before for last, before in zip(counts[-1], counts[-3], strict=True))
