"""Mistral: Llama with no biases, and a sliding window unless it is null."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import WINDOW, DecoderKeys, Family, read_decoder, with_window
from baton.models.hf_config import ConfigFile, Count


class MistralKeys(DecoderKeys):
    """The keys of Mistral's config.json."""

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[str] | None = None


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(MistralKeys)
    config = replace(read_decoder(file, keys), qkv_bias=False, output_bias=False)
    return with_window(config, file, keys, keys.layer_types or [WINDOW] * keys.num_hidden_layers, keys.sliding_window)


FAMILY = Family({"mistral": "MistralForCausalLM"}, read)
