"""EAGLE and EAGLE3 heads, as their authors, SpecForge and the speculators library save them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec

from baton.errors import StartupError
from baton.models.architecture import ModelConfig
from baton.models.config import read_fp8_block
from baton.models.config_file import ConfigFile, Count
from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.families import llama
from baton.models.families.decoder import with_names

_RENAMES = ((r"^(model\.)?midlayer\.", "model.layers.0."), (r"^fc\.", "model.fc."))


class _TapKeys(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None


class _EagleSection(_TapKeys):
    use_aux_hidden_state: bool = True


class _HeadKeys(_TapKeys):
    architectures: list[str] | None = None
    transformer_layer_config: dict[str, Any] | None = None  # where speculators keeps the keys of the layers
    eagle_config: _EagleSection | None = None
    target_hidden_size: Count | None = None
    draft_vocab_size: Count | None = None
    norm_before_residual: bool = False
    norm_output: bool = False


def is_eagle3(file: ConfigFile) -> bool:
    keys = file.text_keys(_HeadKeys)
    return keys.draft_vocab_size is not None or any("eagle3" in name.lower() for name in keys.architectures or ())


def read_eagle(file: ConfigFile, names: Collection[str], target: ModelConfig) -> DraftConfig:
    config = _read_layers(file, names)
    _check_width(file, config.hidden_size, target)
    # Any embedding or head that it stores is the target's, frozen in training.
    config = with_names(config, extras=(r"model\.embed_tokens\.", r"lm_head\."))
    return DraftConfig(DraftKind.EAGLE, config, file.path.parent)


def read_eagle3(file: ConfigFile, names: Collection[str], target: ModelConfig) -> DraftConfig:
    config, keys = with_names(_read_layers(file, names), extras=["t2d$"]), file.text_keys(_HeadKeys)
    file.require("norm_output", keys.norm_output, False)
    _check_width(file, keys.target_hidden_size or config.hidden_size, target)
    fewer = None if keys.draft_vocab_size == config.vocab_size else keys.draft_vocab_size
    taps = _read_taps(file, keys, target.num_layers)
    return DraftConfig(DraftKind.EAGLE3, config, file.path.parent, taps, fewer, keys.norm_before_residual)


def _read_layers(file: ConfigFile, names: Collection[str]) -> ModelConfig:
    """They are Llama's, whichever model_type was copied from the target. The tensors tell what is added."""
    keys = file.text_keys(_HeadKeys)
    config = llama.read(ConfigFile(file.path, keys.transformer_layer_config or {}))
    qkv_bias, output_bias, qk_norm = (
        any(name.endswith(end) for name in names) for end in (".q_proj.bias", ".o_proj.bias", ".q_norm.weight")
    )
    return replace(
        with_names(config, renames=_RENAMES),
        architecture=(keys.architectures or [""])[0],
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
        tie_word_embeddings=False,
        fp8_block=read_fp8_block(file),
    )


def _check_width(file: ConfigFile, width: int, target: ModelConfig) -> None:
    if width != target.hidden_size:
        raise StartupError(
            f"The draft {file.path.parent} reads hidden states of size {width}, and the model's have "
            f"{target.hidden_size}; choose a head that was trained for this model."
        )


def _read_taps(file: ConfigFile, keys: _HeadKeys, layers: int) -> tuple[int, ...]:
    section = keys.eagle_config or _EagleSection()
    file.require("use_aux_hidden_state", section.use_aux_hidden_state, True)
    # One key has two meanings: under eagle_config it names layers' outputs, and at the top level their inputs.
    after = [layer + 1 for layer in section.eagle_aux_hidden_state_layer_ids or ()]
    taps = sorted(after or keys.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
    if taps[0] < 0 or taps[-1] > layers:
        raise StartupError(
            f"The draft {file.path.parent} reads the inputs of layers {taps}, and the model has {layers}; "
            "choose a head that was trained for this model."
        )
    return tuple(taps)
