"""Qwen3.5 with experts in every layer."""

import msgspec

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family
from baton.models.families.qwen3_5 import read_text_model
from baton.models.families.qwen3_next import HybridKeys, SharedExpertKeys, with_shared_experts
from baton.models.hf_config import ConfigFile, Count


class Qwen35MoeKeys(HybridKeys):
    """The keys of Qwen3.5-MoE's config.json."""

    vocab_size: Count = 248320
    num_hidden_layers: Count = 40


class Qwen35ExpertKeys(SharedExpertKeys):
    """The keys of the experts in Qwen3.5-MoE's config.json."""

    num_experts: Count = 256
    num_experts_per_tok: Count = 8


def read(file: ConfigFile) -> ModelConfig:
    # Files carry these keys over from Qwen3-Next, but the model does not read them.
    experts = msgspec.structs.replace(
        file.text_keys(Qwen35ExpertKeys), norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=None
    )
    return with_shared_experts(read_text_model(file, file.text_keys(Qwen35MoeKeys)), file, experts)


FAMILY = Family(
    {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM"}, read
)
