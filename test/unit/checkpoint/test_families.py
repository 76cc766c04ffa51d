"""Each family's reading of config.json, against the model that transformers builds from the same file."""

import json
from dataclasses import asdict

import pytest
import torch
import transformers

from baton.models import families
from baton.models.architecture import LayerKind
from baton.models.config import read_config
from baton.models.decoder.common import rope_table
from support.checkpoints import FAMILIES, WRAPPERS
from support.diffusion import DIFFUSION_FAMILIES
from support.published import PUBLISHED
from support.published_recent import RECENT

MODEL_TYPES = [model_type for family in families.FAMILIES for model_type in family.architectures]
FEW_LAYERS = {"num_hidden_layers": 4}
WINDOW = {"use_sliding_window": True, "sliding_window": 64}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
BIASES = {"attention_bias": True, "mlp_bias": True}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
DEEPSEEK_V2 = {"num_experts_per_tok": 6, "n_group": 8, "topk_group": 3}
# Without these, transformers' defaults make no model that runs, or would tie a head that Kimi never ties.
NEEDED = {"deepseek_v2": DEEPSEEK_V2, "glm4_moe": {"head_dim": 128}, "kimi_k25": {"tie_word_embeddings": False}}


def assert_agrees_with_transformers(folder):
    ours = read_config(folder)
    # Kimi K2's own code is DeepSeek-V3's, and transformers knows it only by that name.
    reader = transformers.DeepseekV3Config if ours.model_type == "kimi_k2" else transformers.AutoConfig
    theirs = reader.from_pretrained(folder)
    text = theirs.get_text_config()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(text)
    for key in ("vocab_size", "hidden_size", "rms_norm_eps"):
        assert getattr(ours, key) == getattr(text, key), key
    assert ours.tie_word_embeddings == theirs.tie_word_embeddings
    assert ours.context_length == text.max_position_embeddings
    assert ours.embedding_scale == pytest.approx(
        getattr(model.model.embed_tokens, "scalar_embed_scale", getattr(model.model, "embedding_multiplier", 1))
    )
    assert ours.logit_scale == 1 / getattr(text, "logits_scaling", 1)
    assert ours.norm_offset == 1 - type(model.model.norm)(1).weight.item()
    assert ours.layer_kinds == tuple(kind_of(layer) for layer in model.model.layers)
    has_window = LayerKind.WINDOW in ours.layer_kinds or ours.compression is not None
    assert (ours.sliding_window is not None) == (ours.window_rope is not None) == has_window
    for index, layer in enumerate(model.model.layers):
        assert ours.sandwich_norms == hasattr(layer, "post_feedforward_layernorm")
        assert ours.residual_scale == getattr(layer, "residual_multiplier", 1)
        check_mlp(ours, index, getattr(layer, "mlp", None) or layer.block_sparse_moe)
        if hasattr(layer, "linear_attn"):
            check_delta_net(ours.delta, layer.linear_attn)
        elif ours.compression:
            check_compressed_attention(ours, index, layer.self_attn)
        else:
            (check_latent_attention if ours.mla else check_attention)(ours, layer.self_attn)
            check_indexer(ours, index, getattr(layer.self_attn, "indexer", None))
    check_ropes(ours, type(model.model.rotary_emb)(text))
    return ours, model


def window_of(attention):
    # Mistral's layers keep no window of their own, and Llama's have none whatever the file says.
    return getattr(attention.config if "Mistral" in type(attention).__name__ else attention, "sliding_window", None)


def kind_of(layer):
    if hasattr(layer, "linear_attn"):
        return LayerKind.RECURRENT
    is_bounded = window_of(layer.self_attn) and getattr(layer.self_attn, "compressor", None) is None
    return LayerKind.WINDOW if is_bounded else LayerKind.FULL


def check_attention(ours, attention):
    assert window_of(attention) in (None, ours.sliding_window)
    assert ours.head_dim == attention.head_dim
    assert ours.attention_scale == pytest.approx(attention.scaling)
    assert ours.num_heads * ours.head_dim == attention.o_proj.in_features
    assert ours.num_kv_heads * ours.head_dim == attention.k_proj.out_features
    assert ours.output_gate == (attention.q_proj.out_features == 2 * attention.o_proj.in_features)
    assert (ours.qkv_bias, ours.output_bias) == (attention.q_proj.bias is not None, attention.o_proj.bias is not None)
    assert ours.qk_norm == hasattr(attention, "q_norm")


def check_latent_attention(ours, attention):
    assert (ours.num_heads, ours.num_kv_heads) == (attention.num_heads, 1)
    assert (ours.head_dim, ours.rotary_dim) == (attention.qk_head_dim, attention.qk_rope_head_dim)
    assert ours.attention_scale == pytest.approx(attention.scaling)
    assert asdict(ours.mla) == {
        "query_rank": attention.q_lora_rank,
        "rank": attention.kv_lora_rank,
        "nope_dim": attention.qk_nope_head_dim,
        "value_dim": attention.v_head_dim,
        "interleaved": getattr(attention.config, "rope_interleave", True),
        "norm_eps": attention.kv_a_layernorm.variance_epsilon,
    }


def check_indexer(ours, index, indexer):
    assert (indexer is not None) == (ours.indexer is not None and index in ours.indexer.layers)
    if indexer is not None:
        heads = getattr(indexer, "n_heads", None) or indexer.num_heads
        assert (ours.indexer.heads, ours.indexer.dim, ours.indexer.top_k) == (
            heads,
            indexer.head_dim,
            indexer.index_topk,
        )


def check_compressed_attention(ours, index, attention):
    sizes, compressor = ours.compression, attention.compressor
    assert (ours.num_heads, ours.head_dim) == (attention.num_heads, attention.head_dim)
    assert (ours.sliding_window, ours.attention_scale) == (attention.sliding_window, pytest.approx(attention.scaling))
    assert sizes.ratios[index] == (compressor.compress_rate if compressor else 0)
    assert sizes.query_rank == attention.q_a_proj.out_features
    assert sizes.output_groups * sizes.output_rank == attention.o_b_proj.in_features
    check_indexer(ours, index, getattr(compressor, "indexer", None))


def check_delta_net(delta, net):
    assert (delta.key_heads, delta.value_heads) == (net.num_k_heads, net.num_v_heads)
    assert (delta.key_dim, delta.value_dim, delta.conv_width) == (net.head_k_dim, net.head_v_dim, net.conv_kernel_size)
    assert delta.grouped_projections == hasattr(net, "in_proj_qkvz")


def check_mlp(ours, index, mlp):
    assert hasattr(mlp, "experts") == (ours.moe is not None and index in ours.moe.layers)
    if hasattr(mlp, "experts"):
        check_experts(ours.moe, index, mlp)
    else:
        assert (ours.intermediate_size, ours.mlp_bias) == (mlp.up_proj.out_features, mlp.up_proj.bias is not None)
        assert ours.activation == {"SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}[type(mlp.act_fn).__name__]


def check_experts(moe, index, block):
    router = getattr(block, "gate", None) or block.router
    shared = getattr(block, "shared_experts", None) or getattr(block, "shared_expert", None)
    method = getattr(router, "topk_method", None)
    is_hashed, scores = hasattr(router, "tid2eid"), getattr(router, "score_fn", None)
    biased = any(hasattr(owner, "e_score_correction_bias") for owner in (router, block))
    assert (moe.experts, moe.intermediate_size) == block.experts.down_proj.shape[:: 2 - moe.interleaved][:2]
    assert (moe.top_k, moe.scale) == (router.top_k, getattr(router, "routed_scaling_factor", 1))
    assert moe.normalize == getattr(router, "norm_topk_prob", method is None)
    assert (is_hashed, moe.has_bias) == (index in moe.hashed_layers, biased or is_hashed)
    assert moe.scoring == ("sqrtsoftplus" if scores else "sigmoid" if biased else "softmax")
    grouped = (biased and hasattr(router, "num_group")) or method == "group_limited_greedy"
    assert (moe.groups, moe.top_groups) == ((router.num_group, router.topk_group) if grouped else (1, 1))
    assert moe.group_best == 1 + (grouped and biased)
    assert (moe.swiglu or [None])[0] == getattr(block.experts, "limit", None)
    assert moe.shared_size == (shared.up_proj.out_features if shared else 0)
    assert moe.shared_gate == hasattr(block, "shared_expert_gate")


def check_ropes(ours, rotary):
    position = 300
    prefixes = ("compress_", "main_") if ours.compression else ("full_attention_", "sliding_attention_")
    for prefix, rope in zip(prefixes, (ours.rope, ours.window_rope), strict=True):
        prefix = "" if hasattr(rotary, "inv_freq") else prefix
        if rope is not None:
            angles = position * getattr(rotary, f"{prefix}inv_freq")
            expected = torch.cat((angles.cos(), angles.sin())) * getattr(rotary, f"{prefix}attention_scaling")
            torch.testing.assert_close(rope_table(rope, ours.rotary_dim, position + 1)[-1], expected, atol=1e-4, rtol=0)


def write(folder, model_type, keys):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | keys))
    return folder


@pytest.mark.parametrize("family", FAMILIES + WRAPPERS)
def test_a_saved_checkpoint(checkpoint, family):
    assert_agrees_with_transformers(checkpoint(family))


@pytest.mark.parametrize("name", PUBLISHED | RECENT)
def test_a_published_config(tmp_path, name):
    assert_agrees_with_transformers((PUBLISHED | RECENT)[name].write_config(tmp_path))


@pytest.mark.parametrize("model_type", [each for each in MODEL_TYPES if each not in DIFFUSION_FAMILIES])
def test_absent_keys_mean_what_they_do_in_transformers(tmp_path, model_type):
    ours, model = assert_agrees_with_transformers(write(tmp_path, model_type, NEEDED.get(model_type, {})))
    assert ours.eos_token_ids == tuple({model.config.eos_token_id} - {None})
    known_as = "deepseek_v3" if model_type == "kimi_k2" else model_type
    assert getattr(transformers, ours.architecture).config_class.model_type == known_as


@pytest.mark.parametrize(
    ("model_types", "keys"),
    [
        ("llama qwen2 qwen3 granite", {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": None}),
        ("llama mistral qwen2 qwen3 qwen3_moe qwen3_next granite granitemoe", BIASES | {"head_dim": 32}),
        ("llama qwen2 qwen3 qwen3_moe", WINDOW | {"use_sliding_window": False, "max_window_layers": 0}),
        ("llama qwen2 qwen3 qwen3_moe", WINDOW | {"max_window_layers": 3}),
        ("qwen2", WINDOW | {"max_window_layers": 4}),
        ("qwen2 qwen3_moe", {"sliding_window": 0}),
        ("qwen3 mistral gemma3_text", WINDOW | ALTERNATING | {"head_dim": 32}),
        ("mistral", {"sliding_window": None}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_theta": 5e5, "rope_local_base_freq": 5e3}),
        ("gemma3_text", ALTERNATING | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "hidden_act": "gelu"}),
        ("qwen3_moe qwen3_next", {"decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": False}),
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen3_5_moe_text", {"mlp_only_layers": [1], "norm_topk_prob": False}),
        ("qwen3_next qwen3_5_text", {"full_attention_interval": 2, "partial_rotary_factor": 0.5}),
        ("qwen3_next", {"rope_scaling": YARN | {"factor": 8}, "rope_theta": 1e7}),
        ("deepseek_v2", DEEPSEEK_V2 | {"topk_method": "group_limited_greedy", "first_k_dense_replace": 1}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1}),
        ("deepseek_v3", {"rope_scaling": YARN, "max_position_embeddings": 163840, "norm_topk_prob": False}),
    ],
)
def test_stated_keys_mean_what_they_do_in_transformers(tmp_path, model_types, keys):
    for model_type in model_types.split():
        assert_agrees_with_transformers(write(tmp_path, model_type, FEW_LAYERS | keys))


@pytest.mark.parametrize("name", PUBLISHED | RECENT)
def test_an_override_cuts_a_published_model_short(tmp_path, name):
    assert read_config((PUBLISHED | RECENT)[name].write_config(tmp_path), {"num_hidden_layers": 4}).num_layers == 4
