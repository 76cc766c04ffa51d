"""Fills a model's tensors from a checkpoint, accounting for every tensor on both sides."""

import hashlib
import logging
import zlib
from collections.abc import Collection, Mapping
from itertools import groupby
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from baton.errors import StartupError
from baton.models.headers import FLOAT_DTYPES, StoredTensor, stored_tensors

logger = logging.getLogger(__name__)

_HARMLESS_SUFFIXES = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_SAMPLE_BYTES = 1024
_NOISE_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix start at the same place in the noise
_NOISE_WIDTH = 0.07  # uniform, with the standard deviation of 0.02 that models start from


def tensor_names(folder: Path) -> set[str]:
    return set(stored_tensors(folder))


@torch.inference_mode()
def load_weights(folder: Path, slots: Mapping[str, Tensor], *, redundant: Collection[str] = ()) -> None:
    """Copies each checkpoint tensor into the slot of its name. Those named in `redundant` may go without one."""
    stored = stored_tensors(folder)
    _check_fit(folder, stored, slots, redundant)
    in_file_order = sorted(slots, key=lambda name: (stored[name].file, stored[name].offset))
    total_bytes = sum(stored[name].size_bytes for name in slots)
    # `disable=None` draws the bar only on a terminal; a log file gets a line for each shard instead.
    with tqdm(desc="Loading weights", total=total_bytes, unit="B", unit_scale=True, disable=None) as bar:
        for file, names in groupby(in_file_order, key=lambda name: stored[name].file):
            if bar.disable:
                logger.info("Loading weights from %s", file.name)
            try:
                with safe_open(file, framework="pt") as shard:
                    for name in names:
                        slots[name].copy_(shard.get_tensor(name))
                        bar.update(stored[name].size_bytes)
            except SafetensorError as error:
                raise StartupError(f"{file} is damaged ({error}); download it again.") from error


def _check_fit(
    folder: Path, stored: Mapping[str, StoredTensor], slots: Mapping[str, Tensor], redundant: Collection[str]
) -> None:
    advice = "check that config.json belongs to these weights"
    if missing := [name for name in slots if name not in stored]:
        raise StartupError(f"{folder} lacks the tensor {_first_of(missing)}; {advice} and that no shard is missing.")
    unused = [name for name in stored if not (name in slots or name in redundant or name.endswith(_HARMLESS_SUFFIXES))]
    if unused:
        raise StartupError(f"The model has no use for {_first_of(unused)} in {stored[unused[0]].file}; {advice}.")
    for name, slot in slots.items():
        tensor = stored[name]
        if tensor.dtype not in FLOAT_DTYPES:
            raise StartupError(f"{name} in {tensor.file} is {tensor.dtype}; use a checkpoint that is not quantized.")
        if tensor.shape != slot.shape:
            raise StartupError(
                f"{name} in {tensor.file} has the shape {list(tensor.shape)}, not {list(slot.shape)}; {advice}."
            )


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"


@torch.inference_mode()
def fill_dummy(slots: Mapping[str, Tensor]) -> None:
    """Fills the slots with noise that depends only on their names and shapes, not on the process or the device."""
    period = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    # Tiling is far quicker than drawing billions of numbers. With two periods, a window never wraps.
    noise = ((period - 0.5) * _NOISE_WIDTH).repeat(2)
    on_device = {device: noise.to(device) for device in {slot.device for slot in slots.values()}}
    for name, slot in slots.items():
        if name.endswith("norm.weight"):
            slot.fill_(1)
        else:
            _tile(slot, on_device[slot.device], zlib.crc32(name.encode()))


def _tile(target: Tensor, noise: Tensor, start: int) -> None:
    if target.numel() <= _NOISE_PERIOD:
        start %= _NOISE_PERIOD
        target.copy_(noise[start : start + target.numel()].view(target.shape))
        return
    rows_that_fit = _NOISE_PERIOD // target[0].numel()
    for part in torch.split(target, rows_that_fit) if rows_that_fit else target.unbind():
        _tile(part, noise, start)
        start += part.numel()


def weights_digest(folder: Path) -> str:
    """Tells checkpoints apart, whatever their path and sharding, from the start, middle and end of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(stored_tensors(folder).items()):
        if name.endswith(_HARMLESS_SUFFIXES):
            continue
        digest.update(f"{name} {tensor.dtype} {tensor.shape}\n".encode())
        sample_bytes = min(_SAMPLE_BYTES, tensor.size_bytes)
        last_start = tensor.size_bytes - sample_bytes
        with tensor.file.open("rb") as stream:
            for start in (0, last_start // 2, last_start):
                stream.seek(tensor.offset + start)
                digest.update(stream.read(sample_bytes))
    return digest.hexdigest()[:32]
