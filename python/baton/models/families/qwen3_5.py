"""Qwen3.5: Qwen3-Next's layers with a dense MLP, as a rule beside a vision tower."""

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import ANY_PREFIX, Family, with_names
from baton.models.families.qwen3_next import HybridKeys, read_hybrid
from baton.models.hf_config import ConfigFile, Count


class Qwen35Keys(HybridKeys):
    """The keys of Qwen3.5's config.json."""

    vocab_size: Count = 248320
    hidden_size: Count = 4096
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 32
    num_key_value_heads: Count | None = 4


def read_text_model(file: ConfigFile, keys: HybridKeys) -> ModelConfig:
    # Text has the same position on all three axes of the multimodal rope, which makes it the plain one.
    return with_names(read_hybrid(file, keys, grouped_projections=False), extras=[rf"{ANY_PREFIX}visual\."])


def read(file: ConfigFile) -> ModelConfig:
    return read_text_model(file, file.text_keys(Qwen35Keys))


FAMILY = Family({"qwen3_5": "Qwen3_5ForConditionalGeneration", "qwen3_5_text": "Qwen3_5ForCausalLM"}, read)
