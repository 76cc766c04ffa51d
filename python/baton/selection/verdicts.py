"""The disk cache of kernel checks and autotuning results, beside Triton's, so that a warm start repeats none."""

import hashlib
import logging
import os
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

import baton_kernel
from baton.device.platforms import Platform

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PACKAGES = (
    *("triton", "pytorch-triton-rocm", "triton-rocm"),
    *("sglang-kernel", "sgl-deep-gemm", "flashinfer-python", "flashinfer-jit-cache", "nvidia-cutlass-dsl"),
)
_SOURCES = Path(baton_kernel.__file__).parent, Path(__file__).parents[1]


class Verdicts:
    """A key-value cache in a folder. Each entry has a file of its own, since a host's ranks write at the same time."""

    def __init__(self, name: str) -> None:
        root = os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME") or "~", ".triton", "cache")
        self.folder = Path(root, "baton", name).expanduser()

    @staticmethod
    def of(platform: Platform) -> "Verdicts":
        """The verdicts for one kind of device. They hold until the driver, a library or Baton changes."""
        return Verdicts(_digest(f"{platform.description} {_software()}"))

    def get(self, key: str, kind: type[T]) -> T | None:
        """None if there is no entry, or its file is damaged."""
        try:
            return msgspec.json.decode((self.folder / _digest(key)).read_bytes(), type=kind)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def put(self, key: str, value: object) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
                file.write(msgspec.json.encode(value))
            Path(file.name).replace(self.folder / _digest(key))
        except OSError as error:
            _warn_once(self.folder, error.strerror)


@cache
def _warn_once(folder: Path, cause: str) -> None:
    logger.warning("Cannot write to %s (%s), so every start checks its kernels; set TRITON_CACHE_DIR", folder, cause)


@cache
def _software() -> str:
    versions = [str(torch.__version__)]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    digest = hashlib.sha256("\n".join(versions).encode())
    for file in sorted(file for folder in _SOURCES for file in folder.rglob("*") if file.suffix in (".py", ".so")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
