"""Logprobs of prompts and of chosen tokens, and the temperature's part in those of a reply."""

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from support.checkpoints import FAMILIES
from support.covering import covering
from support.inline import InlineEngine
from support.logprobs import unpacked
from support.oracle import oracle_for, random_prompt

CHOSEN = (7, 200, 7)


def assert_reports(logprobs, expected, tokens, top):
    assert len(logprobs) == len(tokens)
    for logprob, row, token in zip(logprobs, expected, tokens, strict=True):
        assert logprob.value == pytest.approx(row[token].item(), abs=2e-4)
        assert logprob.chosen == pytest.approx(row[list(CHOSEN)].tolist(), abs=2e-4)
        assert [value for _, value in logprob.top] == pytest.approx(row.topk(top).values.tolist(), abs=2e-4)
        assert [value for _, value in logprob.top] == pytest.approx([row[id].item() for id, _ in logprob.top], abs=2e-4)


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["llama", "qwen3_5"]))
def test_a_prompt_is_scored_from_any_position_whatever_is_cached(checkpoint, family, monkeypatch):
    monkeypatch.setattr("baton.executor.logprobs._SCORED_AT_ONCE", 5)
    engine, prompt = InlineEngine(checkpoint(family), chunked_prefill_size=12), random_prompt(31)
    expected = oracle_for(checkpoint(family)).logits(prompt[:1], prompt[1:]).log_softmax(-1)
    cases = [(0, 0), (0, 2), (9, 1), (29, 0), (30, 1)]
    for _ in ("cold", "warm"):
        submits = [
            Submit(id, prompt, SamplingParams(new, top_logprobs=id, chosen_logprobs=CHOSEN, score_from=start), n=2)
            for id, (start, new) in enumerate(cases)
        ]
        for (id, _), reply in engine.run(submits).items():
            start = cases[id][0]
            scores = unpacked(reply.report.logprobs, len(prompt) - 1 - start, len(CHOSEN))
            assert_reports(scores, expected[start:], prompt[start + 1 :], id)


@pytest.mark.parametrize(("temperature", "original", "divisor"), [(0, False, 1), (0.5, False, 0.5), (0.5, True, 1)])
def test_a_reply_reports_the_distribution_at_its_temperature(checkpoint, temperature, original, divisor):
    engine, prompt = InlineEngine(checkpoint(), return_original_logprob=original), random_prompt(9)
    reply = engine.sample(prompt, max_new_tokens=5, temperature=temperature, top_logprobs=2, chosen_logprobs=CHOSEN)
    expected = torch.log_softmax(oracle_for(checkpoint()).logits(prompt, reply.tokens) / divisor, -1)
    assert_reports(reply.logprobs, expected, reply.tokens, 2)
