"""Declares tools in TypeScript, which is how Kimi's models from K2.5 on were trained to read them.

The text is that of the checkpoints' own code, with its oddities: Python's `True` and `None`, and strings that are not
escaped. The schemas that it cannot write are the same too, since the template then shows all tools in JSON.
"""

import json
from typing import Any

Json = dict[str, Any]

_INDENT = "  "
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ENUM_CLASSES = {"string": (str,), "number": (int, float), "integer": (int,), "boolean": (bool,)}
_IN_TYPE_LIST = {name: name for name in ("string", "number", "boolean", "null")}
_IN_TYPE_LIST |= {"integer": "number", "object": "{}", "array": "Array<any>"}


def declare_tools(tools: list[Json]) -> str | None:
    """The declaration of `tools`, whose keys must be sorted, or None if one of their schemas cannot be written."""
    try:
        functions = "".join(_Writer().function(tool["function"]) for tool in tools)
    except (AttributeError, LookupError, TypeError, ValueError):  # any keyword may hold any JSON
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class _Writer:
    """The writer of one function. A reference is written as a name, so nothing is expanded twice."""

    def __init__(self) -> None:
        self._definitions: Json = {}
        self._is_recursive = False

    def function(self, function: Json) -> str:
        schema = function.get("parameters") or {}
        parameters, interfaces = self._object(schema, ""), ""
        if self._is_recursive:
            fields = self._fields(schema, _INDENT)
            parameters, interfaces = "parameters", f"interface parameters {_braced(list(fields.values()), '')}\n"
        for name, definition in list(self._definitions.items()):
            interfaces += f"{_description(definition, '')}interface {name} {self._type(definition, '')}\n"
        return f"{interfaces}{_description(function, '')}type {function['name']} = (_: {parameters}) => any;\n"

    def _type(self, schema: Any, indent: str) -> str:
        match schema:
            case False:
                return "null"
            case {"$ref": "#"}:
                self._is_recursive = True
                return "parameters"
            case {"$ref": path}:
                name: str = path.rpartition("/")[2]
                if path.startswith("#/$defs/") and name in self._definitions:
                    return name
            case {"anyOf": choices}:
                return " | ".join(self._type(choice, indent) for choice in choices)
            case {"enum": values}:
                return _enum(values, schema.get("type"))
            case {"type": list(names)}:
                return " | ".join(_IN_TYPE_LIST[name] for name in names)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or {}, indent)
            case {"type": name}:
                return "number" if name == "integer" else str(name)
            case _ if schema is True or schema == {}:
                return "any"
        raise ValueError("a schema has no type, or refers to an unknown one")

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _comments(item, inner):
            return f"Array<\n{comments}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: Json, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner, others = indent + _INDENT, []
        if (other := schema.get("additionalProperties")) is not None:
            others.append(f"{inner}[k: string]: {'never' if other is False else self._type(other, inner)}")
        fields = self._fields(schema, inner)
        return _braced([fields[key] for key in sorted(fields)] + others, indent)

    def _fields(self, schema: Json, indent: str) -> dict[tuple[bool, str], str]:
        """The text of each property, by whether it is optional and by its name."""
        if "properties" not in schema:
            return {}
        required, fields = set(schema.get("required", ())), {}
        for name, field in schema["properties"].items():
            comments, is_optional = _comments(field, indent), name not in required
            if isinstance(field, dict) and (default := field.get("default")) is not None:
                shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
                comments += f"{indent}// Default: {shown}\n"
            fields[is_optional, name] = f"{comments}{indent}{name}{'?' * is_optional}: {self._type(field, indent)}"
        return fields


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _enum(values: list[Any], kind: Any) -> str:
    if isinstance(kind, list):
        if len(kind) == 2:
            kind = [name for name in kind if name != "null"]
        (kind,) = kind
    if not all(value is None or isinstance(value, _ENUM_CLASSES.get(kind, object)) for value in values):
        raise ValueError("an enum has a value of another type")
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _comments(schema: Any, indent: str) -> str:
    """The lines above a property or an array's item: its description, and the bounds of a plain type."""
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and schema.keys().isdisjoint(("$ref", "anyOf", "enum"))
    keys = _BOUNDS.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _description(schema, indent) + (bounds and f"{indent}// {bounds}\n")


def _description(described: Json, indent: str) -> str:
    lines = text.split("\n") if (text := described.get("description")) else ()
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
