"""Qwen3-Next: gated delta nets with gated attention in every few layers, and experts beside a gated shared one."""

from dataclasses import replace

from baton.models.architecture import GatedDeltaConfig, ModelConfig
from baton.models.families.decoder import (
    ANY_PREFIX,
    RECURRENT,
    Family,
    full_every,
    read_decoder,
    read_layer_kinds,
    require_silu,
    with_experts,
    with_names,
)
from baton.models.families.qwen2 import QwenKeys
from baton.models.families.qwen3_moe import QwenExpertKeys, qwen_experts
from baton.models.hf_config import ConfigFile, Count, CountOrZero


class HybridKeys(QwenKeys):
    """The keys of a hybrid of attention and gated delta nets, with Qwen3-Next's defaults."""

    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: Count = 48
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    full_attention_interval: Count = 4
    layer_types: list[str] | None = None


class SharedExpertKeys(QwenExpertKeys):
    """The keys of the routed and shared experts in Qwen3-Next's config.json."""

    num_experts: CountOrZero = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: Count = 512


def read_hybrid(file: ConfigFile, keys: HybridKeys, *, grouped_projections: bool) -> ModelConfig:
    config = read_decoder(file, keys, default_rotary_share=0.25)
    require_silu(config, file)
    if keys.linear_num_value_heads % keys.linear_num_key_heads:
        raise file.wrong("linear_num_key_heads", "does not divide linear_num_value_heads")
    delta = GatedDeltaConfig(
        key_heads=keys.linear_num_key_heads,
        value_heads=keys.linear_num_value_heads,
        key_dim=keys.linear_key_head_dim,
        value_dim=keys.linear_value_head_dim,
        conv_width=keys.linear_conv_kernel_dim,
        grouped_projections=grouped_projections,
    )
    layer_types = keys.layer_types or full_every(keys.full_attention_interval, keys, RECURRENT)
    return replace(
        with_names(config, extras=[rf"{ANY_PREFIX}mtp\."]),
        layer_kinds=read_layer_kinds(file, keys, layer_types, RECURRENT),
        norm_offset=1.0,
        qk_norm=True,
        output_gate=True,
        recurrent_layer="baton.models.decoder.gated_delta_net:GatedDeltaNet",
        delta=delta if RECURRENT in layer_types else None,
    )


def with_shared_experts(config: ModelConfig, file: ConfigFile, keys: SharedExpertKeys) -> ModelConfig:
    routed = qwen_experts(keys, config.num_layers)
    moe = replace(routed, shared_size=keys.shared_expert_intermediate_size, shared_gate=True)
    return with_names(with_experts(config, file, moe), renames=[(r"\.shared_expert\.", ".shared_experts.")])


def read(file: ConfigFile) -> ModelConfig:
    config = read_hybrid(file, file.text_keys(HybridKeys), grouped_projections=True)
    return with_shared_experts(config, file, file.text_keys(SharedExpertKeys))


FAMILY = Family({"qwen3_next": "Qwen3NextForCausalLM"}, read)
