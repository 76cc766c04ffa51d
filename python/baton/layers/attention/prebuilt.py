"""Whether FlashInfer could serve at once. It otherwise runs nvcc for minutes at first use."""

import os
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

from baton.layers.attention.base import AttentionShape

_TYPE_NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3"}


def is_built(backend: str, shape: AttentionShape) -> bool:
    """Looks where FlashInfer keeps its libraries, without the seconds that importing it takes."""
    if find_spec("flashinfer_jit_cache") is not None:
        return True
    queries, cache, dim = _TYPE_NAMES[shape.dtype], _TYPE_NAMES[shape.cache_dtype], shape.head_dim
    name = (
        f"batch_prefill_with_kv_cache_dtype_q_{queries}_dtype_kv_{cache}_dtype_o_{queries}_dtype_idx_i32_"
        f"head_dim_qk_{dim}_head_dim_vo_{dim}_posenc_0_use_swa_False_use_logits_cap_False_f16qk_False"
    )
    needed = [name, f"{name}_sm90"] if backend == "fa3" else [name]  # decoding takes fa2's in either case
    return all(map(_has_library, needed))


def _has_library(name: str) -> bool:
    package = find_spec("flashinfer")
    if package is None or package.origin is None:
        return False
    origin = Path(package.origin).resolve()
    if (origin.parent / "data" / "aot" / name / f"{name}.so").exists():
        return True
    home = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE", Path.home()))
    try:
        folder = home / ".cache" / "flashinfer" / version("flashinfer-python") / _architectures() / "cached_ops" / name
        recipe, built_at = (folder / "build.ninja").read_bytes(), (folder / f"{name}.so").stat().st_mtime
    except (OSError, PackageNotFoundError):
        return False
    # ninja builds again if the headers are another install's, or are newer than the library.
    headers = os.fsencode((origin.parent / "data" / "include").resolve())
    return b"-isystem " + headers + b" " in recipe and built_at >= origin.stat().st_mtime


def _architectures() -> str:
    """FlashInfer's name for the GPUs that it builds for, such as 90a or 80_90a."""
    visible = (".".join(map(str, torch.cuda.get_device_capability(i))) for i in range(torch.cuda.device_count()))
    listed = os.environ.get("FLASHINFER_CUDA_ARCH_LIST", "").split() or visible
    return "_".join(f"{major}{minor}" for major, minor in sorted(set(map(_architecture, listed))))


def _architecture(capability: str) -> tuple[int, str]:
    major, _, minor = capability.partition(".")
    if int(major) >= 9 and minor.isdigit():
        minor += "f" if capability == "12.0" else "a"
    return int(major), minor
