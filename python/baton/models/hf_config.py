"""Typed access to a Hugging Face config.json, and to its RoPE settings in any of their forms."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from baton.models.loader.source import read_json
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

Count = Annotated[int, msgspec.Meta(gt=0)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

_Keys = TypeVar("_Keys")
_Value = TypeVar("_Value")

_SYNONYMS = {"torch_dtype": "dtype", "num_local_experts": "num_experts"}

SECTIONS = ("rope_scaling", "rope_parameters")  # the first is the older name, which people add by hand

_KINDS = ("default", "linear", "llama3", "yarn")
_TOP_LEVEL_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
_DEFAULT_THETA = 10_000.0


class _Wrapper(msgspec.Struct):
    """A multimodal config, which nests that of its text model."""

    text_config: dict[str, Any] | None = None


class ConfigFile:
    """A config.json with the user's overrides, from which a family reads its keys as a struct."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.path = path
        saved = read_json(path)
        text = convert(saved, _Wrapper, path).text_config
        self._text = _with_synonyms(saved if text is None else text)
        self._outer = _with_synonyms(saved)
        self._overrides = _with_synonyms({**overrides, **(convert(overrides, _Wrapper, path).text_config or {})})
        self.sources: list[Mapping[str, Any]] = [self._overrides, self._text]  # of the text model, most binding first

    def text_keys(self, schema: type[_Keys]) -> _Keys:
        """Reads keys of the text model. Those that `schema` does not declare are ignored."""
        return convert(self._text | self._overrides, schema, self.path)

    def outer_keys(self, schema: type[_Keys]) -> _Keys:
        """Reads keys that a multimodal wrapper may state too. Where it does, it wins."""
        stated = {key: value for key, value in self._outer.items() if value is not None}
        return convert(self._text | stated | self._overrides, schema, self.path)

    def wrong(self, key: str, fault: str) -> StartupError:
        """The error to raise for a bad key. `fault` continues a sentence that begins with the key."""
        return StartupError(f"{key} in {self.path} {fault}; correct it.")

    def require(self, key: str, value: object, *supported: object) -> None:
        """Raises unless the key has one of the values that Baton supports."""
        if value not in supported:
            choices = " or ".join(map(json.dumps, supported))
            raise StartupError(f"{self.path} sets {key} to {json.dumps(value)}; here Baton supports only {choices}.")

    def per_layer(self, key: str, values: Sequence[_Value], layers: int, *supported: _Value) -> list[_Value]:
        """Checks a list with an entry for each layer."""
        if "num_hidden_layers" in self._overrides:  # people cut a model short to try it out
            values = values[:layers]
        if len(values) != layers:
            raise self.wrong(key, f"has {len(values)} entries for {layers} layers")
        for value in values:
            self.require(f"one of {key}", value, *supported)
        return list(values)


def convert(content: Mapping[str, Any], schema: type[_Keys], path: Path) -> _Keys:
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a bad value ({error}); correct it.") from error


def _with_synonyms(source: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the usual spelling of each key that has two, so that an override wins whichever it uses."""
    keys = dict(source)
    for synonym, key in _SYNONYMS.items():
        if synonym in keys and keys.get(key) is None:
            keys[key] = keys[synonym]
    return keys


@dataclass(frozen=True)
class RopeConfig:
    """The settings of RoPE (rotary position embedding), with its scaling for long contexts."""

    kind: str = "default"
    theta: float = _DEFAULT_THETA
    factor: float = 1.0  # how much the slow frequencies are stretched
    original_length: int = 0  # llama3, yarn: the context before stretching
    # llama3, yarn: frequencies that turn fewer than `slow_turns` times in the original context are
    # stretched, those that turn more than `fast_turns` times are kept, and those between are blended.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    round_blend: bool = True  # yarn: the blend begins and ends on whole dimensions
    amplitude: float = 1.0  # yarn: multiplies cos and sin


class _Section(msgspec.Struct):
    """The keys of a rope_scaling or rope_parameters section."""

    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class RopeKeys:
    """The RoPE keys of config.json for one type of layer.

    Each setting comes from the first of `sources` that has it, so adding YaRN keeps theta.
    """

    def __init__(self, sources: list[Mapping[str, Any]], layer_type: str, origin: str) -> None:
        self._origin = origin
        scalings: list[_Section] = []
        sections: list[_Section] = []
        lengths: list[int | None] = []
        for source in sources:
            stated = [_parse(source[key], layer_type, key, origin) for key in SECTIONS if source.get(key)]
            top_level = _parse({key: source.get(key) for key in _TOP_LEVEL_KEYS}, layer_type, "value", origin)
            sections += [*stated, top_level]
            scalings += stated
            lengths.append(top_level.original_max_position_embeddings)
            if not stated and any(key in source for key in SECTIONS):
                scalings.append(_Section())  # null turns scaling off
        self._scaling = scalings[0] if scalings else _Section()
        if length := next(filter(None, lengths), None):  # as in transformers, it wins over the section's
            self._scaling.original_max_position_embeddings = length
        self._theta = next((section.rope_theta for section in sections if section.rope_theta), None)
        shares = (section.partial_rotary_factor for section in sections)
        self.partial_rotary_factor = next((share for share in shares if share), None)

    def rope(self, max_positions: int, default_theta: float | None = None) -> RopeConfig:
        theta = self._theta or default_theta
        if theta is None:
            logger.warning("%s has no rope_theta; using %g, as transformers does", self._origin, _DEFAULT_THETA)
        return _resolve(self._scaling, theta or _DEFAULT_THETA, max_positions, self._origin)

    def score_factor(self, rope: RopeConfig) -> float:
        """What DeepSeek's YaRN multiplies a whole attention score by, and not only its rotated part."""
        return _yarn_gain(rope.factor, self._scaling.mscale_all_dim) ** 2


def _parse(section: Any, layer_type: str, key: str, origin: str) -> _Section:
    if isinstance(section, dict):
        section = section.get(layer_type, section) or {}
    if isinstance(section, dict):
        if any(isinstance(value, dict) for value in section.values()):
            raise StartupError(f"{key} in {origin} has no section for {layer_type}; add one.")
        section = {name: value for name, value in section.items() if value is not None}
    try:
        return msgspec.convert(section, _Section, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{origin} has a bad {key} ({error}); correct it.") from error


def _resolve(section: _Section, theta: float, max_positions: int, origin: str) -> RopeConfig:
    kind = section.rope_type or section.type

    def required(key: str) -> float:
        value: float | None = getattr(section, key)
        if value is None:
            raise StartupError(f"The {kind} rope scaling in {origin} lacks {key}; add it.")
        return value

    original_length = section.original_max_position_embeddings or max_positions
    match kind:
        case "default":
            return RopeConfig(kind, theta)
        case "linear":
            return RopeConfig(kind, theta, required("factor"))
        case "llama3":
            slow_turns, fast_turns = required("low_freq_factor"), required("high_freq_factor")
            return RopeConfig(kind, theta, required("factor"), original_length, slow_turns, fast_turns)
        case "yarn":
            factor = section.factor or max_positions / original_length
            amplitude = _yarn_amplitude(section, factor)
            return RopeConfig(
                kind, theta, factor, original_length, section.beta_slow, section.beta_fast, section.truncate, amplitude
            )
    raise StartupError(f"{origin} asks for the rope type {kind!r}; use one of {', '.join(_KINDS)}.")


def _yarn_amplitude(section: _Section, factor: float) -> float:
    if section.attention_factor is not None:
        return section.attention_factor
    if section.mscale and section.mscale_all_dim:
        return _yarn_gain(factor, section.mscale) / _yarn_gain(factor, section.mscale_all_dim)
    return _yarn_gain(factor, 1)


def _yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
