"""Reads a draft model's config: which kind of draft it is, and whether it fits the target."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from baton.models.architecture import LayerKind, ModelConfig
from baton.models.config import read_config, read_quant_config
from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.draft.block_config import bundles_dspark, read_block_draft, read_block_keys
from baton.models.draft.checkpoint import draft_tensors
from baton.models.families import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    kimi_k2,
    llama,
    qwen3_5,
    qwen3_5_moe,
    qwen3_next,
)
from baton.models.families.decoder import ANY_PREFIX, with_names
from baton.models.hf_config import ConfigFile, Count, CountOrZero
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

_BLOCK_KINDS = DraftKind.DFLASH, DraftKind.DSPARK
_MAX_PADDING = 1024  # vocabularies that differ by more are of different tokenizers
_EAGLE_RENAMES = ((r"^(model\.)?midlayer\.", "model.layers.0."), (r"^fc\.", "model.fc."))

# These number their MTP layer on from the model's own layers. The others keep it under "mtp.".
_NUMBERING_ON = deepseek_v3, deepseek_v32, glm4_moe, glm4_moe_lite, glm_moe_dsa, kimi_k2
_NUMBERED_ON = tuple(model_type for module in _NUMBERING_ON for model_type in module.FAMILY.architectures)
_MTP_FAMILIES = [module.FAMILY for module in (*_NUMBERING_ON, deepseek_v4, qwen3_next, qwen3_5, qwen3_5_moe)]
_MODEL_TYPES = tuple(model_type for family in _MTP_FAMILIES for model_type in family.architectures)
# From the names within the predictor, whichever family's, to Baton's.
_NEXTN_RENAMES = (
    (r"^(enorm|pre_fc_norm_embedding)\.", "model.enorm."),
    (r"^(hnorm|pre_fc_norm_hidden)\.", "model.hnorm."),
    (r"^(eh_proj|fc)\.", "model.fc."),
    (r"^(shared_head\.)?norm\.", "model.norm."),
    (r"^(e_proj|h_proj|hc_head)\.", r"model.\1."),
    (r"^(layers\.0\.)?(self_attn|mlp|\w+_layernorm|\w+_hc)\.", r"model.layers.0.\2."),
)
# The target's tensors, copies of its embedding and LM head, and every MTP layer after the first.
_EXTRAS = (r"target\.", r"embed_tokens\.", r"shared_head\.head\.", r"layers\.|\d+\.", r".*\.rotary_emb\.")


class _AuxLayerKeys(msgspec.Struct):
    """The key that names the layers of an EAGLE3 head's auxiliary hidden states."""

    eagle_aux_hidden_state_layer_ids: list[int] | None = None


class _EagleSection(_AuxLayerKeys):
    """The eagle_config section of a head's config.json."""

    use_aux_hidden_state: bool = True


class _HeadKeys(_AuxLayerKeys):
    """The keys of an EAGLE or EAGLE3 head's config.json."""

    architectures: list[str] | None = None
    transformer_layer_config: dict[str, Any] | None = None  # where speculators keeps the keys of the layers
    eagle_config: _EagleSection | None = None
    target_hidden_size: Count | None = None
    draft_vocab_size: Count | None = None
    norm_before_residual: bool = False
    norm_output: bool = False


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
    aux_layers = _read_aux_layers(file, keys, target.num_layers)
    return DraftConfig(DraftKind.EAGLE3, config, file.path.parent, aux_layers, fewer, keys.norm_before_residual)


def _read_layers(file: ConfigFile, names: Collection[str]) -> ModelConfig:
    """A head's layers are Llama's, whatever its model_type says. The tensors tell of biases and QK norms."""
    keys = file.text_keys(_HeadKeys)
    config = llama.read(ConfigFile(file.path, keys.transformer_layer_config or {}))
    qkv_bias, output_bias, qk_norm = (
        any(name.endswith(end) for name in names) for end in (".q_proj.bias", ".o_proj.bias", ".q_norm.weight")
    )
    return replace(
        with_names(config, renames=_EAGLE_RENAMES),
        architecture=(keys.architectures or [""])[0],
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
        tie_word_embeddings=False,
        quant_config=read_quant_config(file),
    )


def _check_width(file: ConfigFile, width: int, target: ModelConfig) -> None:
    if width != target.hidden_size:
        raise StartupError(
            f"The draft {file.path.parent} reads hidden states of size {width}, and the model's have "
            f"{target.hidden_size}; choose a head that was trained for this model."
        )


def _read_aux_layers(file: ConfigFile, keys: _HeadKeys, layers: int) -> tuple[int, ...]:
    section = keys.eagle_config or _EagleSection()
    file.require("use_aux_hidden_state", section.use_aux_hidden_state, True)
    # One key has two meanings: under eagle_config it names layers' outputs, and at the top level their inputs.
    after = [layer + 1 for layer in section.eagle_aux_hidden_state_layer_ids or ()]
    aux_layers = sorted(after or keys.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3))
    if aux_layers[0] < 0 or aux_layers[-1] > layers:
        raise StartupError(
            f"The draft {file.path.parent} reads the inputs of layers {aux_layers}, and the model has {layers}; "
            "choose a head that was trained for this model."
        )
    return tuple(aux_layers)


class _PredictorKeys(msgspec.Struct):
    """The keys that count a model's MTP (multi-token prediction) layers."""

    model_type: str | None = None
    num_nextn_predict_layers: CountOrZero = 1
    mtp_num_hidden_layers: CountOrZero = 1


def read_own_nextn(file: ConfigFile, target: ModelConfig) -> DraftConfig:
    if bundles_dspark(file):  # whatever it counts
        raise StartupError(
            f"{file.path.parent} has a DSpark head in place of a multi-token-prediction layer; "
            "use --speculative-algorithm DSPARK."
        )
    keys = file.text_keys(_PredictorKeys)
    count = min(keys.num_nextn_predict_layers, keys.mtp_num_hidden_layers)
    if target.model_type not in _MODEL_TYPES or not count:
        raise StartupError(
            f"{file.path.parent} has no multi-token-prediction layer; "
            "give --speculative-draft-model-path, or use --speculative-algorithm NGRAM."
        )
    return DraftConfig(DraftKind.NEXTN, _predictor(target, target.num_layers), file.path.parent, _last_streams(target))


def read_exported_nextn(file: ConfigFile, target: ModelConfig) -> DraftConfig:
    """Reads an MTP layer from a folder of that layer alone, or of another copy of the whole model."""
    folder = file.path.parent
    saved = read_config(folder)
    sizes = [
        (config.hidden_size, config.num_heads, [each.for_predictor() for each in config.mixer_configs])
        for config in (saved, target)
    ]
    if target.model_type not in _MODEL_TYPES or sizes[0] != sizes[1]:
        raise StartupError(
            f"The draft {folder} is of a {saved.model_type} model with the hidden size {saved.hidden_size}, and does "
            f"not fit this {target.model_type} with {target.hidden_size}; choose this model's own layer."
        )
    number = 0 if saved.architecture.endswith("NextN") else saved.num_layers
    config = replace(_predictor(target, number), quant_config=saved.quant_config)
    return DraftConfig(DraftKind.NEXTN, config, folder, _last_streams(target))


def _last_streams(target: ModelConfig) -> tuple[int, ...]:
    """With hyper-connections, an MTP layer reads the last layer's streams, as they are before the head mixes them."""
    return (target.num_layers,) if target.hyper else ()


def _predictor(target: ModelConfig, number: int) -> ModelConfig:
    prefix = rf"model\.layers\.{number}\." if target.model_type in _NUMBERED_ON else rf"{ANY_PREFIX}mtp\.(0\.)?"
    indexer = target.indexer and target.indexer.for_predictor()
    return replace(
        target,
        layer_kinds=(LayerKind.WINDOW if target.compression else LayerKind.FULL,),
        delta=None,
        compression=target.compression and target.compression.for_predictor(),
        indexer=indexer and replace(indexer, layers=()) if target.compression else indexer,
        stage_starts=None,
        moe=target.moe and replace(target.moe, layers=(0,), hashed_layers=()),
        renames=(*target.renames, (rf"^(?!{prefix})", "target."), (rf"^{prefix}", ""), *_NEXTN_RENAMES),
        extras=_EXTRAS,
    )


def _read_own_dspark(file: ConfigFile, target: ModelConfig) -> DraftConfig:
    if not bundles_dspark(file):
        raise StartupError(
            f"{file.path.parent} bundles no DSpark head; give a draft's folder as --speculative-draft-model-path."
        )
    return read_block_draft(file, _tensor_names(file.path.parent), target)


def draft_file(draft_folder: Path | None, target_folder: Path, overrides: Mapping[str, Any]) -> ConfigFile:
    """The config.json of a draft. `overrides` are the target's, so they reach only a draft in its own checkpoint."""
    if draft_folder is None or draft_folder.samefile(target_folder):
        return ConfigFile(target_folder / "config.json", overrides)
    return ConfigFile(draft_folder / "config.json", {})


def read_draft(
    algorithm: str, draft_folder: Path | None, target: ModelConfig, target_folder: Path, overrides: Mapping[str, Any]
) -> DraftConfig:
    """Reads any kind of draft."""
    asked = DraftKind[algorithm.upper()]
    if draft_folder is None or (asked is not DraftKind.STANDALONE and draft_folder.samefile(target_folder)):
        read_own = _read_own_dspark if asked in _BLOCK_KINDS else read_own_nextn
        return read_own(draft_file(None, target_folder, overrides), target)
    file, names = ConfigFile(draft_folder / "config.json", {}), _tensor_names(draft_folder)
    match _identify(asked, file, names):
        case DraftKind.DFLASH | DraftKind.DSPARK:
            draft = read_block_draft(file, names, target)
            _check_width(file, draft.config.hidden_size, target)
        case DraftKind.EAGLE:
            draft = read_eagle(file, names, target)
        case DraftKind.EAGLE3:
            draft = read_eagle3(file, names, target)
        case DraftKind.NEXTN:
            draft = read_exported_nextn(file, target)
        case DraftKind.STANDALONE:
            draft = _read_standalone(draft_folder)
    if draft.kind is not asked:
        logger.info("%s is a draft for %s, and runs as one", draft_folder, draft.kind.name)
    if abs(draft.config.vocab_size - target.vocab_size) > _MAX_PADDING:
        raise StartupError(
            f"The draft {draft_folder} has {draft.config.vocab_size} tokens, and the model {target.vocab_size}; "
            "choose a draft with the model's tokenizer."
        )
    return draft


def _tensor_names(folder: Path) -> Collection[str]:
    try:
        return draft_tensors(folder).keys()
    except StartupError:
        return ()  # loading the weights reports the fault, and dummy weights need none


def _identify(asked: DraftKind, file: ConfigFile, names: Collection[str]) -> DraftKind:
    """A draft's real kind. People give EAGLE for any head, and the first EAGLE3 heads call themselves Llamas."""
    if asked in _BLOCK_KINDS:
        return asked
    if asked is DraftKind.STANDALONE and bundles_dspark(file):
        return asked  # it is a whole model too
    if (keys_of_block := read_block_keys(file)).mask_token_id is not None and keys_of_block.target_layer_ids:
        raise StartupError(f"{file.path.parent} drafts blocks; use --speculative-algorithm DFLASH or DSPARK.")
    if any(name in ("fc.weight", "model.fc.weight") for name in names):
        return DraftKind.EAGLE3 if any(".hidden_norm." in name for name in names) else DraftKind.EAGLE
    if not names:
        keys = file.text_keys(_HeadKeys)
        if keys.draft_vocab_size is not None or any("eagle3" in name.lower() for name in keys.architectures or ()):
            return DraftKind.EAGLE3
    if asked is DraftKind.STANDALONE:
        return asked
    if file.outer_keys(_PredictorKeys).model_type in _MODEL_TYPES:
        return DraftKind.NEXTN
    if names or asked is DraftKind.NEXTN:
        raise StartupError(
            f"{file.path.parent} is no {asked.name} head; for a whole model, use --speculative-algorithm STANDALONE."
        )
    return asked


def _read_standalone(folder: Path) -> DraftConfig:
    config = read_config(folder)
    if config.blocks is not None:
        raise StartupError(f"The draft {folder} is a diffusion model; choose one that writes its tokens in order.")
    if config.has_recurrent_layers:
        raise StartupError(
            f"The draft {folder} has recurrent layers, which a draft cannot have; "
            "choose another, or use --speculative-algorithm NEXTN or NGRAM."
        )
    return DraftConfig(DraftKind.STANDALONE, config, folder)
