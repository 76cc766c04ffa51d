"""The attention back ends by name: what each needs, and how to open it."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from baton.device.platforms import Platform
from baton.layers.attention.base import AttentionBackend, AttentionShape
from baton.layers.attention.mla import MlaBackend
from baton.layers.attention.torch_native import NativeAttention, NativeMlaKernels
from baton.layers.attention.triton import TritonAttention, TritonMlaKernels
from baton_kernel import load_kernel

_NO_BUILDS = "FLASHINFER_DISABLE_JIT"


def load(name: str) -> None:
    """Imports a back end's library, and raises if that is broken."""
    if name in ("fa3", "flashinfer"):
        os.environ["PATH"] = _build_path()
        import_module("baton.layers.attention.flashinfer")
    elif name == "triton":
        load_kernel("decode_attention", "triton")


def open_attention(name: str, shape: AttentionShape, table: Tensor, page_size: int) -> AttentionBackend:
    """Makes the named back end for the layers that share one block table."""
    if shape.mla is not None:
        kernels = (
            NativeMlaKernels(shape, table, page_size) if name == "torch_native" else TritonMlaKernels(shape, table)
        )
        return MlaBackend(shape, table, page_size, kernels)
    if name == "torch_native":
        return NativeAttention(shape, table, page_size)
    if name == "triton":
        return TritonAttention(shape, table)
    load(name)
    from baton.layers.attention.flashinfer import FlashInferAttention

    return FlashInferAttention(shape, table, page_size, "fa3" if name == "fa3" else "fa2")


def suits(name: str, shape: AttentionShape) -> bool:
    """Whether FlashInfer has a kernel for these layers.

    Its fa3 kernel lets a NaN behind a window through, and reads an FP8 cache only with FP8 queries.
    """
    reads_cache = name == "flashinfer" or shape.cache_dtype == shape.dtype
    is_full_gqa = shape.window is None and shape.mla is None
    return reads_cache and is_full_gqa and shape.dtype != torch.float32 and shape.head_dim in (64, 128, 256)


def obstacle(name: str, platform: Platform) -> str | None:
    """What this host lacks for a back end, or None if it can run."""
    if name == "torch_native":
        return None
    if not platform.is_gpu and not (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "needs a GPU" if name == "triton" else "needs a CUDA device"
    if name != "triton" and not platform.has_cuda_libraries:
        return "needs a CUDA device"
    if find_spec(package := "triton" if name == "triton" else "flashinfer") is None:
        return f"needs the {package} package, which Baton's `cuda` extra installs"
    if name == "triton":
        return None
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    path = os.pathsep.join([_build_path(), f"{toolkit}/bin"])
    absent = [tool for tool in ("nvcc", "c++", "ninja") if shutil.which(tool, path=path) is None]
    if absent and not has_prebuilt_flashinfer():
        return f"needs {' and '.join(absent)}, or FlashInfer's prebuilt kernels"
    if name == "fa3" and platform.limits.target != "sm_90":
        return "needs a Hopper GPU"
    return None


def has_prebuilt_flashinfer() -> bool:
    """Whether flashinfer-jit-cache is installed in FlashInfer's own version, the CUDA suffix aside."""
    try:
        return version("flashinfer-jit-cache").partition("+")[0] == version("flashinfer-python").partition("+")[0]
    except PackageNotFoundError:
        return False


def flashinfer_install() -> str:
    """Identifies this install of FlashInfer, since another one builds its kernels again."""
    package = find_spec("flashinfer")
    origin = Path(package.origin) if package and package.origin else None
    return f"{origin} of {origin and origin.stat().st_mtime}"


def flashinfer_libraries() -> list[str]:
    """The files of the kernels that FlashInfer has loaded in this process."""
    if (jit := sys.modules.get("flashinfer.jit")) is None:
        return []
    return [str(status.library_path) for status in jit.jit_spec_registry.get_all_statuses() if status.is_compiled]


@contextmanager
def flashinfer_builds(is_allowed: bool) -> Iterator[None]:
    """Allows or forbids FlashInfer's JIT. Without it, a kernel that is not prebuilt is an error."""
    if forbids := not is_allowed and _NO_BUILDS not in os.environ:
        os.environ[_NO_BUILDS] = "1"
    try:
        yield
    finally:
        if forbids:
            del os.environ[_NO_BUILDS]


def _build_path() -> str:
    """PATH with this virtual environment's scripts, among which FlashInfer must find ninja."""
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), sysconfig.get_path("scripts")]))
