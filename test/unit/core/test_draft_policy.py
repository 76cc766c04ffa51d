"""Drafting follows what pays, on a made-up device with a clock of its own."""

from random import Random

import pytest

from baton.core.config import SpeculativeConfig
from baton.core.plan import Plan, Span, SpanKind, StepResult
from baton.core.speculation import DraftPolicy

MOST = 4


def step_s(decoding, verified, proposed):
    """Bound by memory up to 64 tokens, and by arithmetic beyond; a draft costs a tenth of a step."""
    return max(1, decoding * (1 + verified) / 64) + 0.1 * proposed * max(1, decoding / 64)


def tokens_per_s(policy, decoding, acceptance, steps=1500):
    rng, verified, tokens, elapsed_s = Random(0), 0, 0, 0.0
    for _ in range(steps):
        proposed = policy.choose(decoding)
        accepted = [next((n for n in range(verified) if rng.random() > acceptance), verified) for _ in range(decoding)]
        plan = Plan(spans=(Span(SpanKind.DECODE, 0, 0, 1 + verified, True, verified),) * decoding, proposes=proposed)
        duration_s = step_s(decoding, verified, proposed) * rng.uniform(0.97, 1.03)
        policy.observe([plan], [StepResult([(0,) * (1 + n) for n in accepted], [])], duration_s)
        verified, tokens, elapsed_s = proposed, tokens + decoding + sum(accepted), elapsed_s + duration_s
    return tokens / elapsed_s


def best_fixed(decoding, acceptance):
    return max(decoding * sum(acceptance**n for n in range(k + 1)) / step_s(decoding, k, k) for k in range(MOST + 1))


@pytest.mark.parametrize(("decoding", "acceptance"), [(1, 0.0), (8, 0.05), (64, 0.8), (128, 0.3)])
def test_drafts_that_do_not_pay_cost_under_five_percent(decoding, acceptance):
    plain = decoding / step_s(decoding, 0, 0)
    assert tokens_per_s(DraftPolicy(SpeculativeConfig(MOST)), decoding, acceptance, steps=500) > 0.95 * plain
    assert (
        tokens_per_s(DraftPolicy(SpeculativeConfig(MOST, adapts=False)), decoding, acceptance, steps=50) < 0.8 * plain
    )


def test_it_follows_the_load_and_the_acceptance_as_they_change():
    policy = DraftPolicy(SpeculativeConfig(MOST))
    for decoding, acceptance in [(1, 0.8), (128, 0.8), (24, 0.8), (4, 0.0), (4, 0.9), (4, 0.4)]:
        assert tokens_per_s(policy, decoding, acceptance) > 0.88 * best_fixed(decoding, acceptance), (
            decoding,
            acceptance,
        )


def test_a_trial_ends_even_if_every_step_has_a_prompt():
    policy, chunk, request = (
        DraftPolicy(SpeculativeConfig(MOST)),
        Span(SpanKind.PREFILL, 1, 0, 9, False),
        Span(SpanKind.DECODE, 0, 0, 1 + MOST, True, MOST),
    )
    all_accepted = [StepResult([(0,) * (1 + MOST)], [])]
    policy.observe([Plan(spans=(request,), proposes=MOST)], all_accepted, 1.0)
    assert policy.choose(1) == 0
    for _ in range(10):
        policy.observe([Plan(spans=(Span(SpanKind.DECODE, 0, 0, 1, True), chunk))], [StepResult([(0,)], [])], 1.0)
    assert policy.choose(1) == MOST


def test_a_short_burst_is_spared_any_trial():
    policy = DraftPolicy(SpeculativeConfig(MOST))
    tokens_per_s(policy, 1, 0.0, steps=100)
    assert tokens_per_s(policy, 128, 0.0, steps=50) > 0.98 * 128 / step_s(128, 0, 0)
