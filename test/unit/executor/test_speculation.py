"""Drafts never change a reply. `test_drafts.py` shows that they are also good."""

import pytest

from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed_bias
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

PROMPTS = [random_prompt(length) for length in (1, 2, 9, 17, 45)]
NEW_TOKENS = [14, 2, 1, 21, 9]
LOOPING = {"logit_bias": packed_bias({7: 9.0, 8: 9.0, 9: 9.0})}  # keeps a reply to a few tokens, so that n-grams recur


def own_draft(model, **flags):
    return InlineEngine(model, speculative_algorithm="STANDALONE", speculative_draft_model_path=str(model), **flags)


def accepted_share(engine):
    counters = engine.core.counters()
    plain_steps = counters.decode_tokens - counters.accepted_drafts - counters.verifications
    return counters.accepted_drafts / (plain_steps + counters.verified_drafts)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {"chunked_prefill_size": 7}),
        ("llama", {"page_size": 1, "disable_overlap_schedule": True, "speculative_num_steps": 5}),
        ("mistral", {"page_size": 6}),
        ("gemma3", {"chunked_prefill_size": 16}),
        ("deepseek_v3", {"speculative_num_draft_tokens": 2}),
    ],
)
def test_a_model_that_drafts_for_itself_is_nearly_always_right(checkpoint, family, flags):
    engine = own_draft(checkpoint(family), **flags)
    for _ in ("cold", "with prefix hits"):
        engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS)
    assert accepted_share(engine) > 0.9 and engine.core.counters().cached_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_next"])
@pytest.mark.parametrize(
    "flags", [{}, {"max_total_tokens": 72, "num_reserved_decode_tokens": 0}], ids=["roomy", "tight"]
)
def test_rejected_drafts_leave_no_trace_in_samples_penalties_or_logprobs(checkpoint, family, flags):
    options = [
        {"temperature": 0},
        {"temperature": 0.6, "seed": 1, "top_k": 3},
        {"temperature": 0, "frequency_penalty": 0.1, "repetition_penalty": 1.05},
        {"temperature": 1, "seed": 2, "stop_token_ids": (9,), "min_new_tokens": 11},
    ]
    submits = [
        Submit(id, random_prompt(5 + 3 * id), SamplingParams(30, top_logprobs=2, **LOOPING, **own), n=2)
        for id, own in enumerate(options)
    ]
    engine = InlineEngine(checkpoint(family), speculative_algorithm="NGRAM", **flags)
    drafted, plain = engine.run(submits), InlineEngine(checkpoint(family)).run(submits)
    for key, reply in plain.items():
        assert (drafted[key].tokens, drafted[key].finish.reason) == (reply.tokens, reply.finish.reason)
        assert drafted[key].values == pytest.approx(reply.values, abs=2e-4)
        assert [[t for t, _ in entry.top] for entry in drafted[key].logprobs] == [
            [t for t, _ in entry.top] for entry in reply.logprobs
        ]
    assert 0.1 < accepted_share(engine) < 0.9
    assert bool(engine.core.counters().retractions) == bool(flags) or family == "qwen3_next"


def test_a_sampled_reply_meets_the_same_noise_in_its_draft(checkpoint):
    engine = own_draft(checkpoint())
    params = {"max_new_tokens": 40, "temperature": 1.0, "top_p": 0.9, "seed": 3}
    assert engine.sample(PROMPTS[2], **params).tokens == InlineEngine(checkpoint()).sample(PROMPTS[2], **params).tokens
    assert accepted_share(engine) > 0.9


def test_a_reply_may_fill_the_context_and_the_pool(checkpoint):
    own_draft(checkpoint(), max_total_tokens=32).check_greedy(oracle_for(checkpoint()), [random_prompt(9)], [23])


def test_a_draft_that_has_paused_catches_up_a_little_in_each_step(checkpoint, monkeypatch):
    engine, redrafts = own_draft(checkpoint(), disaggregation_fallback_chunk_size=4), []
    plan = engine.core.plan
    monkeypatch.setattr(engine.core, "plan", lambda: plan(None, 3 * (engine.core.counters().steps >= 4)))

    def launch(plan):
        redrafts.append(sum(span.redraft[1] - span.redraft[0] for span in plan.spans if span.redraft))
        return engine.executor.launch(plan)

    engine.check_greedy(oracle_for(checkpoint()), PROMPTS[3:], [40, 40], launch=launch)
    assert max(redrafts) == 16 and sum(redrafts) > 62
    counters = engine.core.counters()
    assert counters.accepted_drafts > 2.6 * counters.verifications
