"""What a checkpoint holds, read from the headers of its safetensors files alone."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from baton.errors import StartupError
from baton.models.source import shard_files

FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
FP8_DTYPE = "F8_E4M3"

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    dtype: str  # as safetensors spells it, such as "BF16"
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size_bytes: int


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint by name. No name may be in two files."""
    tensors: dict[str, StoredTensor] = {}
    for file in shard_files(folder):
        for name, tensor in _read_header(file).items():
            if name in tensors:
                raise StartupError(
                    f"{name} is in both {tensors[name].file} and {file.name}; remove the file that does not belong."
                )
            tensors[name] = tensor
    return tensors


def stored_dtype(folder: Path) -> str | None:
    """The float type that most of the checkpoint's bytes have, or None if there are no readable weights."""
    try:
        tensors = stored_tensors(folder)
    except StartupError:
        return None  # loading the weights reports the fault, and dummy weights need none
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        if tensor.dtype in FLOAT_DTYPES:
            sizes[tensor.dtype] += tensor.size_bytes
    return FLOAT_DTYPES[sizes.most_common(1)[0][0]] if sizes else None


def _read_header(file: Path) -> dict[str, StoredTensor]:
    damaged = f"{file} is cut short or is not a safetensors file; download it again (`git lfs pull` in a clone)."
    try:
        file_bytes = file.stat().st_size
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise StartupError(damaged)
            header = msgspec.json.decode(stream.read(header_bytes), type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except OSError as error:
        raise StartupError(f"Cannot read {file} ({error.strerror}); download it again.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StartupError(damaged) from error
    data_start = _LENGTH_BYTES + header_bytes
    tensors = {}
    for name, entry in entries.items():
        start, end = entry.data_offsets
        if not 0 <= start <= end <= file_bytes - data_start:
            raise StartupError(damaged)
        tensors[name] = StoredTensor(name, file, entry.dtype, entry.shape, data_start + start, end - start)
    return tensors
