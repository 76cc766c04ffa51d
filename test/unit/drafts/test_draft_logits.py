"""A wrong draft only lowers acceptance, so each kind's logits are held against a plain implementation's."""

import shutil

import pytest
import torch

from baton.parallel.topology import Topology
from support.draft_rig import DraftRig
from support.drafts import MTP_FAMILIES, Pair, build_eagle, build_eagle3, export_nextn, good_pair, with_mtp
from support.oracle import oracle_for, random_prompt
from support.plain_heads import plain_head
from support.variants import as_fp8, as_packed_experts

TOKENS, STEPS = random_prompt(19), 4
PICKLE = "pytorch_model.bin"


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"file": PICKLE}),
        ("llama", {"bias": False, "num_hidden_layers": 2, "architectures": ["LlamaForCausalLMEagle"]}),
        ("qwen2", {"model_type": "qwen2", "qkv_bias": True}),
    ],
)
def test_eagle(checkpoint, tmp_path, family, options):
    pair = Pair("eagle", checkpoint(family), build_eagle(checkpoint(family), tmp_path, **options))
    assert_same(DraftRig(pair).chain(TOKENS, STEPS), plain_head(pair).chain(TOKENS, STEPS))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ({"num_hidden_layers": 8}, {"file": PICKLE}),
        ({"num_hidden_layers": 8}, {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 4, 7]}}),
        ({}, {"embedding": "copy", "architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 288}),
        ({}, {"embedding": "own"}),
        ({}, {"embedding": "own", "hidden_size": 32, "target_hidden_size": 64}),
        ({}, {"embedding": "copy", "speculators": True}),
        ({"family": "granite"}, {}),
    ],
)
def test_eagle3(checkpoint, tmp_path, target, options):
    pair = Pair("eagle3", checkpoint(**target), build_eagle3(checkpoint(**target), tmp_path, **options))
    assert_same(DraftRig(pair).chain(TOKENS, STEPS), plain_head(pair).chain(TOKENS, STEPS))


def check_nextn(pair, plain_target):
    plain = plain_head(Pair("nextn", plain_target))
    rig = DraftRig(pair)
    with torch.inference_mode():
        hidden = plain.features(TOKENS[:-1]) if rig.config.has_recurrent_layers else None
    assert_same(rig.chain(TOKENS, STEPS, hidden), plain.chain(TOKENS, STEPS))


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_a_checkpoints_own_predictor(checkpoint, tmp_path, family):
    check_nextn(Pair("eagle", with_mtp(checkpoint(family), tmp_path)), tmp_path)


def test_a_predictor_in_fp8_and_in_a_folder_of_its_own(checkpoint, tmp_path):
    fp8, twin = as_fp8(with_mtp(checkpoint("deepseek_v3"), tmp_path / "wide"), tmp_path)
    check_nextn(Pair("nextn", fp8), twin)
    check_nextn(Pair("eagle", twin, export_nextn(fp8, tmp_path / "nextn")), twin)


def test_a_predictor_with_packed_experts(checkpoint, tmp_path):
    separate = with_mtp(checkpoint("qwen3_next"), tmp_path / "separate")
    check_nextn(Pair("nextn", as_packed_experts(separate, tmp_path / "packed")), separate)


def test_taps_and_the_embedding_reach_the_last_of_three_stages(checkpoint, tmp_path):
    target = checkpoint(num_hidden_layers=8)
    pair = Pair("eagle3", target, build_eagle3(target, tmp_path))
    hidden, reached = None, []
    for rank_info in Topology(pp=3).rank_infos:
        rig = DraftRig(pair, rank_info)
        hidden = rig.hidden(TOKENS[:-1], hidden)
        reached.append([bool(part.any()) for part in hidden.chunk(4, dim=1)])
    assert reached[0] == [True, True, False, False]
    assert_same(rig.chain(TOKENS, STEPS, hidden), plain_head(pair).chain(TOKENS, STEPS))
    assert_same(rig.target.logits(hidden)[-1:], oracle_for(target).logits(TOKENS[:-1], TOKENS[-1:]))


@pytest.mark.parametrize(("family", "vocab_size"), [("gemma3", 288), ("deepseek_v2", 320), ("qwen2", 280)])
def test_a_standalone_draft_with_other_padding_and_a_short_context(checkpoint, family, vocab_size):
    draft = checkpoint(family, vocab_size=vocab_size, max_position_embeddings=16)
    logits = DraftRig(Pair("standalone", checkpoint(), draft)).chain([287, *TOKENS], STEPS)
    expected = oracle_for(draft).logits([min(287, vocab_size - 1), *TOKENS], logits.argmax(-1).tolist())
    assert logits.shape == (STEPS, 288)
    assert_same(logits[:, :vocab_size], expected[:, :288])
    assert logits[:, vocab_size:].isneginf().all()


@pytest.mark.parametrize("algorithm", ["eagle", "eagle3", "nextn", "standalone"])
def test_dummy_weights_need_only_the_configs(checkpoint, tmp_path, algorithm):
    target = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "target")
    build = {"eagle": build_eagle, "eagle3": build_eagle3, "standalone": shutil.copytree}.get(algorithm)
    pair = Pair(algorithm, target, build and build(target, tmp_path / "draft"))
    for weights in tmp_path.glob("*/*.safetensors"):
        weights.unlink()
    rig = DraftRig(pair, Topology(pp=2).rank_infos[-1], is_dummy=True)
    logits = rig.chain(TOKENS, 2, torch.randn(len(TOKENS) - 1, 64 * (1 + len(rig.draft_config.aux_layers))))
    assert rig.draft_config.kind.name == algorithm.upper()
    assert logits.isfinite().sum(1).tolist() == [200 if algorithm == "eagle3" else 288] * 2


@pytest.mark.parametrize(("algorithm", "family"), [("eagle", "llama"), ("eagle3", "llama"), ("nextn", "deepseek_v3")])
def test_a_good_head_is_good_only_with_its_own_cache(checkpoint, tmp_path, algorithm, family):
    """Else the tests of acceptance could not tell a draft cache that was handed off from one that was lost."""
    pair = good_pair(algorithm, checkpoint(family), tmp_path)
    head, seeing, blind = plain_head(pair), 0, 0
    for seed in range(16):
        prompt = random_prompt(40, seed)
        expected = oracle_for(pair.target).logits(prompt, [0])[0].argmax().item()
        seeing += head.drafts(prompt, 1) == [expected]
        blind += head.drafts(prompt, 1, first=len(prompt) - 2) == [expected]
    assert seeing >= 9
    assert blind <= 3
