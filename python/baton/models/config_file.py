"""The keys of config.json, with the user's overrides on top and a multimodal wrapper taken off."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from baton.errors import StartupError
from baton.models.source import read_json

Count = Annotated[int, msgspec.Meta(gt=0)]
CountOrZero = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

_Keys = TypeVar("_Keys")

_SYNONYMS = {"torch_dtype": "dtype", "num_local_experts": "num_experts"}


class _Wrapper(msgspec.Struct):
    text_config: dict[str, Any] | None = None


class ConfigFile:
    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.path = path
        saved = read_json(path)
        text = convert(saved, _Wrapper, path).text_config
        self._text = _with_synonyms(saved if text is None else text)
        self._outer = _with_synonyms(saved)
        self._overrides = _with_synonyms({**overrides, **(convert(overrides, _Wrapper, path).text_config or {})})

    @property
    def sources(self) -> list[Mapping[str, Any]]:
        """What describes the text model, the most binding first."""
        return [self._overrides, self._text]

    def text_keys(self, schema: type[_Keys]) -> _Keys:
        return convert(self._text | self._overrides, schema, self.path)

    def outer_keys(self, schema: type[_Keys]) -> _Keys:
        """For keys that a wrapper may state too. Where it does, it wins."""
        stated = {key: value for key, value in self._outer.items() if value is not None}
        return convert(self._text | stated | self._overrides, schema, self.path)

    def wrong(self, key: str, fault: str) -> StartupError:
        return StartupError(f"{key} in {self.path} {fault}; correct it.")

    def require(self, key: str, value: object, *supported: object) -> None:
        if value not in supported:
            choices = " or ".join(map(json.dumps, supported))
            raise StartupError(f"{self.path} sets {key} to {json.dumps(value)}; here Baton supports only {choices}.")


def convert(content: Mapping[str, Any], schema: type[_Keys], path: Path) -> _Keys:
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a bad value ({error}); correct it.") from error


def _with_synonyms(source: Mapping[str, Any]) -> dict[str, Any]:
    """Each source is brought to one spelling, so that an override wins whichever it uses."""
    keys = dict(source)
    for synonym, key in _SYNONYMS.items():
        if synonym in keys and keys.get(key) is None:
            keys[key] = keys[synonym]
    return keys
