"""Says what a schema does not allow, without `not`, which llguidance lacks."""

import re
from itertools import pairwise
from typing import Any

from baton.server.grammars.keywords import TYPES, Json, Unenforceable, constraints_of, type_names, type_of


def negated(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return not schema
    options = [option for keyword, value in constraints_of(schema).items() for option in _against(keyword, value)]
    return {"anyOf": options} if options else False


def _against(keyword: str, value: Any) -> list[Any]:
    """The ways to break one keyword."""
    match keyword, value:
        case "type", _ if "integer" not in (names := type_names(value)) or "number" in names:
            return [{"type": name} for name in TYPES if name not in names]
        case "const", _:
            return _other_values([value])
        case "enum", list():
            return _other_values(value)
        case "pattern", str():
            return [{"type": "string", "pattern": rf"^(?![\s\S]*(?:{value}))"}]
        case "required", list():
            return [{"type": "object", "properties": {str(name): False}} for name in value]
        case "properties", dict():
            return [
                {"type": "object", "properties": {name: negated(schema)}, "required": [name]}
                for name, schema in value.items()
            ]
        case "anyOf", list():
            return [{"allOf": list(map(negated, value))}]
        case "not", _:
            return [value]
        case "$ref", "#/definitions/OpenAiAnyType":  # zod-to-json-schema's stand-in for the empty schema
            return []
    raise Unenforceable(f"not and if cannot hold this {keyword}")


def _other_values(values: list[Any]) -> list[Json]:
    of_type = {name: [value for value in values if type_of(value) == name] for name in TYPES}
    if of_type["array"] or of_type["object"]:
        raise Unenforceable("not and if cannot list arrays or objects")
    options: list[Json] = [{"type": name} for name, listed in of_type.items() if not listed]
    if booleans := of_type["boolean"]:
        options += [{"const": value} for value in (True, False) if value not in booleans]
    if strings := of_type["string"]:
        options.append({"type": "string", "pattern": f"^(?!(?:{'|'.join(map(re.escape, strings))})$)"})
    if numbers := of_type["number"]:
        gaps = pairwise([None, *sorted(set(numbers)), None])
        options += [{"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in gaps]
    return options
