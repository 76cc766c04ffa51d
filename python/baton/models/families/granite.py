"""Granite 3: Llama with four multipliers."""

from dataclasses import replace

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import Family, read_decoder
from baton.models.families.llama import LlamaKeys
from baton.models.hf_config import ConfigFile, Positive


class GraniteKeys(LlamaKeys):
    """The keys of Granite's config.json."""

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0  # a divisor


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(GraniteKeys)
    return replace(
        read_decoder(file, keys),
        mlp_bias=keys.mlp_bias,
        embedding_scale=keys.embedding_multiplier,
        attention_scale=keys.attention_multiplier,
        residual_scale=keys.residual_multiplier,
        logit_scale=1 / keys.logits_scaling,
    )


FAMILY = Family({"granite": "GraniteForCausalLM"}, read)
