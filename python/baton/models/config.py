"""Reads config.json and generation_config.json into a `ModelConfig`. It imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from baton.layers.quantization.formats import QUANT_FORMATS, QuantConfig, describe_formats
from baton.layers.quantization.schemes import Unsupported, require
from baton.models.architecture import ModelConfig
from baton.models.families import FAMILIES
from baton.models.families.decoder import Family, token_ids
from baton.models.hf_config import ConfigFile, convert
from baton.models.loader.source import INDEX, SINGLE_SHARD, read_optional_json, refuse_adapter, stored_dtype
from baton.utils.errors import StartupError

__all__ = ["ModelConfig", "read_config", "read_quant_config"]


class _OuterKeys(msgspec.Struct):
    """The keys of config.json that a multimodal wrapper may state for its text model."""

    model_type: str | None = None
    architectures: list[str] | None = None
    dtype: str | None = None
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] | None = None
    expert_dtype: str | None = None
    transformers_weights: str | None = None


class _ModelOptFile(msgspec.Struct):
    """The hf_quant_config.json that ModelOpt writes."""

    quantization: dict[str, Any] | None = None


class _EndKeys(msgspec.Struct):
    """The end-of-sequence tokens, which either file may state."""

    eos_token_id: int | list[int] | None = None


class _GenerationKeys(_EndKeys):
    """The sampling defaults in generation_config.json."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads the text model in `folder`. Keys in `overrides`, flat or under text_config, replace its own."""
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    if not path.exists():
        refuse_adapter(str(folder), [file.name for file in folder.glob("*")], has_base=False)
    file = ConfigFile(path, overrides or {})
    outer = file.outer_keys(_OuterKeys)
    family, model_type, architecture = _identify(outer, path)
    file.require("transformers_weights", outer.transformers_weights, None, SINGLE_SHARD, INDEX)
    config = family.read(file)
    generation = convert(read_optional_json(generation_path), _GenerationKeys, generation_path)
    stated = msgspec.structs.asdict(generation)
    return replace(
        config,
        architecture=architecture,
        model_type=model_type,
        # A wrapper and its text model may disagree. The tensors settle it: the loader uses any head that is stored.
        tie_word_embeddings=config.tie_word_embeddings or outer.tie_word_embeddings,
        dtype=outer.dtype or stored_dtype(folder),
        quant_config=read_quant_config(file),
        # A family's default end token is a guess, which must not stop a model that names its own.
        eos_token_ids=_stated_end_tokens(file, generation) or config.eos_token_ids,
        sampling_defaults={key: value for key, value in stated.items() if key != "eos_token_id" and value is not None},
    )


def _identify(keys: _OuterKeys, path: Path) -> tuple[Family, str, str]:
    """The family, the model type and the architecture; either of the last two implies the rest."""
    stated = keys.architectures[0] if keys.architectures else None
    for family in FAMILIES:
        for model_type, architecture in family.architectures.items():
            if keys.model_type == model_type or (not keys.model_type and stated == architecture):
                return family, model_type, stated or architecture
    supported = ", ".join(model_type for family in FAMILIES for model_type in family.architectures)
    raise StartupError(
        f"{path} has the model_type {keys.model_type!r} ({stated}), which Baton does not serve; "
        f"choose a model of type {supported}."
    )


def _stated_end_tokens(file: ConfigFile, generation: _GenerationKeys) -> tuple[int, ...]:
    sources = (file.outer_keys(_EndKeys), file.text_keys(_EndKeys), generation)
    return tuple(sorted({token for source in sources for token in token_ids(source.eos_token_id)}))


def read_quant_config(file: ConfigFile) -> QuantConfig | None:
    """Reads the checkpoint's quantization_config or, if it has none, ModelOpt's own file."""
    keys = file.outer_keys(_OuterKeys)
    stated, origin = keys.quantization_config, f"quantization_config in {file.path}"
    if not stated:
        path = file.path.with_name("hf_quant_config.json")
        stated, origin = convert(read_optional_json(path), _ModelOptFile, path).quantization, str(path)
    if not stated:
        return None
    name: Any = stated.get("quant_method") or ("modelopt" if "quant_algo" in stated else None)
    if str(name).startswith("modelopt_"):  # such as modelopt_fp4
        name = "modelopt"
    try:
        require("quant_method", name, *QUANT_FORMATS)
        found = QUANT_FORMATS[name].read({"expert_dtype": keys.expert_dtype} | stated)
    except Unsupported as fault:
        raise StartupError(
            f"{origin} has {fault}; choose a checkpoint that is not quantized, or one in {describe_formats()}."
        ) from fault
    schemes = [replace(scheme, name=name) for scheme in found]
    return replace(schemes[0], others=tuple(schemes[1:])) if schemes else None
