"""HiSparse on a CPU, where both memories are plain: replies against transformers and a plain pool, and the budget."""

import json

import pytest
import torch

from baton.config.hisparse import HiSparseConfig, read_hisparse
from baton.core.kv_cache.layout import FIRST_BLOCK
from baton.core.messages import SamplingParams, Submit
from baton.executor.hisparse import HiSparsePool, place_fields
from baton.models.config import read_config
from baton.models.mixers import CacheTypes, cache_layout, default_page_size
from baton.parallel.topology import ParallelRank
from baton.utils.admin_messages import MemoryTag
from baton.utils.errors import StartupError
from baton_kernel import load_kernels
from support.drafts import good_pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.published_shapes import SHAPES

FAMILIES = "glm_moe_dsa", "deepseek_v4", "deepseek_v32"
slow = pytest.mark.stage("integration")
every_family = pytest.mark.parametrize("family", [FAMILIES[0], *(pytest.param(f, marks=slow) for f in FAMILIES[1:])])
PROMPTS = [random_prompt(length) for length in (1, 45, 18, 70)]


def with_hisparse(model, options=None, **flags):
    return InlineEngine(model, enable_hisparse=True, hisparse_config=json.dumps(options or {}), **flags)


def greedy(prompts, new_tokens=10, n=1):
    params = SamplingParams(new_tokens, temperature=0, top_logprobs=0)
    return [Submit(id, prompt, params, n=n) for id, prompt in enumerate(prompts)]


def assert_same(replies, expected):
    assert {key: (r.tokens, r.values) for key, r in replies.items()} == {
        key: (r.tokens, r.values) for key, r in expected.items()
    }


def hits_and_misses(engine):
    return engine.executor.kv_pool.hits_and_misses().tolist()


@every_family
def test_replies_are_the_same_in_reused_rows_and_after_prefix_hits(checkpoint, family):
    model, flags = checkpoint(family), {"max_running_requests": 2, "chunked_prefill_size": 24}
    engine, plain = with_hisparse(model, **flags), InlineEngine(model, **flags)
    assert_same(first := engine.run(greedy(PROMPTS)), plain.run(greedy(PROMPTS)))
    assert min(hits_and_misses(engine)) > 100
    turns = [[*PROMPTS[id], *first[id, 0].tokens, 5, 6] for id in (3, 1)]
    assert_same(second := engine.run(greedy(turns, 5, n=2)), plain.run(greedy(turns, 5, n=2)))
    for id, turn in enumerate(turns):
        assert second[id, 0].report.cached_tokens > 40
        oracle_for(model).check_greedy(turn, second[id, 1].tokens, second[id, 1].values)


@every_family
def test_the_pool_holds_everything_and_filled_blocks_reach_the_mirror(checkpoint, family):
    """As a cache tier does, this takes the blocks out of host memory, and later puts them back."""
    engine, prompt = with_hisparse(checkpoint(family)), PROMPTS[3]
    pool, expected = engine.executor.kv_pool, engine.run(greedy([prompt]))[0, 0]
    with torch.inference_mode():
        saved = pool.blocks.clone()
        pool.wipe()
        pool.blocks.copy_(saved)
    pool.mark_filled(range(FIRST_BLOCK, len(saved)))
    reply = engine.run(greedy([prompt]))[0, 0]
    assert reply.report.cached_tokens > 60 and reply.tokens == expected.tokens
    assert reply.values == pytest.approx(expected.values, abs=1e-4)


@slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "flags", [{"kv_cache_dtype": "fp8_e4m3"}, {"page_size": 1}, {"page_size": 6}, {"max_total_tokens": 128}], ids=str
)
def test_other_caches_and_preemption(checkpoint, family, flags):
    flags = flags | {"num_reserved_decode_tokens": 0}
    engine, plain = with_hisparse(checkpoint(family), **flags), InlineEngine(checkpoint(family), **flags)
    assert_same(engine.run(greedy(PROMPTS[:3], 40)), plain.run(greedy(PROMPTS[:3], 40)))
    assert min(hits_and_misses(engine)) > 100
    assert engine.core.counters().retractions or "max_total_tokens" not in flags or family == "deepseek_v4"


@slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("algorithm", ["nextn", "ngram", "standalone"])
def test_drafts_are_rewritten_and_may_overflow_the_buffer(checkpoint, tmp_path, family, algorithm):
    model, flags = checkpoint(family), {"speculative_algorithm": algorithm}
    if algorithm == "nextn":
        model = good_pair(algorithm, model, tmp_path).target
    elif algorithm == "standalone":  # its keys and values are read whole, and so are mirrored
        flags["speculative_draft_model_path"] = str(checkpoint("llama"))
    flags |= {"disable_adaptive_speculation": True, "max_running_requests": 3}
    top_k = json.loads((model / "config.json").read_text())["index_topk"]
    engine, plain = with_hisparse(model, {"device_buffer_size": top_k + 1}, **flags), InlineEngine(model, **flags)
    assert_same(replies := engine.run(greedy(PROMPTS, 24)), plain.run(greedy(PROMPTS, 24)))
    oracle_for(model).check_greedy(PROMPTS[3], replies[3, 0].tokens, replies[3, 0].values)
    assert engine.core.counters() == plain.core.counters() and min(hits_and_misses(engine)) > 100
    if family != "deepseek_v4":  # whose slots for unfinished keys may differ
        assert torch.equal(*(each.executor.kv_pool.blocks[FIRST_BLOCK:] for each in (engine, plain)))


@slow
def test_the_mirror_and_the_buffers_are_lent_and_taken_back(checkpoint):
    engine = with_hisparse(model := checkpoint("deepseek_v4"))
    engine.worker.memory_saver.keep_released({MemoryTag.CACHE})
    assert not any(tensor.untyped_storage().nbytes() for tensor in engine.executor.kv_pool.device_tensors)
    engine.worker.memory_saver.keep_released(set())
    engine.check_greedy(oracle_for(model), PROMPTS, [6] * 4)


@slow
def test_host_memory_limits_the_pool(checkpoint, monkeypatch, caplog):
    free = iter([1 << 30, 400_000, 1 << 30, 1000])  # for the device, which here is the host too, and for pinning
    monkeypatch.setattr("baton.executor.memory.free_host_bytes", lambda: next(free))
    engine = with_hisparse(checkpoint("glm_moe_dsa"))
    assert 290_000 < engine.executor.kv_pool.blocks.nbytes <= 300_000 and "Host memory limits HiSparse" in caplog.text
    with pytest.raises(StartupError, match="No host memory is left"):
        with_hisparse(checkpoint("glm_moe_dsa"))


@pytest.mark.parametrize(
    ("name", "tokens", "ratio", "streams"),
    [
        ("DeepSeek-V3.2", 32_768, 8, (15, 53)),
        ("DeepSeek-V3.2", 131_072, 32, (3, 18)),
        ("GLM-5.2-NVFP4", 32_768, 8, (13, 78)),
        ("GLM-5.2-NVFP4", 131_072, 32, (3, 39)),
        ("DeepSeek-V4-Flash", 32_768, 8, (163, 432)),
        ("DeepSeek-V4-Flash", 131_072, 32, (43, 145)),
    ],
)
def test_the_streams_of_published_models_in_40_gib(tmp_path, name, tokens, ratio, streams):
    """These are the manual's figures, without HiSparse and with it."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    config, types, budget_bytes = read_config(tmp_path), CacheTypes(*[torch.bfloat16] * 3), 40 << 30
    layout = cache_layout(config, ParallelRank(), types, default_page_size(config, types))
    placement = place_fields(HiSparseConfig(host_to_device_ratio=ratio), layout, types, config, None)
    blocks, rows = placement.divide(budget_bytes, 4096, placement.block_bytes)
    pool = HiSparsePool(placement, blocks - FIRST_BLOCK, rows, torch.device("meta"), load_kernels("torch"), 1, True)
    assert 0.99 < sum(tensor.nbytes for tensor in pool.device_tensors) / budget_bytes <= 1
    each = layout.blocks_for(tokens)
    assert (budget_bytes // layout.block_bytes // each, min(rows, blocks // each)) == streams


@pytest.mark.parametrize(
    ("family", "options", "phrase"),
    [
        ("llama", {}, "needs sparse attention, which LlamaForCausalLM does not have"),
        ("glm_moe_dsa", {"top_k": 2048}, "give the model's 8"),
        ("glm_moe_dsa", {"device_buffer_size": 7}, "at least the top_k, which is 8"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(checkpoint, family, options, phrase):
    with pytest.raises(StartupError, match=phrase):
        with_hisparse(checkpoint(family), options)


@pytest.mark.parametrize(
    ("is_enabled", "text", "phrase"),
    [
        (True, "[]", "must be a JSON object"),
        (True, '{"buffer": 1}', "unknown field `buffer`"),
        (True, '{"top_k": true}', "top_k"),
        (True, '{"device_buffer_size": 0}', "device_buffer_size"),
        (True, '{"host_to_device_ratio": NaN}', "host_to_device_ratio"),
        (False, '{"top_k": 2048}', "needs --enable-hisparse"),
    ],
)
def test_wrong_options_are_named(is_enabled, text, phrase):
    with pytest.raises(StartupError, match=phrase):
        read_hisparse(is_enabled, text)


def test_sglangs_options_are_taken():
    text = '{"top_k": 2048, "device_buffer_size": 6144, "host_to_device_ratio": 10, "swap_in_block_size": 960}'
    options = read_hisparse(True, text)
    assert (options.buffer_size(2048), options.host_to_device_ratio) == (6144, 10)
    assert read_hisparse(True, "{}").buffer_size(512) == 1024 and read_hisparse(False, "{}") is None
