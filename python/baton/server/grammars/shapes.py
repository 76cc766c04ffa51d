"""What is sure of the values that a schema allows, and how that keeps the branches of a `oneOf` apart."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from baton.server.grammars.keywords import TYPES, Json, Unenforceable, constraints_of, type_names, type_of
from baton.server.grammars.references import References

Values = dict[str, frozenset[Any] | None]  # for each type that is allowed, all its values if they are listed


@dataclass(frozen=True)
class Shape:
    """What is sure of every value that a schema allows: its types, constants and properties."""

    values: Values = field(default_factory=lambda: dict.fromkeys(TYPES))
    properties: dict[str, Values] = field(default_factory=dict)  # those that every object's schema lists
    required: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()  # all that are mentioned
    lists_all: bool = True  # no branch and no pattern gives a schema to other properties


class Demand(NamedTuple):
    """A condition on the objects of a `oneOf` branch: one property is there, and others are not."""

    present: str
    absent: frozenset[str] = frozenset()  # but for that one


class Shapes:
    """The shapes of the parts of one schema, each worked out once."""

    def __init__(self, references: References, spend: Callable[[int], None]) -> None:
        self._references = references
        self._spend = spend
        self._known: dict[tuple[int, bool], tuple[Shape, Json]] = {}  # by identity, so the schema is kept

    def of(self, schema: Any, with_properties: bool = True) -> Shape:
        if not isinstance(schema, dict):
            return Shape({}) if schema is False else Shape()
        if (key := (id(schema), with_properties)) not in self._known:
            self._known[key] = Shape(lists_all=False), schema  # for a reference that leads back here
            self._known[key] = self._measure(schema, with_properties), schema
        shape = self._known[key][0]
        self._spend(1 + len(shape.names) + sum(len(values or ()) for values in shape.values.values()))
        return shape

    def _measure(self, schema: Json, with_properties: bool) -> Shape:
        own, parts = constraints_of(schema), []
        with suppress(Unenforceable):
            if "type" in own:
                parts.append(Shape({name.replace("integer", "number"): None for name in type_names(own["type"])}))
            if "$ref" in own:
                parts.append(self.of(self._references.target(schema), with_properties))
        if "const" in own or isinstance(own.get("enum"), list):
            parts.append(Shape(_listed([own["const"]] if "const" in own else own["enum"])))
        if with_properties:
            listed = own["properties"] if isinstance(own.get("properties"), dict) else {}
            required = frozenset(name for name in _list(own, "required") if isinstance(name, str))
            lists_all = "patternProperties" not in own and own.get("additionalProperties", False) is False
            properties = {name: self.of(each, False).values for name, each in listed.items()}
            parts.append(Shape(Shape().values, properties, required, required.union(listed), lists_all))
        parts += [self.of(part, with_properties) for part in _list(own, "allOf")]
        for branches in filter(None, (_list(own, "anyOf"), _list(own, "oneOf"))):
            parts.append(_any_of([self.of(branch, with_properties) for branch in branches]))
        shape = _all_of(parts)
        return replace(shape, values=shape.values | {"null": None}) if own.get("nullable") else shape


def keep_apart(branches: Sequence[Shape], types: Collection[str]) -> list[Demand | None] | None:
    """What to ask of each branch so that no value of these types fits two. None if there is no telling."""
    if not _are_apart({t: v for t, v in shape.values.items() if t in types and t != "object"} for shape in branches):
        return None
    objects = {place: shape for place, shape in enumerate(branches) if "object" in shape.values}
    if len(objects) < 2 or "object" not in types:
        return [None] * len(branches)
    tags = _shared(shape.properties for shape in objects.values())
    if (tag := next((name for name, values in tags.items() if _are_apart(values)), None)) is not None:
        return [None if tag in shape.required else Demand(tag) for shape in branches]
    mentions = Counter(name for shape in objects.values() for name in shape.names)
    own = [[name for name in shape.required if mentions[name] == 1] for shape in objects.values()]
    if not all(own):
        return None
    keys = dict(zip(objects, map(min, own), strict=True))
    absent = frozenset(keys.values())
    return [Demand(keys[place], absent) if place in keys else None for place in range(len(branches))]


def _list(schema: Json, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _listed(values: list[Any]) -> Values:
    by_type: dict[str, list[Any]] = {}
    for value in values:
        by_type.setdefault(type_of(value), []).append(value)
    return {name: None if name in ("array", "object") else frozenset(each) for name, each in by_type.items()}


def _grouped(tables: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for table in tables:
        for key, value in table.items():
            groups.setdefault(key, []).append(value)
    return groups


def _shared(tables: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    tables = list(tables)
    return {key: values for key, values in _grouped(tables).items() if len(values) == len(tables)}


def _are_apart(each: Iterable[Values]) -> bool:
    return all(
        len(sets) == 1 or (None not in sets and sum(map(len, sets)) == len(frozenset().union(*sets)))
        for sets in _grouped(each).values()
    )


def _in_all(each: Iterable[Values]) -> Values:
    listed = {name: [values for values in sets if values is not None] for name, sets in _shared(each).items()}
    return {name: frozenset.intersection(*sets) if sets else None for name, sets in listed.items()}


def _in_any(each: Iterable[Values]) -> Values:
    return {name: None if None in sets else frozenset().union(*sets) for name, sets in _grouped(each).items()}


def _all_of(parts: list[Shape]) -> Shape:
    if len(parts) < 2:
        return parts[0] if parts else Shape()
    return Shape(
        _in_all(part.values for part in parts),
        {name: _in_all(values) for name, values in _grouped(part.properties for part in parts).items()},
        frozenset().union(*(part.required for part in parts)),
        frozenset().union(*(part.names for part in parts)),
        all(part.lists_all for part in parts),
    )


def _any_of(branches: list[Shape]) -> Shape:
    objects = [branch for branch in branches if "object" in branch.values] or [Shape()]
    properties = {name: _in_any(values) for name, values in _shared(each.properties for each in objects).items()}
    return Shape(
        _in_any(branch.values for branch in branches),
        properties,
        frozenset.intersection(*(each.required for each in objects)),
        frozenset().union(*(each.names for each in objects)),
        all(each.lists_all and len(each.properties) == len(properties) for each in objects),
    )
