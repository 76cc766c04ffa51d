"""The rotary embedding's settings, from any of the forms in which config.json gives them."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from baton.errors import StartupError

logger = logging.getLogger(__name__)

_KINDS = ("default", "linear", "llama3", "yarn")
_SECTIONS = ("rope_scaling", "rope_parameters")  # the first is the older name, which people add by hand
_DEFAULT_THETA = 10_000.0

_Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class RopeConfig:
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
    rope_type: str | None = None
    type: str = "default"
    rope_theta: _Positive | None = None
    partial_rotary_factor: float = 1.0
    factor: _Positive | None = None
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)] | None = None
    low_freq_factor: _Positive | None = None
    high_freq_factor: _Positive | None = None
    beta_slow: _Positive = 1.0
    beta_fast: _Positive = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


def read_rope(sources: list[Mapping[str, Any]], max_positions: int, place: str) -> RopeConfig:
    """Takes the scaling and theta each from the first of `sources` that has it, so adding YaRN keeps theta."""
    sections: list[_Section] = []
    theta = None
    for source in sources:
        stated = [_parse(source[key], key, place) for key in _SECTIONS if source.get(key)]
        top_level = _parse({key: source.get(key) for key in ("rope_theta", "partial_rotary_factor")}, "config", place)
        for section in (*stated, top_level):
            theta = theta or section.rope_theta
            if section.partial_rotary_factor != 1:
                raise StartupError(f"{place} sets partial_rotary_factor, which Baton lacks; choose another model.")
        sections += stated
        if not stated and any(key in source for key in _SECTIONS):
            sections.append(_Section())  # null turns scaling off
    if theta is None:
        logger.warning("%s has no rope_theta; using %g, as transformers does", place, _DEFAULT_THETA)
    return _resolve(sections[0] if sections else _Section(), theta or _DEFAULT_THETA, max_positions, place)


def _parse(section: Any, key: str, place: str) -> _Section:
    if isinstance(section, dict):
        # Sections for each layer type: the families served so far have only layers of full attention.
        section = section.get("full_attention", section)
    if isinstance(section, dict):
        if any(isinstance(value, dict) for value in section.values()):
            raise StartupError(f"{key} in {place} has no section for full_attention; add one.")
        section = {name: value for name, value in section.items() if value is not None}
    try:
        return msgspec.convert(section, _Section, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{place} has a bad {key} ({error}); correct it.") from error


def _resolve(section: _Section, theta: float, max_positions: int, place: str) -> RopeConfig:
    kind = section.rope_type or section.type

    def required(key: str) -> float:
        value: float | None = getattr(section, key)
        if value is None:
            raise StartupError(f"The {kind} rope scaling in {place} lacks {key}; add it.")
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
    raise StartupError(f"{place} asks for the rope type {kind!r}; use one of {', '.join(_KINDS)}.")


def _yarn_amplitude(section: _Section, factor: float) -> float:
    if section.attention_factor is not None:
        return section.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if section.mscale and section.mscale_all_dim:
        return (1 + growth * section.mscale) / (1 + growth * section.mscale_all_dim)
    return 1 + growth
