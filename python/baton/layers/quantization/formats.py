"""The table of quantization formats. It imports no torch, so that the flags and the front end can read it.

To add a quantization format, write a `QuantMethod` (see `base.py`) and give it a row in `QUANT_FORMATS`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.layers.quantization import schemes
from baton.layers.quantization.schemes import QuantConfig, Stated

__all__ = ["QUANT_FORMATS", "QuantConfig", "QuantFormat", "describe_formats", "on_load_configs"]


@dataclass(frozen=True, kw_only=True)
class QuantFormat:
    """A quantization format: its `QuantMethod`, and the reader of its quantization_config."""

    method: str = ""  # as "module:class"
    description: str  # for the error that lists the supported formats
    defaults: dict[str, Any] | None = None  # the settings of `--quantization`; None if it cannot quantize on load
    # Reads quantization_config into the checkpoint's schemes. Each has its settings, and may name a method of its own.
    read: Callable[[Stated], list[QuantConfig]] = schemes.read_no_settings


# The key is both a checkpoint's quant_method and the value of `--quantization`.
QUANT_FORMATS = {
    "fp8": QuantFormat(
        method="baton.layers.quantization.fp8:BlockFp8Method",
        description="fp8 (e4m3)",
        defaults={"weight_block_size": (128, 128)},
        read=schemes.read_fp8,
    ),
    "modelopt": QuantFormat(description="modelopt (NVFP4, FP8)", read=schemes.read_modelopt),
    "compressed-tensors": QuantFormat(
        description="compressed-tensors (NVFP4, MXFP4, INT4, FP8)", read=schemes.read_compressed_tensors
    ),
    "mxfp4": QuantFormat(description="mxfp4", read=schemes.read_mxfp4),
    "awq": QuantFormat(description="awq (4 bits)", read=schemes.read_awq),
    "gptq": QuantFormat(description="gptq (4 bits)", read=schemes.read_gptq),
}


def on_load_configs() -> dict[str, QuantConfig]:
    """The formats to which `--quantization` can round a checkpoint, by name."""
    return {name: QuantConfig(name, row.defaults) for name, row in QUANT_FORMATS.items() if row.defaults is not None}


def describe_formats() -> str:
    return " or ".join(row.description for row in QUANT_FORMATS.values())
