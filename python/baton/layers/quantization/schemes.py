"""Reads each library's quantization_config into schemes, the ways in which its matrices are stored. It has no torch.

A checkpoint may mix schemes. The loader tells by a matrix's own tensors which it has, since the lists of modules in
published configs are often wrong. Those lists serve only for dummy weights.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

_Size = Annotated[int, Meta(gt=0)]
_Keys = TypeVar("_Keys")
Stated = Mapping[str, Any]

_FP8, _FOUR_BIT = "baton.layers.quantization.fp8:", "baton.layers.quantization.four_bit:"
_EXPERTS = (r".*\.experts\.",)


@dataclass(frozen=True)
class QuantConfig:
    """A quantization format with its settings, as a checkpoint's quantization_config gives them."""

    name: str  # a key of `QUANT_FORMATS`; a format's `read` leaves it empty
    settings: dict[str, Any]
    method: str | None = None  # as "module:class", if it is not the format's own
    # Patterns for the start of a weight's name. They say which dummy weights are quantized.
    targets: tuple[str, ...] = ("",)
    ignored: tuple[str, ...] = ()
    others: tuple["QuantConfig", ...] = ()  # the checkpoint's further schemes

    def covers(self, name: str) -> bool:
        targets, ignored = self._compiled
        return any(each.match(name) for each in targets) and not any(each.match(name) for each in ignored)

    @cached_property
    def _compiled(self) -> list[list[re.Pattern[str]]]:
        """Published lists have more patterns than `re` caches."""
        return [list(map(re.compile, patterns)) for patterns in (self.targets, self.ignored)]


class Unsupported(ValueError):
    """A quantization_config has a key that Baton cannot serve. The message names it."""


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise Unsupported(f"the {key} {value!r}")


def _keys(stated: Stated, schema: type[_Keys]) -> _Keys:
    try:
        return msgspec.convert({key: value for key, value in stated.items() if value is not None}, schema, strict=False)
    except msgspec.ValidationError as error:
        raise Unsupported(f"a bad value ({error})") from error


def _scheme(method: str, **settings: Any) -> QuantConfig:
    return QuantConfig("", settings, method)


def _fp8_rows(suffix: str, by_channel: bool) -> QuantConfig:
    return _scheme(_FP8 + "RowFp8Method", suffix=suffix, by_channel=by_channel)


def _group_size(key: str, size: int) -> int | None:
    """Checks a stated group size. -1 becomes None, which stands for a whole row."""
    if size != -1 and (size <= 0 or size % 8):
        raise Unsupported(f"the {key} {size}, which is no multiple of 8")
    return None if size == -1 else size


def _patterns(key: str, names: Iterable[str], pattern_of: Callable[[str], str]) -> tuple[str, ...]:
    try:
        return tuple(re.compile(pattern_of(name)).pattern for name in names)
    except re.error as error:
        raise Unsupported(f"a bad pattern in {key} ({error})") from error


def _glob(name: str) -> str:
    return translate(f"*{name}*" if name.endswith("*") else f"*{name}.*")


def read_no_settings(stated: Stated) -> list[QuantConfig]:
    """The reader of a format that has one scheme and no settings."""
    return [QuantConfig("", {})]


class _Fp8Keys(Struct):
    """The keys of the quant_method `fp8`."""

    weight_block_size: tuple[_Size, _Size] | None = None
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    expert_dtype: str = "fp8"


def read_fp8(stated: Stated) -> list[QuantConfig]:
    keys = _keys(stated, _Fp8Keys)
    require("fmt", keys.fmt, "e4m3", "float8_e4m3fn")
    require("activation_scheme", keys.activation_scheme, "dynamic", "static")
    require("expert_dtype", keys.expert_dtype, "fp8", "fp4")
    # ModelOpt may have quantized some layers of an FP8 checkpoint further.
    schemes = read_modelopt(stated) if stated.get("quantized_layers") else []
    if keys.expert_dtype == "fp4":
        schemes.append(replace(_scheme(_FOUR_BIT + "Mxfp4Method", suffix="_scale_inv"), targets=_EXPERTS))
    if keys.weight_block_size is None:
        return [*schemes, *(_fp8_rows(suffix, by_channel=False) for suffix in ("_scale", "_scale_inv"))]
    return [*schemes, QuantConfig("", {"weight_block_size": keys.weight_block_size})]


def read_mxfp4(stated: Stated) -> list[QuantConfig]:
    return [replace(_scheme(_FOUR_BIT + "Mxfp4Method", suffix="_scales", in_blocks=True), targets=_EXPERTS)]


class _Arguments(Struct):
    """How compressed-tensors quantizes one kind of tensor."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: bool | str = False


class _ConfigGroup(Struct):
    """Some modules of a compressed-tensors checkpoint, and their scheme."""

    targets: list[str] = []
    weights: dict[str, Any] | None = None
    input_activations: dict[str, Any] | None = None


class _CompressedKeys(Struct):
    """The keys of the quant_method `compressed-tensors`."""

    config_groups: dict[str, _ConfigGroup] = {}
    ignore: list[str] = []
    quantization_status: str = "compressed"
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


def read_compressed_tensors(stated: Stated) -> list[QuantConfig]:
    def pattern(name: str) -> str:
        return name.removeprefix("re:") if name.startswith("re:") else "" if name == "Linear" else re.escape(f"{name}.")

    keys = _keys(stated, _CompressedKeys)
    require("format of sparsity_config", keys.sparsity_config.get("format", "dense"), "dense")
    if keys.transform_config:
        raise Unsupported("a transform_config")
    groups, ignored = keys.config_groups, _patterns("ignore", keys.ignore, pattern)
    weights = {name: _keys(group.weights, _Arguments) for name, group in groups.items() if group.weights}
    require("quantization_status", keys.quantization_status if weights else "compressed", "compressed", "frozen")
    inputs = (groups[name].input_activations or {} for name, each in weights.items() if each.strategy == "tensor_group")
    is_w4a4 = all((each.get("type"), each.get("num_bits")) == ("float", 4) for each in inputs)
    targets = {name: _patterns("targets", groups[name].targets, pattern) for name in weights}
    return [
        replace(_compressed(name, weights[name], is_w4a4), targets=targets[name], ignored=ignored)
        for name in sorted(weights, key=lambda name: _breadth(groups[name].targets))
    ]


def _breadth(targets: list[str]) -> tuple[bool, bool]:
    """The sort key of a config group: one that names modules wins over a pattern, and that over a class."""
    return "Linear" in targets, any(target.startswith("re:") for target in targets)


def _nvfp4(suffix: str, divides: bool, is_w4a4: bool) -> QuantConfig:
    """An NVFP4 scheme. `is_w4a4` must hold for all of them, since the loader cannot tell W4A4 and W4A16 apart."""
    return _scheme(_FOUR_BIT + "Nvfp4Method", suffix=suffix, divides=divides, takes_fp4_tokens=is_w4a4)


def _compressed(name: str, weights: _Arguments, is_w4a4: bool) -> QuantConfig:
    size = weights.group_size
    strategy = weights.strategy or ("tensor" if size is None else "channel" if size == -1 else "group")
    match weights.type, weights.num_bits, strategy, size, weights.symmetric:
        case "int", 4, "group" | "channel", _, _:
            size = _group_size(f"group_size of {name}", size or -1) if strategy == "group" else None
            is_scattered = weights.actorder in (True, "group", "dynamic") and size is not None
            options = {"has_zeros": not weights.symmetric, "has_groups": is_scattered}
            return _scheme(_FOUR_BIT + "CompressedInt4Method", group_size=size, **options)
        case "float", 4, "tensor_group", 16, True:
            return _nvfp4("_global_scale", divides=True, is_w4a4=is_w4a4)
        case "float", 4, "group", 32, True:
            return _scheme(_FOUR_BIT + "Mxfp4Method", suffix="_scale")
        case "float", 8, "tensor" | "channel", _, True:
            return _fp8_rows("_scale", by_channel=strategy == "channel")
        case "float", 8, "block", _, True if weights.block_structure:
            return _scheme(_FP8 + "BlockFp8Method", weight_block_size=weights.block_structure, suffix="_scale")
    kind = {"type": weights.type, "num_bits": weights.num_bits, "strategy": strategy, "group_size": size}
    raise Unsupported(f"the weights {json.dumps(kind | {'symmetric': weights.symmetric})} in {name}")


class _ModelOptKeys(Struct):
    """The keys of ModelOpt's quantization_config or hf_quant_config.json, or of one of its quantized_layers."""

    quant_algo: str | None = None
    group_size: int | None = None
    ignore: list[str] = []
    exclude_modules: list[str] = []
    quantized_layers: dict[str, dict[str, Any]] = {}


def read_modelopt(stated: Stated) -> list[QuantConfig]:
    keys = _keys(stated, _ModelOptKeys)
    if keys.quant_algo is None:
        return []  # only its KV cache is quantized
    is_w4a4 = "W4A16_NVFP4" not in (
        keys.quant_algo,
        *(each.get("quant_algo") for each in keys.quantized_layers.values()),
    )
    if keys.quant_algo != "MIXED_PRECISION":
        ignored = _patterns("ignore", keys.ignore or keys.exclude_modules, _glob)
        return [replace(_modelopt(keys, is_w4a4), ignored=ignored)]
    schemes: dict[str, QuantConfig] = {}
    for name, layer in keys.quantized_layers.items():
        scheme = _modelopt(_keys(layer, _ModelOptKeys), is_w4a4)
        known = schemes.get(repr(scheme), replace(scheme, targets=()))
        target = _EXPERTS[0] if ".experts" in name else rf"(.*\.)?{re.escape(name.rpartition('.')[2])}\."
        schemes[repr(scheme)] = replace(known, targets=tuple(dict.fromkeys((*known.targets, target))))
    return list(schemes.values())


def _modelopt(keys: _ModelOptKeys, is_w4a4: bool) -> QuantConfig:
    match keys.quant_algo:
        case "NVFP4" | "W4A16_NVFP4":
            require("group_size", keys.group_size or 16, 16)
            return _nvfp4("_scale_2", divides=False, is_w4a4=is_w4a4)
        case "FP8" | "FP8_PER_CHANNEL_PER_TOKEN":
            return _fp8_rows("_scale", by_channel=keys.quant_algo != "FP8")
        case "FP8_PB_WO":
            return _scheme(_FP8 + "BlockFp8Method", weight_block_size=(128, 128), suffix="_scale")
    raise Unsupported(f"the quant_algo {keys.quant_algo!r}")


class _AwqKeys(Struct):
    """The keys of the quant_method `awq`."""

    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str = "gemm"
    modules_to_not_convert: list[str] = []


def read_awq(stated: Stated) -> list[QuantConfig]:
    keys = _keys(stated, _AwqKeys)
    require("bits", keys.bits, 4)
    require("zero_point", keys.zero_point, True)
    require("version", keys.version.lower(), "gemm")
    scheme = _scheme(_FOUR_BIT + "AwqMethod", group_size=_group_size("group_size", keys.group_size))
    return [replace(scheme, ignored=tuple(f".*{re.escape(name)}" for name in keys.modules_to_not_convert))]


class _GptqKeys(Struct):
    """The keys of the quant_method `gptq`."""

    bits: int = 4
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    dynamic: dict[str, dict[str, Any]] = {}


def read_gptq(stated: Stated) -> list[QuantConfig]:
    dynamic = _keys(stated, _GptqKeys).dynamic
    ignored = _patterns("dynamic", (rule[2:] for rule in dynamic if rule.startswith("-:")), str)
    variants = stated, *({**stated, **keys} for rule, keys in dynamic.items() if not rule.startswith("-:"))
    return [replace(scheme, ignored=ignored) for variant in variants for scheme in _gptq(_keys(variant, _GptqKeys))]


def _gptq(keys: _GptqKeys) -> list[QuantConfig]:
    layout, size = keys.checkpoint_format or keys.format, _group_size("group_size", keys.group_size)
    require("bits", keys.bits, 4)
    require("checkpoint_format", layout, "gptq", "gptq_v2")
    require("is_marlin_format", keys.is_marlin_format, False)
    require("pack_dtype", keys.pack_dtype, "int32")
    settings = {"group_size": size, "has_groups": keys.desc_act and size is not None, "is_v1": layout == "gptq"}
    # Without desc_act, g_idx says nothing, and the oldest checkpoints lack it.
    choices = (True,) if settings["has_groups"] else (True, False)
    return [_scheme(_FOUR_BIT + "GptqMethod", **settings, stores_groups=stores) for stores in choices]
