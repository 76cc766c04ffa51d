"""Multi-token-prediction layers. Each is one more of its target's layers, with full attention."""

from dataclasses import replace

import msgspec

from baton.errors import StartupError
from baton.models.architecture import LayerKind, ModelConfig
from baton.models.config import read_config
from baton.models.config_file import ConfigFile, CountOrZero
from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.families import deepseek_v3, qwen3_5, qwen3_5_moe, qwen3_next
from baton.models.families.decoder import ANY_PREFIX

_NUMBERED_ON = tuple(deepseek_v3.FAMILY.architectures)  # the others keep theirs under "mtp."
_MODEL_TYPES = (
    *_NUMBERED_ON,
    *(name for qwen in (qwen3_next, qwen3_5, qwen3_5_moe) for name in qwen.FAMILY.architectures),
)
# From the names within the predictor, whichever family's, to Baton's.
_RENAMES = (
    (r"^(enorm|pre_fc_norm_embedding)\.", "model.enorm."),
    (r"^(hnorm|pre_fc_norm_hidden)\.", "model.hnorm."),
    (r"^(eh_proj|fc)\.", "model.fc."),
    (r"^(shared_head\.)?norm\.", "model.norm."),
    (r"^(layers\.0\.)?(self_attn|mlp|\w+_layernorm)\.", r"model.layers.0.\2."),
)
# The target's tensors, copies of its ends, and predictors after the first, which stands in for them all.
_EXTRAS = (r"target\.", r"embed_tokens\.", r"shared_head\.head\.", r"layers\.", r".*\.rotary_emb\.")


class _PredictorKeys(msgspec.Struct):
    model_type: str | None = None
    num_nextn_predict_layers: CountOrZero = 1
    mtp_num_hidden_layers: CountOrZero = 1


def has_predictor_family(file: ConfigFile) -> bool:
    return file.outer_keys(_PredictorKeys).model_type in _MODEL_TYPES


def read_own_nextn(file: ConfigFile, target: ModelConfig) -> DraftConfig:
    keys = file.text_keys(_PredictorKeys)
    count = keys.num_nextn_predict_layers if target.model_type in _NUMBERED_ON else keys.mtp_num_hidden_layers
    if target.model_type not in _MODEL_TYPES or not count:
        raise StartupError(
            f"{file.path.parent} has no multi-token-prediction layer; "
            "give --speculative-draft-model-path, or use --speculative-algorithm NGRAM."
        )
    return DraftConfig(DraftKind.NEXTN, _predictor(target, target.num_layers), file.path.parent)


def read_exported_nextn(file: ConfigFile, target: ModelConfig) -> DraftConfig:
    """From a folder of the layer alone, or of another copy of the whole model."""
    folder = file.path.parent
    saved = read_config(folder)
    sizes = [(config.hidden_size, config.num_heads, config.latent, config.delta) for config in (saved, target)]
    if target.model_type not in _MODEL_TYPES or sizes[0] != sizes[1]:
        raise StartupError(
            f"The draft {folder} is of a {saved.model_type} model with the hidden size {saved.hidden_size}, and does "
            f"not fit this {target.model_type} with {target.hidden_size}; choose this model's own layer."
        )
    number = 0 if saved.architecture.endswith("NextN") else saved.num_layers
    return DraftConfig(DraftKind.NEXTN, replace(_predictor(target, number), fp8_block=saved.fp8_block), folder)


def _predictor(target: ModelConfig, number: int) -> ModelConfig:
    prefix = rf"model\.layers\.{number}\." if target.model_type in _NUMBERED_ON else rf"{ANY_PREFIX}mtp\."
    return replace(
        target,
        layer_kinds=(LayerKind.FULL,),
        delta=None,
        moe=target.moe and replace(target.moe, layers=(0,)),
        renames=(*target.renames, (rf"^(?!{prefix})", "target."), (rf"^{prefix}", ""), *_RENAMES),
        extras=_EXTRAS,
    )
