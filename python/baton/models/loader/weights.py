"""The weight loader: builds a model, and fills it from a checkpoint or with dummy weights."""

import logging
import math
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from baton.layers.quantization.base import PLAIN_DTYPES, UNQUANTIZED, QuantMethod, Weight, map_tensors, tensors_of
from baton.layers.quantization.formats import describe_formats
from baton.models.context import BuildContext
from baton.models.decoder.embedding import HEAD
from baton.models.decoder.model import Decoder
from baton.models.loader.formats import Expected, expected_tensors, tensor_name
from baton.models.loader.hashing import Hasher
from baton.models.loader.source import FLOAT_DTYPES, OTHER_DTYPES, StoredTensor, is_pickle
from baton.models.parameters import Parameters, WeightSlot
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

_SPELLINGS = {name: spelling for spelling, name in (FLOAT_DTYPES | OTHER_DTYPES).items()}
_ADVICE = "check that config.json belongs to these weights"
_MAPPINGS_PER_SHARD = 4
_NOISE_PERIOD = 1_048_573  # a prime, so that no two rows of a matrix start at the same place in the noise
_NOISE_PEAK = 0.035  # uniform, with the standard deviation of 0.02 that models start from


def load_model(context: BuildContext, folder: Path | None, hasher: Hasher | None = None) -> Decoder:
    """Builds and loads the model. With no folder, it gets dummy weights."""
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


def check_fit(folder: Path, parameters: Parameters) -> None:
    """Raises unless the checkpoint has exactly the tensors that the model needs, in their shapes and dtypes."""
    stored, expected, spare = parameters.stored, dict[str, tuple[str, Expected]](), set[str]()
    for name, slot in parameters.slots.items():
        reader = parameters.reader_of(name, slot.shape)
        expected |= {own: (name, each) for own, each in slot_tensors(name, slot, reader).items()}
        spare.update(spare_tensors(name, reader))
    missing, skipped = [name for name in expected if name not in stored], spare.union(parameters.skipped)
    unused = [stored[name] for name in stored if name not in expected and skipped.isdisjoint(name_and_modules(name))]
    unused_names = [tensor.name for tensor in unused]
    if missing == [f"{HEAD}.weight"]:
        raise StartupError(
            f"{folder} lacks the tensor {missing[0]}, and config.json does not set tie_word_embeddings; "
            "if it is an embedding model, pass --is-embedding."
        )
    if missing:
        values = stored.get(expected[missing[0]][0])
        absent = _first_of(missing) + (f", which goes with {values.name}" if values else "")
        if unused and not values:  # as a rule, these are the missing ones under other names
            absent += f", and holds {_first_of(unused_names)}, for which the model has no use"
        raise StartupError(f"{folder} lacks the tensor {absent}; {_ADVICE} and that no shard is missing.")
    for name, (_, each) in expected.items():
        if fault := describe_mismatch(stored[name], each):
            raise StartupError(f"{stored[name].name} in {stored[name].file} {fault}.")
    if unused:
        raise StartupError(f"The model has no use for {_first_of(unused_names)} in {unused[0].file}; {_ADVICE}.")


def slot_tensors(name: str, slot: WeightSlot, reader: QuantMethod | None) -> dict[str, Expected]:
    """The stored tensors that fill a slot, by name."""
    if reader is not None:
        return expected_tensors(reader, name, slot.shape)
    return {name: Expected("", slot.plain_shape, ("I32", "I64") if slot.holds_indices else PLAIN_DTYPES)}


def spare_tensors(name: str, reader: QuantMethod | None) -> list[str]:
    """The names of the tensors that a checkpoint may hold for a quantized weight, and that are not loaded."""
    return [] if reader is None else [tensor_name(name, suffix) for suffix in reader.spare_suffixes]


def describe_mismatch(tensor: StoredTensor, expected: Expected) -> str | None:
    """What is wrong with a stored tensor's dtype or shape, as the rest of a sentence; None if nothing is."""
    if tensor.dtype not in expected.dtypes:
        if expected.dtypes == PLAIN_DTYPES and not expected.suffix:
            return f"is {tensor.dtype}; Baton loads plain floats, and what config.json declares in {describe_formats()}"
        return f"is {tensor.dtype}, not {' or '.join(expected.dtypes)}; {_ADVICE}"
    if not expected.has_shape(tensor.shape):
        return f"has the shape {list(tensor.shape)}, not {list(expected.shape)}; {_ADVICE}"
    return None


def name_and_modules(name: str) -> Iterator[str]:
    """The name itself, and each module that it lies in."""
    yield name
    yield from (name[: end + 1] for end, character in enumerate(name) if character == ".")


def _first_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"


@torch.inference_mode()
def load_weights(parameters: Parameters, hasher: Hasher | None) -> None:
    """Loads the weights shard by shard, and touches only the regions that this rank holds or hashes."""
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
    stored, slots = parameters.stored, parameters.slots
    readers = {name: parameters.reader_of(name, slots[name].shape) for name in names}
    with open_shard(file) as shard:

        def read(name: str) -> Tensor:
            """A weight's scales may lie in another shard."""
            return shard.get_tensor(stored[name].name) if stored[name].file == file else read_tensor(stored[name])

        weights = {name: assemble(name, slots[name], readers[name], read) for name in names}
        if hasher is not None:
            for name, weight in weights.items():
                hasher.add_slot(name, slots[name], weight)
        for name, weight in weights.items():
            fill_slot(stored[name].name, slots[name], weight, readers[name], parameters.device)
        if hasher is not None:
            hasher.wait()


def _runs(file: Path, names: Iterable[str], stored: Mapping[str, StoredTensor]) -> list[list[str]]:
    """Splits a shard into runs to map one at a time, since what has been read stays resident until it is unmapped."""
    file_bytes = file.stat().st_size
    return [list(run) for _, run in groupby(names, lambda n: stored[n].offset * _MAPPINGS_PER_SHARD // file_bytes)]


class PickledShard:
    """A pytorch_model.bin file, read as a safetensors shard is."""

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
        """The tensors as a safetensors header would list them, except that the offsets only give their order."""
        return {
            name: StoredTensor(name, self._file, dtype_name(tensor), tuple(tensor.shape), order, tensor.nbytes)
            for order, (name, tensor) in enumerate(self._tensors.items())
        }


def dtype_name(tensor: Tensor) -> str:
    """The dtype as safetensors spells it."""
    name = str(tensor.dtype).removeprefix("torch.")
    return _SPELLINGS.get(name, name)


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


def assemble(name: str, slot: WeightSlot, reader: QuantMethod | None, read: Callable[[str], Tensor]) -> Weight:
    """Joins the stored tensors of a slot, which have been checked."""
    parts = {each.suffix: read(own).reshape(each.shape) for own, each in slot_tensors(name, slot, reader).items()}
    return (reader or UNQUANTIZED).assemble(parts)


def fill_slot(name: str, slot: WeightSlot, stored: Weight, reader: QuantMethod | None, device: torch.device) -> None:
    if slot.bounds is not None and not slot.bounds[0] <= stored.min() <= stored.max() <= slot.bounds[1]:
        raise StartupError(
            f"{name} holds a value that is not from {slot.bounds[0]:g} to {slot.bounds[1]:g}; {_ADVICE}."
        )
    for part in slot.parts:
        source = stored if part.matrix is None else stored[part.matrix]
        source = source.T if slot.is_transposed and reader is None else source
        if part.parity is not None:
            source = map_tensors(source, itemgetter(slice(part.parity, None, 2)))
        try:
            (reader or slot.method).load_weight(part.target, source, part.rows, part.columns, device)
        except StartupError as error:
            raise StartupError(f"{name} cannot be loaded: {error}.") from error
        if slot.offset:
            part.target.add_(slot.offset)


@torch.inference_mode()
def fill_dummy(slots: Mapping[str, WeightSlot], device: torch.device) -> None:
    """Fills in dummy weights. They depend only on a tensor's name and shape, and so not on the topology."""
    period = torch.rand(_NOISE_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    # Tiling is far quicker than drawing billions of numbers. With two periods, a window never wraps.
    unit, noises = (2 * period - 1).repeat(2).to(device), dict[int, Weight]()
    for name, slot in slots.items():
        for part in slot.parts:
            values, *scales = part.tensors
            if name.endswith("norm.weight"):
                values.fill_(1)
                continue
            if slot.holds_indices and slot.bounds is not None:
                torch.arange(values.numel(), out=values.view(-1)).remainder_(int(slot.bounds[1]) + 1)
                continue
            method = UNQUANTIZED if isinstance(part.target, Tensor) else slot.method
            if id(method) not in noises:
                noises[id(method)] = method.dummy_noise(unit, _NOISE_PEAK)
            noise, *noise_scales = tensors_of(noises[id(method)])
            row_size, packing = math.prod(slot.shape[1:]), part.target.shape[-1] // values.shape[-1]
            first_column = part.columns.start // packing if part.columns else 0
            _tile(
                values, noise.flatten(), zlib.crc32(name.encode()) + part.rows.start * row_size + first_column, row_size
            )
            for scale, noise_scale in zip(scales, noise_scales, strict=True):
                scale.copy_(noise_scale)


def _tile(target: Tensor, noise: Tensor, start: int, row_size: int) -> None:
    """Fills `target` with repeating noise. `row_size` is the whole tensor's, of which it may have some columns."""
    if row_size > _NOISE_PERIOD:
        for number, row in enumerate(target):
            _tile(row, noise, start + number * row_size, row_size // len(row))
        return
    for rows in torch.split(target, _NOISE_PERIOD // row_size):
        start %= _NOISE_PERIOD
        window = noise[start : start + len(rows) * row_size].view(len(rows), row_size)
        rows.copy_(window[:, : math.prod(rows.shape[1:])].view(rows.shape))
        start += window.numel()
