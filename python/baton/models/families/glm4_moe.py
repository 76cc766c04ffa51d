"""GLM-4.5 to 4.7: GQA that rotates half of each head, with DeepSeek-V3's experts."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family, read_decoder
from baton.models.families.deepseek_v3 import DeepseekV3Keys, with_v3_experts
from baton.models.hf_config import ConfigFile, Count, CountOrZero, Positive


class Glm4MoeKeys(DeepseekV3Keys):
    """The keys of GLM-4.5's config.json."""

    vocab_size: Count = 151552
    hidden_size: Count = 4096
    intermediate_size: Count = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    eos_token_id: int | list[int] | None = None
    first_k_dense_replace: CountOrZero = 1
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    use_qk_norm: bool = False


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(Glm4MoeKeys)
    config = replace(read_decoder(file, keys, default_rotary_share=0.5), qk_norm=keys.use_qk_norm, output_bias=False)
    return with_v3_experts(config, file, keys)


FAMILY = Family({"glm4_moe": "Glm4MoeForCausalLM"}, read)
