"""Gemma 3: mostly window layers, which have a rope of their own, and a norm on both sides of each sublayer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from baton.models.architecture import ModelConfig
from baton.models.families.decoder import (
    ANY_PREFIX,
    WINDOW,
    DecoderKeys,
    Family,
    full_every,
    read_activation,
    read_decoder,
    with_names,
    with_window,
)
from baton.models.hf_config import SECTIONS, ConfigFile, Count, Positive, RopeKeys

_FULL_THETA, _WINDOW_THETA = 1_000_000.0, 10_000.0


class Gemma3Keys(DecoderKeys):
    """The keys of Gemma 3's config.json."""

    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    eos_token_id: int | list[int] | None = 1
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count | None = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[str] | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = False


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(Gemma3Keys)
    file.require("attn_logit_softcapping", keys.attn_logit_softcapping, None)
    file.require("final_logit_softcapping", keys.final_logit_softcapping, None)
    file.require("use_bidirectional_attention", bool(keys.use_bidirectional_attention), False)
    # Some files have a hidden_act too, which the model does not read.
    plain = read_decoder(file, msgspec.structs.replace(keys, hidden_act="silu"), default_theta=_FULL_THETA)
    config = replace(
        with_names(plain, extras=[rf"{ANY_PREFIX}(vision_tower|multi_modal_projector)\."]),
        activation=read_activation(file, "hidden_activation", keys.hidden_activation),
        norm_offset=1.0,
        sandwich_norms=True,
        embedding_scale=keys.hidden_size**0.5,
        attention_scale=keys.query_pre_attn_scalar**-0.5,
        qk_norm=True,
    )
    layer_types = keys.layer_types or full_every(keys.sliding_window_pattern, keys, WINDOW)
    if keys.sliding_window is None and WINDOW in layer_types:
        raise file.wrong("sliding_window", "is null, although some layers slide")
    rope_keys = RopeKeys([_window_rope_keys(source) for source in file.sources], WINDOW, str(file.path))
    rope = rope_keys.rope(keys.max_position_embeddings, _WINDOW_THETA)
    return with_window(config, file, keys, layer_types, keys.sliding_window, rope)


def _window_rope_keys(source: Mapping[str, Any]) -> dict[str, Any]:
    """The plain rope_theta and rope_scaling are those of full layers only."""
    nested = {key: source[key] for key in SECTIONS if isinstance(source.get(key), dict) and WINDOW in source[key]}
    return nested | {"rope_theta": source.get("rope_local_base_freq")}


FAMILY = Family({"gemma3": "Gemma3ForConditionalGeneration", "gemma3_text": "Gemma3ForCausalLM"}, read)
