"""Qwen3 with experts."""

from dataclasses import replace

import msgspec

from baton.models.architecture import ModelConfig, MoeConfig
from baton.models.families.decoder import WINDOW, Family, read_decoder, with_experts, with_window
from baton.models.families.qwen2 import QwenKeys
from baton.models.hf_config import ConfigFile, Count, CountOrZero


class QwenExpertKeys(msgspec.Struct):
    """The keys of the experts in Qwen3-MoE's config.json."""

    num_experts: CountOrZero = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


class Qwen3MoeKeys(QwenKeys):
    """The keys of Qwen3-MoE's config.json."""

    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Count = 24
    num_key_value_heads: Count | None = 4
    use_sliding_window: bool = False
    sliding_window: CountOrZero | None = 4096


def qwen_experts(keys: QwenExpertKeys, num_layers: int) -> MoeConfig:
    step, dense = keys.decoder_sparse_step, keys.mlp_only_layers or ()
    return MoeConfig(
        layers=tuple(layer for layer in range(step - 1, num_layers, step) if keys.num_experts and layer not in dense),
        experts=keys.num_experts,
        top_k=keys.num_experts_per_tok,
        intermediate_size=keys.moe_intermediate_size,
        normalize=keys.norm_topk_prob,
    )


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(Qwen3MoeKeys)
    config = replace(read_decoder(file, keys), qk_norm=True)
    if keys.use_sliding_window:
        config = with_window(config, file, keys, [WINDOW] * config.num_layers, keys.sliding_window)
    return with_experts(config, file, qwen_experts(file.text_keys(QwenExpertKeys), config.num_layers))


FAMILY = Family({"qwen3_moe": "Qwen3MoeForCausalLM"}, read)
