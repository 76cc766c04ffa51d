"""The keywords and types of JSON Schema, in all its drafts."""

from itertools import islice
from typing import Any

Json = dict[str, Any]

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# All that constrain a value. Any other key is an annotation.
KEYWORDS = frozenset(
    {*BOUNDS, *COUNTS, "type", "nullable", "const", "enum", "multipleOf", "pattern", "format"}
    | {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "contains"}
    | {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames", "required"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
TYPES = ("null", "boolean", "number", "string", "array", "object")

_TYPES_OF_NAME = {name: (name,) for name in (*TYPES, "integer")} | {
    **dict.fromkeys(("int", "long"), ("integer",)),
    **dict.fromkeys(("float", "double"), ("number",)),
    **dict.fromkeys(("list", "tuple"), ("array",)),
    "str": ("string",),
    "bool": ("boolean",),
    "dict": ("object",),
    "any": TYPES,
}
_OUTLINED_PROPERTIES = 32


class Unenforceable(Exception):
    """No grammar can enforce a schema. The message is the reason, for the client."""


def constraints_of(schema: Json) -> Json:
    """The keywords that constrain a value, without the null or false that typed clients send for unset ones."""
    return {
        keyword: value
        for keyword, value in schema.items()
        if keyword in KEYWORDS
        and (value is not None or keyword == "const")
        and not (value is False and keyword in ("nullable", "uniqueItems", "required"))
    }


def type_names(value: Any) -> list[str]:
    """JSON Schema's names for a `type`. Tools also name their types as Python and Gemini do."""
    names: list[str] = []
    for name in value if isinstance(value, list) else [value]:
        if (known := _TYPES_OF_NAME.get("null" if name is None else str(name).lower())) is None:
            raise Unenforceable(f"Invalid type: {name}")
        names += known
    return list(dict.fromkeys(names))


def type_of(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


def outline(parameters: Json) -> Json:
    """The little that is still enforced of a tool that costs too much: the names and types of a few parameters."""
    properties, required = parameters.get("properties"), parameters.get("required")
    if not (isinstance(properties, dict) and isinstance(required, list)) or len(properties) > _OUTLINED_PROPERTIES:
        return {}
    kept = {
        name: {keyword: schema[keyword] for keyword in ("type", "nullable") if keyword in schema}
        for name, schema in properties.items()
        if isinstance(schema, dict)
    }
    return {"properties": kept, "required": list(islice(required, _OUTLINED_PROPERTIES))}
