"""Sampling, drafts, lent memory, the host tier and sparse attention on a GPU, in fp32 against transformers."""

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed_bias
from baton.utils.admin_messages import MemoryTag
from support.audit import StepAudit
from support.block_drafts import trained_pair
from support.drafts import good_pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running

pytestmark = [pytest.mark.stage("1-gpu"), pytest.mark.timeout(900)]

TOLERANCE = 2e-3
SMALL = {"device": "cuda", "page_size": 4, "cuda_graph_max_bs": 4, "chunked_prefill_size": 12, "max_total_tokens": 256}
PROMPTS = [random_prompt(length) for length in (1, 3, 2, 13)]


def test_sampling_draws_what_a_cpu_does(checkpoint):
    everything = {"frequency_penalty": 1, "logit_bias": packed_bias({4: 1.0}), "top_logprobs": 2, "score_from": 0}
    settings = {"top_k": 9, "top_p": 0.9, "seed": 1}, {"temperature": 0.8, "seed": 2}, everything
    submits = [Submit(id, PROMPTS[id + 1], SamplingParams(6 - 2 * id, **own), n=2) for id, own in enumerate(settings)]
    on_gpu = InlineEngine(checkpoint(), dtype="float32", **SMALL)
    replies, expected = on_gpu.run(submits), InlineEngine(checkpoint()).run(submits)
    assert all(replies[key].tokens == reply.tokens for key, reply in expected.items())
    assert on_gpu.executor.sampler.graphs.replays > 0


@pytest.mark.parametrize(("algorithm", "family"), [("eagle", "llama"), ("nextn", "qwen3_5")])
def test_drafts_are_accepted_and_change_nothing(checkpoint, tmp_path, algorithm, family):
    pair = good_pair(algorithm, checkpoint(family), tmp_path)
    engine = InlineEngine(pair.target, dtype="float32", disable_adaptive_speculation=True, **SMALL, **pair.flags)
    engine.check_greedy(oracle_for(pair.target), PROMPTS[1:3], [10, 7], TOLERANCE)
    assert 0 < engine.executor.graph_steps <= engine.core.counters().steps < 10


@pytest.mark.parametrize("algorithm", ["dflash", "dspark"])
def test_block_drafts_are_accepted_and_change_nothing(checkpoint, tmp_path, algorithm):
    pair = trained_pair(algorithm, checkpoint(), tmp_path)
    engine = InlineEngine(pair.target, dtype="float32", disable_adaptive_speculation=True, **SMALL, **pair.flags)
    engine.check_greedy(oracle_for(pair.target), PROMPTS[1:3], [14, 9], TOLERANCE)
    assert engine.core.counters().accepted_drafts and all(runner.replays for runner in engine.executor.runners)


@pytest.mark.parametrize(("family", "block"), [("sdar", 4), ("llada2_moe", 12)])
def test_a_diffusion_model_equals_the_plain_loop(diffusion, family, block):
    engine = InlineEngine((model := diffusion(family, block)).folder, dtype="float32", **SMALL)
    replies = engine.run([Submit(id, prompt, SamplingParams(7, temperature=0)) for id, prompt in enumerate(PROMPTS)])
    assert [replies[id, 0].tokens for id in range(len(PROMPTS))] == [model.reply(prompt, 7) for prompt in PROMPTS]
    assert engine.executor.graph_steps == engine.core.counters().steps


def test_memory_is_lent_and_taken_back(checkpoint):
    engine = InlineEngine(checkpoint(), dtype="float32", **SMALL | {"max_total_tokens": 65_536})
    held_bytes, memory_saver = torch.cuda.memory_reserved(), engine.worker.memory_saver
    memory_saver.keep_released(set(MemoryTag))
    assert torch.cuda.memory_reserved() <= held_bytes - engine.executor.kv_pool.blocks.nbytes
    memory_saver.keep_released(set())
    memory_saver.record_graphs()
    engine.check_greedy(oracle_for(checkpoint()), PROMPTS[:2], [3, 3], TOLERANCE)
    assert engine.executor.graph_steps > 0


def test_pages_come_back_from_the_host_tier(checkpoint):
    tier = {"enable_hierarchical_cache": True, "hicache_ratio": 8, "hicache_storage_prefetch_policy": "wait_complete"}
    flags, prompt = SMALL | tier | {"max_total_tokens": 32, "num_reserved_decode_tokens": 0}, random_prompt(13)
    with running(Worker(checkpoint(), dtype="float32", **flags), timeout_s=600) as worker:
        for tokens in (prompt, random_prompt(29, 1), prompt):
            result = worker.generate(greedy(tokens, 2))
    oracle_for(checkpoint()).check_result(prompt, result, 2, TOLERANCE)
    assert result["meta_info"]["cached_tokens_details"]["host"] == 12


@pytest.mark.parametrize(
    ("family", "hisparse"), [("gpt_oss", False), ("deepseek_v4", False), ("glm_moe_dsa", False), ("glm_moe_dsa", True)]
)
def test_sinks_and_sparse_attention_through_graphs(checkpoint, family, hisparse):
    flags = {"device": "cuda", "dtype": "float32", "cuda_graph_max_bs": 4, "chunked_prefill_size": 12}
    flags |= {"max_running_requests": 3, "context_length": 64, "enable_hisparse": hisparse}
    config = {"swiglu_limit": 7.0} if family == "gpt_oss" else {}  # transformers 5.17 ignores any other
    audit = StepAudit(engine := InlineEngine(model := checkpoint(family, **config), **flags))
    engine.check_greedy(oracle_for(model), [random_prompt(1), random_prompt(31)], [9, 20], TOLERANCE, audit)
    assert audit.piecewise_steps and audit.graph_batches
