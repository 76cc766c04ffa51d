"""Rewrites a client's JSON schema, of any draft, in the terms that llguidance enforces.

The result allows no value that the schema forbids, unless the schema is not strict: then each keyword that cannot be
enforced is passed over. The work is linear in the schema's size, as it stops at a multiple of that.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import msgspec

from baton.server.grammars import keywords, lookarounds, regexes
from baton.server.grammars.keywords import TYPES, Json, Unenforceable, constraints_of, type_names, type_of
from baton.server.grammars.negation import negated
from baton.server.grammars.references import References
from baton.server.grammars.shapes import Demand, Shapes, keep_apart

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_PATTERN_OF_FORMAT = {"uuid": _UUID.format("[1-8]")} | {f"uuid{n}": _UUID.format(n) for n in range(1, 9)}
_ENDLESS = 2**31 - 1  # no reply has as many characters
_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles
_MAX_INTEGER = 2**63 - 1
_MAX_NUMBER = 10**18
_MIN_FRACTION = 1e-30
_IN_PLACE = ("$ref", "anyOf", "oneOf", "allOf")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_LENGTHS = ("minLength", "maxLength")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_RESTATED = {*_DEPENDENCIES, *_UNEVALUATED, "patternProperties", "propertyNames", "not", "if"}
_MAX_LOOSE_CONDITIONS = 4  # each may double the ways to write an object
_STEPS_PER_CHARACTER, _FREE_STEPS = 2, 50_000

T = TypeVar("T")
Demands = tuple[Demand, ...]


class SchemaRewriter:
    """The rewriting of one JSON schema, within a budget of steps."""

    def __init__(self, root: Json, is_strict: bool, is_pattern: Callable[[str], bool]) -> None:
        """`is_pattern` tells whether llguidance takes a pattern as it is."""
        self._root = root
        self._is_strict = is_strict
        self._passing_over = nullcontext() if is_strict else suppress(Unenforceable)
        self._is_pattern = is_pattern
        self._steps_left = _FREE_STEPS + _STEPS_PER_CHARACTER * len(msgspec.json.encode(root))
        self._conditions = 0
        self._references = References(root)
        self._shapes = Shapes(self._references, self._spend)
        self._targets: list[tuple[Any, Demands]] = []
        self._numbers: dict[tuple[int, Demands], int] = {}  # of the targets, by their identity

    def rewritten(self) -> Json:
        """The new schema, in which all references lead to the root's `$defs`."""
        root = self._schema(self._root)
        definitions = {str(number): self._schema(*target) for number, target in enumerate(self._targets)}  # they grow
        return (root if isinstance(root, dict) else {"allOf": [root]}) | ({"$defs": definitions} if definitions else {})

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise Unenforceable("its unions and references multiply too much")

    def _schema(self, schema: Any, demands: Demands = ()) -> Json | bool:
        if isinstance(schema, bool):
            return schema
        own: Json = {}
        with self._passing_over:
            given = constraints_of(_as(dict, schema, "a schema"))
            self._spend(1 + sum(len(value) for value in given.values() if isinstance(value, list | dict)))
            own = given
        # llguidance cannot join a recursive reference to anything, so demands go to where the properties are.
        carrier = next((keyword for keyword in _IN_PLACE if keyword in own), None)
        plain: Json = {}
        joined: list[Json | bool] = []
        for keyword in own:
            with self._passing_over:
                if keyword in _IN_PLACE:
                    joined.append(self._applied(schema, keyword, demands if keyword == carrier else ()))
                    plain.setdefault("allOf", [])  # the properties come in the schema's order
                elif (part := self._keyword(own, keyword)).keys() & {*plain, "allOf"}:
                    joined.append(part)
                else:
                    plain |= part
        if not own.keys().isdisjoint(_RESTATED):
            for restate in (self._names, self._unevaluated, self._conditional, self._dependent):
                with self._passing_over:
                    joined += restate(schema, own, plain)
        with self._passing_over:
            self._finish_object(own, plain, () if carrier else demands)
            if carrier in ("$ref", "anyOf", "oneOf") and plain.keys() == {"type", "allOf"} and len(joined) == 1:
                implied = self._shapes.of(
                    {carrier: own[carrier]} if carrier != "$ref" else self._references.target(schema)
                )
                plain = {} if implied.values.keys() <= set(plain["type"]) else plain
        result = _joined(plain, joined)
        return {"anyOf": [result, {"type": "null"}]} if own.get("nullable") is True else result

    def _keyword(self, own: Json, keyword: str) -> Json:
        value = own[keyword]
        if keyword in keywords.BOUNDS:
            names = type_names(own.get("type", "number"))
            return _bound(own, keyword, is_integer="number" not in names, may_narrow=self._is_strict)
        if keyword in keywords.COUNTS:
            if not isinstance(value, int | float) or value < 0 or value % 1:
                raise Unenforceable(f"{keyword} must be a whole number")
            return {} if keyword.startswith("max") and value >= _ENDLESS else {keyword: int(value)}
        match keyword:
            case "type":
                return {keyword: type_names(value)}
            case "const" | "enum":
                values = [value] if keyword == "const" else _as(list, value, keyword)
                if any(isinstance(each, int) and abs(each) > _EXACT_INTEGER for each in values):
                    raise Unenforceable(f"{keyword} has an integer beyond {_EXACT_INTEGER}")
                return {keyword: value}
            case "multipleOf":
                return {keyword: value}
            case "format" if value in _FORMATS:
                return {keyword: value}
            case "format" if isinstance(value, str) and value in _PATTERN_OF_FORMAT:
                return {"pattern": _PATTERN_OF_FORMAT[value]}
            case "pattern":
                return self._patterns(_as(str, value, keyword))
            case "items" if isinstance(value, list):  # a tuple, before draft 2020-12
                rest = {"items": self._schema(own["additionalItems"])} if "additionalItems" in own else {}
                return {"prefixItems": list(map(self._schema, value))} | rest
            case "prefixItems":
                return {keyword: list(map(self._schema, _as(list, value, keyword)))}
            case "items" | "additionalProperties":
                return {keyword: self._schema(value)}
            case "properties":
                return {keyword: {name: self._schema(each) for name, each in _as(dict, value or {}, keyword).items()}}
            case "required" if value is not True:  # which draft 3 puts in the property's own schema
                return {keyword: _as(list, value, keyword)}
            case "uniqueItems" if own.get("maxItems") in (0, 1):
                return {}
            case "uniqueItems" | "contains" | "$dynamicRef" | "$recursiveRef":
                raise Unenforceable(f"no grammar can keep to {keyword}")
        return {}

    def _applied(self, schema: Json, keyword: str, demands: Demands) -> Json | bool:
        if keyword == "$ref":
            _as(str, schema[keyword], keyword)
            if isinstance(target := self._references.target(schema), bool):
                return target
            if (key := (id(target), demands)) not in self._numbers:
                self._numbers[key] = len(self._targets)
                self._targets.append((target, demands))
            return {"$ref": f"#/$defs/{self._numbers[key]}"}
        branches = _as(list, schema[keyword], keyword)
        if keyword == "oneOf":
            return self._one_of(schema, branches, demands)
        if keyword == "anyOf":
            return {keyword: [self._schema(branch, demands) for branch in branches]}
        return {keyword: [self._schema(part, demands if place == 0 else ()) for place, part in enumerate(branches)]}

    def _one_of(self, schema: Json, branches: list[Any], demands: Demands) -> Json:
        shapes = list(map(self._shapes.of, branches))
        types, typed = [name.replace("integer", "number") for name in type_names(schema.get("type") or "any")], {}
        if len(types) == len(TYPES) and all(shape.names and len(shape.values) == len(TYPES) for shape in shapes):
            types, typed = ["object"], {"type": ["object"]}  # any other value would fit them all
        if (more := keep_apart(shapes, types)) is None:
            # llguidance refuses it, unless it finds a way of its own.
            return {"oneOf" if self._is_strict else "anyOf": [self._schema(branch, demands) for branch in branches]}
        asked = [(*demands, demand) if demand else demands for demand in more]
        return typed | {"anyOf": list(map(self._schema, branches, asked))}

    def _finish_object(self, own: Json, plain: Json, demands: Demands) -> None:
        listed = own["properties"].items() if plain.get("properties") else ()
        required = [name for name, each in listed if isinstance(each, dict) and each.get("required") is True]
        is_closed = plain.get("additionalProperties") is False and "patternProperties" not in plain
        for present, absent in demands:
            required.append(present)
            if absent and not is_closed:
                self._spend(len(absent))
                plain["properties"] = plain.get("properties", {}) | dict.fromkeys(sorted(absent - {present}), False)
        if required:
            plain["required"] = [*plain.get("required", ()), *required]

    def _patterns(self, pattern: str) -> Json:
        if self._is_pattern(pattern):
            return {"pattern": pattern}
        found = []
        with _about(pattern):
            for conjunct in lookarounds.conjuncts(regexes.read(pattern)):
                with self._passing_over:
                    found.append({"pattern": lookarounds.plain(conjunct)})
        return found[0] if len(found) == 1 else {"allOf": found}

    def _one_pattern(self, patterns: list[str]) -> str:
        """Joins patterns into one, since a property's name can be held to only one."""
        if len(patterns) == 1 and self._is_pattern(patterns[0]):
            return patterns[0]
        with _about(patterns[0]):
            return lookarounds.plain(lookarounds.all_of(list(map(regexes.read, patterns))))

    def _names(self, schema: Json, own: Json, plain: Json) -> list[Json]:
        """`patternProperties` and `propertyNames`. Without the patterns, `additionalProperties` would say too much."""
        patterns: list[str] = []
        listed = None
        if "propertyNames" in own:
            with self._passing_over:
                listed, patterns = self._allowed_names(own["propertyNames"])
        if by_pattern := own.get("patternProperties"):
            others = plain.pop("additionalProperties", True)
            narrowed = [] if own.get("properties") else patterns
            plain["patternProperties"] = {
                self._one_pattern([pattern, *narrowed]): self._schema(each)
                for pattern, each in _as(dict, by_pattern, "patternProperties").items()
            }
            plain["additionalProperties"] = False if narrowed else others
            patterns = [] if narrowed else patterns
        limits = [] if listed is None else [{"properties": dict.fromkeys(listed, True)}]
        limits += [{"patternProperties": {self._one_pattern(patterns): True}}] if patterns else []
        return [limit | {"additionalProperties": False} for limit in limits]

    def _allowed_names(self, schema: Any) -> tuple[list[str] | None, list[str]]:
        """A list, if there is one, and the patterns that each name must have."""
        if isinstance(schema, bool):
            return None if schema else [], []
        own = constraints_of(_as(dict, schema, "propertyNames"))
        if own.keys() - {"type"} == {"$ref"}:
            own = constraints_of(_as(dict, self._references.target(schema), "propertyNames"))
        if own.keys() - {"type"} == {"anyOf"}:  # zod's union of literals
            branches = [constraints_of(_as(dict, each, "a schema")) for each in _as(list, own["anyOf"], "anyOf")]
            self._spend(len(branches))
            if all(each.keys() - {"type"} in ({"const"}, {"enum"}) for each in branches):
                return [name for each in branches for name in self._allowed_names(each)[0] or ()], []
        if unknown := own.keys() - {"type", "const", "enum", "pattern", "format", *_LENGTHS}:
            raise Unenforceable(f"propertyNames cannot hold {min(unknown)}")
        listed = [own["const"]] if "const" in own else own.get("enum")
        patterns = [_as(str, own["pattern"], "pattern")] if "pattern" in own else []
        if not patterns and str(own.get("format")) in _PATTERN_OF_FORMAT:
            patterns.append(_PATTERN_OF_FORMAT[own["format"]])
        lengths = {k: n for keyword in _LENGTHS if keyword in own for k, n in self._keyword(own, keyword).items()}
        if lengths:
            patterns.append(rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$")
        return None if listed is None else list(map(str, _as(list, listed, "enum"))), patterns

    def _unevaluated(self, schema: Json, own: Json, plain: Json) -> list[Json]:
        limits = []
        if own.get("unevaluatedProperties", True) is not True and "additionalProperties" not in own:
            if not (shape := self._shapes.of(schema)).lists_all or own.keys() & {"if", "dependentSchemas"}:
                raise Unenforceable("unevaluatedProperties depends on a branch or a pattern")
            others = self._schema(own["unevaluatedProperties"])
            limits.append({"properties": dict.fromkeys(shape.properties, True), "additionalProperties": others})
        if own.get("unevaluatedItems", True) is not True and "items" not in plain:
            if own.keys() & {*_IN_PLACE, "if"}:
                raise Unenforceable("unevaluatedItems depends on a branch")
            plain["items"] = self._schema(own["unevaluatedItems"])
        return limits

    def _conditional(self, schema: Json, own: Json, plain: Json) -> list[Json | bool]:
        limits = []
        if "not" in own:
            with self._passing_over:
                limits.append(self._schema(negated(own["not"])))
        if "if" in own:
            then, otherwise = (True if schema.get(each) is None else schema[each] for each in ("then", "else"))
            limits.append(self._either({"allOf": [own["if"], then]}, {"allOf": [negated(own["if"]), otherwise]}))
        return limits

    def _dependent(self, schema: Json, own: Json, plain: Json) -> list[Json | bool]:
        limits = []
        for keyword in _DEPENDENCIES:
            for name, need in _as(dict, own.get(keyword, {}), keyword).items():
                with self._passing_over:
                    met = {"required": need} if isinstance(need, list) else need
                    limits.append(self._either({"properties": {name: False}}, met))
        return limits

    def _either(self, *branches: Any) -> Json | bool:
        self._conditions += 1
        if self._conditions > _MAX_LOOSE_CONDITIONS and not self._is_strict:
            return True
        return self._schema({"anyOf": list(branches)})


def _bound(schema: Json, keyword: str, *, is_integer: bool, may_narrow: bool) -> Json:
    """Brings a bound within the numbers that llguidance can spell, and never lets in one that it would keep out."""
    value, inclusive = schema[keyword], keyword.removeprefix("exclusive").lower()
    exclusive, sign = f"exclusive{inclusive.title()}", 1 if inclusive == "maximum" else -1
    if isinstance(value, bool) and keyword == exclusive:
        return {}  # draft 4 marks the other bound so
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Unenforceable(f"{keyword} must be a number")
    is_exclusive = keyword == exclusive or schema.get(exclusive) is True
    most, limit = sign * value, _MAX_INTEGER if is_integer else _MAX_NUMBER
    if most < -limit or (most > limit + 1 and not may_narrow):
        raise Unenforceable(f"{keyword} is beyond {limit}")
    if is_integer:
        most = math.ceil(most) - 1 if is_exclusive else math.floor(most)
    elif 0 < abs(most) < _MIN_FRACTION:
        most = 0 if most > 0 else -_MIN_FRACTION
    most = min(most, limit)
    # llguidance reads a bound as a double. One of them rounds up to 2**63, and then comes back to what it was.
    if float(most) > most and (sign, most) != (1, _MAX_INTEGER):
        most = int(math.nextafter(float(most), -math.inf))
    return {exclusive if is_exclusive and not is_integer else inclusive: sign * most}


def _joined(plain: Json, parts: list[Json | bool]) -> Json | bool:
    """llguidance reads the keywords before an `allOf` apart from those after it, so all stay on one side."""
    if False in parts:
        return False
    order = [keyword for keyword in plain if keyword in ("allOf", "properties")]
    plain = {keyword: value for keyword, value in plain.items() if keyword != "allOf"}
    if not parts:
        return plain
    if not plain and len(parts) == 1:
        return parts[0]
    return {"allOf": parts} | plain if order == ["allOf", "properties"] else plain | {"allOf": parts}


def _as(kind: type[T], value: Any, what: str) -> T:
    if not isinstance(value, kind):
        raise Unenforceable(f"{what} must be a JSON {type_of(kind())}")
    return value


@contextmanager
def _about(pattern: str) -> Iterator[None]:
    try:
        yield
    except Unenforceable as error:
        raise Unenforceable(f"the pattern {pattern!r}: {error}") from None
