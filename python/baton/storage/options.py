"""The options of a store, read from --hicache-storage-backend-extra-config and the environment under SGLang's names."""

import json
import logging
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import yaml

from baton.utils.errors import StartupError
from baton.utils.net import canonical_host

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FLAG = "--hicache-storage-backend-extra-config"
_CONFIG_PATH = "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH"
# Each back end's keys, with the variable that stands in for each.
_KEYS = {
    "file": {
        "file_storage_path": "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR",
        "max_size": "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE",
        "min_free_space": "SGLANG_HICACHE_FILE_BACKEND_MIN_FREE_SPACE",
    },
    "mooncake": {
        "master_server_address": "MOONCAKE_MASTER",
        "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
        "local_hostname": "MOONCAKE_LOCAL_HOSTNAME",
        "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
        "protocol": "MOONCAKE_PROTOCOL",
        "device_name": "MOONCAKE_DEVICE",
        "tenant_id": "MOONCAKE_TENANT_ID",
        "extra_backend_tag": "",
        "standalone_storage": "MOONCAKE_STANDALONE_STORAGE",
        "enable_ssd_offload": "MOONCAKE_ENABLE_SSD_OFFLOAD",
    },
}
_VARIABLE_WINS = ("file_storage_path", "local_hostname")  # as in SGLang, so that hosts can share one config
_REFUSED = ("standalone_storage", "enable_ssd_offload")
_NEEDLESS = {
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token", "prefetch_timeout_max"),
    *("hicache_storage_pass_prefix_keys", "tp_lcm_size", "eviction_ratio", "enable_metadata_cache", "metadata_ttl"),
    *("master_metrics_port", "check_server", "client_server_address", "local_buffer_size", "ssd_offload_path"),
    *("enable_group_semantics", "enable_egm_store_pool", "egm_numa_nodes", "hbm_segment_size"),
}
_PARSERS: dict[str, Callable[[str], Any]] = {".toml": tomllib.loads, ".yaml": yaml.safe_load, ".yml": yaml.safe_load}
_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?) ?(?:([kmgt])(i?b?)|b?)", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class FileOptions:
    """The options of the `file` back end. A size that is None follows from the size of the disk."""

    folder: Path
    max_bytes: int | None = None  # 0 leaves only the disk's room as a bound
    min_free_bytes: int | None = None


@dataclass(frozen=True)
class MooncakeOptions:
    """The options of the `mooncake` back end."""

    master: tuple[str, int]
    segment_bytes: int  # the memory that the ranks of a DP rank lend to the store together
    local_host: str | None
    metadata_server: str
    protocol: str
    devices: str | Mapping[int, str]  # for all ranks, or by rank
    tenant: str
    tag: str


StoreOptions = FileOptions | MooncakeOptions


def read_store_options(backend: str, extra_config: str, environment: Mapping[str, str]) -> StoreOptions:
    """Reads a back end's options. The flag, which is JSON or @FILE, comes before the environment."""
    keys, given = _KEYS[backend], _load(extra_config.strip() or "{}", _FLAG)
    if backend == "mooncake" and (path := environment.get(_CONFIG_PATH)):
        given = _load(f"@{path}", _CONFIG_PATH) | given
    if unknown := [key for key in given if key not in keys and key not in _NEEDLESS]:
        known = ", ".join(key for key in keys if key not in _REFUSED)
        raise StartupError(f"The {backend} store has no option {unknown[0]!r}; {_FLAG} takes {known}.")
    if needless := sorted(_NEEDLESS & given.keys()):
        logger.info("These options of SGLang's stores have no effect in Baton: %s", ", ".join(needless))

    def read(key: str, parse: Callable[[Any], T]) -> T | None:
        places = [(key, given.get(key)), (keys[key], environment.get(keys[key]))]
        for name, value in reversed(places) if key in _VARIABLE_WINS else places:
            if value not in (None, ""):
                try:
                    return parse(value)
                except ValueError as error:
                    raise StartupError(f"The store's {name} cannot be {value!r}: {error}.") from None
        return None

    if backend == "file":
        folder = read("file_storage_path", _folder) or _cache_folder(environment)
        return FileOptions(folder, read("max_size", _size), read("min_free_space", _size))
    for key in _REFUSED:
        read(key, _off)
    if (master := read("master_server_address", _address)) is None:
        raise StartupError(
            f"The mooncake store needs its master's HOST:PORT, in MOONCAKE_MASTER or master_server_address of {_FLAG}."
        )
    segment_bytes, devices = read("global_segment_size", _size), read("device_name", _devices)
    return MooncakeOptions(
        master=master,
        segment_bytes=4 << 30 if segment_bytes is None else segment_bytes,
        local_host=read("local_hostname", lambda value: canonical_host(_text(value))),
        metadata_server=read("metadata_server", _text) or "P2PHANDSHAKE",
        protocol=read("protocol", _protocol) or ("rdma" if devices else "tcp"),
        devices=devices or "",
        tenant=read("tenant_id", _text) or "default",
        tag=read("extra_backend_tag", str) or "",
    )


def _load(source: str, origin: str) -> dict[Any, Any]:
    try:
        if source.startswith("@"):
            path = _folder(source[1:])
            given = _PARSERS.get(path.suffix.lower(), json.loads)(path.read_text("utf-8-sig"))
        else:
            given = json.loads(source)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise StartupError(f"Cannot read the store's options in {origin}: {' '.join(str(error).split())}.") from None
    if not isinstance(given, dict):
        raise StartupError(f"The store's options in {origin} must be a JSON object.")
    return given


def _cache_folder(environment: Mapping[str, str]) -> Path:
    named = Path(environment.get("XDG_CACHE_HOME", ""))
    try:
        return named if named.is_absolute() else Path(environment.get("HOME") or Path.home()) / ".cache"
    except RuntimeError:
        raise StartupError("This user has no home, so set SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR.") from None


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError("it must be a line of text")
    return value


def _folder(value: object) -> Path:
    try:
        return Path(_text(value)).expanduser().absolute()
    except RuntimeError:
        raise ValueError("that home does not exist") from None


def _size(value: object) -> int:
    """Bytes. As in SGLang, G is a power of 1000, and Gi and gb are powers of 1024."""
    if not (match := _SIZE.fullmatch(str(value).strip())):
        raise ValueError("give a number of bytes, or a size such as 200G or 4Gi")
    number, prefix, binary = match.groups()
    return int(Fraction(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def _address(value: object) -> tuple[str, int]:
    host, _, port = _text(value).strip().rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16) or "/" in host:
        raise ValueError("give one master as HOST:PORT")
    return canonical_host(host), int(port)


def _protocol(value: object) -> str:
    if value not in ("tcp", "rdma", "efa"):
        raise ValueError("choose tcp, rdma or efa")
    return str(value)


def _devices(value: object) -> str | dict[int, str]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    return {int(rank): _text(names) for rank, names in value.items()} if isinstance(value, dict) else _text(value)


def _off(value: object) -> None:
    if str(value).lower() not in ("false", "0", "no", "n"):
        raise ValueError("Baton does not support it; run mooncake_client beside the master to lend memory or a disk")
