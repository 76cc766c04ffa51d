"""Each family gives transformers' logprobs through the paged cache."""

import pytest

from baton.core.messages import SamplingParams, Submit
from support.checkpoints import FAMILIES, WRAPPERS
from support.covering import CACHE_KINDS, covering
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

MODELS = FAMILIES + WRAPPERS
PROMPTS = [random_prompt(length) for length in (1, 2, 9, 16, 17, 45, 130)]
NEW_TOKENS = [5, 12, 1, 9, 20, 7, 4]
FLAGS = {
    "plain": {},
    "tiny-pages": {"page_size": 1, "chunked_prefill_size": 7},
    "few-rows": {
        "page_size": 6,
        "chunked_prefill_size": 20,
        "disable_overlap_schedule": True,
        "max_running_requests": 3,
    },
    "no-reuse": {"page_size": 16, "chunked_prefill_size": -1, "disable_radix_cache": True},
}
QUICK = {
    "plain": ("qwen2", "granitemoe", "qwen3_5_vl", "gemma3_vl"),
    "tiny-pages": ("llama", "mistral", "deepseek_v2", "qwen3_5", "deepseek_v4"),
    "few-rows": ("qwen3", "gemma3", "deepseek_v3", "qwen3_next", "glm_moe_dsa", "gpt_oss"),
    "no-reuse": ("granite", "qwen3_moe", "qwen3_5_moe"),
}


@pytest.mark.parametrize(
    ("family", "flags"), covering(MODELS, FLAGS, quick=[(family, flags) for flags in QUICK for family in QUICK[flags]])
)
def test_family_matches_transformers(checkpoint, family, flags):
    engine = InlineEngine(checkpoint(family), **FLAGS[flags])
    for _ in ("cold", "with prefix hits"):
        engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert (engine.core.counters().cached_tokens > 0) == (flags != "no-reuse")


@pytest.mark.parametrize("family", covering(MODELS, quick=CACHE_KINDS))
def test_prefix_hits(checkpoint, family):
    engine, oracle = InlineEngine(checkpoint(family), chunked_prefill_size=16), oracle_for(checkpoint(family))
    has_state = family.startswith(("qwen3_5", "qwen3_next"))

    def cached_tokens(prompt):
        before = engine.core.counters().cached_tokens
        engine.check_greedy(oracle, [prompt], [7])
        return engine.core.counters().cached_tokens - before

    opening = random_prompt(26)
    first = opening + random_prompt(17)
    assert [cached_tokens(first), cached_tokens(first)] == [0, 40]
    # State is kept where prompts end, and where one has been seen to part from another.
    assert cached_tokens(opening + random_prompt(9, 1)) == (0 if has_state else 24)
    assert cached_tokens(opening + random_prompt(9, 2)) == 24
    reply = engine.sample(first, max_new_tokens=7, temperature=0).tokens
    assert cached_tokens(first + reply + random_prompt(5)) == (40 if has_state else 48)


@pytest.mark.parametrize("family", covering(MODELS, quick=(*CACHE_KINDS, "mistral")))
def test_retracted_requests_finish_right(checkpoint, family):
    """Only two recurrent states fit, so a request resumes in memory that has held another's."""
    flags = {"max_total_tokens": 24 if family == "mistral" else 32, "num_reserved_decode_tokens": 0}
    engine = InlineEngine(checkpoint(family), chunked_prefill_size=8, **flags)
    engine.check_greedy(oracle_for(checkpoint(family)), [random_prompt(3, seed) for seed in range(6)], [26] * 6)
    assert engine.core.counters().retractions > 0


@pytest.mark.parametrize("family", covering(MODELS, quick=CACHE_KINDS))
def test_samples_share_a_prompt_and_then_part(checkpoint, family):
    engine, oracle = InlineEngine(checkpoint(family), chunked_prefill_size=8), oracle_for(checkpoint(family))
    prompts = [random_prompt(length) for length in (1, 17, 23)]  # they share nothing, whole pages, and part of one
    params = SamplingParams(12, seed=1, top_logprobs=0)
    replies = engine.run([Submit(id, prompt, params, n=3) for id, prompt in enumerate(prompts)])
    for (id, _), reply in replies.items():
        oracle.check_sampled(prompts[id], reply.tokens, reply.values)
    assert len({tuple(reply.tokens) for reply in replies.values()}) == 9
    assert engine.core.counters().prefill_tokens == sum(len(prompt) - 1 + 3 for prompt in prompts)


@pytest.mark.parametrize("family", covering(("mistral", "gemma3"), quick=["gemma3"]))
def test_windows_let_a_prompt_outgrow_the_pool(checkpoint, family):
    engine = InlineEngine(checkpoint(family), max_total_tokens=64, chunked_prefill_size=32)
    prompts = [random_prompt(5), random_prompt(150), random_prompt(140)]
    engine.check_greedy(oracle_for(checkpoint(family)), prompts, [30, 4, 4])


def test_biases_everywhere(checkpoint):
    model = checkpoint("llama", attention_bias=True, mlp_bias=True)
    InlineEngine(model).check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS)


@pytest.mark.parametrize("family", covering(("llama", *CACHE_KINDS), quick=["llama"]))
def test_a_chunk_longer_than_one_batch_of_queries(checkpoint, family):
    model = checkpoint(family, max_position_embeddings=2048)
    engine = InlineEngine(model, max_total_tokens=4096, chunked_prefill_size=-1)
    engine.check_greedy(oracle_for(model), [random_prompt(1300), random_prompt(513)], [3, 3], tolerance=1e-3)


def test_bfloat16_stays_close(checkpoint):
    model = checkpoint("qwen3", dtype="bfloat16")
    InlineEngine(model, dtype="bfloat16").check_greedy(oracle_for(model), PROMPTS, NEW_TOKENS, tolerance=0.25)
