"""Takes out of a rewritten schema the keywords that llguidance still refuses, for a tool that is not strict."""

from collections.abc import Callable
from typing import Any

from baton.server.grammars.keywords import Json

_ONE_SCHEMA = ("items", "additionalProperties")
_LIST_OF_SCHEMAS = ("prefixItems", "anyOf", "allOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties")
_FIRST = ("type", "properties", "required")  # where keywords clash, these are kept


def repaired(schema: Json, compiles: Callable[[Json], bool]) -> Json:
    """Removes what does not compile. Each definition is tried alone, and one that still fails allows anything."""
    definitions = schema.get("$defs", {})
    root = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}

    def alone(part: Any) -> bool:
        return compiles(part | {"$defs": dict.fromkeys(_references(part), True)})

    root, definitions = _repaired(root, alone), {name: _repaired(each, alone) for name, each in definitions.items()}
    if compiles(whole := root | {"$defs": definitions}):
        return dict(whole)
    kept = dict.fromkeys(definitions, True)
    for name, definition in definitions.items():
        if compiles(root | {"$defs": kept | {name: definition}}):
            kept[name] = definition
    return dict(root | {"$defs": kept})


def _repaired(schema: Any, compiles: Callable[[Json], bool]) -> Any:
    if isinstance(schema, bool) or compiles(schema):
        return schema
    schema = _with_children(schema, lambda child: _repaired(child, compiles))
    if compiles(schema):
        return schema
    kept: set[str] = set()
    for keyword in sorted(schema, key=lambda keyword: _FIRST.index(keyword) if keyword in _FIRST else len(_FIRST)):
        if compiles(_only(schema, kept | {keyword})):
            kept.add(keyword)
    if (schema.keys() - kept).intersection(_SCHEMAS_BY_NAME):
        kept.discard("additionalProperties")  # it would now hold for those properties too
    return _only(schema, kept)


def _only(schema: Json, keywords: set[str]) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword in keywords}


def _with_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    def changed(keyword: str, value: Any) -> Any:
        if keyword in _SCHEMAS_BY_NAME:
            return {name: change(child) for name, child in value.items()}
        if keyword in _LIST_OF_SCHEMAS:
            return list(map(change, value))
        return change(value) if keyword in _ONE_SCHEMA else value

    return {keyword: changed(keyword, value) for keyword, value in schema.items()}


def _references(schema: Any) -> list[str]:
    if isinstance(schema, bool):
        return []
    names = [schema["$ref"].rpartition("/")[2]] if "$ref" in schema else []
    _with_children(schema, lambda child: names.extend(_references(child)))
    return names
