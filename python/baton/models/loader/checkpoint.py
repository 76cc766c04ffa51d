"""A checkpoint's tensors under the decoder's names. It imports no torch."""

import re
from collections.abc import Mapping
from pathlib import Path

from baton.models.config import ModelConfig
from baton.models.loader.source import StoredTensor, stored_tensors
from baton.utils.errors import StartupError

# Quantizers rename a weight's values, and differ in where they keep the KV cache's scales.
_QUANTIZED_RENAMES = (
    (r"\.(weight_packed|qweight)$", ".weight"),
    (r"_proj_blocks$", "_proj"),
    (r"(\.[kv]_proj)?\.([kv])v?_scale$", r".\2_scale"),
)
_FOR_FP8_ATTENTION = r".*\.self_attn(\.q_proj)?\.(q_scale|prob_scale|[qkv]_zero_point)$"


def read_checkpoint(folder: Path, config: ModelConfig) -> dict[str, StoredTensor]:
    return rename(stored_tensors(folder), config)


def rename(stored: Mapping[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """Gives stored tensors the decoder's names, and leaves out the family's extras, such as a vision tower."""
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
    """The decoder's name for a stored tensor, or None if it is an extra."""
    for pattern, replacement in (*config.renames, *_QUANTIZED_RENAMES):
        name = re.sub(pattern, replacement, name)
    return None if any(re.match(extra, name) for extra in (*config.extras, _FOR_FP8_ATTENTION)) else name
