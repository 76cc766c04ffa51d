"""A model's shape and settings, from config.json and generation_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from baton.errors import StartupError
from baton.models.headers import stored_dtype
from baton.models.rope_config import RopeConfig, read_rope
from baton.models.source import read_json, read_optional_json

__all__ = ["ModelConfig", "RopeConfig", "read_config"]


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    hidden_act: str
    tie_word_embeddings: bool
    attention_bias: bool  # on all four projections; Qwen2's bias on q, k and v belongs to its architecture
    mlp_bias: bool
    sliding_window: int | None  # None unless some layer uses it
    context_length: int
    dtype: str | None
    rope: RopeConfig
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]


@dataclass(frozen=True)
class _Family:
    architecture: str
    defaults: Mapping[str, Any]  # what transformers assumes for absent keys, where families differ
    ignored: tuple[str, ...]  # keys that mean nothing to this family, even if a file has them


_LLAMA = {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048, "eos_token_id": 2}
_QWEN = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768, "num_key_value_heads": 32}
_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", _LLAMA, ignored=("use_sliding_window",)),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, ignored=("attention_bias", "mlp_bias")),
    "qwen3": _Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, ignored=("mlp_bias",)),
}

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Keys = TypeVar("_Keys")


class _Identity(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None


class _ConfigKeys(msgspec.Struct):
    vocab_size: _Count
    intermediate_size: _Count
    max_position_embeddings: _Count
    hidden_size: _Count = 4096
    num_hidden_layers: _Count = 32
    num_attention_heads: _Count = 32
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    eos_token_id: int | list[int] | None = None


class _GenerationKeys(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads the model in `folder`. Keys in `overrides` replace those of its config.json."""
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise StartupError(f"{folder} holds only an adapter; merge it into its base model and serve the result.")
    saved, overrides = read_json(path), overrides or {}
    stated = {**saved, **overrides}
    model_type, architecture = _identify(_convert(stated, _Identity, path), path)
    if stated.get("quantization_config"):
        raise StartupError(f"{path} has a quantization_config; use a checkpoint that is not quantized.")

    family = _FAMILIES[model_type]
    meaningful = {key: value for key, value in stated.items() if key not in family.ignored}
    keys = _convert({**family.defaults, **meaningful}, _ConfigKeys, path)
    num_kv_heads = keys.num_key_value_heads or keys.num_attention_heads
    if keys.num_attention_heads % num_kv_heads:
        raise StartupError(f"num_key_value_heads in {path} does not divide num_attention_heads; correct it.")
    rope = read_rope([overrides, saved], keys.max_position_embeddings, str(path))
    generation = _convert(read_optional_json(generation_path), _GenerationKeys, generation_path)
    # A family's default end token is a guess, which must not stop a model that names its own.
    config_eos = keys.eos_token_id if "eos_token_id" in stated or generation.eos_token_id is None else None
    return ModelConfig(
        architecture=architecture,
        model_type=model_type,
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        num_layers=keys.num_hidden_layers,
        num_heads=keys.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=keys.head_dim or keys.hidden_size // keys.num_attention_heads,
        rms_norm_eps=keys.rms_norm_eps,
        hidden_act=keys.hidden_act,
        tie_word_embeddings=keys.tie_word_embeddings,
        attention_bias=keys.attention_bias,
        mlp_bias=keys.mlp_bias,
        sliding_window=_window_in_use(keys),
        context_length=_context_length(keys.max_position_embeddings, rope),
        dtype=overrides.get("torch_dtype") or keys.dtype or keys.torch_dtype or stored_dtype(folder),
        rope=rope,
        eos_token_ids=tuple(sorted(_token_set(config_eos) | _token_set(generation.eos_token_id))),
        sampling_defaults={
            key: value
            for key, value in msgspec.structs.asdict(generation).items()
            if key != "eos_token_id" and value is not None
        },
    )


def _convert(content: Mapping[str, Any], schema: type[_Keys], path: Path) -> _Keys:
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a bad value ({error}); correct it.") from error


def _identify(identity: _Identity, path: Path) -> tuple[str, str]:
    """The model type and the architecture; either implies the other."""
    architecture = identity.architectures[0] if identity.architectures else None
    for model_type, family in _FAMILIES.items():
        if identity.model_type == model_type or (not identity.model_type and architecture == family.architecture):
            return model_type, architecture or family.architecture
    raise StartupError(
        f"{path} has the model_type {identity.model_type!r} ({architecture}), which Baton does not serve; "
        f"choose a model of type {', '.join(_FAMILIES)}."
    )


def _window_in_use(keys: _ConfigKeys) -> int | None:
    if keys.layer_types is None:
        some_layer_slides = keys.max_window_layers < keys.num_hidden_layers
    else:
        some_layer_slides = "sliding_attention" in keys.layer_types
    return keys.sliding_window if keys.use_sliding_window and some_layer_slides else None


def _context_length(max_positions: int, rope: RopeConfig) -> int:
    # Model cards tell people to add YaRN by hand, and not to touch max_position_embeddings.
    return max(max_positions, int(rope.factor * rope.original_length)) if rope.kind == "yarn" else max_positions


def _token_set(tokens: int | list[int] | None) -> set[int]:
    return {tokens} if isinstance(tokens, int) else set(tokens or ())
