"""DFlash and DSpark in the real core and executor, against transformers' DFlash."""

from random import Random

import pytest
import torch

from baton.core.messages import SamplingParams, Submit
from baton.utils.errors import StartupError
from support.block_drafts import PlainBlockDraft, trained_pair
from support.drafts import Pair, build_eagle
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import reconfigure

FIXED = {"disable_adaptive_speculation": True}
PROMPTS = [random_prompt(length) for length in (2, 9, 30)]


def steps_of(engine, prompt, new_tokens):
    """For each step that drafts: the tokens up to its newest, the head's logits, and the drafts that it gave."""
    model, logits, results = engine.executor.drafter._model, [], []
    project = model.logits
    model.logits = lambda features: logits.append(project(features).clone()) or logits[-1]

    def launch(plan):
        results.append((plan, wait := engine.executor.launch(plan)))
        return wait

    engine.run([Submit(0, prompt, SamplingParams(new_tokens, temperature=0))], launch)
    tokens, steps = list(prompt), []
    for plan, wait in results:
        tokens += wait().tokens[0] if wait().tokens else ()
        if plan.spans[0].proposes:
            steps.append((torch.tensor([tokens]), logits[len(steps)], list(wait().drafts[0])))
    assert len(steps) > 3
    return steps


@pytest.mark.parametrize("flags", [{}, {"attention_backend": "torch_native"}], ids=["graphs", "eager"])
@pytest.mark.parametrize("is_native", [True, False], ids=["transformers", "z-lab"])
@pytest.mark.parametrize("window", [None, 9])
@torch.inference_mode()
def test_the_logits_of_dflash_equal_those_of_transformers(checkpoint, tmp_path, flags, is_native, window):
    plain = PlainBlockDraft(checkpoint(num_hidden_layers=4), window=window, is_native=is_native)
    engine = InlineEngine(plain.target, chunked_prefill_size=8, **plain.save(tmp_path).flags | FIXED | flags)
    for tokens, logits, drafts in steps_of(engine, random_prompt(21), 12):
        torch.testing.assert_close(logits, plain(tokens)[0][0], atol=2e-4, rtol=0)
        assert drafts == logits.argmax(1).tolist()
    assert all(bool(runner.replays) == (not flags) for runner in engine.executor.drafter.runners)


@pytest.mark.parametrize(("markov", "from_anchor"), [("vanilla", True), ("gated", True), ("rnn", True), ("rnn", False)])
@torch.inference_mode()
def test_dspark_gives_the_drafts_that_its_confidence_finds_worth_verifying(checkpoint, tmp_path, markov, from_anchor):
    plain = PlainBlockDraft(checkpoint(num_hidden_layers=4), markov=markov, from_anchor=from_anchor)
    engine = InlineEngine(plain.target, **plain.save(tmp_path).flags | FIXED)
    steps = steps_of(engine, random_prompt(21), 16)
    for tokens, _, drafts in steps:
        logits, confidence = plain(tokens)
        assert drafts == logits[0].argmax(1)[confidence[0].sigmoid().cumprod(0) >= 0.1].tolist()
    counts = [len(drafts) for *_, drafts in steps]
    assert len(set(counts)) > 1
    verified = engine.core.counters().verified_drafts
    assert sum(counts[:-5]) <= verified <= sum(counts)  # the last are cut short by the reply's end


@pytest.fixture(scope="module", params=["dflash", "dspark"])
def trained(request, checkpoint, tmp_path_factory):
    return trained_pair(request.param, checkpoint(), tmp_path_factory.mktemp(request.param))


def test_a_trained_head_is_accepted_far_above_chance_and_changes_no_reply(trained):
    engine = InlineEngine(trained.target, chunked_prefill_size=16, **trained.flags | FIXED)
    engine.check_greedy(oracle_for(trained.target), PROMPTS, [40, 25, 33])
    counters = engine.core.counters()
    assert counters.accepted_drafts > counters.verifications > 0  # by chance it would be 1 in 288
    assert counters.decode_tokens == pytest.approx(40 + 25 + 33 - 3, abs=3)


@pytest.mark.parametrize("size", [{}, {"speculative_num_draft_tokens": 2}], ids=["as-trained", "one-draft"])
@pytest.mark.parametrize("graphs", [{}, {"disable_cuda_graph": True}], ids=["graphs", "eager"])
def test_a_batch_may_get_any_number_of_drafts_in_each_step(trained, size, graphs):
    engine = InlineEngine(trained.target, **trained.flags | size | graphs)
    plan, most, draw = engine.core.plan, engine.worker.scheduler_config.drafting.max_drafts, Random(0)
    engine.core.plan = lambda: plan(None, draw.choice([1, draw.randint(0, most)]))
    submits = [Submit(id, prompt, SamplingParams(25, temperature=0.3, seed=1)) for id, prompt in enumerate(PROMPTS)]
    drafted, plain = (each.run(submits) for each in (engine, InlineEngine(trained.target)))
    assert all(drafted[key].tokens == reply.tokens for key, reply in plain.items())
    assert engine.core.counters().accepted_drafts


def test_a_large_batch_verifies_shorter_drafts(checkpoint, tmp_path):
    pair, sizes = PlainBlockDraft(checkpoint(), 15).save(tmp_path), []
    engine = InlineEngine(pair.target, max_total_tokens=8192, **pair.flags | FIXED)

    def launch(plan):
        sizes.append(sum(span.length for span in plan.spans))
        return engine.executor.launch(plan)

    engine.run([Submit(id, [id], SamplingParams(18, temperature=0)) for id in range(100)], launch)
    assert max(sizes) == 1000


@pytest.mark.parametrize(
    "flags",
    [{}, {"speculative_num_draft_tokens": 3}, {"max_total_tokens": 80, "num_reserved_decode_tokens": 0}],
    ids=str,
)
def test_sampled_replies_equal_those_without_drafts(trained, flags):
    params = SamplingParams(30, temperature=0.3, top_k=20, repetition_penalty=1.05, seed=3)
    submits = [Submit(id, prompt, params, n=2) for id, prompt in enumerate(PROMPTS)]
    engines = InlineEngine(trained.target, **trained.flags | FIXED | flags), InlineEngine(trained.target)
    drafted, plain = ({key: reply.tokens for key, reply in engine.run(submits).items()} for engine in engines)
    assert drafted == plain and engines[0].core.counters().accepted_drafts


@pytest.mark.parametrize("family", ["mistral", "gemma3", "qwen3_5_moe", "deepseek_v3", "deepseek_v4", "gpt_oss"])
def test_a_block_draft_serves_every_kind_of_cache(checkpoint, tmp_path, family):
    pair = PlainBlockDraft(checkpoint(family)).save(tmp_path)
    engine = InlineEngine(pair.target, chunked_prefill_size=16, **pair.flags | FIXED)
    engine.check_greedy(oracle_for(pair.target), PROMPTS, [14, 9, 12])
    assert engine.core.counters().verifications


@pytest.mark.parametrize(
    ("markov", "flags", "drafts"),
    [
        (None, {}, 5),
        (None, {"speculative_num_steps": 1}, 5),
        (None, {"speculative_num_draft_tokens": 4}, 3),
        ("vanilla", {}, 5),
        ("vanilla", {"speculative_dspark_block_size": 1}, 1),
    ],
)
def test_the_number_of_drafts_is_as_trained_unless_a_flag_sets_it(checkpoint, tmp_path, markov, flags, drafts):
    pair = PlainBlockDraft(checkpoint(), markov=markov).save(tmp_path)
    engine = InlineEngine(pair.target, **pair.flags | flags)
    assert engine.worker.scheduler_config.drafting.max_drafts == drafts
    engine.check_greedy(oracle_for(pair.target), PROMPTS[:1], [9])


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"dflash_config": {"target_layer_ids": [0]}}, "no mask_token_id"),
        ({"dflash_config": {"mask_token_id": 5000}}, "no mask_token_id among the model's 288"),
        ({"dflash_config": {"mask_token_id": 5, "target_layer_ids": [2]}}, r"outputs of layers \[2\]"),
        ({"use_gemma_norm": True}, "use_gemma_norm"),
        ({"layer_types": ["sliding_attention"] * 2, "sliding_window": None}, "sliding_window"),
        ({"hidden_size": 32}, "hidden states of size 32"),
    ],
)
def test_a_draft_for_another_model_is_refused(checkpoint, tmp_path, keys, complaint):
    pair = PlainBlockDraft(checkpoint()).save(tmp_path / "good")
    with pytest.raises(StartupError, match=complaint):
        InlineEngine(pair.target, **pair._replace(draft=reconfigure(pair.draft, tmp_path / "bad", **keys)).flags)


def test_the_wrong_algorithm_for_a_draft_is_named(checkpoint, tmp_path):
    block = PlainBlockDraft(checkpoint()).save(tmp_path / "block")
    with pytest.raises(StartupError, match="use --speculative-algorithm DFLASH"):
        InlineEngine(block.target, **block._replace(algorithm="eagle3").flags)
    with pytest.raises(StartupError, match="choose a DFlash or DSpark draft"):
        InlineEngine(block.target, **Pair("dflash", block.target, build_eagle(block.target, tmp_path / "eagle")).flags)
