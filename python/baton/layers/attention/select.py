"""Turns `--attention-backend` into a back end."""

import os
import shutil
import sysconfig
from importlib.util import find_spec

import torch
from torch import Tensor

from baton.errors import StartupError
from baton.layers.attention.base import AttentionBackend, AttentionShape
from baton.layers.attention.native import NativeAttention


def choose_attention(requested: str | None, device: torch.device, shape: AttentionShape) -> str:
    if requested is None:
        preferred = ("fa3", "flashinfer", "triton") if device.type == "cuda" else ()
        return next((name for name in preferred if _obstacle(name, device, shape) is None), "torch_native")
    if obstacle := _obstacle(requested, device, shape):
        raise StartupError(f"--attention-backend {requested} {obstacle}; leave the flag out to let Baton choose.")
    return requested


def _obstacle(name: str, device: torch.device, shape: AttentionShape) -> str | None:
    if name == "torch_native":
        return None
    if device.type != "cuda" and not (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "needs a CUDA device"
    if find_spec(package := "triton" if name == "triton" else "flashinfer") is None:
        return f"needs the {package} package, which Baton's `cuda` extra installs"
    if name == "triton":
        return None
    if shape.dtype == torch.float32 or shape.head_dim not in (64, 128, 256):
        return "needs bfloat16 or float16, and heads of 64, 128 or 256 dimensions"
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    path = os.pathsep.join([_build_path(), f"{toolkit}/bin"])
    absent = [tool for tool in ("nvcc", "c++", "ninja") if shutil.which(tool, path=path) is None]
    if absent and find_spec("flashinfer_jit_cache") is None:
        return f"needs {' and '.join(absent)}, or FlashInfer's prebuilt kernels"
    if name == "fa3" and torch.cuda.get_device_capability(device)[0] != 9:
        return "needs a Hopper GPU"
    return None


def _build_path() -> str:
    """FlashInfer looks for ninja on PATH, which lacks the virtual environment that has it unless that is activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def open_attention(name: str, shape: AttentionShape, table: Tensor, page_size: int) -> AttentionBackend:
    if name == "torch_native":
        return NativeAttention(shape, table, page_size)
    if name == "triton":
        from baton.layers.attention.triton import TritonAttention

        return TritonAttention(shape, table)
    os.environ["PATH"] = _build_path()
    from baton.layers.attention.flashinfer import FlashInferAttention

    return FlashInferAttention(shape, table, page_size, "fa3" if name == "fa3" else "fa2")
