"""Reads the config of a block draft, DFlash or DSpark."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

import msgspec

from baton.models.architecture import BlockConfig, LayerKind, ModelConfig
from baton.models.config import read_quant_config
from baton.models.draft.base import DraftConfig, DraftKind, MarkovConfig
from baton.models.families.decoder import ANY_PREFIX, FULL, WINDOW, read_decoder, with_names, with_window
from baton.models.families.qwen3 import Qwen3Keys
from baton.models.hf_config import ConfigFile, Count, CountOrZero, convert
from baton.utils.errors import StartupError

_UNSUPPORTED = (
    *("attention_value_scale", "output_multiplier", "final_logit_softcapping"),
    *("use_gemma_norm", "use_swa", "rope_is_neox_style"),
)
_TRANSFORMERS_TYPE = "muse_glimmer_assistant"
_RENAMES = (
    (r"^(model\.)?(encoder\.)?fc\.", "model.fc."),
    (r"^(model\.)?(hidden_norm|encoder\.output_norm_enc)\.", "model.hidden_norm."),
)
# A model that bundles its head has these among its own keys.
_BUNDLED_KEYS = {
    "dspark_block_size": "block_size",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_target_layer_ids": "target_layer_ids",
    "dspark_markov_rank": "markov_rank",
    "dspark_markov_head_type": "markov_head_type",
}
# Each layer is stored under its number. The first also has the input projection, and the last has the heads.
_BUNDLED_RENAMES = (
    (rf"^(?!{ANY_PREFIX}mtp\.)", "target."),
    (rf"^{ANY_PREFIX}mtp\.", ""),
    (r"^\d+\.main_proj\.", "model.fc."),
    (r"^\d+\.main_norm\.", "model.hidden_norm."),
    (r"^\d+\.(norm|hc_head)\.", r"model.\1."),
    (r"^\d+\.(markov|confidence)_head\.", r"\1_head."),
    (r"^markov_head\.embed\.", "markov_head.markov_w1."),
    (r"^markov_head\.head\.", "markov_head.markov_w2."),
    (r"^(\d+)\.", r"model.layers.\1."),
)
_BUNDLED_EXTRAS = (r"target\.", r"model\.layers\.\d+\.(embed|head)\.", r".*\.rotary_emb\.")


class _Sections(msgspec.Struct):
    """The places in config.json where a block draft may keep its own keys, beside the top level."""

    dflash_config: dict[str, Any] | None = None
    dspark_config: dict[str, Any] | None = None


class BlockKeys(msgspec.Struct):
    """A block draft's own keys."""

    model_type: str | None = None
    vocab_size: Count | None = None
    block_size: Count = 16
    mask_token_id: CountOrZero | None = None
    target_layer_ids: list[CountOrZero] | None = None
    is_causal: bool | None = None
    attention_value_scale: float = 1
    output_multiplier: float = 1
    final_logit_softcapping: float = 0
    use_gemma_norm: bool = False
    use_swa: bool = False
    rope_is_neox_style: bool = True
    markov_rank: CountOrZero = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    sample_from_anchor: bool = True
    dspark_n_routed_experts: CountOrZero = 0  # 0 if as in the model
    dspark_num_experts_per_tok: CountOrZero = 0  # likewise

    @property
    def drafts(self) -> int:
        """The drafts that it was trained for. DFlash counts the newest token among its block, and DSpark does not."""
        return self.block_size if self.markov_rank else self.block_size - 1


def _stated(file: ConfigFile) -> dict[str, Any]:
    return {key: value for source in file.sources[::-1] for key, value in source.items() if value is not None}


def bundles_dspark(file: ConfigFile) -> bool:
    """Whether it is the config of a whole model, whose checkpoint has a DSpark head too."""
    return not _BUNDLED_KEYS.keys().isdisjoint(_stated(file))


def read_block_keys(file: ConfigFile) -> BlockKeys:
    sections, stated = file.text_keys(_Sections), _stated(file)
    bundled = {key: stated[prefixed] for prefixed, key in _BUNDLED_KEYS.items() if prefixed in stated}
    stated |= (sections.dflash_config or {}) | (sections.dspark_config or {}) | bundled
    return convert({key: value for key, value in stated.items() if value is not None}, BlockKeys, file.path)


def read_block_draft(file: ConfigFile, names: Collection[str], target: ModelConfig) -> DraftConfig:
    keys = read_block_keys(file)
    if keys.mask_token_id is None or keys.mask_token_id >= target.vocab_size:
        raise StartupError(
            f"{file.path} has no mask_token_id among the model's {target.vocab_size} tokens; "
            "choose a DFlash or DSpark draft that was trained for this model."
        )
    read_layers = _bundled_layers if bundles_dspark(file) else _separate_layers
    config = read_layers(file, keys, target, BlockConfig(keys.block_size, keys.mask_token_id))
    after = keys.target_layer_ids or _spread(config.num_layers, target.num_layers)
    if not 0 <= min(after) <= max(after) < target.num_layers:
        raise StartupError(
            f"The draft {file.path.parent} reads the outputs of layers {after}, and the model has {target.num_layers}; "
            "choose a draft that was trained for this model."
        )
    draft = DraftConfig(DraftKind.DFLASH, config, file.path.parent, tuple(layer + 1 for layer in after))
    if not keys.markov_rank:
        return draft
    is_stored = not names or any(name.endswith("confidence_head.proj.weight") for name in names)
    has_confidence = keys.enable_confidence_head and is_stored
    markov = MarkovConfig(keys.markov_rank, keys.markov_head_type, has_confidence, keys.confidence_head_with_markov)
    config = config if has_confidence else with_names(config, extras=[r"confidence_head\."])
    return replace(draft, kind=DraftKind.DSPARK, config=config, markov=markov, logit_shift=int(keys.sample_from_anchor))


def _separate_layers(file: ConfigFile, keys: BlockKeys, target: ModelConfig, blocks: BlockConfig) -> ModelConfig:
    """The config of a separate draft's layers, which are Qwen3's whatever the model_type says."""
    layers = msgspec.structs.replace(file.text_keys(Qwen3Keys), is_causal=None)
    for key in _UNSUPPORTED:
        file.require(key, getattr(keys, key), getattr(BlockKeys(), key))
    # The two formats differ in a sliding layer: whether it sees later tokens, and whether its window counts its own.
    is_native = keys.model_type == _TRANSFORMERS_TYPE
    causal = {None: () if is_native else (LayerKind.WINDOW,), False: (), True: (LayerKind.FULL, LayerKind.WINDOW)}
    types = layers.layer_types or [FULL] * layers.num_hidden_layers
    if WINDOW in types and not layers.sliding_window:
        raise file.wrong("sliding_window", "is not set, and some layers slide")
    window = layers.sliding_window and layers.sliding_window + is_native
    return replace(
        with_names(with_window(read_decoder(file, layers), file, layers, types, window), renames=_RENAMES),
        vocab_size=keys.vocab_size or target.vocab_size,
        qk_norm=True,
        tie_word_embeddings=False,
        quant_config=read_quant_config(file),
        blocks=replace(blocks, causal_kinds=causal[keys.is_causal]),
    )


def _bundled_layers(file: ConfigFile, keys: BlockKeys, target: ModelConfig, blocks: BlockConfig) -> ModelConfig:
    """The config of a bundled head's layers: DeepSeek-V4's with only a window, one for each layer that it reads."""
    compression, indexer, moe = target.compression, target.indexer, target.moe
    if not (compression and indexer and moe and keys.model_type == target.model_type):
        raise StartupError(
            f"{file.path.parent} bundles a DSpark head, which Baton runs only for DeepSeek-V4; choose a separate draft."
        )
    for key in ("target_layer_ids", "markov_rank"):
        if not getattr(keys, key):
            raise file.wrong(f"dspark_{key}", "is missing")
    # The target's dispatcher carries their tokens.
    file.require("dspark_n_routed_experts", keys.dspark_n_routed_experts, 0, moe.experts)
    file.require("dspark_num_experts_per_tok", keys.dspark_num_experts_per_tok, 0, moe.top_k)
    count = len(keys.target_layer_ids or ())
    return replace(
        with_names(target, renames=_BUNDLED_RENAMES),
        layer_kinds=(LayerKind.WINDOW,) * count,
        compression=replace(compression, ratios=(0,) * count),
        indexer=replace(indexer, layers=()),
        moe=replace(moe, layers=tuple(range(count)), hashed_layers=()),
        quant_config=read_quant_config(file),
        extras=_BUNDLED_EXTRAS,
        blocks=blocks,
    )


def _spread(count: int, layers: int) -> list[int]:
    """The layers that a draft reads if its config names none: evenly from the second to the third from last."""
    return [layers // 2] if count == 1 else [round(1 + number * (layers - 4) / (count - 1)) for number in range(count)]
