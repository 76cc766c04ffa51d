"""Builds a model and fills it with weights."""

import logging
import math
import pickle
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from baton.models.context import BuildContext
from baton.models.decoder.embedding import HEAD
from baton.models.decoder.model import Decoder
from baton.models.loader.hashing import Hasher
from baton.models.loader.source import FLOAT_DTYPES, FP8_DTYPE, StoredTensor, is_pickle
from baton.models.parameters import SCALE_SUFFIX, Parameters, SlotPart, WeightSlot
from baton.utils.errors import StartupError
from baton_kernel.fp8 import E4M3_MAX, Fp8, quantize
from baton_kernel.limits import limits_of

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


_NOISE_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix start at the same place in the noise
_NOISE_PEAK = 0.035  # uniform, with the standard deviation of 0.02 that models start from


@torch.inference_mode()
def fill_dummy(slots: Mapping[str, WeightSlot], device: torch.device) -> None:
    """The noise depends only on a tensor's name and shape, so that workers of any topology hold the same model."""
    period = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    # Tiling is far quicker than drawing billions of numbers. With two periods, a window never wraps.
    unit = (2 * period - 1).repeat(2).to(device)
    noise, codes = unit * _NOISE_PEAK, (unit * E4M3_MAX).to(torch.float8_e4m3fn)
    scale = unit.new_full((1, 1), _NOISE_PEAK / E4M3_MAX)
    fp8_noise = Fp8(codes[None], scale, (1, len(codes))).to(limits_of(device).fp8_dtype)
    for name, slot in slots.items():
        for part in slot.parts:
            row_size = math.prod(slot.shape[1:])
            start = zlib.crc32(name.encode()) + part.rows.start * row_size + (part.columns.start if part.columns else 0)
            if isinstance(part.target, Fp8):
                _tile(part.target.values, fp8_noise.values[0], start, row_size)
                part.target.scales.copy_(fp8_noise.scales)
            elif name.endswith("norm.weight"):
                part.target.fill_(1)
            else:
                _tile(part.target, noise, start, row_size)


def _tile(target: Tensor, noise: Tensor, start: int, row_size: int) -> None:
    """`row_size` is that of the whole tensor, of whose rows the target may hold only some columns."""
    if row_size > _NOISE_PERIOD:
        for number, row in enumerate(target):
            _tile(row, noise, start + number * row_size, row_size // len(row))
        return
    for rows in torch.split(target, _NOISE_PERIOD // row_size):
        start %= _NOISE_PERIOD
        window = noise[start : start + len(rows) * row_size].view(len(rows), row_size)
        rows.copy_(window[:, : math.prod(rows.shape[1:])].view(rows.shape))
        start += window.numel()


logger = logging.getLogger(__name__)

_ADVICE = "check that config.json belongs to these weights"
_MAPPINGS_PER_SHARD = 4


def check_fit(folder: Path, parameters: Parameters) -> None:
    stored, slots = parameters.stored, parameters.slots
    shapes = {name: slot.shape for name, slot in slots.items()}
    down, across = parameters.fp8.block
    for name, slot in slots.items():
        if name in stored and stored[name].dtype == FP8_DTYPE and len(slot.shape) > 1:
            shapes[name + SCALE_SUFFIX] = *slot.shape[:-2], -(-slot.shape[-2] // down), -(-slot.shape[-1] // across)
    missing = [name for name in shapes if name not in stored]
    if missing == [f"{HEAD}.weight"]:
        raise StartupError(
            f"{folder} lacks the tensor {missing[0]}, and config.json does not set tie_word_embeddings; "
            "if it is an embedding model, pass --is-embedding."
        )
    if missing:
        raise StartupError(f"{folder} lacks the tensor {_first_of(missing)}; {_ADVICE} and that no shard is missing.")
    elsewhere = set(parameters.elsewhere)
    if unused := [stored[name] for name in stored if name not in shapes and elsewhere.isdisjoint(owners(name))]:
        names = [tensor.name for tensor in unused]
        raise StartupError(f"The model has no use for {_first_of(names)} in {unused[0].file}; {_ADVICE}.")
    for name, shape in shapes.items():
        tensor = stored[name]
        if tensor.dtype not in FLOAT_DTYPES and name + SCALE_SUFFIX not in shapes:
            raise StartupError(
                f"{tensor.name} in {tensor.file} is {tensor.dtype}; Baton loads plain floats, and block-scaled FP8."
            )
        if tensor.shape != shape:
            raise StartupError(
                f"{tensor.name} in {tensor.file} has the shape {list(tensor.shape)}, not {list(shape)}; {_ADVICE}."
            )


def owners(name: str) -> Iterator[str]:
    """The name itself, and each module that it lies in."""
    yield name
    yield from (name[: end + 1] for end, character in enumerate(name) if character == ".")


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"


@torch.inference_mode()
def load_weights(parameters: Parameters, hasher: Hasher | None) -> None:
    """Goes shard by shard, and touches only the regions that this rank holds or hashes."""
    stored, slots = parameters.stored, parameters.slots
    wanted = sorted(slots, key=lambda name: (stored[name].file, stored[name].offset))
    total_bytes = sum(stored[name].size_bytes for name in wanted)
    # `disable=None` draws the bar only on a terminal; a log file gets a line for each shard instead.
    with tqdm(desc="Loading weights", total=total_bytes, unit="B", unit_scale=True, disable=None) as bar:
        for file, names in groupby(wanted, key=lambda name: stored[name].file):
            if bar.disable:
                logger.info("Loading weights from %s", file.name)
            for run in _runs(file, names, stored):
                _load_run(file, run, parameters, hasher)
                bar.update(sum(stored[name].size_bytes for name in run))


def _load_run(file: Path, names: list[str], parameters: Parameters, hasher: Hasher | None) -> None:
    with open_shard(file) as shard:
        tensors = {name: _read(shard, name, parameters.stored, parameters.fp8.block) for name in names}
        if hasher is not None:
            for name, tensor in tensors.items():
                hasher.add_slot(name, parameters.slots[name], tensor)
        for name, tensor in tensors.items():
            fill_slot(parameters.slots[name], tensor, parameters)
        if hasher is not None:
            hasher.wait()


def _runs(file: Path, names: Iterable[str], stored: Mapping[str, StoredTensor]) -> list[list[str]]:
    """What has been read stays resident until it is unmapped. A part at a time leaves room for converting a tensor."""
    file_bytes = file.stat().st_size
    return [list(run) for _, run in groupby(names, lambda n: stored[n].offset * _MAPPINGS_PER_SHARD // file_bytes)]


@contextmanager
def open_shard(file: Path) -> Iterator[Any]:
    """Maps the file, and gives an object whose `get_tensor` takes a stored name."""
    if is_pickle(file.name):
        yield PickledShard(file)
        return
    try:
        with safe_open(file, framework="pt") as shard:
            yield shard
    except SafetensorError as error:
        raise StartupError(f"{file} is damaged ({error}); download it again.") from error


def read_tensor(stored: StoredTensor) -> Tensor:
    with open_shard(stored.file) as shard:
        tensor: Tensor = shard.get_tensor(stored.name)
    return tensor


def _read(shard: Any, name: str, stored: Mapping[str, StoredTensor], block: tuple[int, int]) -> Tensor | Fp8:
    values: Tensor = shard.get_tensor(stored[name].name)
    if (scales := stored.get(name + SCALE_SUFFIX)) is None:
        return values
    if scales.file == stored[name].file:
        return Fp8(values, shard.get_tensor(scales.name).float(), block)
    with open_shard(scales.file) as other:
        return Fp8(values, other.get_tensor(scales.name).float(), block)


def fill_slot(slot: WeightSlot, stored: Tensor | Fp8, parameters: Parameters) -> None:
    for part in slot.parts:
        source = stored if part.matrix is None else stored[part.matrix]
        if isinstance(source, Fp8) or isinstance(part.target, Fp8) or slot.quantizes:
            _fill_through_fp8(part, source, parameters)
        else:
            region = source[_slice(part.rows)]
            part.target.copy_(region if part.columns is None else region[:, _slice(part.columns)])
        if slot.offset:
            assert isinstance(part.target, Tensor)
            part.target.add_(slot.offset)


def _fill_through_fp8(part: SlotPart, source: Tensor | Fp8, parameters: Parameters) -> None:
    """Works on the whole blocks around the part, so that scales do not depend on how a model is split."""
    block, device = parameters.fp8.block, parameters.device
    wanted = part.rows, part.columns or range(source.shape[1])
    blocks = tuple(slice(w.start // size, -(-w.stop // size)) for w, size in zip(wanted, block, strict=True))
    around = tuple(slice(b.start * size, b.stop * size) for b, size in zip(blocks, block, strict=True))
    inside = tuple(slice(w.start - a.start, w.stop - a.start) for w, a in zip(wanted, around, strict=True))
    if isinstance(source, Fp8):
        quantized = Fp8(source.values[around].to(device), source.scales[blocks].to(device), block)
    else:
        quantized = quantize(source[around].to(device), block)
    if isinstance(part.target, Tensor):
        part.target.copy_(quantized.dequantize(part.target.dtype)[inside])
        return
    # Rounding is to e4m3fn everywhere, so that every platform holds the same numbers.
    quantized = quantized.to(part.target.values.dtype)
    part.target.values.copy_(quantized.values[inside])
    down, across = (
        torch.arange(cut.start, cut.stop, step, device=device) // size
        for cut, step, size in zip(inside, part.target.block, block, strict=True)
    )
    part.target.scales.copy_(quantized.scales[down[:, None], across])


def _slice(taken: range) -> slice:
    return slice(taken.start, taken.stop)


def load_model(context: BuildContext, folder: Path | None, hasher: Hasher | None = None) -> Decoder:
    """With no folder, the weights are dummies."""
    model = Decoder(context)
    fill(context.parameters, folder, hasher)
    return model


def fill(parameters: Parameters, folder: Path | None, hasher: Hasher | None = None) -> None:
    if folder is None:
        fill_dummy(parameters.slots, parameters.device)
    else:
        check_fit(folder, parameters)
        load_weights(parameters, hasher)
    parameters.seal()
