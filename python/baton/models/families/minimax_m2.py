"""MiniMax-M2: GQA whose QK norms span all heads, and experts with sigmoid scores and a balancing bias."""

from dataclasses import replace

from baton.models.architecture import ModelConfig, MoeConfig
from baton.models.families.decoder import (
    NUMBERED_PROJECTIONS,
    DecoderKeys,
    Family,
    read_decoder,
    with_experts,
    with_names,
)
from baton.models.hf_config import ConfigFile, Count

_RENAMES = (r"\.block_sparse_moe\.", ".mlp."), (r"\.mlp\.e_score", ".mlp.gate.e_score"), *NUMBERED_PROJECTIONS


class MiniMaxKeys(DecoderKeys):
    """The keys of MiniMax-M2's config.json."""

    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536
    num_hidden_layers: Count = 62
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Count = 128
    max_position_embeddings: Count = 196608
    eos_token_id: int | list[int] | None = 200020
    rotary_dim: Count | None = None
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    scoring_func: str = "sigmoid"
    qk_norm_type: str = "per_layer"


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(MiniMaxKeys)
    file.require("scoring_func", keys.scoring_func, "sigmoid")
    file.require("qk_norm_type", keys.qk_norm_type, "per_layer")
    share = (keys.rotary_dim or keys.head_dim) / keys.head_dim
    config = read_decoder(file, keys, default_theta=5e6, default_rotary_share=share)
    config = replace(config, qk_norm=True, qk_norm_spans_heads=True, qkv_bias=False, output_bias=False)
    layers = tuple(range(config.num_layers))
    moe = MoeConfig(
        layers, keys.num_experts, keys.num_experts_per_tok, keys.intermediate_size, "sigmoid", has_bias=True
    )
    return with_names(with_experts(config, file, moe), renames=_RENAMES)


FAMILY = Family({"minimax_m2": "MiniMaxM2ForCausalLM"}, read)
