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
    return all(any((folder / each / f"{each}.so").exists() for folder in _folders()) for each in needed)


def _folders() -> list[Path]:
    try:
        release = version("flashinfer-python")
    except PackageNotFoundError:
        return []
    home, package = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE", Path.home())), find_spec("flashinfer")
    shipped = [Path(package.origin).parent / "data" / "aot"] if package and package.origin else []
    return [*shipped, *(home / ".cache" / "flashinfer" / release).glob("*/cached_ops")]
