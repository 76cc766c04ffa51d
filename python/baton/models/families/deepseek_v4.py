"""DeepSeek-V4: compressed attention, hyper-connections, and first layers that take their experts from a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from baton.models.architecture import CompressionConfig, HyperConfig, IndexerConfig, LayerKind, ModelConfig, MoeConfig
from baton.models.families.decoder import (
    FULL,
    NUMBERED_PROJECTIONS,
    WINDOW,
    DecoderKeys,
    Family,
    read_decoder,
    with_experts,
    with_names,
)
from baton.models.hf_config import SECTIONS, ConfigFile, Count, CountOrZero, Positive, RopeKeys

_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"
_LAYER_TYPES = {0: WINDOW, 4: _CSA, 128: _HCA}
# From the names of DeepSeek's own code to those of transformers.
_RENAMES = (
    (r"^(model\.)?embed\.", "model.embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"^(model\.)?hc_head[_.](hc_)?", "model.hc_head.hc_"),
    (r"\.hc_head_", ".hc_head.hc_"),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"_attn\.indexer\.(compressor\.)?", "_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
    (r"\.(self_attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
    (r"\.ape$", ".position_bias"),
    (r"\.attn_sink$", ".sinks"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    *NUMBERED_PROJECTIONS,
    (r"_proj\.scale$", "_proj.weight_scale_inv"),
)


class DeepseekV4Keys(DecoderKeys):
    """The keys of DeepSeek-V4's config.json, as DeepSeek or as transformers writes it."""

    vocab_size: Count = 129280
    num_hidden_layers: Count = 43
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 1
    head_dim: Count = 512
    max_position_embeddings: Count = 1048576
    eos_token_id: int | list[int] | None = 1
    qk_rope_head_dim: Count | None = None
    compress_rope_theta: Positive = 160_000.0
    sliding_window: Count = 128
    layer_types: list[str] | None = None
    compress_ratios: list[int] | None = None
    compress_rates: dict[str, Count] | None = None
    q_lora_rank: Count = 1024
    o_groups: Count = 8
    o_lora_rank: Count = 1024
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Count = 512
    hc_mult: Count = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: Positive = 1e-6
    mlp_bias: bool = False
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: int = 1
    num_experts_per_tok: Count = 6
    scoring_func: str = "sqrtsoftplus"
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10.0
    mlp_layer_types: list[str] | None = None
    num_hash_layers: CountOrZero = 3


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(DeepseekV4Keys)
    fixed = {"num_key_value_heads": 1, "attention_bias": False, "mlp_bias": False, "n_shared_experts": 1}
    for key, value in (fixed | {"scoring_func": "sqrtsoftplus", "norm_topk_prob": True}).items():
        file.require(key, getattr(keys, key), value)
    if keys.num_attention_heads % keys.o_groups:
        raise file.wrong("o_groups", "does not divide num_attention_heads")
    types, rates = _layer_types(file, keys), {_CSA: 4, _HCA: 128, WINDOW: 0} | (keys.compress_rates or {})
    indexed = tuple(layer for layer, kind in enumerate(types) if kind == _CSA)
    share = keys.qk_rope_head_dim / keys.head_dim if keys.qk_rope_head_dim else 1 / 8
    plain = msgspec.structs.replace(keys, intermediate_size=keys.moe_intermediate_size)
    config = replace(
        read_decoder(file, plain, default_rotary_share=share, rope_keys=_rope_keys(file, keys, "compress")),
        layer_kinds=tuple(LayerKind.WINDOW if kind == WINDOW else LayerKind.FULL for kind in types),
        sliding_window=keys.sliding_window,
        window_rope=_rope_keys(file, keys, "main").rope(keys.max_position_embeddings, 10_000.0),
        attention_layer="baton.models.decoder.compressed_attention:CompressedAttention",
        compression=CompressionConfig(
            tuple(map(rates.__getitem__, types)), keys.q_lora_rank, keys.o_groups, keys.o_lora_rank
        ),
        indexer=IndexerConfig(keys.index_n_heads, keys.index_head_dim, keys.index_topk, indexed, interleaved=True),
        hyper=HyperConfig(keys.hc_mult, keys.hc_sinkhorn_iters, keys.hc_eps),
    )
    if indexed and keys.index_head_dim < config.rotary_dim:
        raise file.wrong("index_head_dim", f"is below the {config.rotary_dim} dimensions that are rotated")
    return with_names(with_experts(config, file, _experts(file, keys)), renames=_RENAMES, extras=[r"(model\.)?mtp\."])


def _layer_types(file: ConfigFile, keys: DeepseekV4Keys) -> list[str]:
    count = keys.num_hidden_layers
    if keys.layer_types:
        return file.per_layer("layer_types", keys.layer_types[:count], count, *_LAYER_TYPES.values())
    usual = [4 if layer % 2 and layer > 1 else 128 for layer in range(count)]
    ratios = file.per_layer("compress_ratios", (keys.compress_ratios or usual)[:count], count, *_LAYER_TYPES)
    return [_LAYER_TYPES[ratio] for ratio in ratios]


def _rope_keys(file: ConfigFile, keys: DeepseekV4Keys, section: str) -> RopeKeys:
    """The RoPE keys of the "main" or the "compress" layers. Only the latter are stretched, with unscaled scores."""

    def own_keys(source: Mapping[str, Any]) -> dict[str, Any]:
        stated: dict[str, Any] = next((source[key] for key in SECTIONS if isinstance(source.get(key), dict)), {})
        own = {"partial_rotary_factor": source.get("partial_rotary_factor")}
        if section in stated:
            return own | {"rope_parameters": stated[section]}
        if section == "main":
            return own | {"rope_theta": source.get("rope_theta")}
        scaling = {"attention_factor": 1.0, **stated, "rope_theta": keys.compress_rope_theta}
        return own | ({"rope_parameters": scaling} if stated else {})

    theta = {"rope_theta": keys.compress_rope_theta} if section == "compress" else {}
    return RopeKeys([*map(own_keys, file.sources), theta], FULL, str(file.path))


def _experts(file: ConfigFile, keys: DeepseekV4Keys) -> MoeConfig:
    layers = range(keys.num_hidden_layers)
    usual = ["hash_moe" if layer < keys.num_hash_layers else "moe" for layer in layers]
    types = file.per_layer(
        "mlp_layer_types", (keys.mlp_layer_types or usual)[: len(layers)], len(layers), "hash_moe", "moe"
    )
    return MoeConfig(
        layers=tuple(layers),
        experts=keys.n_routed_experts,
        top_k=keys.num_experts_per_tok,
        intermediate_size=keys.moe_intermediate_size,
        scoring="sqrtsoftplus",
        scale=keys.routed_scaling_factor,
        has_bias=True,
        shared_size=keys.moe_intermediate_size,
        swiglu=(keys.swiglu_limit, 1.0, 0.0),
        hashed_layers=tuple(layer for layer in layers if types[layer] == "hash_moe"),
    )


FAMILY = Family({"deepseek_v4": "DeepseekV4ForCausalLM"}, read)
