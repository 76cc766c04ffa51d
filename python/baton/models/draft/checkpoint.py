"""A draft model's checkpoint, in safetensors or torch's pickle format."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import torch

from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.loader.checkpoint import rename
from baton.models.loader.digest import Terms
from baton.models.loader.hashing import Hasher, Share, Sharing
from baton.models.loader.source import StoredTensor, is_pickle, shard_files, stored_tensors
from baton.models.loader.weights import PickledShard, open_shard, read_tensor
from baton.utils.errors import StartupError

_SAMPLE_ROWS = 64
_BUNDLED = {DraftKind.NEXTN: "multi-token-prediction layer", DraftKind.DSPARK: "DSpark head"}


def draft_tensors(folder: Path) -> dict[str, StoredTensor]:
    files = shard_files(folder, pickles=True)
    if not is_pickle(files[0].name):
        return stored_tensors(folder)
    return {name: tensor for file in files for name, tensor in PickledShard(file).stored().items()}


def read_draft_checkpoint(draft: DraftConfig) -> dict[str, StoredTensor]:
    """The draft's tensors under Baton's names."""
    stored = rename(draft_tensors(draft.folder), draft.config)
    if draft.kind in _BUNDLED and not stored:
        raise StartupError(
            f"{draft.folder} was saved without its {_BUNDLED[draft.kind]}; "
            "give --speculative-draft-model-path, or use --speculative-algorithm NGRAM."
        )
    return stored


def hash_tensors(stored: Mapping[str, StoredTensor], share: Share) -> Terms:
    """Hashes this rank's share of every tensor, whichever file format holds it."""
    hasher = Hasher(Sharing())
    for file, names in groupby(sorted(stored, key=lambda name: stored[name].file), key=lambda name: stored[name].file):
        with open_shard(file) as shard:
            for name in names:
                hasher.add(name, shard.get_tensor(stored[name].name), share)
            hasher.wait()
    return hasher.finish()


def is_copy(stored: StoredTensor, original: StoredTensor | None) -> bool:
    """Whether a matrix is a copy of another, judged by sampled rows. It may be rounded to another 16-bit type."""
    if original is None or stored.shape != original.shape:
        return False
    step = max(1, stored.shape[0] // _SAMPLE_ROWS)
    ours, theirs = (read_tensor(tensor)[::step].float() for tensor in (stored, original))
    return torch.allclose(ours, theirs, rtol=2**-8, atol=1e-7)
