"""Sampling options, judged on transformers' logits."""

from collections import Counter

import pytest
import torch
import transformers
from llguidance import LLMatcher
from msgspec.structs import replace

from baton.core.messages import FinishReason, Grammar, SamplingParams, Submit
from baton.core.tokens import packed_bias
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt

PROMPT = random_prompt(14)


@pytest.fixture(scope="module")
def engine(checkpoint):
    return InlineEngine(checkpoint(), max_total_tokens=8192, num_reserved_decode_tokens=0)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return oracle_for(checkpoint())


@pytest.mark.parametrize(
    ("frequency", "presence", "repetition"), [(1.5, 0, 1), (0, 2, 1), (0, 0, 1.8), (-0.4, 0.9, 0.8)]
)
def test_penalties(engine, oracle, frequency, presence, repetition):
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence, "repetition_penalty": repetition}
    plain = SamplingParams(60, temperature=0)
    replies = engine.run([Submit(0, PROMPT, plain), Submit(1, PROMPT, SamplingParams(60, temperature=0, **penalties))])
    tokens = replies[1, 0].tokens
    assert tokens != replies[0, 0].tokens == engine.sample(PROMPT, max_new_tokens=60, temperature=0).tokens
    for index, logits in enumerate(oracle.logits(PROMPT, tokens)):
        history = torch.tensor([PROMPT + tokens[:index]])
        scores = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))(history, logits[None].clone())[0]
        for token, count in Counter(tokens[:index]).items():
            scores[token] -= frequency * count + presence
        assert scores.argmax() == tokens[index]


@pytest.mark.parametrize(
    ("params", "warper"),
    [
        ({}, None),
        ({"top_k": 5}, transformers.TopKLogitsWarper(5)),
        ({"top_p": 0.4}, transformers.TopPLogitsWarper(0.4)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_draws_follow_the_distribution(engine, oracle, params, warper):
    draws = 2000
    replies = engine.run([Submit(0, PROMPT, SamplingParams(1, temperature=0.6, seed=1, **params), n=draws)])
    shares = torch.bincount(torch.tensor([reply.tokens[0] for reply in replies.values()]), minlength=288) / draws
    scores = oracle.logits(PROMPT, [0]) / 0.6
    expected = (warper(None, scores) if warper else scores).softmax(-1)[0]
    assert not shares[expected == 0].any()
    assert ((shares - expected).abs() <= 4.5 * (expected / draws).sqrt() + 1 / draws).all()


def test_a_seed_decides_the_reply_whatever_else_runs(engine):
    params = SamplingParams(20, seed=7, top_p=0.95, frequency_penalty=0.5)
    alone = engine.run([Submit(0, PROMPT, params, n=2)])
    others = [Submit(id, random_prompt(id), SamplingParams(id, seed=7, top_k=3)) for id in range(1, 20)]
    crowded = engine.run([*others, Submit(0, PROMPT, params, n=2)])
    assert [crowded[0, sample].tokens for sample in (0, 1)] == [alone[0, sample].tokens for sample in (0, 1)]
    reseeded = engine.sample(PROMPT, max_new_tokens=20, seed=8, top_p=0.95, frequency_penalty=0.5)
    assert len({tuple(reply.tokens) for reply in (alone[0, 0], alone[0, 1], reseeded)}) == 3


def test_a_resumed_sample_goes_on_as_it_would_have(engine):
    params = SamplingParams(30, seed=3, presence_penalty=1.0, repetition_penalty=1.2)
    whole = engine.run([Submit(0, PROMPT, params, n=3)])[0, 2].tokens
    rest = engine.run([Submit(0, PROMPT, params, replies={2: whole[:11]})])[0, 2].tokens
    assert rest == whole[11:]


def test_bias_forces_and_bans(engine):
    favourite = engine.sample(PROMPT, max_new_tokens=1, temperature=0).tokens[0]
    assert engine.sample(PROMPT, max_new_tokens=3, logit_bias=packed_bias({77: 100.0})).tokens == [77] * 3
    assert engine.sample(
        PROMPT, max_new_tokens=1, temperature=0, logit_bias=packed_bias({favourite: -100.0})
    ).tokens != [favourite]


@pytest.mark.parametrize("least", [0, 1, 5])
def test_a_stop_token_waits_for_the_least_length(engine, least):
    reply = engine.sample(
        PROMPT, max_new_tokens=9, min_new_tokens=least, stop_token_ids=(77,), logit_bias=packed_bias({77: 100.0})
    )
    assert reply.tokens.index(77) == least == len(reply.tokens) - 1
    assert (reply.finish.reason, reply.finish.matched) == (FinishReason.STOP, 77)


def test_each_request_gets_its_own_number_of_unpenalized_logprobs(engine, oracle):
    counts = [None, 0, 5, 129]
    params = [SamplingParams(4, temperature=0.5, top_k=1, frequency_penalty=1, top_logprobs=count) for count in counts]
    replies = engine.run([Submit(id, PROMPT, each) for id, each in enumerate(params)])
    assert replies[0, 0].logprobs == []
    for id, count in list(enumerate(counts))[1:]:
        reply = replies[id, 0]
        expected = (oracle.logits(PROMPT, reply.tokens) / 0.5).log_softmax(-1)
        for token, logprob, row in zip(reply.tokens, reply.logprobs, expected, strict=True):
            assert logprob.value == pytest.approx(row[token].item(), abs=2e-4)
            assert [value for _, value in logprob.top] == pytest.approx(row.topk(count).values.tolist(), abs=2e-4)
            assert [value for _, value in logprob.top] == pytest.approx(
                [row[t].item() for t, _ in logprob.top], abs=2e-4
            )


def test_working_on_one_row_at_a_time_changes_nothing(engine, monkeypatch):
    """The longest row comes first, and has the least penalty."""
    grammar = Grammar(LLMatcher.grammar_from_regex("[a-z ]+"))
    submits = [
        Submit(
            id,
            random_prompt(40 - 9 * id),
            replace(common, frequency_penalty=id / 2, logit_bias=packed_bias({70 + id: 2.0})),
        )
        for id, common in enumerate(
            SamplingParams(12, seed=1, top_p=0.9, repetition_penalty=1.3, top_logprobs=2, grammar=each)
            for each in (grammar, None, grammar, grammar)
        )
    ]
    engine.run(submits)  # so that both runs find the same prefixes
    together = engine.run(submits)
    monkeypatch.setattr("baton.device.tensors.SCRATCH_BYTES", 1)
    monkeypatch.setattr("baton_kernel.sample.reference._MAX_LOGITS", 1)
    for key, reply in engine.run(submits).items():
        assert reply.tokens == together[key].tokens and reply.values == pytest.approx(together[key].values, abs=1e-5)


def test_samples_take_their_prompt_and_their_biases_from_each_others_rows(engine):
    banned, plans = tuple((token, -100.0) for token in range(40, 280)), []
    params = SamplingParams(12, seed=3, repetition_penalty=1.5, logit_bias=packed_bias(dict(banned)))
    together = engine.run(
        [Submit(0, PROMPT, params, n=3)], lambda plan: plans.append(plan) or engine.executor.launch(plan)
    )
    sent = [(len(new.tokens), new.params.biased_tokens) for plan in plans for new in plan.new_requests]
    assert sent == [(len(PROMPT), len(banned)), (0, 0), (0, 0)]
    for sample in range(3):
        alone = engine.run([Submit(0, PROMPT, params, replies={sample: []})])[0, sample].tokens
        assert together[0, sample].tokens == alone and not set(alone) & set(range(40, 280))
