"""Granite 3 with experts in every layer."""

from dataclasses import replace

import msgspec

from baton.models.architecture import ModelConfig, MoeConfig
from baton.models.families import granite
from baton.models.families.decoder import Family, with_experts, with_names
from baton.models.hf_config import ConfigFile, Count

_RENAMES = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight", ".mlp.experts.down_proj"),
    (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
)


class GraniteExpertKeys(msgspec.Struct):
    """The keys of the experts in Granite's config.json."""

    num_experts: Count = 8
    num_experts_per_tok: Count = 2


def read(file: ConfigFile) -> ModelConfig:
    keys, config = file.text_keys(GraniteExpertKeys), replace(granite.read(file), mlp_bias=False)
    moe = MoeConfig(
        tuple(range(config.num_layers)), keys.num_experts, keys.num_experts_per_tok, config.intermediate_size
    )
    return with_names(with_experts(config, file, moe), renames=_RENAMES)


FAMILY = Family({"granitemoe": "GraniteMoeForCausalLM"}, read)
