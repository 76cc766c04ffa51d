"""What every family starts from: the plain decoder, which a family amends with `dataclasses.replace`.

A family declares the keys that it reads as a struct, with the defaults that transformers has for them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec

from baton.core.config import MAX_BLOCK_TOKENS
from baton.models.architecture import BlockConfig, LayerKind, ModelConfig, MoeConfig
from baton.models.hf_config import ConfigFile, Count, CountOrZero, Positive, RopeConfig, RopeKeys

FULL, WINDOW, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
# A wrapper nests the text model in one of several ways, and a base model is saved with no prefix at all.
ANY_PREFIX = r"(?:model\.|language_model\.)*"
# The renames for an MLP whose projections are called w1, w2 and w3.
NUMBERED_PROJECTIONS = (r"\.w1\.", ".gate_proj."), (r"\.w2\.", ".down_proj."), (r"\.w3\.", ".up_proj.")

_LAYER_KINDS = {FULL: LayerKind.FULL, WINDOW: LayerKind.WINDOW, RECURRENT: LayerKind.RECURRENT}
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_RENAMES = ((rf"^{ANY_PREFIX}(embed_tokens|layers|norm)\.", r"model.\1."), (rf"^{ANY_PREFIX}lm_head\.", "lm_head."))
_ROTARY_BUFFERS = r"(.*\.)?rotary_emb(_local)?\.(inv_freq|cos_cached|sin_cached)$"


@dataclass(frozen=True)
class Family:
    """A model family: the model types that it serves, and the function that reads their config.json."""

    architectures: Mapping[str, str]  # from each model_type to the name of its class in transformers
    read: Callable[[ConfigFile], ModelConfig]


class DecoderKeys(msgspec.Struct):
    """The keys of config.json that every family has, with Llama's defaults."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 2
    is_causal: bool | None = None
    per_layer_config: dict[str, Any] | None = None


class _DiffusionKeys(msgspec.Struct):
    """The keys that a diffusion model's config.json may have."""

    block_size: Annotated[int, msgspec.Meta(ge=2, le=MAX_BLOCK_TOKENS)] | None = None
    mask_token_id: CountOrZero | None = None


def read_decoder(
    file: ConfigFile,
    keys: DecoderKeys,
    *,
    default_theta: float | None = None,
    default_rotary_share: float | None = None,
    rope_keys: RopeKeys | None = None,
) -> ModelConfig:
    """The config of a plain decoder, with full attention and a dense MLP in every layer.

    The defaults stand in for rope_theta and partial_rotary_factor. Without the second, whole heads are rotated.
    """
    file.require("is_causal", keys.is_causal, True, None)
    file.require("per_layer_config", keys.per_layer_config or None, None)
    num_kv_heads = keys.num_key_value_heads or keys.num_attention_heads
    if keys.num_attention_heads % num_kv_heads:
        raise file.wrong("num_key_value_heads", "does not divide num_attention_heads")
    head_dim = keys.head_dim or keys.hidden_size // keys.num_attention_heads
    rope_keys = rope_keys or read_rope_keys(file)
    rope = rope_keys.rope(keys.max_position_embeddings, default_theta)
    rotary_dim = _rotary_dim(file, head_dim, rope_keys.partial_rotary_factor, default_rotary_share)
    return ModelConfig(
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        layer_kinds=(LayerKind.FULL,) * keys.num_hidden_layers,
        rms_norm_eps=keys.rms_norm_eps,
        activation=read_activation(file, "hidden_act", keys.hidden_act),
        num_heads=keys.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rotary_dim=rotary_dim,
        attention_scale=head_dim**-0.5,
        qkv_bias=keys.attention_bias,
        output_bias=keys.attention_bias,
        rope=rope,
        tie_word_embeddings=keys.tie_word_embeddings,
        renames=_RENAMES,
        extras=(_ROTARY_BUFFERS,),
        context_length=_context_length(keys.max_position_embeddings, rope),
        eos_token_ids=token_ids(keys.eos_token_id),
    )


def read_rope_keys(file: ConfigFile, layer_type: str = FULL) -> RopeKeys:
    return RopeKeys(file.sources, layer_type, str(file.path))


def read_activation(file: ConfigFile, key: str, name: str) -> Literal["silu", "gelu_tanh"]:
    file.require(key, name, *_ACTIVATIONS)
    return _ACTIVATIONS[name]


def read_layer_kinds(
    file: ConfigFile, keys: DecoderKeys, layer_types: Sequence[str], other: str
) -> tuple[LayerKind, ...]:
    """The kind of each layer, from layer_types. Each must be full attention, or of the `other` type."""
    stated = file.per_layer("layer_types", layer_types, keys.num_hidden_layers, FULL, other)
    return tuple(_LAYER_KINDS[layer_type] for layer_type in stated)


def full_every(interval: int, keys: DecoderKeys, other: str) -> list[str]:
    """The layer_types of a model in which each `interval` layers end with one of full attention."""
    return [other if (layer + 1) % interval else FULL for layer in range(keys.num_hidden_layers)]


def with_window(
    config: ModelConfig,
    file: ConfigFile,
    keys: DecoderKeys,
    layer_types: Sequence[str],
    size: int | None,
    rope: RopeConfig | None = None,
) -> ModelConfig:
    """Makes some layers slide, unless `size` is None or 0. `rope` is theirs, if it is not stated in the usual way."""
    kinds = read_layer_kinds(file, keys, layer_types, WINDOW)
    if not size or LayerKind.WINDOW not in kinds:
        return config
    rope = rope or read_rope_keys(file, WINDOW).rope(keys.max_position_embeddings, config.rope.theta)
    return replace(config, layer_kinds=kinds, sliding_window=size, window_rope=rope)


def with_experts(config: ModelConfig, file: ConfigFile, moe: MoeConfig) -> ModelConfig:
    """Gives the layers in `moe.layers` experts in place of their dense MLP, after checking the routing."""
    if not moe.layers:
        return config
    require_silu(config, file)
    group_size, left_over = divmod(moe.experts, moe.groups)
    if left_over or group_size < moe.group_best:
        raise file.wrong("n_group", f"does not divide {moe.experts} experts into groups of {moe.group_best} or more")
    if moe.top_groups > moe.groups:
        raise file.wrong("topk_group", "is above n_group")
    if moe.top_k > moe.top_groups * group_size:
        raise file.wrong("num_experts_per_tok", f"is above the {moe.top_groups * group_size} experts to choose from")
    return replace(config, moe=moe)


def with_diffusion(config: ModelConfig, file: ConfigFile, block_size: int, mask_token: int) -> ModelConfig:
    """Makes it a diffusion model. Few checkpoints state their block or their mask, so a family gives its own."""
    keys = file.text_keys(_DiffusionKeys)
    blocks = BlockConfig(
        keys.block_size or block_size, mask_token if keys.mask_token_id is None else keys.mask_token_id
    )
    if blocks.mask_token >= config.vocab_size:
        raise file.wrong("mask_token_id", f"is {blocks.mask_token}, which is outside the vocabulary")
    if config.sliding_window:
        raise file.wrong("use_sliding_window", "is set, and a diffusion model has no window")
    return replace(config, blocks=blocks, context_length=config.context_length // blocks.size * blocks.size)


def with_names(
    config: ModelConfig, *, renames: Collection[tuple[str, str]] = (), extras: Collection[str] = ()
) -> ModelConfig:
    """Adds renames of stored tensors, which apply in order, and patterns for the renamed ones that are skipped."""
    return replace(config, renames=(*config.renames, *renames), extras=(*config.extras, *extras))


def require_silu(config: ModelConfig, file: ConfigFile) -> None:
    """Refuses any activation but SiLU, which is the only one that experts and the delta net have."""
    file.require("hidden_act", config.activation, "silu")


def token_ids(stated: int | list[int] | None) -> tuple[int, ...]:
    return (stated,) if isinstance(stated, int) else tuple(stated or ())


def _rotary_dim(file: ConfigFile, head_dim: int, share: float | None, default_share: float | None) -> int:
    if share is not None and default_share is None:
        # Here transformers rotates whole heads whatever the key says, so nothing tells how the model was trained.
        file.require("partial_rotary_factor", share, 1)
    rotary_dim = int(head_dim * (share or default_share or 1))
    if rotary_dim % 2 or not rotary_dim:
        key = "head_dim" if default_share is None else "head_dim times partial_rotary_factor"
        raise file.wrong(key, f"gives {rotary_dim} dimensions to rotate, which cannot be paired")
    return rotary_dim


def _context_length(max_positions: int, rope: RopeConfig) -> int:
    # Model cards tell people to add YaRN by hand, and not to touch max_position_embeddings.
    return max(max_positions, int(rope.factor * rope.original_length)) if rope.kind == "yarn" else max_positions
