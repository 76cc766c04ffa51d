"""A draft's tensors, which may be safetensors or torch's own."""

import hashlib
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from baton.errors import StartupError
from baton.models.checkpoint import rename
from baton.models.draft.base import DraftConfig, DraftKind
from baton.models.headers import StoredTensor, stored_tensors
from baton.models.pickled import PickledShard
from baton.models.source import is_pickle, shard_files
from baton.models.weights import open_shard

_SAMPLE_ELEMENTS = 512
_SAMPLE_ROWS = 64


def draft_tensors(folder: Path) -> dict[str, StoredTensor]:
    files = shard_files(folder, pickles=True)
    if not is_pickle(files[0].name):
        return stored_tensors(folder)
    return {name: tensor for file in files for name, tensor in PickledShard(file).stored().items()}


def read_draft_checkpoint(draft: DraftConfig) -> dict[str, StoredTensor]:
    """Its tensors under Baton's names."""
    stored = rename(draft_tensors(draft.folder), draft.config)
    if draft.kind is DraftKind.NEXTN and not stored:
        raise StartupError(
            f"{draft.folder} was saved without its multi-token-prediction layer; "
            "give --speculative-draft-model-path, or use --speculative-algorithm NGRAM."
        )
    return stored


def read_tensor(stored: StoredTensor) -> Tensor:
    with open_shard(stored.file) as shard:
        tensor: Tensor = shard.get_tensor(stored.name)
    return tensor


def tensors_digest(stored: Mapping[str, StoredTensor]) -> str:
    """From the start, middle and end of each tensor, whichever format holds it."""
    samples: dict[str, bytes] = {}
    for file, names in groupby(sorted(stored, key=lambda name: stored[name].file), key=lambda name: stored[name].file):
        with open_shard(file) as shard:
            samples |= {name: _sample(shard.get_tensor(stored[name].name)) for name in names}
    digest = hashlib.sha256()
    for name, sample in sorted(samples.items()):
        digest.update(f"{name} {stored[name].shape}\n".encode() + sample)
    return digest.hexdigest()


def _sample(tensor: Tensor) -> bytes:
    flat = tensor.flatten()
    last = max(0, len(flat) - _SAMPLE_ELEMENTS)
    pieces = [flat[start : start + _SAMPLE_ELEMENTS].float() for start in (0, last // 2, last)]
    return torch.cat(pieces).numpy().tobytes()


def is_copy(stored: StoredTensor, original: StoredTensor | None) -> bool:
    """Judged by rows from all over a matrix. A copy may have been rounded to another 16-bit type."""
    if original is None or stored.shape != original.shape:
        return False
    step = max(1, stored.shape[0] // _SAMPLE_ROWS)
    ours, theirs = (read_tensor(tensor)[::step].float() for tensor in (stored, original))
    return torch.allclose(ours, theirs, rtol=2**-8, atol=1e-7)
