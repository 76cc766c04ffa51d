"""FP8 weights, an FP8 cache and bf16 state, each against transformers with the same rounding."""

import pytest
import torch

from support.checkpoints import FAMILIES, WRAPPERS
from support.covering import covering
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.rounding import Bf16StateOracle, Fp8CacheOracle, greedy_replies
from support.variants import as_fp8, as_packed_experts, as_per_expert, as_rounded_on_load, as_shards

PROMPTS = [random_prompt(length) for length in (1, 9, 30)]
NEW_TOKENS = [5, 9, 4]
HYBRIDS = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
# Matrices of several blocks of 128, the last of them ragged.
WIDE = {"hidden_size": 160, "intermediate_size": 288, "initializer_range": 0.1}


def check(folder, twin, **flags):
    InlineEngine(folder, **flags).check_greedy(oracle_for(twin), PROMPTS, NEW_TOKENS)


@pytest.mark.parametrize("family", covering(FAMILIES + WRAPPERS, quick=["deepseek_v3"]))
def test_a_block_scaled_checkpoint(checkpoint, tmp_path, family):
    check(*as_fp8(checkpoint(family), tmp_path))


def test_packed_experts(checkpoint, tmp_path):
    check(*as_fp8(as_packed_experts(checkpoint("qwen3_5_moe"), tmp_path / "packed"), tmp_path))


def test_granites_experts_apart(checkpoint, tmp_path):
    """Each expert's matrices are whole blocks, so they mean the same when cut from the quantized stack."""
    quantized, twin = as_fp8(checkpoint("granitemoe"), tmp_path)
    check(as_per_expert(quantized, tmp_path / "apart"), twin)


@pytest.mark.parametrize(
    ("family", "block"),
    covering(("deepseek_v3", "qwen3_next"), ((128, 128), (24, 40)), quick=[("qwen3_next", (24, 40))]),
)
def test_ragged_blocks_that_straddle_heads(checkpoint, tmp_path, family, block):
    check(*as_fp8(checkpoint(family), tmp_path, block))


def test_bf16_scales_in_another_shard_than_their_weights(checkpoint, tmp_path):
    quantized, twin = as_fp8(checkpoint("deepseek_v3"), tmp_path, scale_dtype=torch.bfloat16)
    # Some come before their weights, and some after.
    sharded = as_shards(quantized, tmp_path / "sharded", lambda name: name.endswith("scale_inv") ^ (".mlp." in name))
    check(sharded, twin)


def test_the_flag_leaves_an_fp8_checkpoint_as_it_is(checkpoint, tmp_path):
    check(*as_fp8(checkpoint("qwen3_5"), tmp_path), quantization="fp8")


@pytest.mark.parametrize("family", covering(FAMILIES + WRAPPERS, quick=["qwen3_next"]))
def test_quantizing_on_load(checkpoint, tmp_path, family):
    model = checkpoint(family, **WIDE)
    check(model, as_rounded_on_load(model, tmp_path), quantization="fp8")


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["gemma3", "deepseek_v3"]))
def test_an_fp8_cache(checkpoint, family):
    engine = InlineEngine(checkpoint(family), kv_cache_dtype="fp8_e4m3", chunked_prefill_size=8, max_total_tokens=4096)
    prompts = [random_prompt(length) for length in range(3, 24, 3)]
    for _ in ("cold", "with prefix hits"):
        oracle_for(checkpoint(family), Fp8CacheOracle).check_replies(greedy_replies(engine, prompts, [5] * 7))
    assert engine.core.counters().cached_tokens > 0


@pytest.mark.parametrize("family", covering(HYBRIDS, quick=["qwen3_5"]))
def test_bf16_state(checkpoint, family):
    flags = {"mamba_ssm_dtype": "bfloat16", "chunked_prefill_size": 10, "disable_radix_cache": True}
    engine = InlineEngine(checkpoint(family), **flags)
    replies = [reply for seed in range(5) for reply in greedy_replies(engine, [random_prompt(11, seed)], [6])]
    oracle_for(checkpoint(family), Bf16StateOracle).check_replies(replies)
