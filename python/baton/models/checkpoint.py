"""A checkpoint's tensors under the decoder's names. It imports no torch."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from baton.errors import StartupError
from baton.models.config import ModelConfig
from baton.models.headers import StoredTensor, stored_tensors

_SAMPLE_BYTES = 1024
_READ_BYTES = 1 << 24
_MOST_SAMPLED_TENSORS = 2048  # of experts, roughly; DeepSeek-V3 has 90,000, and each costs three random reads


def read_checkpoint(folder: Path, config: ModelConfig) -> dict[str, StoredTensor]:
    return rename(stored_tensors(folder), config)


def rename(stored: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Leaves out the extras that the family is known to carry, such as a vision tower."""
    renamed: dict[str, StoredTensor] = {}
    for stored_name, tensor in stored.items():
        if (name := own_name(stored_name, config)) is None:
            continue
        if (twin := renamed.setdefault(name, tensor)) is not tensor:
            raise StartupError(
                f"{twin.name} in {twin.file} and {tensor.name} in {tensor.file} are one tensor; keep one."
            )
    return renamed


def own_name(name: str, config: ModelConfig) -> str | None:
    for pattern, replacement in config.renames:
        name = re.sub(pattern, replacement, name)
    return None if any(re.match(extra, name) for extra in config.extras) else name


def weights_digest(stored: Mapping[str, StoredTensor], *, reads_all: bool = False) -> str:
    """Tells checkpoints apart, whatever their path and sharding, from the start, middle and end of tensors."""
    digest = hashlib.sha256()
    every = 1 + len(stored) // _MOST_SAMPLED_TENSORS | 1  # odd, so as not to meet only weights or only their scales
    for number, (name, tensor) in enumerate(sorted(stored.items())):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}\n".encode())
        if number % every and ".experts." in name and not reads_all:
            continue
        piece_bytes = min(_READ_BYTES if reads_all else _SAMPLE_BYTES, tensor.size_bytes)
        last_start = tensor.size_bytes - piece_bytes
        with tensor.file.open("rb") as stream:
            for start in (*(range(0, last_start, _READ_BYTES) if reads_all else (0, last_start // 2)), last_start):
                stream.seek(tensor.offset + start)
                digest.update(stream.read(piece_bytes))
    return digest.hexdigest()[:32]
