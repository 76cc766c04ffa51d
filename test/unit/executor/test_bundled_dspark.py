"""The DSpark head that a DeepSeek-V4 checkpoint bundles, in the real core and executor, against transformers."""

import pytest
import torch

from baton.utils.errors import StartupError
from support.bundled_dspark import DRAFTS, PlainBundledHead, good_head, steps_of
from support.drafts import Pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.variants import as_fp8, read_tensors, reconfigure, rewrite

FIXED = {"disable_adaptive_speculation": True, "max_running_requests": 3}
PROMPTS = [random_prompt(length) for length in (2, 9, 30)]


@pytest.fixture(scope="module")
def plain(checkpoint):
    return PlainBundledHead(checkpoint("deepseek_v4"))


@pytest.fixture(scope="module")
def bundle(plain, tmp_path_factory):
    return plain.save(tmp_path_factory.mktemp("bundle")).target


@pytest.mark.parametrize("flags", [{}, {"enable_hisparse": True}], ids=["plain", "hisparse"])
def test_the_drafts_equal_a_plain_heads_within_the_window_and_beyond_it(plain, bundle, flags):
    engine = InlineEngine(bundle, speculative_algorithm="dspark", chunked_prefill_size=8, **FIXED | flags)
    for length in (3, 21):  # the window is 10
        for tokens, *found in steps_of(engine, random_prompt(length), 5):
            torch.testing.assert_close(tuple(found), plain(tokens), atol=2e-4, rtol=0)


def test_a_good_head_is_accepted_and_changes_no_reply(checkpoint, tmp_path):
    pair = good_head(checkpoint("deepseek_v4"), tmp_path / "plain").save(tmp_path / "bundle")
    engine = InlineEngine(pair.target, chunked_prefill_size=16, **pair.flags | FIXED)
    engine.check_greedy(oracle_for(pair.target), PROMPTS, [24, 15, 20])
    counters = engine.core.counters()
    assert counters.accepted_drafts > counters.verifications / 2 > 0  # by chance it would be 1 in 288
    assert engine.worker.scheduler_config.drafting.max_drafts == DRAFTS


def test_the_head_may_be_named_by_the_models_folder_or_come_from_a_quantized_copy(bundle, tmp_path):
    stored, twin = as_fp8(bundle, tmp_path)
    tensors = {name.replace(".weight_scale_inv", ".scale"): each for name, each in read_tensors(stored).items()}
    assert "mtp.0.main_proj.scale" in tensors
    rewrite(stored, tmp_path / "published", tensors)
    head = {name: each for name, each in read_tensors(twin).items() if name.startswith("mtp.")}
    own, logits = rewrite(bundle, tmp_path / "own", read_tensors(bundle) | head), []
    for draft in (tmp_path / "published", own):
        engine = InlineEngine(own, **Pair("dspark", own, draft).flags | FIXED)
        logits.append([step[1] for step in steps_of(engine, PROMPTS[1], 5)])
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


def test_the_model_is_served_without_its_head(bundle, checkpoint):
    InlineEngine(bundle).check_greedy(oracle_for(checkpoint("deepseek_v4")), PROMPTS[1:2], [4])


def test_a_missing_head_or_the_wrong_algorithm_is_named(bundle, checkpoint, tmp_path):
    without = rewrite(bundle, tmp_path / "stripped", read_tensors(checkpoint("deepseek_v4")))
    other = reconfigure(bundle, tmp_path / "other", dspark_n_routed_experts=4)
    for pair, complaint in (
        (Pair("nextn", bundle), "in place of a multi-token-prediction layer; use --speculative-algorithm DSPARK"),
        (
            Pair("dspark", checkpoint("deepseek_v4")),
            "bundles no DSpark head; give a draft's folder as --speculative-draft-model-path",
        ),
        (Pair("dspark", without), "saved without its DSpark head"),
        (Pair("dspark", other), "sets dspark_n_routed_experts to 4"),
        (Pair("dspark", checkpoint(), bundle), "only for DeepSeek-V4"),
    ):
        with pytest.raises(StartupError, match=complaint):
            InlineEngine(pair.target, **pair.flags)
