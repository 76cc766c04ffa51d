"""Tells which kind of draft a checkpoint is, and whether it fits the target."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from baton.errors import StartupError
from baton.models.architecture import LayerKind, ModelConfig
from baton.models.config import read_config
from baton.models.config_file import ConfigFile
from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.draft.checkpoint import draft_tensors
from baton.models.draft.eagle_config import is_eagle3, read_eagle, read_eagle3
from baton.models.draft.nextn_config import has_predictor_family, read_exported_nextn, read_own_nextn

logger = logging.getLogger(__name__)

_MOST_PADDING = 1024  # vocabularies that differ by more are of different tokenizers


def read_draft(
    algorithm: str, draft_folder: Path | None, target: ModelConfig, target_folder: Path, overrides: Mapping[str, Any]
) -> DraftConfig:
    """`overrides` are the target's, so they reach only a layer of its own checkpoint."""
    asked = DraftKind[algorithm.upper()]
    if draft_folder is None or (asked is not DraftKind.STANDALONE and draft_folder.samefile(target_folder)):
        return read_own_nextn(ConfigFile(target_folder / "config.json", overrides), target)
    file, names = ConfigFile(draft_folder / "config.json", {}), _tensor_names(draft_folder)
    kind = _identify(asked, file, names)
    if kind is not asked:
        logger.info("%s is a draft for %s, and runs as one", draft_folder, kind.name)
    match kind:
        case DraftKind.EAGLE:
            draft = read_eagle(file, names, target)
        case DraftKind.EAGLE3:
            draft = read_eagle3(file, names, target)
        case DraftKind.NEXTN:
            draft = read_exported_nextn(file, target)
        case DraftKind.STANDALONE:
            draft = _read_standalone(draft_folder)
    if abs(draft.config.vocab_size - target.vocab_size) > _MOST_PADDING:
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
    """People give EAGLE for every kind of head, and the first EAGLE3 heads call themselves plain Llamas."""
    if any(name in ("fc.weight", "model.fc.weight") for name in names):
        return DraftKind.EAGLE3 if any(".hidden_norm." in name for name in names) else DraftKind.EAGLE
    if not names and is_eagle3(file):
        return DraftKind.EAGLE3
    if asked is DraftKind.STANDALONE:
        return asked
    if has_predictor_family(file):
        return DraftKind.NEXTN
    if names or asked is DraftKind.NEXTN:
        raise StartupError(
            f"{file.path.parent} is no {asked.name} head; for a whole model, use --speculative-algorithm STANDALONE."
        )
    return asked


def _read_standalone(folder: Path) -> DraftConfig:
    config = read_config(folder)
    if LayerKind.RECURRENT in config.layer_kinds:
        raise StartupError(
            f"The draft {folder} has recurrent layers, which a draft cannot have; "
            "choose another, or use --speculative-algorithm NEXTN or NGRAM."
        )
    return DraftConfig(DraftKind.STANDALONE, config, folder)
