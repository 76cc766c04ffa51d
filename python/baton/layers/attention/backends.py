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
    """Raises if its library is broken."""
    if name in ("fa3", "flashinfer"):
        os.environ["PATH"] = _build_path()
        import_module("baton.layers.attention.flashinfer")
    elif name == "triton":
        load_kernel("decode_attention", "triton")


def open_attention(name: str, shape: AttentionShape, table: Tensor, page_size: int) -> AttentionBackend:
    """The back end of one block table."""
    if shape.latent is not None:
        forms = NativeMlaKernels(shape, table, page_size) if name == "torch_native" else TritonMlaKernels(shape, table)
        return MlaBackend(shape, table, page_size, forms)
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
    is_plain = shape.window is None and shape.latent is None
    return reads_cache and is_plain and shape.dtype != torch.float32 and shape.head_dim in (64, 128, 256)


def obstacle(name: str, platform: Platform) -> str | None:
    """What this host lacks for a back end."""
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
    """FlashInfer takes only those of its own version, whose suffix names the CUDA that they are for."""
    try:
        return version("flashinfer-jit-cache").partition("+")[0] == version("flashinfer-python").partition("+")[0]
    except PackageNotFoundError:
        return False


def flashinfer_install() -> str:
    """It builds its kernels again for another install."""
    package = find_spec("flashinfer")
    origin = Path(package.origin) if package and package.origin else None
    return f"{origin} of {origin and origin.stat().st_mtime}"


def flashinfer_libraries() -> list[str]:
    """The files of the kernels that it has loaded in this process."""
    if (jit := sys.modules.get("flashinfer.jit")) is None:
        return []
    return [str(status.library_path) for status in jit.jit_spec_registry.get_all_statuses() if status.is_compiled]


@contextmanager
def flashinfer_builds(is_allowed: bool) -> Iterator[None]:
    """Where they are not allowed, a kernel that its prebuilt package lacks is an error."""
    if forbids := not is_allowed and _NO_BUILDS not in os.environ:
        os.environ[_NO_BUILDS] = "1"
    try:
        yield
    finally:
        if forbids:
            del os.environ[_NO_BUILDS]


def _build_path() -> str:
    """FlashInfer looks for ninja on PATH, which lacks the virtual environment that has it unless that is activated."""
    return os.pathsep.join(dict.fromkeys([*os.get_exec_path(), sysconfig.get_path("scripts")]))
