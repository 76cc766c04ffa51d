"""Turns `--attention-backend` into a back end."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Collection
from importlib.util import find_spec

import torch
from torch import Tensor

from baton.errors import StartupError
from baton.layers.attention.base import AttentionBackend, AttentionShape
from baton.layers.attention.latent import LatentBackend
from baton.layers.attention.native import NativeAttention
from baton.layers.attention.native_latent import NativeForms
from baton.layers.attention.prebuilt import is_built
from baton.layers.attention.triton import TritonAttention, TritonForms

logger = logging.getLogger(__name__)


def choose_attention(requested: str | None, device: torch.device, shapes: Collection[AttentionShape]) -> str:
    """Returns the name of what will run: "triton", if FlashInfer is asked for and has no kernel for the model."""
    if requested is None:
        preferred = ("fa3", "flashinfer", "triton") if device.type == "cuda" else ()
        usable = (name for name in preferred if _suits(name, shapes) and _obstacle(name, device) is None)
        for name in usable:
            if all(is_built(name, shape) for shape in shapes if _goes_to_flashinfer(name, shape)):
                return name
            logger.info("FlashInfer's kernels are not built; --attention-backend %s builds them, in minutes", name)
        return "torch_native"
    chosen = requested if device.type != "cuda" or _suits(requested, shapes) else "triton"
    if obstacle := _obstacle(chosen, device):
        raise StartupError(f"--attention-backend {requested} {obstacle}; leave the flag out to let Baton choose.")
    if chosen != requested:
        logger.warning("--attention-backend %s has no kernel for this model; using %s", requested, chosen)
    return chosen


def _suits(name: str, shapes: Collection[AttentionShape]) -> bool:
    """Whether FlashInfer, if it is named, would get any layers, and can be built for them."""
    if name in ("torch_native", "triton"):
        return True
    given = [shape for shape in shapes if _goes_to_flashinfer(name, shape)]
    return bool(given) and all(shape.dtype != torch.float32 and shape.head_dim in (64, 128, 256) for shape in given)


def _goes_to_flashinfer(name: str, shape: AttentionShape) -> bool:
    """Its fa3 kernel lets a NaN behind a window through, and reads an FP8 cache only with FP8 queries."""
    reads_cache = name == "flashinfer" or (name == "fa3" and shape.cache_dtype == shape.dtype)
    return reads_cache and shape.window is None and shape.latent is None


def _obstacle(name: str, device: torch.device) -> str | None:
    if name == "torch_native":
        return None
    if device.type != "cuda" and not (name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
        return "needs a CUDA device"
    if find_spec(package := "triton" if name == "triton" else "flashinfer") is None:
        return f"needs the {package} package, which Baton's `cuda` extra installs"
    if name == "triton":
        return None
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
    """The back end of one block table. Baton's Triton kernels take the layers that FlashInfer does not."""
    if shape.latent is not None:
        forms = NativeForms(shape, table, page_size) if name == "torch_native" else TritonForms(shape, table)
        return LatentBackend(shape, table, page_size, forms)
    if name == "torch_native":
        return NativeAttention(shape, table, page_size)
    if not _goes_to_flashinfer(name, shape):
        return TritonAttention(shape, table)
    os.environ["PATH"] = _build_path()
    from baton.layers.attention.flashinfer import FlashInferAttention

    return FlashInferAttention(shape, table, page_size, "fa3" if name == "fa3" else "fa2")
