"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window that the later layers may use."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import FULL, WINDOW, DecoderKeys, Family, read_decoder, with_window
from baton.models.hf_config import ConfigFile, Count, CountOrZero


class QwenKeys(DecoderKeys):
    """The defaults that all Qwen families share."""

    vocab_size: Count = 151936
    max_position_embeddings: Count = 32768
    eos_token_id: int | list[int] | None = None


class Qwen2Keys(QwenKeys):
    """The keys of Qwen2's config.json."""

    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: CountOrZero | None = 4096
    max_window_layers: int = 28  # despite its name, the layers before the first that slides
    layer_types: list[str] | None = None


def read_windowed(file: ConfigFile, keys: Qwen2Keys) -> ModelConfig:
    config = read_decoder(file, keys)
    if not keys.use_sliding_window:
        return config
    by_depth = [FULL if layer < keys.max_window_layers else WINDOW for layer in range(keys.num_hidden_layers)]
    return with_window(config, file, keys, keys.layer_types or by_depth, keys.sliding_window)


def read(file: ConfigFile) -> ModelConfig:
    return replace(read_windowed(file, file.text_keys(Qwen2Keys)), qkv_bias=True, output_bias=False)


FAMILY = Family({"qwen2": "Qwen2ForCausalLM"}, read)
