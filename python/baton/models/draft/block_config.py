"""Reads the config of a block draft, DFlash or DSpark."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal

import msgspec

from baton.models.architecture import BlockConfig, LayerKind, ModelConfig
from baton.models.config import read_quant_config
from baton.models.draft.base import DraftConfig, DraftKind, MarkovConfig
from baton.models.families.decoder import FULL, read_decoder, with_names, with_window
from baton.models.families.qwen3 import Qwen3Keys
from baton.models.hf_config import ConfigFile, Count, CountOrZero, convert
from baton.utils.errors import StartupError

_TRANSFORMERS_TYPE = "muse_glimmer_assistant"
_RENAMES = (
    (r"^(model\.)?(encoder\.)?fc\.", "model.fc."),
    (r"^(model\.)?(hidden_norm|encoder\.output_norm_enc)\.", "model.hidden_norm."),
)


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
    attention_value_scale: float | None = None
    markov_rank: CountOrZero = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    sample_from_anchor: bool = True

    @property
    def drafts(self) -> int:
        """As many as it was trained for. DFlash counts the newest token among its block, and DSpark does not."""
        return self.block_size if self.markov_rank else self.block_size - 1


def read_block_keys(file: ConfigFile) -> BlockKeys:
    sections = file.text_keys(_Sections)
    stated = {**file.sources[-1], **(sections.dflash_config or {}), **(sections.dspark_config or {})}
    return convert({key: value for key, value in stated.items() if value is not None}, BlockKeys, file.path)


def read_block_draft(file: ConfigFile, names: Collection[str], target: ModelConfig) -> DraftConfig:
    """Its layers are Qwen3's, whatever its model_type says."""
    keys, layers = read_block_keys(file), msgspec.structs.replace(file.text_keys(Qwen3Keys), is_causal=None)
    if keys.mask_token_id is None or keys.mask_token_id >= target.vocab_size:
        raise StartupError(
            f"{file.path} has no mask_token_id among the model's {target.vocab_size} tokens; "
            "choose a DFlash or DSpark draft that was trained for this model."
        )
    file.require("attention_value_scale", keys.attention_value_scale, None, 1)
    # The two formats differ in a sliding layer: whether it sees later tokens, and whether its window counts its own.
    is_native = keys.model_type == _TRANSFORMERS_TYPE
    causal = {None: () if is_native else (LayerKind.WINDOW,), False: (), True: (LayerKind.FULL, LayerKind.WINDOW)}
    types = layers.layer_types or [FULL] * layers.num_hidden_layers
    window = layers.sliding_window and layers.sliding_window + is_native
    config = replace(
        with_names(with_window(read_decoder(file, layers), file, layers, types, window), renames=_RENAMES),
        vocab_size=keys.vocab_size or target.vocab_size,
        qk_norm=True,
        tie_word_embeddings=False,
        quant_config=read_quant_config(file),
        blocks=BlockConfig(keys.block_size, keys.mask_token_id, causal[keys.is_causal]),
    )
    after = keys.target_layer_ids or _spread(config.num_layers, target.num_layers)
    if not 0 <= min(after) <= max(after) < target.num_layers:
        raise StartupError(
            f"The draft {file.path.parent} reads the outputs of layers {after}, and the model has {target.num_layers}; "
            "choose a draft that was trained for this model."
        )
    draft = DraftConfig(DraftKind.DFLASH, config, file.path.parent, tuple(layer + 1 for layer in after))
    if not keys.markov_rank:
        return draft
    has_confidence = keys.enable_confidence_head and (not names or "confidence_head.proj.weight" in names)
    markov = MarkovConfig(keys.markov_rank, keys.markov_head_type, has_confidence, keys.confidence_head_with_markov)
    config = config if has_confidence else with_names(config, extras=[r"confidence_head\."])
    return replace(draft, kind=DraftKind.DSPARK, config=config, markov=markov, logit_shift=int(keys.sample_from_anchor))


def _spread(count: int, layers: int) -> list[int]:
    """The layers that a draft reads if its config names none: evenly from the second to the third from last."""
    return [layers // 2] if count == 1 else [round(1 + number * (layers - 4) / (count - 1)) for number in range(count)]
