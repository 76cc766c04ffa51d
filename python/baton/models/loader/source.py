"""A model's files: finds them in a folder or on the hub, and reads JSON and safetensors headers, all without torch."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import msgspec
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError

from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "*_Pooling/config.json",
)
_ADAPTER = re.compile(r"adapter_config\.json|([^/]*[_.-])?(adapters?|lora)([_.-][^/]*)?\.(safetensors|bin|pt)", re.I)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_TIMEOUT_S = 10

# From safetensors' spelling to torch's.
FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}
OTHER_DTYPES = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
OTHER_DTYPES |= {"U8": "uint8", "I8": "int8", "I32": "int32", "I64": "int64"}

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def locate(
    name_or_path: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    weights: bool = True,
    pickles: bool = False,
) -> Path:
    """Returns the folder that holds the model, after downloading it if `name_or_path` is a hub name."""
    path = Path(name_or_path).expanduser()
    if name_or_path and path.is_dir():
        return path
    if path.is_file():
        raise StartupError(f"{name_or_path} is a file; give the folder that holds the model's config.json.")
    if not _HUB_NAME.fullmatch(name_or_path):
        raise StartupError(f"There is no folder {name_or_path!r}; give a model's folder, or a hub name as owner/model.")
    if path.parent.is_dir():
        raise StartupError(
            f"The folder {path.parent} holds no {path.name!r}; correct the path, "
            "or start from another directory if this is a hub name."
        )
    return _fetch(name_or_path, revision, download_dir, weights, pickles)


def locate_draft(name_or_path: str, download_dir: str | None = None, weights: bool = True) -> Path:
    """Several published draft heads come only as pytorch_model.bin, so for a draft that will do."""
    return locate(name_or_path, download_dir=download_dir, weights=weights, pickles=True)


def is_pickle(name: str) -> bool:
    return re.fullmatch(r"pytorch_model(-\d+-of-\d+)?\.bin", name) is not None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {path} ({error.strerror}); check the path, or download it again.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text; repair it or download it again.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON ({error}); repair it or download it again.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object; repair it or download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    # A dangling link is a damaged hub cache, not a file that the model does without.
    return read_json(path) if path.exists() or path.is_symlink() else {}


def shard_files(folder: Path, pickles: bool = False) -> list[Path]:
    """The safetensors files that make up the model in `folder`; with `pickles`, torch's own if there are none."""
    present = [path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*.safetensors"))]
    return [folder / name for name in _choose_shards(str(folder), present, _indexed_shards(folder), pickles)]


def _indexed_shards(folder: Path) -> set[str]:
    weight_map = read_optional_json(folder / INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise StartupError(f"weight_map in {folder / INDEX} does not map tensors to files; download it again.")
    return {PurePosixPath(name).as_posix() for name in weight_map.values()}


def refuse_adapter(origin: str, names: Collection[str], has_base: bool) -> None:
    """Raises if there is a LoRA adapter among `names`, the files from which no weights would be loaded."""
    if not (adapter := ", ".join(sorted(filter(_ADAPTER.fullmatch, names)))):
        return
    merge = "merge it into its base model (with PEFT's merge_and_unload), and serve a folder that holds only the result"
    if has_base:
        raise StartupError(f"{origin} holds an adapter beside its weights, and {adapter} would be ignored; {merge}.")
    raise StartupError(f"{origin} holds only an adapter ({adapter}); {merge}.")


def _choose_shards(origin: str, present: Collection[str], indexed: set[str], pickles: bool) -> list[str]:
    shards = _find_shards(origin, present, indexed) or sorted(name for name in present if pickles and is_pickle(name))
    refuse_adapter(origin, set(present).difference(shards), has_base=bool(shards) or any(map(is_pickle, present)))
    if shards:
        return shards
    if any(name.endswith((".bin", ".pt", ".pth", ".gguf")) for name in present):
        raise StartupError(f"{origin} holds weights only in a format that Baton does not read; save as safetensors.")
    raise StartupError(f"{origin} holds no safetensors files; download the weights, or use --load-format dummy.")


def _find_shards(origin: str, present: Collection[str], indexed: set[str]) -> list[str]:
    absent = sorted(indexed.difference(present))
    if indexed and not absent:
        return sorted(indexed)
    shards = sorted(name for name in present if re.fullmatch(r"(?!adapter)[^/]*\.safetensors", name))
    shards = [name for name in shards if not name.startswith("consolidated")] or shards
    # An index of which no file exists was left over when the model was saved again, and is ignored.
    if absent and (len(absent) < len(indexed) or not shards):
        raise StartupError(f"{origin} lacks {absent[0]}, which {INDEX} names; download the model again.")
    return [SINGLE_SHARD] if SINGLE_SHARD in shards else shards


def _fetch(name: str, revision: str | None, cache_dir: str | None, weights: bool, pickles: bool) -> Path:
    try:
        return _download(name, revision, cache_dir, weights, pickles)
    except StartupError:
        raise
    except Exception as error:  # the hub client lets through the errors of whichever HTTP library it uses
        cached = _cached_snapshot(name, revision, cache_dir)
        if cached is None or (weights and not _has_weights(cached, pickles)):
            raise StartupError(_explain(name, revision, error)) from error
        logger.info("Using the cached copy of %s, as the hub gave none (%s)", name, type(error).__name__)
        return cached


def _download(name: str, revision: str | None, cache_dir: str | None, weights: bool, pickles: bool) -> Path:
    listing = huggingface_hub.model_info(name, revision=revision, timeout=_HUB_TIMEOUT_S)
    present = [file.rfilename for file in listing.siblings or ()]
    wanted = [file for file in present if any(fnmatchcase(file, pattern) for pattern in _SMALL_FILES)]
    if weights:
        indexed: set[str] = set()
        if INDEX in present:
            index = huggingface_hub.hf_hub_download(name, INDEX, revision=listing.sha, cache_dir=cache_dir)
            indexed = _indexed_shards(Path(index).parent)
        wanted += _choose_shards(name, present, indexed, pickles)
    if not wanted:
        raise StartupError(f"{name} has neither config.json nor a tokenizer; choose a model in transformers' format.")
    # The hub client skips what is cached and locks each file, so workers that start together download it once.
    return Path(huggingface_hub.snapshot_download(name, revision=revision, cache_dir=cache_dir, allow_patterns=wanted))


def _cached_snapshot(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """The folder of a revision in the hub's cache, if that holds a config or a tokenizer."""
    try:
        # Ignoring every file keeps the client from asking for a whole snapshot, which Baton never downloads.
        found = huggingface_hub.snapshot_download(
            name, revision=revision, cache_dir=cache_dir, ignore_patterns="*", local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return (
        Path(found)
        if any(Path(found, file).exists() for file in ("config.json", "tokenizer.json", "tiktoken.model"))
        else None
    )


def _has_weights(folder: Path, pickles: bool) -> bool:
    try:
        return all(path.exists() for path in shard_files(folder, pickles))
    except StartupError:
        return False


def _explain(name: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, HFValidationError):
        return f"{name!r} is neither a folder nor a valid hub name; check its spelling."
    if isinstance(error, GatedRepoError):
        return f"{name} is gated; accept its terms at https://huggingface.co/{name} and set HF_TOKEN."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no revision {revision!r}; check --revision."
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{name} is neither a folder nor a model on the hub; check its spelling, or set HF_TOKEN if it is private."
        )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Cannot download {name}, and the cache lacks it ({cause}); fix that, or give a local folder."


@dataclass(frozen=True)
class StoredTensor:
    """A checkpoint tensor, as its file's header describes it."""

    name: str
    file: Path
    dtype: str  # as safetensors spells it, such as "BF16"
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size_bytes: int


class _HeaderEntry(msgspec.Struct):
    """An entry of a safetensors header."""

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
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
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
