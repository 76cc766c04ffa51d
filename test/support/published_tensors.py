"""The tensors of published checkpoints, by rule. Each function maps a config.json to {name: Stored}."""

import math
import re

from support import published_formats as formats
from support.published_formats import Stored
from support.variants import is_quantized

_FULL = "full_attention"
_ROUTER_BIAS = ("e_score_correction_bias",)


def deepseek_v3(config):
    """Also the rule of GLM-4.7-Flash."""
    return _stored(config, _deepseek(config, _latent_attention(config)), in_fp32=_ROUTER_BIAS)


def deepseek_v32(config):
    shapes = _deepseek(config, _latent_attention(config)) | _indexers(config)
    return _stored(config, shapes, in_fp32=(*_ROUTER_BIAS, "norm.weight", "norm.bias"))


def deepseek_v4(config):
    hidden, layers, vocab = config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]
    streams = config["hc_mult"]
    end = _weights(norm=(hidden,)) | _hyper_connection(config, "head", streams, scales=1)
    shapes = _weights(embed=(vocab, hidden), head=(vocab, hidden)) | end
    for layer in range(layers):
        shapes |= _under(f"layers.{layer}", _deepseek_v4_layer(config, layer))
    predictor = _weights(enorm=(hidden,), hnorm=(hidden,), e_proj=(hidden, hidden), h_proj=(hidden, hidden))
    shapes |= _under("mtp.0", _deepseek_v4_layer(config, layers) | predictor | end)
    return _in_formats(
        shapes,
        {
            _has(r"\.experts\."): formats.deepseek_v4_mxfp4,
            _has(r"\.(w[123]|w[qo]_[ab]|attn\.wkv|[eh]_proj)\.weight"): formats.deepseek_v4_fp8,
            _has(r"tid2eid"): lambda name, shape: {name: Stored(shape, "I64")},
        },
        in_fp32=("_fn", "_base", "_scale", "attn_sink", "ape", "gate.bias"),
    )


def kimi_k2(config):
    # A buffer that was saved with the weights. Its length follows from no rotary dimension that the model uses.
    frequencies = (config["hidden_size"] // config["num_attention_heads"] // 2,)
    shapes = _deepseek(config, _latent_attention(config) | {"rotary_emb.inv_freq": frequencies})
    return _stored(config, shapes, in_fp32=_ROUTER_BIAS)


def kimi_k25(config):
    text = config["text_config"]
    shapes = _under("language_model", _deepseek(text, _latent_attention(text))) | _kimi_vision(config["vision_config"])
    return _in_formats(shapes, {_has(r"\.experts\."): formats.int4}, in_fp32=_ROUTER_BIAS)


def glm4_moe(config):
    attention = _attention(config, gated=False)
    attention |= _with_biases(**{f"{part}_proj": attention[f"{part}_proj.weight"] for part in "qkv"})
    return _stored(config, _deepseek(config, attention), in_fp32=_ROUTER_BIAS)


def glm_moe_dsa(config):
    return _stored(config, _glm_moe_dsa(config), in_fp32=_ROUTER_BIAS)


def glm_moe_dsa_nvfp4(config):
    """Only the routed experts are quantized, and not those of the multi-token predictor."""
    experts = rf"layers\.(?!{config['num_hidden_layers']}\.)\d+\.mlp\.experts\."
    return _in_formats(_glm_moe_dsa(config), {_has(experts): formats.nvfp4}, in_fp32=_ROUTER_BIAS)


def minimax_m2(config):
    """The config declares multi-token predictors, but the checkpoint has none."""
    hidden, count = config["hidden_size"], config["num_local_experts"]
    attention = _attention(config, gated=False)
    attention |= _weights(q_norm=attention["q_proj.weight"][:1], k_norm=attention["k_proj.weight"][:1])
    experts = {"gate.weight": (count, hidden), "e_score_correction_bias": (count,)}
    experts |= _repeat("experts", count, _numbered_mlp(hidden, config["intermediate_size"]))
    shapes = _uniform(config, _under("self_attn", attention) | _under("block_sparse_moe", experts))
    return _in_formats(shapes, {_has(r"_proj\.|\.experts\."): formats.fp8}, in_fp32=(*_ROUTER_BIAS, "gate.weight"))


def gpt_oss(config):
    hidden, inner, count = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    plain = _attention(config, gated=False)
    attention = _with_biases(**{f"{part}_proj": plain[f"{part}_proj.weight"] for part in "qkvo"})
    attention["sinks"] = (config["num_attention_heads"],)
    experts = {"gate_up_proj": (count, 2 * inner, hidden), "down_proj": (count, hidden, inner)}
    experts |= {f"{name}_bias": shape[:2] for name, shape in experts.items()}
    mlp = _with_biases(router=(count, hidden)) | _under("experts", experts)
    shapes = _uniform(config, _under("self_attn", attention) | _under("mlp", mlp))
    return _in_formats(shapes, {_has(r"_proj$"): formats.gpt_oss_mxfp4})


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
    """Stores the usual matrices in FP8 if the config is quantized."""
    return _in_formats(shapes, {_in_fp8: formats.fp8} if "quantization_config" in config else {}, in_fp32)


def _in_fp8(name):
    return name.endswith(("wq_b.weight", "wk.weight")) if ".indexer." in name else is_quantized(name)


def _in_formats(shapes, format_by_test, in_fp32=()):
    """Stores each tensor in the format of the first test that its name passes, or else unquantized."""
    tensors = {}
    for name, shape in shapes.items():
        for passes, store in format_by_test.items():
            if passes(name):
                tensors |= store(name, shape)
                break
        else:
            tensors[name] = Stored(shape, "F32" if name.endswith(in_fp32) else "BF16")
    return tensors


def _has(pattern):
    return re.compile(pattern).search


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


def _numbered_mlp(hidden, inner):
    return _weights(w1=(inner, hidden), w3=(inner, hidden), w2=(hidden, inner))


def _uniform(config, layer):
    hidden = config["hidden_size"]
    layers = _repeat("model.layers", config["num_hidden_layers"], _norms(hidden) | layer)
    return _ends(config, "model") | _weights(lm_head=(config["vocab_size"], hidden)) | layers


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


def _deepseek(config, attention, *, predictor_copies_ends=True):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    table, experts = (config["vocab_size"], hidden), _deepseek_experts(config)
    shapes = _ends(config, "model") | _weights(lm_head=table)
    for layer in range(layers + config["num_nextn_predict_layers"]):
        mlp = _mlp(hidden, config["intermediate_size"]) if layer < config["first_k_dense_replace"] else experts
        parts = _norms(hidden) | _under("self_attn", attention) | _under("mlp", mlp)
        if layer >= layers:
            parts |= _weights(enorm=(hidden,), hnorm=(hidden,), eh_proj=(hidden, 2 * hidden))
            parts["shared_head.norm.weight"] = (hidden,)
            if predictor_copies_ends:
                parts |= {"embed_tokens.weight": table, "shared_head.head.weight": table}
        shapes |= _under(f"model.layers.{layer}", parts)
    return shapes


def _glm_moe_dsa(config):
    return _deepseek(config, _latent_attention(config), predictor_copies_ends=False) | _indexers(config)


def _indexers(config):
    hidden, heads, width = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    indexer = _weights(wq_b=(heads * width, config["q_lora_rank"]), wk=(width, hidden), weights_proj=(heads, hidden))
    indexer |= _with_biases(k_norm=(width,))
    kinds = config.get("indexer_types", ["full"] * config["num_hidden_layers"])
    shapes = {}
    for layer, kind in enumerate(kinds + ["full"] * config["num_nextn_predict_layers"]):
        if kind == "full":
            shapes |= _under(f"model.layers.{layer}.self_attn.indexer", indexer)
    return shapes


def _deepseek_v4_layer(config, layer):
    hidden, count, streams = config["hidden_size"], config["n_routed_experts"], config["hc_mult"]
    expert = _numbered_mlp(hidden, config["moe_intermediate_size"])
    mlp = _weights(gate=(count, hidden)) | _under("shared_experts", expert) | _repeat("experts", count, expert)
    if layer < config["num_hash_layers"]:
        mlp["gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        mlp["gate.bias"] = (count,)
    shapes = _under("attn", _compressed_attention(config, config["compress_ratios"][layer])) | _under("ffn", mlp)
    for part in ("attn", "ffn"):
        shapes |= {f"{part}_norm.weight": (hidden,)} | _hyper_connection(
            config, part, (2 + streams) * streams, scales=3
        )
    return shapes


def _hyper_connection(config, part, mixes, *, scales):
    width = config["hc_mult"] * config["hidden_size"]
    return {f"hc_{part}_fn": (mixes, width), f"hc_{part}_base": (mixes,), f"hc_{part}_scale": (scales,)}


def _compressed_attention(config, ratio):
    hidden, heads, head = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, outputs = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    shapes = {"attn_sink": (heads,)} | _weights(
        wq_a=(rank, hidden),
        q_norm=(rank,),
        wq_b=(heads * head, rank),
        wkv=(head, hidden),
        kv_norm=(head,),
        wo_a=(outputs, heads * head // config["o_groups"]),
        wo_b=(hidden, outputs),
    )
    if ratio:
        shapes |= _compressor(hidden, head, ratio)
    if ratio == 4:
        count, width = config["index_n_heads"], config["index_head_dim"]
        indexer = _weights(wq_b=(count * width, rank), weights_proj=(count, hidden))
        shapes |= _under("indexer", indexer | _compressor(hidden, width, ratio))
    return shapes


def _compressor(hidden, head, ratio):
    width = 2 * head if ratio == 4 else head  # windows of four overlap
    projections = _weights(wkv=(width, hidden), wgate=(width, hidden), norm=(head,))
    return _under("compressor", {"ape": (ratio, width)} | projections)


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


def _kimi_vision(config):
    width, inner, patch = config["vt_hidden_size"], config["vt_intermediate_size"], config["patch_size"]
    merged = width * math.prod(config["merge_kernel_size"])
    block = _with_biases(norm0=(width,), norm1=(width,), wqkv=(3 * width, width), wo=(width, width))
    block |= _under("mlp", _with_biases(fc0=(inner, width), fc1=(width, inner)))
    encoder = _repeat("blocks", config["vt_num_hidden_layers"], block) | _with_biases(final_layernorm=(width,))
    patches = _with_biases(proj=(width, 3, patch, patch))
    patches |= _weights(pos_emb=(config["init_pos_emb_height"], config["init_pos_emb_width"], width))
    projector = {"pre_norm": (width,), "proj.0": (merged, merged), "proj.2": (config["text_hidden_size"], merged)}
    tower = _under("encoder", encoder) | _under("patch_embed", patches)
    return _under("vision_tower", tower) | _under("mm_projector", _with_biases(**projector))
