"""gpt-oss: windows in every other layer, attention sinks, biases throughout, and a clamped SwiGLU."""

from dataclasses import replace

from baton.models.architecture import ModelConfig, MoeConfig
from baton.models.families.decoder import (
    FULL,
    WINDOW,
    DecoderKeys,
    Family,
    full_every,
    read_decoder,
    with_experts,
    with_names,
    with_window,
)
from baton.models.hf_config import ConfigFile, Count, Positive, RopeKeys

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssKeys(DecoderKeys):
    """The keys of gpt-oss's config.json."""

    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    eos_token_id: int | list[int] | None = None
    sliding_window: Count | None = 128
    layer_types: list[str] | None = None
    num_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: Positive = 7.0


def read(file: ConfigFile) -> ModelConfig:
    keys = file.text_keys(GptOssKeys)
    rope_keys = RopeKeys([*file.sources, {"rope_scaling": _YARN}], FULL, str(file.path))
    config = replace(read_decoder(file, keys, default_theta=150_000.0, rope_keys=rope_keys), has_sinks=True)
    layer_types = keys.layer_types or full_every(2, keys, WINDOW)
    config = with_window(config, file, keys, layer_types, keys.sliding_window, config.rope)
    moe = MoeConfig(
        layers=tuple(range(config.num_layers)),
        experts=keys.num_experts,
        top_k=keys.num_experts_per_tok,
        intermediate_size=keys.intermediate_size,
        swiglu=(keys.swiglu_limit, keys.swiglu_alpha, 1.0),
        has_linear_biases=True,
        interleaved=True,
    )
    return with_names(with_experts(config, file, moe), renames=[(r"\.mlp\.router\.", ".mlp.gate.")])


FAMILY = Family({"gpt_oss": "GptOssForCausalLM"}, read)
