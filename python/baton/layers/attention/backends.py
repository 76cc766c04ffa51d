"""The attention back ends by name: what each needs, and how to open it."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from baton.device.platforms import Platform
from baton.layers.attention.base import AttentionBackend, AttentionShape, MlaShape
from baton.layers.attention.baton_kernels import BatonAttention, TritonMlaKernels
from baton.layers.attention.mla import MlaBackend, MlaKernels
from baton.layers.attention.torch_native import NativeAttention, NativeMlaKernels
from baton_kernel import load_kernel, sglang_kernel

Phase = Literal["prefill", "decode"]

_NO_BUILDS = "FLASHINFER_DISABLE_JIT"
_FA3_MLA = MlaShape(rank=512, nope_dim=128, rope_dim=64, value_dim=128)


def load(name: str) -> None:
    """Imports a back end's library, and raises if that is broken."""
    if name == "flashinfer":
        os.environ["PATH"] = _build_path()
    if name in ("fa3", "flashinfer"):
        import_module(f"baton.layers.attention.{name}")
    elif name == "triton":
        load_kernel("decode_attention", "triton")


def open_attention(name: str, shape: AttentionShape, table: Tensor, page_size: int) -> AttentionBackend:
    """Makes the named back end for the layers that share one block table."""
    load(name)
    if name == "flashinfer":
        from baton.layers.attention.flashinfer import FlashInferAttention

        return FlashInferAttention(shape, table, page_size)
    kernels: MlaKernels
    if name == "fa3":
        from baton.layers.attention.fa3 import Fa3Attention, Fa3MlaKernels

        if shape.mla is None:
            return Fa3Attention(shape, table)
        kernels = Fa3MlaKernels(shape, table)
    elif name == "triton":
        if shape.mla is None:
            return BatonAttention(shape, table)
        kernels = TritonMlaKernels(shape, table)
    elif shape.mla is None:
        return BatonAttention(shape, table, "cpp") if name == "cpp" else NativeAttention(shape, table, page_size)
    else:
        entries = replace(shape, head_dim=shape.mla.rank + shape.mla.rope_dim, mla=None)
        kernels = NativeMlaKernels(shape, table, open_attention(name, entries, table, page_size))
    return MlaBackend(shape, table, page_size, kernels)


def suits(name: str, shape: AttentionShape, phase: Phase) -> bool:
    """Whether a vendor's back end, `fa3` or `flashinfer`, has a kernel for these layers."""
    if shape.dtype == torch.float32 or shape.block > 1 or (shape.has_sinks and shape.dtype != torch.bfloat16):
        return False
    if name == "flashinfer":
        return shape.window is None and shape.mla is None and not shape.has_sinks and shape.head_dim in (64, 128, 256)
    # FA3 reads an FP8 cache only with FP8 queries. MLA's prefill gives it keys that have been expanded to 16 bits.
    reads_cache = shape.cache_dtype == shape.dtype
    if shape.mla is not None:
        return shape.mla == _FA3_MLA and (reads_cache or phase == "prefill")
    return reads_cache and shape.head_dim <= 256 and shape.head_dim % 8 == 0


def obstacle(name: str, platform: Platform) -> str | None:
    """What this host lacks for a back end, or None if it can run."""
    if name == "torch_native":
        return None
    if name == "cpp":
        return "needs --device cpu" if platform.is_gpu else None
    if not platform.is_gpu and not (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "needs a GPU" if name == "triton" else "needs a CUDA device"
    if name != "triton" and not platform.has_cuda_libraries:
        return "needs a CUDA device"
    if name == "fa3":
        return sglang_kernel.obstacle() if platform.limits.target == "sm_90" else "needs a Hopper GPU"
    if find_spec(name) is None:
        return f"needs the {name} package, which Baton's `cuda` extra installs"
    if name == "triton":
        return None
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    path = os.pathsep.join([_build_path(), f"{toolkit}/bin"])
    absent = [tool for tool in ("nvcc", "c++", "ninja") if shutil.which(tool, path=path) is None]
    if absent and not has_prebuilt_flashinfer():
        return f"needs {' and '.join(absent)}, or FlashInfer's prebuilt kernels"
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
