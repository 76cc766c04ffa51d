"""Qwen3-Coder's calls. Each argument is plain text in a tag of its own, and only the tool's schema tells its type."""

import json
import re
from typing import Any

import msgspec

from baton.parsers.calls import CallReader
from baton.parsers.scanner import Reading

FUNCTION = "<function="
_PARAMETER = "<parameter="
_KEY = re.compile(r"[^<>\n]*")
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n" + _PARAMETER, "\n</function>")  # a closing tag may be missing
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes earlier calls
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_SCHEMA_NODES = 256  # references may form a cycle


def read_function(reader: CallReader) -> Reading[bool]:
    """Reads from after `<function=` up to its closing tag."""
    scanner = reader.scanner
    if not ((name := (yield from reader.name())) and (yield from scanner.accept(">"))):
        return False
    reader.begin(name)
    reader.write("{")
    comma = ""
    while (yield from scanner.accept(_PARAMETER)):
        key = (yield from scanner.run_of(_KEY)).strip()
        if not (yield from scanner.accept(">")):
            break
        yield from scanner.accept("\n", after=None)
        scanner.drop()
        reader.write(f"{comma}{_quoted(key)}: ")
        comma = ", "
        if not (yield from _read_value(reader, _allowed_types(reader.schemas[name], key))):
            break
        yield from reader.close("</parameter>")
    if (yield from scanner.sees("</function>", "</tool_call>")):  # arguments that were cut off must not look whole
        reader.write("}")
    return True


def _read_value(reader: CallReader, types: set[str]) -> Reading[bool]:
    if types == {"string"}:
        reader.write('"')
        end = yield from reader.scanner.until(_VALUE_ENDS, lambda text: reader.write(_quoted(text)[1:-1]))
        reader.write('"' if end else "")
    else:
        fragments: list[str] = []
        end = yield from reader.scanner.until(_VALUE_ENDS, fragments.append)
        reader.write(_as_json("".join(fragments), types))
    return bool(end)


def _as_json(text: str, types: set[str]) -> str:
    """Text that is no JSON value of an allowed type is a string."""
    literal = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPE_NAMES[type(msgspec.json.decode(literal))]
    except (msgspec.DecodeError, RecursionError):
        kind = "string"
    return literal if kind != "string" and (kind in types or not types) else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _allowed_types(parameters: dict[str, Any], key: str) -> set[str]:
    """Empty if the schema does not say. It comes from the client, and may have any shape."""
    types: set[str] = set()
    nodes = [_child(parameters.get("properties"), key)]
    for _ in range(_MAX_SCHEMA_NODES):
        if nodes and isinstance(node := nodes.pop(), dict):
            types.update("number" if kind == "integer" else str(kind) for kind in _listed(node, "type"))
            constants = _listed(node, "enum") + ([node["const"]] if "const" in node else [])
            types.update(_TYPE_NAMES[type(constant)] for constant in constants)
            nodes += [option for keyword in ("anyOf", "oneOf", "allOf") for option in _listed(node, keyword)]
            nodes += [_resolve(parameters, str(reference)) for reference in _listed(node, "$ref")]
    return types


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword, [])
    return value[:_MAX_SCHEMA_NODES] if isinstance(value, list) else [value]


def _resolve(root: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        root = _child(root, step)
    return root


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None
