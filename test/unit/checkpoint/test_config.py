"""Reading config.json: defaults, overrides, RoPE settings and refusals."""

import itertools
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from baton.layers.quantization.formats import QuantConfig
from baton.models.architecture import LayerKind
from baton.models.config import read_config
from baton.models.decoder.common import rope_table
from baton.utils.errors import StartupError

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 64]}
NESTED_ROPE = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e3}}
ALTERNATING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}


def write(folder, generation=None, **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | keys))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def wrapped(folder, text, generation=None, **outer):
    return write(folder, generation, model_type="qwen3_5", text_config=text, **outer)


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
        ({"model_type": "gpt2"}, "gpt2.*llama.*qwen3_5_moe_text.*deepseek_v3"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "llava"),
        ({"model_type": "gemma3", "text_config": "gemma3_text"}, "text_config"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config.*bitsandbytes.*fp8"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}, "quant_method"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "fmt"),
        ({"quantization_config": FP8 | {"weight_block_size": [128]}}, "weight_block_size"),
        ({"model_type": "qwen2", "is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"head_dim": 33}, "head_dim"),
        ({"hidden_size": 16}, "head_dim"),
        ({"hidden_act": "relu"}, "hidden_act.*relu.*silu"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"model_type": "gemma3", "hidden_activation": "gelu"}, "hidden_activation"),
        ({"model_type": "gemma3", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"model_type": "gemma3", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "gemma3", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "sliding_window": None}, "sliding_window"),
        ({"model_type": "gemma3", "layer_types": ["full_attention"]}, "layer_types.*1 entries for 26"),
        ({"model_type": "qwen3_next", **ALTERNATING}, "layer_types.*sliding_attention"),
        ({"model_type": "qwen3_next", "head_dim": 20}, "partial_rotary_factor"),
        ({"model_type": "qwen3_next", "partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({"model_type": "qwen3_5", "linear_num_key_heads": 5}, "linear_num_key_heads"),
        ({"model_type": "qwen3_5", "hidden_act": "gelu_new"}, "hidden_act"),
        ({"model_type": "qwen3_moe", "hidden_act": "gelu_new"}, "hidden_act"),
        ({"model_type": "granitemoe", "num_local_experts": 1}, "num_experts_per_tok"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "deepseek_v2"}, "num_experts_per_tok"),
        ({"model_type": "deepseek_v2", "topk_method": "noaux_tc"}, "topk_method"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "moe_layer_freq": 2}, "moe_layer_freq"),
        ({"model_type": "deepseek_v3", "attention_bias": True}, "attention_bias"),
        ({"model_type": "deepseek_v3", "qk_rope_head_dim": 63}, "qk_rope_head_dim"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "n_group"),
        ({"model_type": "deepseek_v3", "n_group": 256, "topk_group": 8}, "n_group"),
        ({"model_type": "deepseek_v3", "topk_group": 9}, "topk_group"),
        ({"model_type": "deepseek_v3", "num_experts_per_tok": 129}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, keys, named):
    with pytest.raises(StartupError) as caught:
        read_config(write(tmp_path, **keys))
    assert re.search(named, str(caught.value).replace(str(tmp_path), ""))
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


def test_an_original_length_at_the_top_level_wins_as_in_transformers(tmp_path):
    write(tmp_path, rope_theta=1e6, rope_scaling=YARN, original_max_position_embeddings=4096)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    LlamaRotaryEmbedding(theirs)  # which settles its keys
    assert (
        read_config(tmp_path).rope.original_length == theirs.rope_parameters["original_max_position_embeddings"] == 4096
    )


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


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
def test_rope_nested_by_layer_type(tmp_path, model_type):
    keys = ALTERNATING | {"use_sliding_window": True, "rope_parameters": NESTED_ROPE}
    config = read_config(write(tmp_path, model_type=model_type, **keys))
    assert (config.rope.theta, config.window_rope.theta) == (1e6, 1e3)


def test_gemmas_plain_rope_keys_override_only_its_full_layers(tmp_path):
    write(tmp_path, model_type="gemma3", text_config={"rope_parameters": NESTED_ROPE})
    config = read_config(tmp_path, {"rope_theta": 5.0, "rope_scaling": YARN})
    assert (config.rope.kind, config.rope.theta) == ("yarn", 5.0)
    assert (config.window_rope.kind, config.window_rope.theta) == ("default", 1e3)
    assert read_config(tmp_path, {"rope_local_base_freq": 7.0}).window_rope.theta == 7.0


def test_a_window_that_is_turned_off_wins_over_layer_types(tmp_path):
    config = read_config(write(tmp_path, model_type="qwen2", sliding_window=64, **ALTERNATING))
    assert (config.layer_kinds, config.sliding_window) == ((LayerKind.FULL,) * 2, None)


@pytest.mark.parametrize("nested", [False, True])
def test_overrides_reach_the_text_model_of_a_wrapper(tmp_path, nested):
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.5}
    wrapped(tmp_path, {"num_hidden_layers": 8, "rope_parameters": rope}, dtype="bfloat16", tie_word_embeddings=True)
    keys = {"num_hidden_layers": 4, "rope_parameters": YARN, "torch_dtype": "float16", "tie_word_embeddings": False}
    config = read_config(tmp_path, {"text_config": keys} if nested else keys)
    assert (config.num_layers, config.dtype, config.tie_word_embeddings) == (4, "float16", False)
    assert (config.rope.kind, config.rope.theta, config.rotary_dim, config.context_length) == ("yarn", 1e7, 128, 131072)


@pytest.mark.parametrize("keys", list(itertools.permutations(("num_experts", "num_local_experts"))))
def test_an_override_wins_under_either_name_of_a_key(tmp_path, keys):
    assert read_config(write(tmp_path, model_type="qwen3_moe", **{keys[0]: 16}), {keys[1]: 32}).moe.experts == 32


def test_a_wrappers_own_sizes_are_not_the_text_models(tmp_path):
    assert read_config(wrapped(tmp_path, {}, hidden_size=8)).hidden_size == 4096


@pytest.mark.parametrize(("outer", "text"), list(itertools.product((False, True), repeat=2)))
def test_either_tie_flag_lets_the_embedding_stand_in_for_a_head(tmp_path, outer, text):
    config = read_config(wrapped(tmp_path, {"tie_word_embeddings": text}, tie_word_embeddings=outer))
    assert config.tie_word_embeddings == (outer or text)


def test_end_tokens_of_a_wrapper_join_the_union(tmp_path):
    folder = wrapped(tmp_path, {"eos_token_id": 1}, {"eos_token_id": 3}, eos_token_id=[2, 4])
    assert read_config(folder).eos_token_ids == (1, 2, 3, 4)


def test_dtype_and_quantization_are_read_at_either_level(tmp_path):
    stated, nulls = {"torch_dtype": "float16", "quantization_config": FP8}, {"dtype": None, "quantization_config": None}
    for text, outer in ((stated, nulls), ({"dtype": "float32"}, stated)):
        config = read_config(wrapped(tmp_path, text, **outer))
        assert (config.dtype, config.quant_config) == ("float16", QuantConfig("fp8", {"weight_block_size": (128, 64)}))


def test_a_guessed_theta_is_logged(tmp_path, caplog):
    read_config(write(tmp_path))
    assert "rope_theta" in caplog.text
