"""GLM-4.7-Flash: DeepSeek-V3 in other sizes."""

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family
from baton.models.families.deepseek_v3 import DeepseekV3Keys, read_v3
from baton.models.hf_config import ConfigFile, Count, CountOrZero, Positive


class Glm4MoeLiteKeys(DeepseekV3Keys):
    """The keys of GLM-4.7-Flash's config.json."""

    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: Count = 47
    num_attention_heads: Count = 20
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    first_k_dense_replace: CountOrZero = 1
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count | None = 4
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.8


def read(file: ConfigFile) -> ModelConfig:
    return read_v3(file, file.text_keys(Glm4MoeLiteKeys))


FAMILY = Family({"glm4_moe_lite": "Glm4MoeLiteForCausalLM"}, read)
