"""Kimi K2 to K2.7: DeepSeek-V3 under another name, and from K2.5 on beside a vision tower."""

from baton.models.architecture import ModelConfig
from baton.models.families import deepseek_v3
from baton.models.families.decoder import ANY_PREFIX, Family, with_names
from baton.models.hf_config import ConfigFile


def read(file: ConfigFile) -> ModelConfig:
    saved_by_transformers = rf"^{ANY_PREFIX}blocks\.", "model.layers."
    return with_names(
        deepseek_v3.read(file), renames=[saved_by_transformers], extras=[rf"{ANY_PREFIX}(vision_tower|mm_projector)\."]
    )


FAMILY = Family({"kimi_k2": "DeepseekV3ForCausalLM", "kimi_k25": "Kimi_K25ForConditionalGeneration"}, read)
