"""Weights that torch saved itself. Only drafts may come so, and nothing but tensors is unpickled."""

import pickle
from pathlib import Path

import torch
from torch import Tensor

from baton.errors import StartupError
from baton.models.headers import FLOAT_DTYPES, FP8_DTYPE, StoredTensor

_SPELLINGS = {name: spelling for spelling, name in FLOAT_DTYPES.items()} | {"float8_e4m3fn": FP8_DTYPE, "int64": "I64"}


class PickledShard:
    def __init__(self, file: Path) -> None:
        unreadable = f"{file} is damaged, or holds more than named tensors; download it again, or save as safetensors."
        try:
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise StartupError(unreadable) from error
        if not isinstance(content, dict) or not all(isinstance(tensor, Tensor) for tensor in content.values()):
            raise StartupError(unreadable)
        self._file = file
        self._tensors: dict[str, Tensor] = content

    def get_tensor(self, name: str) -> Tensor:
        return self._tensors[name].detach()

    def stored(self) -> dict[str, StoredTensor]:
        """As a safetensors header would list them, except that the offsets only give their order."""
        return {
            name: StoredTensor(name, self._file, _spelling(tensor.dtype), tuple(tensor.shape), order, tensor.nbytes)
            for order, (name, tensor) in enumerate(self._tensors.items())
        }


def _spelling(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _SPELLINGS.get(name, name)
