"""SDAR: Qwen3, dense or with experts, trained further as a diffusion model."""

from baton.models.architecture import ModelConfig
from baton.models.families import qwen3, qwen3_moe
from baton.models.families.decoder import Family, with_diffusion
from baton.models.hf_config import ConfigFile

_BLOCK_SIZE, _MASK_TOKEN = 4, 151669


def read(file: ConfigFile) -> ModelConfig:
    return with_diffusion(qwen3.read(file), file, _BLOCK_SIZE, _MASK_TOKEN)


def read_moe(file: ConfigFile) -> ModelConfig:
    return with_diffusion(qwen3_moe.read(file), file, _BLOCK_SIZE, _MASK_TOKEN)


FAMILY = Family({"sdar": "SDARForCausalLM"}, read)
MOE_FAMILY = Family({"sdar_moe": "SDARMoeForCausalLM"}, read_moe)
