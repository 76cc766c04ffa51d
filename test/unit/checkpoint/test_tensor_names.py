"""Every way of naming a checkpoint's tensors leads to Baton's names, and only known extras are dropped."""

import math
import re

import pytest

from baton.models.config import read_config
from baton.models.loader.source import stored_tensors
from support.checkpoints import FAMILIES, WRAPPERS
from support.oracle import oracle_for
from support.published import PUBLISHED

MLP = r"(gate|up|down)_proj\.weight"
CANONICAL = re.compile(
    r"(lm_head|model\.embed_tokens|model\.norm)\.weight|model\.hc_head\.hc_(fn|base|scale)|model\.layers\.\d+\.("
    r"(attn|ffn)_hc\.(fn|base|scale)|mlp\.(gate\.(bias|tid2eid)|experts\.(gate_up|down)_proj_bias)|"
    r"(input|post_attention|pre_feedforward|post_feedforward)_layernorm\.weight|(self|linear)_attn\..*"
    rf"|mlp\.((shared_experts\.|experts\.\d+\.)?{MLP}|experts\.(gate_up|down)_proj)(_scale_inv)?"
    r"|mlp\.(gate\.weight|gate\.e_score_correction_bias|shared_expert_gate\.weight))"
)


def kept(config, names):
    for pattern, replacement in config.renames:
        names = [re.sub(pattern, replacement, name) for name in names]
    return sorted(name for name in names if not any(re.match(extra, name) for extra in config.extras))


def assert_canonical(names):
    assert [name for name in names if not CANONICAL.fullmatch(name)] == []
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_model_keeps_every_tensor_as_saved_and_as_held_in_memory(checkpoint, family):
    folder = checkpoint(family)
    for stored in (stored_tensors(folder), oracle_for(folder).model.state_dict()):
        names = kept(read_config(folder), stored)
        assert_canonical(names)
        assert len(names) == len(stored)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_leaves_its_text_model_whatever_the_config_says(checkpoint, wrapper):
    text = checkpoint("deepseek_v3" if wrapper == "kimi_k25" else wrapper.removesuffix("_vl"))
    for folder in (checkpoint(wrapper), text)[: 1 + wrapper.endswith("_vl")]:  # Kimi's text model is another family
        assert kept(read_config(folder), stored_tensors(checkpoint(wrapper))) == sorted(stored_tensors(text))


@pytest.mark.parametrize("prefix", ["", "language_model.", "language_model.model.", "model.language_model."])
@pytest.mark.parametrize("family", ["qwen3", "gemma3_vl", "qwen3_5"])
def test_any_prefix(checkpoint, family, prefix):
    names = ["embed_tokens.weight", "layers.0.linear_attn.norm.weight", "norm.weight"]
    stored = ["language_model.lm_head.weight", *(prefix + name for name in names)]
    assert kept(read_config(checkpoint(family)), stored) == ["lm_head.weight", *(f"model.{name}" for name in names)]


def test_only_known_extras_are_dropped(checkpoint):
    known = ["model.layers.3.enorm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "rotary_emb.cos_cached"]
    unknown = ["model.layers.30.enorm.weight", "model.layers.4.enorm.weight", "score.weight", "visual.proj.weight"]
    assert kept(read_config(checkpoint("deepseek_v3")), known + unknown) == unknown


# The first two figures are those of the real checkpoints, scales included.
@pytest.mark.parametrize(
    ("name", "tensors", "numbers", "dropped"),
    [
        ("DeepSeek-V3.1", 91_991, 684_531_386_000, ("model.layers.61.",)),
        ("Qwen3-Next-80B-A3B-Instruct-FP8", 151_479, 81_329_784_384, ("mtp.",)),
        ("Qwen3.5-4B", 738, 4_659_865_088, ("mtp.", "model.visual.")),
        ("Qwen3.5-35B-A3B", 1_811, 35_951_822_704, ("mtp.", "model.visual.")),
        ("gemma-3-27b-it", 1_247, 27_432_406_640, ("vision_tower.", "multi_modal_projector.")),
    ],
)
def test_a_published_checkpoint(tmp_path, name, tensors, numbers, dropped):
    stored = PUBLISHED[name].tensors()
    assert (len(stored), sum(math.prod(tensor.shape) for tensor in stored.values())) == (tensors, numbers)
    sample = [name for name in stored if not re.search(r"experts\.\d\d", name)]
    names = kept(read_config(PUBLISHED[name].write_config(tmp_path)), sample)
    assert_canonical(names)
    assert len(names) == sum(not name.startswith(dropped) for name in sample)
