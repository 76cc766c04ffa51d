"""From a request body to a typed request, with every mistake reported as a `RequestError`."""

import asyncio
import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, islice
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Raw
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from baton.utils.errors import RequestError
from baton.utils.tasks import as_a_turn, paced

BODY = "The request body"
MAX_OBJECTS = 16_384  # prompts or messages in one list: each costs far more than its bytes in the body
MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 2**21  # of all arrays and objects together
MAX_JSON_PARTS = 2**18  # arrays, objects and keys: each takes as long to build as several numbers
_INLINE_OBJECTS = 256  # validating more on the event loop would hold up every stream
_SLICE_BYTES = 2**18
_UNMARKED = bytes(set(range(256)) - set(b'"[]{},:'))
_NESTED_ARRAY = re.compile(rb"\[\s*[\[{]")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")

Json = dict[str, Any]
T = TypeVar("T")
ModelT = TypeVar("ModelT", bound=BaseModel)
# Stops at the first bad item: a million of them must not cost a million error reports.
Items = Annotated[list[T], Field(fail_fast=True)]
Objects = Annotated[list[T], Field(fail_fast=True, max_length=MAX_OBJECTS)]


class JsonLimits:
    """A check of a JSON document's depth and number of items, made as it arrives and before it is parsed.

    It counts the punctuation outside strings. Whether the document is valid is for the parser to say.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._depth = self._items = self._parts = 0
        self._is_in_string = False
        self._escape = b""  # a backslash that ended the last slice

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            self._count(self._punctuation(data[start : start + _SLICE_BYTES]))

    def _punctuation(self, data: bytes) -> bytes:
        data = (self._escape + data).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if data.endswith(b"\\") else b""
        pieces = data.translate(None, _UNMARKED).split(b'"')
        outside = b"".join(pieces[self._is_in_string :: 2])
        self._is_in_string ^= len(pieces) % 2 == 0
        return outside

    def _count(self, punctuation: bytes) -> None:
        steps = punctuation.translate(_STEPS, b",:")
        depths = list(accumulate(array("b", steps), initial=self._depth))
        self._depth = depths[-1]
        self._items += punctuation.count(b",")
        self._parts += punctuation.count(b":") + steps.count(1)
        if max(depths) > MAX_JSON_DEPTH:
            raise RequestError(f"{self._what} is nested more than {MAX_JSON_DEPTH} levels deep.")
        if min(depths) < 0:
            raise RequestError(f"{self._what} is not valid JSON: it closes a bracket that it never opened.")
        if self._items >= MAX_JSON_ITEMS:
            raise RequestError(f"{self._what} has more than {MAX_JSON_ITEMS} items.", code="request_too_large")
        if self._parts > MAX_JSON_PARTS:
            message = f"{self._what} has more than {MAX_JSON_PARTS} arrays, objects and keys."
            raise RequestError(message, code="request_too_large")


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
    JsonLimits(what).feed(document)
    return cast(Json, _decode(document, Json, what))


async def decode_body(body: bytes | bytearray) -> Json:
    """Decodes a body that has passed `JsonLimits`. Streams get their turns between its fields, and between prompts."""
    fields = await as_a_turn(_decode, body, dict[str, Raw])
    if len(fields) > MAX_OBJECTS:  # so many pieces would cost more than the whole
        return cast(Json, await as_a_turn(_decode, body))
    return {name: await _decode_field(name, value) async for name, value in paced(fields.items())}


async def _decode_field(name: str, value: Raw) -> Any:
    what = f"The field {name[:64]!r}"
    is_batch = len(value) > _SLICE_BYTES and _NESTED_ARRAY.match(value)
    if is_batch and len(items := await as_a_turn(_decode, value, list[Raw], what)) <= MAX_OBJECTS:
        return [_decode(item, Any, what) async for item in paced(items)]
    return await as_a_turn(_decode, value, Any, what)


def _decode(document: bytes | bytearray | Raw, kind: Any = Any, what: str = BODY) -> Any:
    view = memoryview(document)
    has_bom = bytes(view[: len(BOM_UTF8)]) == BOM_UTF8
    try:
        return msgspec.json.decode(view[len(BOM_UTF8) :] if has_bom else view, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        fault = "must be a JSON object." if "Expected `object`" in str(error) else f"is not valid JSON: {error}"
        raise RequestError(f"{what} {fault}") from None


def parse(model: type[ModelT], body: Json) -> ModelT:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise _explain(error.errors(include_url=False, include_input=False), body) from None


async def offload_if_large(body: Json, read: Callable[[], T]) -> T:
    """Calls `read`, in a thread if the body's lists hold so many objects that it would block the event loop."""
    objects, level = 0, [body]
    while level and objects <= _INLINE_OBJECTS:
        lists = [value for fields in level for value in fields.values() if isinstance(value, list)]
        lists = [items for items in lists if items and isinstance(items[0], dict)]
        objects += sum(map(len, lists))
        level = [item for item in islice(chain(*lists), _INLINE_OBJECTS) if isinstance(item, dict)]
    return await (asyncio.to_thread if objects > _INLINE_OBJECTS else as_a_turn)(read)


def _explain(errors: Sequence[ErrorDetails], body: Json) -> RequestError:
    """Picks the error to report. A union has one for each alternative, and the one that got furthest was meant."""
    paths = [_path_in(body, error) for error in errors]
    path = max((path for path in paths if path[:1] == paths[0][:1]), key=_progress)
    reasons = dict.fromkeys(_reason(error) for error, other in zip(errors, paths, strict=True) if other == path)
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return RequestError(f"{param or BODY}: {', or '.join(reasons)}.", param=param or None)


def _progress(path: list[int | str]) -> tuple[int, list[int]]:
    return len(path), [step for step in path if isinstance(step, int)]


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
