"""Qwen3: Qwen2 with a norm on each head of queries and keys, in place of their biases."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family
from baton.models.families.qwen2 import Qwen2Keys, read_windowed
from baton.models.hf_config import ConfigFile, Count


class Qwen3Keys(Qwen2Keys):
    """The keys of Qwen3's config.json."""

    head_dim: Count | None = 128


def read(file: ConfigFile) -> ModelConfig:
    return replace(read_windowed(file, file.text_keys(Qwen3Keys)), qk_norm=True)


FAMILY = Family({"qwen3": "Qwen3ForCausalLM"}, read)
