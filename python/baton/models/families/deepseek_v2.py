"""DeepSeek-V2: MLA, and after the first few layers a mixture of experts with shared experts."""

from dataclasses import replace

import msgspec

from baton.models.architecture import MlaConfig, ModelConfig, MoeConfig
from baton.models.families.decoder import DecoderKeys, Family, read_decoder, read_rope_keys, with_experts
from baton.models.hf_config import ConfigFile, Count, CountOrZero, Positive


class DeepseekKeys(DecoderKeys):
    """The keys of DeepSeek-V2's config.json."""

    vocab_size: Count = 102400
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    mlp_bias: bool = False
    first_k_dense_replace: CountOrZero = 0
    moe_layer_freq: int = 1
    moe_intermediate_size: Count = 1407
    n_routed_experts: Count = 64
    n_shared_experts: CountOrZero | None = 2
    num_experts_per_tok: Count | None = None
    n_group: Count | None = None
    topk_group: Count | None = None
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool | None = False
    scoring_func: str = "softmax"
    topk_method: str = "greedy"


def read_mla(file: ConfigFile, keys: DeepseekKeys, *, interleaved: bool) -> ModelConfig:
    file.require("attention_bias", keys.attention_bias, False)
    file.require("mlp_bias", keys.mlp_bias, False)
    if keys.qk_rope_head_dim % 2:
        raise file.wrong("qk_rope_head_dim", "is odd")
    # All heads share one latent, and the head_dim that transformers writes is only the rotated part of a head.
    config = read_decoder(file, msgspec.structs.replace(keys, num_key_value_heads=1, head_dim=keys.qk_rope_head_dim))
    head_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
    return replace(
        config,
        head_dim=head_dim,
        attention_scale=head_dim**-0.5 * read_rope_keys(file).score_factor(config.rope),
        attention_layer="baton.models.decoder.mla:MlaAttention",
        mla=MlaConfig(keys.q_lora_rank, keys.kv_lora_rank, keys.qk_nope_head_dim, keys.v_head_dim, interleaved),
    )


def deepseek_experts(file: ConfigFile, keys: DeepseekKeys) -> MoeConfig:
    file.require("moe_layer_freq", keys.moe_layer_freq, 1)
    grouped = keys.topk_method != "greedy"
    return MoeConfig(
        layers=tuple(range(keys.first_k_dense_replace, keys.num_hidden_layers)),
        experts=keys.n_routed_experts,
        top_k=_stated(file, "num_experts_per_tok", keys.num_experts_per_tok),
        intermediate_size=keys.moe_intermediate_size,
        normalize=bool(keys.norm_topk_prob),
        scale=keys.routed_scaling_factor,
        groups=_stated(file, "n_group", keys.n_group) if grouped else 1,
        top_groups=_stated(file, "topk_group", keys.topk_group) if grouped else 1,
        shared_size=keys.moe_intermediate_size * (keys.n_shared_experts or 0),
    )


def _stated(file: ConfigFile, key: str, value: int | None) -> int:
    if value is None:
        raise file.wrong(key, "is missing")
    return value


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(DeepseekKeys)
    file.require("scoring_func", keys.scoring_func, "softmax")
    file.require("topk_method", keys.topk_method, "greedy", "group_limited_greedy")
    # No published model sets it, and transformers and DeepSeek's own code disagree on what it would do.
    file.require("norm_topk_prob", bool(keys.norm_topk_prob), False)
    return with_experts(read_mla(file, keys, interleaved=True), file, deepseek_experts(file, keys))


FAMILY = Family({"deepseek_v2": "DeepseekV2ForCausalLM"}, read)
