"""The tensors of published checkpoints, by rule. Each function maps a config.json to {name: Stored}."""

import math
from typing import NamedTuple

from support.variants import is_quantized

_FULL = "full_attention"


class Stored(NamedTuple):
    """The shape and the dtype of a checkpoint tensor."""

    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it


def deepseek_v3(config):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    shapes = _ends(config, "model") | {"lm_head.weight": (config["vocab_size"], hidden)}
    for layer in range(layers + config["num_nextn_predict_layers"]):
        dense = layer < config["first_k_dense_replace"]
        mlp = _mlp(hidden, config["intermediate_size"]) if dense else _deepseek_experts(config)
        parts = _norms(hidden) | _under("self_attn", _latent_attention(config)) | _under("mlp", mlp)
        if layer >= layers:
            parts |= _weights(enorm=(hidden,), hnorm=(hidden,), eh_proj=(hidden, 2 * hidden))
            parts |= _weights(embed_tokens=(config["vocab_size"], hidden))
            parts |= _under("shared_head", _weights(norm=(hidden,), head=(config["vocab_size"], hidden)))
        shapes |= _under(f"model.layers.{layer}", parts)
    return _stored(config, shapes, in_fp32=("e_score_correction_bias",))


def qwen3_next(config):
    experts = _qwen_experts(config, packed=False)
    interval = config["full_attention_interval"]
    full = [(layer + 1) % interval == 0 for layer in range(config["num_hidden_layers"])]
    return _stored(config, _hybrid(config, "model", full, experts, experts))


def qwen3_5(config):
    text = config["text_config"] | {"tie_word_embeddings": config["tie_word_embeddings"]}
    if "num_experts" in text:
        mlp, predictor_mlp = _qwen_experts(text, packed=True), _qwen_experts(text, packed=False)
    else:
        mlp = predictor_mlp = _mlp(text["hidden_size"], text["intermediate_size"])
    shapes = _hybrid(text, "model.language_model", [kind == _FULL for kind in text["layer_types"]], mlp, predictor_mlp)
    shapes |= _under("model.visual", _qwen_vision(config["vision_config"]))
    return _stored(config, shapes, in_fp32=("A_log", "linear_attn.norm.weight"))


def gemma3(config):
    text, vision = {"vocab_size": 262208} | config["text_config"], config["vision_config"]
    hidden, width = text["hidden_size"], vision["hidden_size"]
    layer = _norms(hidden) | _weights(pre_feedforward_layernorm=(hidden,), post_feedforward_layernorm=(hidden,))
    layer |= _under("self_attn", _attention(text, gated=False)) | _under("mlp", _mlp(hidden, text["intermediate_size"]))
    shapes = _ends(text, "language_model.model")
    shapes |= _repeat("language_model.model.layers", text["num_hidden_layers"], layer)
    shapes |= _under("vision_tower.vision_model", _siglip(vision))
    projector = {"mm_input_projection_weight": (width, hidden), "mm_soft_emb_norm.weight": (width,)}
    return _stored(config, shapes | _under("multi_modal_projector", projector))


def _stored(config, shapes, in_fp32=()):
    block = config.get("quantization_config", {}).get("weight_block_size")
    tensors = {}
    for name, shape in shapes.items():
        if block and is_quantized(name):
            grid = tuple(math.ceil(size / step) for size, step in zip(shape, block, strict=True))
            tensors |= {name: Stored(shape, "F8_E4M3"), f"{name}_scale_inv": Stored(grid, "F32")}
        else:
            tensors[name] = Stored(shape, "F32" if name.endswith(in_fp32) else "BF16")
    return tensors


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _repeat(prefix, count, shapes):
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _with_biases(**shapes):
    return _weights(**shapes) | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _ends(config, prefix):
    return _under(
        prefix, _weights(embed_tokens=(config["vocab_size"], config["hidden_size"]), norm=(config["hidden_size"],))
    )


def _norms(hidden):
    return _weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))


def _mlp(hidden, inner):
    return _weights(gate_proj=(inner, hidden), up_proj=(inner, hidden), down_proj=(hidden, inner))


def _attention(config, *, gated):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return _weights(
        q_proj=(queries * 2 if gated else queries, hidden),
        k_proj=(keys, hidden),
        v_proj=(keys, hidden),
        o_proj=(hidden, queries),
        q_norm=(head,),
        k_norm=(head,),
    )


def _latent_attention(config):
    hidden, heads, value = config["hidden_size"], config["num_attention_heads"], config["v_head_dim"]
    query_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    return _weights(
        q_a_proj=(query_rank, hidden),
        q_a_layernorm=(query_rank,),
        q_b_proj=(heads * (plain + rotary), query_rank),
        kv_a_proj_with_mqa=(rank + rotary, hidden),
        kv_a_layernorm=(rank,),
        kv_b_proj=(heads * (plain + value), rank),
        o_proj=(hidden, heads * value),
    )


def _deepseek_experts(config):
    hidden, inner, count = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    router = {"gate.weight": (count, hidden), "gate.e_score_correction_bias": (count,)}
    shared = _under("shared_experts", _mlp(hidden, inner * config["n_shared_experts"]))
    return router | shared | _repeat("experts", count, _mlp(hidden, inner))


def _qwen_experts(config, *, packed):
    hidden, inner, count = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    shapes = _weights(gate=(count, hidden), shared_expert_gate=(1, hidden))
    shapes |= _under("shared_expert", _mlp(hidden, config["shared_expert_intermediate_size"]))
    if packed:
        return shapes | {
            "experts.gate_up_proj": (count, 2 * inner, hidden),
            "experts.down_proj": (count, hidden, inner),
        }
    return shapes | _repeat("experts", count, _mlp(hidden, inner))


def _delta_net(config):
    hidden, heads, value_dim = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    values = heads * value_dim
    mixed = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    shapes = {"A_log": (heads,), "dt_bias": (heads,)}
    shapes |= _weights(
        conv1d=(mixed, 1, config["linear_conv_kernel_dim"]), norm=(value_dim,), out_proj=(hidden, values)
    )
    if config["model_type"] == "qwen3_next":
        return shapes | _weights(in_proj_qkvz=(mixed + values, hidden), in_proj_ba=(2 * heads, hidden))
    return shapes | _weights(
        in_proj_qkv=(mixed, hidden), in_proj_z=(values, hidden), in_proj_b=(heads, hidden), in_proj_a=(heads, hidden)
    )


def _hybrid(config, prefix, full_layers, mlp, predictor_mlp):
    hidden = config["hidden_size"]
    attention, delta_net = (
        _under("self_attn", _attention(config, gated=True)),
        _under("linear_attn", _delta_net(config)),
    )
    shapes = _ends(config, prefix)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for layer, full in enumerate(full_layers):
        parts = _norms(hidden) | (attention if full else delta_net) | _under("mlp", mlp)
        shapes |= _under(f"{prefix}.layers.{layer}", parts)
    predictor = _weights(
        fc=(hidden, 2 * hidden), norm=(hidden,), pre_fc_norm_embedding=(hidden,), pre_fc_norm_hidden=(hidden,)
    )
    predictor |= _under("layers.0", _norms(hidden) | attention | _under("mlp", predictor_mlp))
    return shapes | _under("mtp", predictor)


def _qwen_vision(config):
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    merged, out = width * config["spatial_merge_size"] ** 2, config["out_hidden_size"]
    block = _with_biases(norm1=(width,), norm2=(width,))
    block |= _under("attn", _with_biases(qkv=(3 * width, width), proj=(width, width)))
    block |= _under("mlp", _with_biases(linear_fc1=(inner, width), linear_fc2=(width, inner)))
    patches = (width, config["in_channels"], config["temporal_patch_size"], patch, patch)
    return (
        _weights(pos_embed=(config["num_position_embeddings"], width))
        | _under("patch_embed", _with_biases(proj=patches))
        | _repeat("blocks", config["depth"], block)
        | _under("merger", _with_biases(norm=(width,), linear_fc1=(merged, merged), linear_fc2=(out, merged)))
    )


def _siglip(config):
    width, inner, patch = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    layer = _with_biases(layer_norm1=(width,), layer_norm2=(width,))
    layer |= _under("self_attn", _with_biases(**{f"{part}_proj": (width, width) for part in ("q", "k", "v", "out")}))
    layer |= _under("mlp", _with_biases(fc1=(inner, width), fc2=(width, inner)))
    embeddings = _with_biases(patch_embedding=(width, 3, patch, patch))
    embeddings |= _weights(position_embedding=((config["image_size"] // patch) ** 2, width))
    return (
        _under("embeddings", embeddings)
        | _repeat("encoder.layers", config["num_hidden_layers"], layer)
        | _with_biases(post_layernorm=(width,))
    )
