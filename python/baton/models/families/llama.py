"""Llama 2 and 3, and the many models of their shape."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import DecoderKeys, Family, read_decoder
from baton.models.hf_config import ConfigFile


class LlamaKeys(DecoderKeys):
    """The keys of Llama's config.json."""

    mlp_bias: bool = False


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(LlamaKeys)
    return replace(read_decoder(file, keys), mlp_bias=keys.mlp_bias)


FAMILY = Family({"llama": "LlamaForCausalLM"}, read)
