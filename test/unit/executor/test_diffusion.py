"""Diffusion models in the real core and executor, against a plain loop without any cache."""

import pytest
import torch

from baton.core.messages import FinishReason, SamplingParams, Submit
from baton.core.plan import SpanKind
from baton.core.tokens import packed_bias
from baton.executor.sampler import noise_key
from baton.models.config import read_config
from baton.utils.errors import StartupError
from baton_kernel.sample.reference import sample
from support.diffusion import DIFFUSION_FAMILIES, MASK, Rule, with_rule
from support.inline import InlineEngine
from support.oracle import random_prompt


def check(engine, model, prompts, new_tokens=11, rule=Rule()):  # noqa: B008
    """Returns the plans."""
    plans = []
    submits = [Submit(id, prompt, SamplingParams(new_tokens, temperature=0)) for id, prompt in enumerate(prompts)]
    replies = engine.run(submits, lambda plan: plans.append(plan) or engine.executor.launch(plan))
    assert [replies[id, 0].tokens for id in range(len(prompts))] == [model.reply(p, new_tokens, rule) for p in prompts]
    return plans


@pytest.fixture(scope="module")
def engine(diffusion):
    return InlineEngine(diffusion().folder, chunked_prefill_size=10)


@pytest.mark.parametrize("family", DIFFUSION_FAMILIES)
@pytest.mark.parametrize("block", [4, 12])
def test_prompts_that_end_anywhere_in_a_block_get_the_plain_loops_replies(diffusion, family, block):
    model = diffusion(family, block)
    engine = InlineEngine(model.folder, chunked_prefill_size=30)
    plans = check(engine, model, [random_prompt(length) for length in (1, 3, 11, 12, 13, 22, 47, 96)])
    assert any({span.kind for span in plan.spans} == {SpanKind.PREFILL, SpanKind.BLOCK} for plan in plans)


@pytest.mark.parametrize(
    "flags",
    [{"attention_backend": "torch_native"}, {"disable_overlap_schedule": True}, {"page_size": 1}, {"page_size": 16}],
    ids=str,
)
@pytest.mark.parametrize("block", [3, 12])
def test_other_settings_change_nothing(diffusion, flags, block):
    model = diffusion("sdar", block)
    check(InlineEngine(model.folder, **flags), model, [random_prompt(length) for length in (2, 12, 150)])


@pytest.mark.parametrize(
    "rule",
    [Rule(0.3), Rule(0.0), Rule(0.5, 0.0), Rule(0.5, 0.4, 2), Rule(0.7, 0.0, 0), Rule(0.5, 0.2, 3, 4.0)],
    ids=str,
)
def test_each_rule_equals_the_plain_loop(diffusion, tmp_path, rule):
    model, prompts = diffusion("sdar", 6), [random_prompt(length) for length in (5, 6, 8)]
    check(InlineEngine(model.folder, **with_rule(tmp_path, rule)), model, prompts, 16, rule)
    assert [model.reply(prompt, 16, rule) for prompt in prompts] != [model.reply(prompt, 16) for prompt in prompts]


def test_the_config_file_may_set_the_block_size(diffusion, tmp_path):
    model = diffusion()
    engine = InlineEngine(model.folder, **with_rule(tmp_path, Rule(), block_size=8))
    check(engine, model._replace(block=8), [random_prompt(9)])


@pytest.mark.parametrize("overlaps", [True, False])
def test_each_request_takes_its_own_passes_and_one_more_for_each_block(diffusion, tmp_path, overlaps):
    model, rule, prompts = diffusion(), Rule(0.6), [random_prompt(6, seed) for seed in range(3)]
    engine = InlineEngine(model.folder, disable_overlap_schedule=not overlaps, **with_rule(tmp_path, rule))
    spans = [span for plan in check(engine, model, prompts, 18, rule) for span in plan.spans]
    needed = [model.generate(prompt, 18, rule)[1] for prompt in prompts]
    assert len(set(map(sum, needed))) > 1
    for row, passes in enumerate(needed):
        taken = sum(span.kind is SpanKind.BLOCK and span.row == row for span in spans)
        assert taken == sum(passes) + len(passes) - (not overlaps)


def test_short_blocks_replay_graphs(engine, diffusion):
    before = engine.executor.graph_steps
    plans = check(engine, diffusion(), [random_prompt(2), random_prompt(3)])
    assert engine.executor.graph_steps - before == len(plans)


def test_a_mask_token_in_a_prompt_is_only_text(engine, diffusion):
    check(engine, diffusion(), [[5, MASK, 6, 7, MASK, MASK], [MASK, 3]])


def test_the_mask_token_is_never_written(engine):
    reply = engine.sample([1, 2], max_new_tokens=9, logit_bias=packed_bias({MASK: 1000, 7: 100}))
    assert reply.tokens == [7] * 9


def test_a_next_turn_hits_the_blocks_of_a_reply(engine, diffusion):
    prompt = random_prompt(10, "turns")
    turn = [*prompt, *engine.sample(prompt, max_new_tokens=14, temperature=0).tokens, 1, 2]
    reply = engine.sample(turn, max_new_tokens=5, temperature=0)
    assert (reply.tokens, reply.report.cached_tokens) == (diffusion().reply(turn, 5), 20)


def test_a_stop_token_ends_a_reply_in_mid_block_unless_that_is_too_soon(engine, diffusion):
    prompt = random_prompt(8)
    whole = diffusion().reply(prompt, 12)
    stop = next(token for at, token in enumerate(whole) if at % 4 < 3 and whole.index(token) > 0)
    reply = engine.sample(prompt, max_new_tokens=12, temperature=0, stop_token_ids=(stop,))
    assert (reply.tokens, reply.finish.reason) == (whole[: whole.index(stop) + 1], FinishReason.STOP)
    longer = engine.sample(prompt, max_new_tokens=12, min_new_tokens=12, temperature=0, stop_token_ids=(stop,))
    assert len(longer.tokens) == 12 and stop not in longer.tokens


def test_samples_follow_their_seed_as_in_the_plain_loop(engine, diffusion):
    def choose(number):
        def draw(logits, positions):
            settings = 2.0, 20, 1.0, 0.0, noise_key(7, number)
            return sample(logits, *(torch.tensor([each] * 4) for each in settings), positions, True), 2.0

        return draw

    prompt = random_prompt(14)
    replies = engine.run([Submit(0, prompt, SamplingParams(9, temperature=2.0, top_k=20, seed=7), n=3)])
    expected = [diffusion().generate(prompt, 9, choose=choose(number))[0] for number in range(3)]
    assert [replies[0, number].tokens for number in range(3)] == expected
    assert len(set(map(tuple, expected))) == 3


def test_preemption_in_mid_block_changes_nothing(diffusion):
    engine = InlineEngine(diffusion().folder, max_total_tokens=64, num_reserved_decode_tokens=0)
    check(engine, diffusion(), [random_prompt(length) for length in (5, 8, 10, 15)], 30)
    assert engine.core.counters().retractions


def test_a_reply_may_fill_the_context(diffusion):
    check(InlineEngine(diffusion().folder, context_length=22), diffusion(), [random_prompt(9)], 13)


def test_only_the_tokens_that_a_reply_gains_count_as_decoded(diffusion):
    check(engine := InlineEngine(diffusion().folder), diffusion(), [random_prompt(6)], 10)
    assert engine.core.counters().decode_tokens == 10


@pytest.mark.parametrize(
    "keys", [{"expert_capacity": 2}, {"norm_head": True}, {"block_size": 1}, {"mask_token_id": 288}], ids=str
)
def test_a_config_that_cannot_be_served_is_refused(diffusion, keys):
    with pytest.raises(StartupError, match=next(iter(keys))):
        read_config(diffusion("llada2_moe").folder, keys)
