"""What a tool's schema says about the types of its arguments. It comes from the client, and may have any shape."""

import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

_SPELLINGS = {
    "string": "str text",
    "integer": "int uint long",
    "number": "float double",
    "boolean": "bool",
    "array": "list tuple set",
    "object": "dict",
    "null": "none nonetype",
}
_ANY_TYPE = frozenset(_SPELLINGS)
_TYPES = {spelling: frozenset({name}) for name, others in _SPELLINGS.items() for spelling in (name, *others.split())}
_TYPES["any"] = _ANY_TYPE
_TYPE_NAME = re.compile(r"(optional\[)?([a-z]*)")
_MAX_NODES = 256  # references may form a cycle


class Expected:
    """The schemas that may apply at one place in the arguments. Where they are unclear, any type is allowed."""

    def __init__(self, root: Any, schemas: Sequence[Any], known: dict[tuple[int, ...], "Expected"]) -> None:
        self._root = root
        self._known = known
        self._nodes: list[dict[str, Any]] = []
        self.strings: set[str] = set()  # those that an enum or a const lists
        self.has_unknown_type = False  # such as "date"
        self.types = self._any_of(schemas) or _ANY_TYPE

    @classmethod
    def of(cls, parameters: Any) -> "Expected":
        return cls(parameters, [parameters], {})

    @property
    def names_members(self) -> bool:
        return any(node.get("properties") for node in self._nodes)

    def names(self, key: str) -> bool:
        return any(_child(node.get("properties"), key) is not None for node in self._nodes)

    def member(self, key: str) -> "Expected":
        schemas = []
        for node in self._nodes:
            if (schema := _child(node.get("properties"), key)) is not None:
                schemas.append(schema)
            elif "patternProperties" not in node and isinstance(others := node.get("additionalProperties"), dict):
                schemas.append(others)
        return self._place(schemas)

    def item(self, index: int) -> "Expected":
        schemas = []
        for node in self._nodes:
            first, others = node.get("prefixItems"), node.get("items")
            if isinstance(others, list):  # a tuple, before draft 2020
                first, others = others, node.get("additionalItems")
            schema = first[index] if isinstance(first, list) and index < len(first) else others
            if isinstance(schema, dict):
                schemas.append(schema)
        return self._place(schemas)

    def _place(self, schemas: Sequence[Any]) -> "Expected":
        if (key := tuple(map(id, schemas))) not in self._known:
            self._known[key] = Expected(self._root, schemas, self._known)
        return self._known[key]

    def _any_of(self, schemas: Sequence[Any]) -> frozenset[str]:
        if not 0 < len(schemas) <= _MAX_NODES:
            return _ANY_TYPE
        return frozenset().union(*map(self._visit, schemas))

    def _visit(self, node: Any) -> frozenset[str]:
        if not isinstance(node, dict) or len(self._nodes) == _MAX_NODES:
            return _ANY_TYPE
        self._nodes.append(node)
        if node.get("not") == {}:  # zod's way to say that a value may be absent
            return frozenset()
        names = _listed(node, "type")
        types = _named_types(names) or _ANY_TYPE
        self.has_unknown_type |= bool(names) and not _named_types(names)
        if constants := [node["const"]] if "const" in node else _listed(node, "enum"):
            self.strings.update(constant for constant in constants if isinstance(constant, str))
            listed = _named_types([kind.__name__ for kind in set(map(type, constants))])
            types = (types & listed) or types
        parts = _listed(node, "allOf")[:_MAX_NODES]
        for part in [*parts, self._resolve(node["$ref"])] if "$ref" in node else parts:
            types &= self._visit(part)
        types &= self._any_of(_listed(node, "anyOf")) & self._any_of(_listed(node, "oneOf"))
        return (types or _ANY_TYPE) | ({"null"} if node.get("nullable") is True else set())

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        node = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node[:_MAX_NODES])}
            node = _child(node, step.replace("~1", "/").replace("~0", "~"))
        return node


def _named_types(names: Sequence[Any]) -> frozenset[str]:
    """Also by Python's names, such as `List[str]`, `Optional[int]` and `int | None`. Empty if one is unknown."""
    types: set[str] = set()
    for name in "|".join(map(str, names[:_MAX_NODES])).lower().split("|"):
        match = _TYPE_NAME.match(name.strip())
        if match is None or match[2] not in _TYPES:
            return frozenset()
        types |= {*_TYPES[match[2]], "null"} if match[1] else _TYPES[match[2]]
    return frozenset(types | {"integer"} if "number" in types else types)


def _listed(node: dict[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword, [])
    return value if isinstance(value, list) else [value]


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None
