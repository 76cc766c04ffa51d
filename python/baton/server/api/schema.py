"""From a request body to a typed request, with every mistake reported as a `RequestError`."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from baton.errors import RequestError
from baton.server.api.gauge import JsonGauge

BODY = "The request body"
MAX_OBJECTS = 16_384  # prompts or messages in one list: each costs far more than its bytes in the body

Json = dict[str, Any]
T = TypeVar("T")
ModelT = TypeVar("ModelT", bound=BaseModel)

# Stops at the first bad item: a million of them must not cost a million error reports.
Items = Annotated[list[T], Field(fail_fast=True)]
Objects = Annotated[list[T], Field(fail_fast=True, max_length=MAX_OBJECTS)]


class Schema(BaseModel):
    """A JSON object in which a null is the same as an absent field, and no value is coerced to another type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


def decode_object(document: bytes, what: str = BODY) -> Json:
    JsonGauge(what).feed(document)
    return decode_gauged(document, what)


def decode_gauged(document: bytes | bytearray, what: str = BODY) -> Json:
    """For a document that has passed a `JsonGauge`."""
    start = len(codecs.BOM_UTF8) if document.startswith(codecs.BOM_UTF8) else 0
    try:
        value = msgspec.json.decode(memoryview(document)[start:])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object.")
    return value


def parse(model: type[ModelT], body: Json) -> ModelT:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False), body) from None


def _explain(errors: Sequence[ErrorDetails], body: Json) -> RequestError:
    """A union reports one error for each alternative; the one that got furthest is the one the client meant."""
    paths = [_path_in(body, error) for error in errors]
    path = max((path for path in paths if path[:1] == paths[0][:1]), key=len)
    reasons = dict.fromkeys(_reason(error) for error, other in zip(errors, paths, strict=True) if other == path)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return RequestError(f"{param or BODY}: {', or '.join(reasons)}.", param=param or None)


def _path_in(body: Json, error: ErrorDetails) -> list[int | str]:
    """The error's location, less the names that pydantic gives to the alternatives of a union."""
    node: Any = body
    path = []
    for step in error["loc"]:
        if _has(node, step):
            node = node[step]
            path.append(step)
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path


def _has(node: Any, step: int | str) -> bool:
    if isinstance(node, dict):
        return node.get(step) is not None
    return isinstance(node, list) and isinstance(step, int)


def _reason(error: ErrorDetails) -> str:
    plainer = {"extra_forbidden": "unknown field", "missing": "is required", "model_type": "should be an object"}
    return plainer.get(error["type"], error["msg"].removeprefix("Input "))


def per_prompt(value: T | list[T], prompts: int, name: str) -> list[T]:
    """Spreads a field that is given once for all prompts, or once for each."""
    if not isinstance(value, list):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"{name} has {len(value)} entries for {prompts} prompt(s).", param=name)
    return value
