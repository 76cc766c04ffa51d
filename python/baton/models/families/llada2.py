"""LLaDA2: a diffusion model with GQA that rotates half of each head, and DeepSeek-V3's experts under other names."""

from dataclasses import replace
from typing import Literal

from baton.models.architecture import ModelConfig, MoeConfig
from baton.models.families.decoder import DecoderKeys, Family, read_decoder, with_diffusion, with_experts, with_names
from baton.models.hf_config import ConfigFile, Count, CountOrZero, Positive

_BLOCK_SIZE, _MASK_TOKEN = 32, 156895
_RENAMES = (
    (r"^model\.word_embeddings\.", "model.embed_tokens."),
    (r"\.attention\.query_key_value\.", ".self_attn.qkv_proj."),
    (r"\.attention\.dense\.", ".self_attn.o_proj."),
    (r"\.attention\.(q|k)(uery|ey)_layernorm\.", r".self_attn.\1_norm."),
    (r"\.gate\.expert_bias$", ".gate.e_score_correction_bias"),
)


class Llada2Keys(DecoderKeys):
    """The keys of LLaDA2's config.json. The defaults are those of LLaDA2.0-mini."""

    vocab_size: Count = 157184
    hidden_size: Count = 2048
    intermediate_size: Count = 5120
    num_hidden_layers: Count = 20
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    eos_token_id: int | list[int] | None = 156892
    use_bias: bool = False
    use_qkv_bias: bool = False
    use_qk_norm: bool = True
    use_sliding_window: bool = False
    norm_head: bool = False
    first_k_dense_replace: CountOrZero = 1
    num_experts: CountOrZero | None = 256  # None in a dense model
    num_experts_per_tok: Count = 8
    expert_capacity: CountOrZero | None = None  # limits the experts of a whole block
    num_shared_experts: CountOrZero | None = 1
    moe_intermediate_size: Count = 512
    moe_shared_expert_intermediate_size: Count | None = None
    n_group: CountOrZero = 8
    topk_group: CountOrZero = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    score_function: Literal["sigmoid"] = "sigmoid"
    moe_router_enable_expert_bias: bool = True


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(Llada2Keys)
    for key in ("use_bias", "use_sliding_window", "norm_head"):
        file.require(key, getattr(keys, key), False)
    file.require("expert_capacity", keys.expert_capacity, None, 0)
    config = read_decoder(file, keys, default_theta=600_000.0, default_rotary_share=0.5)
    config = replace(config, qk_norm=keys.use_qk_norm, qkv_bias=keys.use_qkv_bias, output_bias=False, fused_qkv=True)
    moe = MoeConfig(
        layers=tuple(range(keys.first_k_dense_replace, config.num_layers)) if keys.num_experts else (),
        experts=keys.num_experts or 0,
        top_k=keys.num_experts_per_tok,
        intermediate_size=keys.moe_intermediate_size,
        scoring=keys.score_function,
        normalize=keys.norm_topk_prob,
        scale=keys.routed_scaling_factor,
        has_bias=keys.moe_router_enable_expert_bias,
        groups=keys.n_group or 1,
        top_groups=keys.topk_group or 1,
        group_best=2,
        shared_size=(keys.moe_shared_expert_intermediate_size or keys.moe_intermediate_size)
        * (keys.num_shared_experts or 0),
    )
    return with_diffusion(with_names(with_experts(config, file, moe), renames=_RENAMES), file, _BLOCK_SIZE, _MASK_TOKEN)


FAMILY = Family({"llada2_moe": "LLaDA2MoeModelLM"}, read)
