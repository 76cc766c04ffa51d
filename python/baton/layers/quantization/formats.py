"""The table of quantization formats. It imports no torch, so that the flags and the front end can read it.

To add a quantization format, write a `QuantMethod` (see `base.py`) and give it a row in `QUANT_FORMATS`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

_Size = Annotated[int, Meta(gt=0)]


@dataclass(frozen=True)
class QuantConfig:
    """A quantization format with its settings, as a checkpoint's quantization_config gives them."""

    name: str  # a key of `QUANT_FORMATS`
    settings: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class QuantFormat:
    """A quantization format: its `QuantMethod`, and what its quantization_config must say."""

    method: str  # as "module:class"
    description: str  # for the error that lists the supported formats
    settings: Mapping[str, Any]  # the keys that a checkpoint must state, with their types
    fixed: Mapping[str, Any]  # the keys of which only one value is supported, which is also their default
    defaults: dict[str, Any] | None = None  # the settings of `--quantization`; None if it cannot quantize on load


# The key is both a checkpoint's quant_method and the value of `--quantization`.
QUANT_FORMATS = {
    "fp8": QuantFormat(
        method="baton.layers.quantization.fp8:BlockFp8Method",
        description="fp8 (e4m3, with dynamic activations and a weight_block_size)",
        settings={"weight_block_size": tuple[_Size, _Size]},
        fixed={"fmt": "e4m3", "activation_scheme": "dynamic"},
        defaults={"weight_block_size": (128, 128)},
    ),
}


def on_load_configs() -> dict[str, QuantConfig]:
    """The formats that `--quantization` offers, by name."""
    return {name: QuantConfig(name, row.defaults) for name, row in QUANT_FORMATS.items() if row.defaults is not None}


def describe_formats() -> str:
    return " or ".join(row.description for row in QUANT_FORMATS.values())
