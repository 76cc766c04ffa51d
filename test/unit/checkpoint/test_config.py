import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from baton.errors import StartupError
from baton.layers.rope import rope_table
from baton.models.config import read_config
from support.checkpoints import FAMILIES, build_checkpoint

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def write(folder, generation=None, **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | keys))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def assert_agrees_with_transformers(folder):
    ours, theirs = read_config(folder), transformers.AutoConfig.from_pretrained(folder)
    for key in ("vocab_size", "hidden_size", "intermediate_size", "rms_norm_eps", "hidden_act", "tie_word_embeddings"):
        assert getattr(ours, key) == getattr(theirs, key), key
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    layer = model.model.layers[-1]
    assert ours.architecture == type(model).__name__
    assert ours.num_layers == len(model.model.layers)
    assert (ours.num_heads, ours.num_kv_heads) == (theirs.num_attention_heads, theirs.num_key_value_heads)
    assert ours.head_dim == layer.self_attn.head_dim
    assert ours.attention_bias == (layer.self_attn.o_proj.bias is not None)
    assert ours.mlp_bias == (layer.mlp.up_proj.bias is not None)
    assert ours.sliding_window == getattr(layer.self_attn, "sliding_window", None)
    assert ours.context_length == theirs.max_position_embeddings
    assert ours.rope.theta == theirs.rope_parameters["rope_theta"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_checkpoint(tmp_path, family):
    assert_agrees_with_transformers(build_checkpoint(tmp_path, family))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": None},
        {"head_dim": 32, "attention_bias": True, "mlp_bias": True},
        {"sliding_window": 64, "use_sliding_window": False},
        {"sliding_window": 64, "use_sliding_window": True},
        {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 32},
    ],
)
def test_absent_keys_mean_what_they_do_in_transformers(tmp_path, family, keys):
    assert_agrees_with_transformers(write(tmp_path, model_type=family, **keys))


def test_a_null_head_dim_is_derived(tmp_path):
    assert read_config(write(tmp_path, model_type="qwen3", hidden_size=1024, head_dim=None)).head_dim == 32


def test_the_architecture_implies_the_model_type(tmp_path):
    assert read_config(write(tmp_path, model_type=None, architectures=["Qwen3ForCausalLM"])).model_type == "qwen3"


@pytest.mark.parametrize(
    ("keys", "generation", "expected"),
    [
        ({"eos_token_id": 7}, {"eos_token_id": [9, 0]}, (0, 7, 9)),
        ({"eos_token_id": [7, 8]}, None, (7, 8)),
        ({}, None, (2,)),
        ({}, {"eos_token_id": 9}, (9,)),
        ({"eos_token_id": None}, {}, ()),
    ],
)
def test_end_tokens_are_the_union_of_both_files(tmp_path, keys, generation, expected):
    assert read_config(write(tmp_path, generation, **keys)).eos_token_ids == expected


def test_sampling_defaults(tmp_path):
    generation = {"temperature": 0.6, "top_k": 20, "min_p": 0.0, "top_p": None, "max_length": 5, "eos_token_id": 1}
    assert read_config(write(tmp_path, generation)).sampling_defaults == {"temperature": 0.6, "top_k": 20, "min_p": 0}


def test_dtype_comes_from_either_key_and_then_from_the_tensors(tmp_path):
    assert read_config(write(tmp_path)).dtype is None
    save_file({"norm": torch.ones(2), "matrix": torch.ones(8, 8).half()}, tmp_path / "model.safetensors")
    assert read_config(write(tmp_path)).dtype == "float16"
    assert read_config(write(tmp_path, dtype="bfloat16")).dtype == "bfloat16"
    assert read_config(write(tmp_path, torch_dtype="float32")).dtype == "float32"


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, keys, named):
    with pytest.raises(StartupError, match=named) as caught:
        read_config(write(tmp_path, **keys))
    assert "config.json" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 1e6, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}},
        {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3, "factor": 32.0}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_theta": 1e6, "rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}},
        {"rope_theta": 1e6, "rope_scaling": YARN | {"attention_factor": 1.5}},
        {"rope_theta": 1e6, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
    ],
)
def test_the_rope_table_is_that_of_transformers_at_long_positions(tmp_path, keys):
    length = 131072
    config = read_config(write(tmp_path, head_dim=64, max_position_embeddings=length, **keys))
    positions = torch.arange(length - 1, -1, -97)
    reference = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(tmp_path))
    cos, sin = reference(torch.zeros(1), positions[None])
    expected = torch.cat((cos[0, :, :32], sin[0, :, :32]), dim=1)
    torch.testing.assert_close(rope_table(config.rope, 64, length)[positions], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "saved", [{"rope_theta": 1e6}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}]
)
@pytest.mark.parametrize("as_override", [False, True])
def test_yarn_added_by_hand_keeps_theta_and_extends_the_context(tmp_path, saved, as_override):
    added = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}
    write(tmp_path, max_position_embeddings=40960, **saved, **({} if as_override else added))
    config = read_config(tmp_path, added if as_override else None)
    assert (config.rope.kind, config.rope.theta, config.context_length) == ("yarn", 1e6, 131072)


def test_overrides_win_whichever_form_the_file_has(tmp_path):
    write(tmp_path, num_hidden_layers=8, rope_parameters=YARN | {"rope_theta": 1e6})
    config = read_config(tmp_path, {"num_hidden_layers": 2, "rope_theta": 5.0})
    assert (config.num_layers, config.rope.kind, config.rope.theta) == (2, "yarn", 5.0)
    config = read_config(tmp_path, {"rope_scaling": None})
    assert (config.rope.kind, config.rope.theta) == ("default", 1e6)


def test_rope_nested_by_layer_type(tmp_path):
    nested = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
    assert read_config(write(tmp_path, rope_parameters=nested)).rope.theta == 1e6


def test_a_guessed_theta_is_logged(tmp_path, caplog):
    read_config(write(tmp_path))
    assert "rope_theta" in caplog.text
