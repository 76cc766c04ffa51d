"""Schemas as pydantic, zod and MCP servers write them, as a response format and as a tool."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import sys
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field

from baton.parsers.formats import PLAIN_ARRAY
from baton.server.grammars.keywords import KEYWORDS
from baton.server.grammars.schemas import SchemaRewriter
from baton.server.grammars.source import CallableTool, Calls, json_part
from support.stages import require
from unit.text.matching import Refused, model_with
from unit.text.replies import VOCAB_SIZE

TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def optional(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def text(pattern, **more):
    return TEXT | {"pattern": pattern} | more


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": WHOLE}


def tagged(name, key):
    return {"type": "object", "properties": {"kind": {"const": name, "default": name}, key: WHOLE}, "required": [key]}


# (schema, values that it allows, values that it does not)
STANDARD = {
    "record": (record(TEXT), [{}, {"a": 1}], [{"a": "1"}]),
    "record of an enum": (record({"enum": ["a", "b"]}), [{"b": 1}], [{"c": 1}, {"a": None}]),
    "record of a union": (record({"anyOf": [{"const": "a"}, {"enum": ["b"]}]}), [{"a": 1, "b": 1}], [{"c": 1}]),
    "record of short names": (record(text("^x", maxLength=2)), [{"x": 1, "xy": 2}], [{"xyz": 1}, {"y": 1}]),
    "optional": ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
    "never": (optional(a={"not": {}}), [{}], [{"a": 1}]),
    "not": (TEXT | {"not": {"enum": ["a", "b."]}}, ["", "ab", "bc"], ["a", "b."]),
    "not a number": (WHOLE | {"not": {"const": 0}}, [-1, 1], [0]),
    "tags with defaults": (
        {"oneOf": [tagged("ebb", "fall"), tagged("flood", "rise")], "discriminator": {"propertyName": "kind"}},
        [{"kind": "ebb", "fall": 1}, {"kind": "flood", "rise": 1}],
        [{"fall": 1, "rise": 1}, {"kind": "ebb", "rise": 1}],
    ),
    "one of two keys": (
        optional(id=WHOLE, name=TEXT) | {"oneOf": [{"required": ["id"]}, {"required": ["name"]}]},
        [{"id": 1}, {"name": "a"}],
        [{}, {"id": 1, "name": "a"}],
    ),
    "titled options": ({"oneOf": [{"const": "a", "title": "A"}, {"enum": [1, "b"]}, NULL]}, ["a", 1, None], ["c"]),
    "intersection": (
        {"allOf": [{"type": "object", "properties": {name: WHOLE}} for name in "ab"], "unevaluatedProperties": False},
        [{"a": 1, "b": 2}],
        [{"a": 1, "c": 2}],
    ),
    "condition": (
        optional(mode={"enum": ["file", "url"]}, path=TEXT)
        | {"if": {"properties": {"mode": {"const": "file"}}, "required": ["mode"]}, "then": {"required": ["path"]}},
        [{"mode": "file", "path": "a"}, {"mode": "url"}, {}],
        [{"mode": "file"}],
    ),
    "dependency": (
        optional(a=WHOLE, b=WHOLE) | {"dependentRequired": {"a": ["b"]}},
        [{"a": 1, "b": 1}, {}],
        [{"a": 1}],
    ),
    "unknown format": (text("^[0-9a-z]+$", format="cuid2"), ["a1"], ["A"]),
    "email": (
        text(r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$")
        | {"format": "email"},
        ["a.b@c.org"],
        [".a@c.org", "a..b@c.org"],
    ),
    "duration": (
        text(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"),
        ["P2W", "P1YT2.5S"],
        ["P", "P1YT", "P1Y2W"],
    ),
    "password": (text(r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{4,8}$"), ["aB1-"], ["ab1-", "aB1"]),
    "word": (text(r"\bport\b", maxLength=9), ["a port."], ["ports", "airport"]),
    "brackets": (text(r"^[^[\]]+$"), ["a"], ["[", "a]"]),
    "braces": (text(r"^{\w+}$"), ["{a}"], ["a"]),
    "int64": (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**62), 2**63 - 1], [2**63, -(2**63) - 1]),
    "large bounds": (WHOLE | {"exclusiveMinimum": 2**60, "maximum": 2**62 - 1}, [2**61], [2**60, 2**62]),
    "double": ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, [-1.5, 2**50], ["1"]),
    "least double": ({"type": "number", "minimum": 5e-324, "maximum": 1}, [0.001], [0, 2]),
    "no real limit": ({"type": "array", "items": TEXT | {"maxLength": 2**53}, "maxItems": 2**32}, [["a"]], [[1]]),
}
OTHER_DIALECTS = {
    "draft 4": (
        {"$schema": DRAFT_4, "id": "a", "type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1},
        [0.5, 1],
        [0],
    ),
    "tuple": ({"$schema": DRAFT_7, "items": [TEXT, WHOLE], "additionalItems": False}, [["a", 1]], [[1], ["a", 1, 1]]),
    "tuple in the wrong draft": ({"$schema": DRAFT_7, "prefixItems": [TEXT], "items": WHOLE}, [["a", 1]], [[1]]),
    "nullable": (TEXT | {"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "draft 3": (optional(a=WHOLE | {"required": True}, b=WHOLE | {"required": False}), [{"a": 1}], [{"b": 1}]),
    "type names": (closed(a={"type": "int"}, b={"type": "STRING"}), [{"a": 1, "b": ""}], [{"a": 1, "b": 1}]),
    "unset fields": ({"type": "array", "items": None, "enum": None, "uniqueItems": False}, [[1, 1]], [1]),
}
# Of whole objects, as their references start from the root.
REFERRING = {
    "definitions": (
        {"$schema": DRAFT_7, "$ref": "#/definitions/a%20b", "definitions": {"a b": optional(a={"$ref": "#"})}},
        [{"a": {"a": {}}}],
        [{"a": 1}],
    ),
    "a sibling": (closed(a=WHOLE, b={"$ref": "#/properties/a"}), [{"a": 1, "b": 2}], [{"a": 1, "b": ""}]),
    "ids": (
        closed(a={"$id": "Count"} | WHOLE, b={"$ref": "Count"}, c={"$ref": "#text"})
        | {"$id": "https://example.org/tool", "$defs": {"c": {"$anchor": "text"} | TEXT}},
        [{"a": 1, "b": 2, "c": ""}],
        [{"a": 1, "b": "", "c": ""}, {"a": 1, "b": 2, "c": 3}],
    ),
    "properties that are named like keywords": (
        closed(**{"not": WHOLE, "$ref": TEXT, "pattern": {"const": {"$ref": "a", "format": "b"}}}),
        [{"not": 1, "$ref": "", "pattern": {"$ref": "a", "format": "b"}}],
        [{"not": "", "$ref": "", "pattern": {"$ref": "a", "format": "b"}}],
    ),
}
# (schema, what the refusal says, a value that is allowed once that is passed over, one that still is not)
UNENFORCEABLE = {
    "set": ({"type": "array", "items": WHOLE, "uniqueItems": True}, "uniqueItems", [1, 1], [""]),
    "backreference": (text(r"^(?=a)(.)\1", maxLength=2), "backreference", "bc", "aaa"),
    "overlap": ({"oneOf": [WHOLE, {"type": "number"}]}, "several branches", 1, ""),
    "lost reference": (WHOLE | {"$ref": "#/$defs/gone"}, "points at nothing", 1, ""),
    "unknown type": ({"type": "thing", "enum": [1]}, "Invalid type", 1, 2),
    "empty enum": (TEXT | {"enum": []}, "Unsatisfiable", "a", 1),
    "crossed bounds": (WHOLE | {"minimum": 2, "maximum": 1}, "Unsatisfiable", 2, 1),
    "bound in quotes": (WHOLE | {"minimum": "1", "maximum": 5}, "must be a number", 0, 6),
    "count of optional keys": (optional(a=WHOLE, b=WHOLE, c=WHOLE) | {"minProperties": 2}, "Properties", {}, {"a": ""}),
    "patterns that overlap": (
        optional(n=WHOLE) | {"patternProperties": {"^a": WHOLE, "b$": WHOLE}},
        "not disjoint",
        {"ab": 1},
        {"n": ""},
    ),
}


@pytest.fixture(scope="module")
def model():
    return model_with(())


class Use:
    """A schema as a response format, or as a tool that is strict or loose."""

    def __init__(self, model, kind, schema):
        self._model, self._is_tool = model, kind != "format"
        calls = Calls(PLAIN_ARRAY, [CallableTool("f", schema, kind == "strict")], True, False)
        self._grammar = model.grammar(calls=calls) if self._is_tool else model.grammar(answer=json_part(schema))

    def allows(self, value):
        value = [{"name": "f", "arguments": value}] if self._is_tool else value
        return self._model.may_say(self._grammar, json.dumps(value))

    def walk(self, rng):
        """Random JSON that the grammar allows, written by a model that likes to be brief."""
        letters = map(self._model.tokenizer.token_bytes, range(VOCAB_SIZE))
        weights = [40 if each in b'"]}@.' else 1 if each.isascii() and each.strip() else 0.01 for each in letters]
        said = self._model.babble(self._grammar, rng, weights)
        return said[said.index("{", said.index('"arguments"')) : said.rindex("}")] if self._is_tool else said


@pytest.mark.parametrize("name", [*STANDARD, *OTHER_DIALECTS, *REFERRING])
def test_a_schema_allows_what_it_should_and_no_more(model, name):
    schema, right, wrong = (STANDARD | OTHER_DIALECTS | REFERRING)[name]
    if name not in REFERRING:
        schema, right, wrong = closed(v=schema), [{"v": v} for v in right], [{"v": v} for v in wrong]
    for kind in ("format", "strict", "loose"):
        assert list(filter(Use(model, kind, schema).allows, right + wrong)) == right, kind


@pytest.mark.parametrize("name", UNENFORCEABLE)
def test_only_a_loose_tool_passes_a_keyword_over_and_the_rest_still_holds(model, name):
    schema, reason, right, wrong = UNENFORCEABLE[name]
    schema = closed(v={"$ref": "#/$defs/v"}, n=WHOLE | {"maximum": 3}) | {"$defs": {"v": schema}}
    for kind in ("format", "strict"):
        with pytest.raises(Refused, match=reason):
            Use(model, kind, schema)
    values = [{"v": right, "n": 3}, {"v": wrong, "n": 3}, {"v": right, "n": 4}, {"v": right}]
    assert list(filter(Use(model, "loose", schema).allows, values)) == values[:1]


def test_a_loose_tool_outlives_definitions_that_fail_only_together(model):
    tree = optional(n=WHOLE, child={"$ref": "#/$defs/tree", "required": ["n"]})
    use = Use(model, "loose", closed(a={"$ref": "#/$defs/tree"}, b=WHOLE) | {"$defs": {"tree": tree}})
    assert use.allows({"a": {"child": {"n": 1}}, "b": 1}) and not use.allows({"a": {}, "b": ""})


def test_random_replies_are_valid_under_schemas_like_those_of_zod_and_mcp_servers(model):
    validator, rng = require("jsonschema").Draft202012Validator, random.Random(0)

    def nested(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice([schema for schema, _, _ in STANDARD.values()])
        a, b = nested(depth - 1), nested(depth - 1)
        definitions[name := f"d{len(definitions)}"] = a
        options = [closed(kind={"const": "a"}, v={"$ref": f"#/$defs/{name}"}), optional(kind={"enum": ["b"]}, v=b)]
        return rng.choice(
            [
                closed(a=a, b=b),
                optional(a=a, b=b),
                {"anyOf": [{"$ref": f"#/$defs/{name}", "description": "A."}, NULL]},
                {"oneOf": options},
                {"type": "array", "items": a, "maxItems": 2},
                {"type": "array", "prefixItems": [a, b], "items": False, "minItems": 2},
                record(text("^k[0-9]$")) | {"additionalProperties": a},
            ]
        )

    for number in range(60):
        definitions = {}
        schema = closed(v=nested(3)) | {"$defs": definitions}
        use = Use(model, ("format", "strict")[number % 2], schema)
        for _ in range(3):
            validator(schema).validate(json.loads(use.walk(rng)))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    colour: Colour = Field(Colour.RED, description="Its colour.")


class Twig(pydantic.BaseModel):
    kind: Literal["twig", "stem"] = "twig"
    next: Annotated["Leaf | Twig", Field(discriminator="kind")] | None = None


FIELD_TYPES = [
    *(bool, int, str, Any, Colour, Literal["a", 1, None], pathlib.Path, pydantic.SecretStr, bytes, pydantic.UUID4),
    *(pydantic.PositiveInt, decimal.Decimal, datetime.timedelta, Twig),
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[float, Field(gt=-sys.float_info.max, lt=1)],
    Annotated[str, Field(pattern=r"(?i)^[a-c]+\d?$", max_length=4)],
    Annotated[Leaf | Twig, Field(discriminator="kind")],
    dict[Colour, int],
    dict[Annotated[str, Field(pattern="^k", max_length=3)], bool],
]
# Their schemas allow texts that they do not, such as a lone sign or a billion years.
WIDER_THAN_THEIR_TYPES = {"decimal_parsing", "finite_number", "time_delta_parsing"}


def random_model(rng, depth=2):
    def field_type(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(FIELD_TYPES)
        a, b = field_type(depth - 1), field_type(depth - 1)
        return rng.choice([list[a], tuple[a, b], dict[str, a], a | None, random_model(rng, depth - 1)])

    fields = {f"f{n}": (field_type(depth), rng.choice([..., ..., None])) for n in range(rng.randint(1, 4))}
    config = pydantic.ConfigDict(extra=rng.choice(["forbid", "forbid", "ignore"]))
    return pydantic.create_model(f"Model{rng.getrandbits(32)}", __config__=config, **fields)


def test_random_replies_are_valid_for_random_pydantic_models(model):
    rng = random.Random(0)
    for number in range(60):
        kind = random_model(rng)
        use = Use(model, ("format", "strict")[number % 2], kind.model_json_schema())
        for _ in range(3):
            try:
                kind.model_validate_json(said := use.walk(rng))
            except pydantic.ValidationError as error:
                assert {each["type"] for each in error.errors()} <= WIDER_THAN_THEIR_TYPES, (said, error)


def test_a_damaged_schema_gets_a_reason_if_it_is_strict_and_never_fails_a_loose_tool(model):
    rng, refusals = random.Random(0), 0
    sound = [each[0] for each in (STANDARD | OTHER_DIALECTS | REFERRING | UNENFORCEABLE).values()]
    junk = [None, True, False, -1, 1.5, 10**400, "", "(", "#", "#/properties/v", [], [[]], [None], {}, {"a": 1}, TEXT]
    for _ in range(200):
        schema = json.loads(json.dumps(closed(v=rng.choice(sound))))
        for _ in range(rng.randint(1, 3)):
            node = schema
            while (inner := [each for each in node.values() if isinstance(each, dict)]) and rng.random() < 0.8:
                node = rng.choice(inner)
            node[rng.choice([*node, *node, rng.choice(sorted(KEYWORDS))])] = json.loads(json.dumps(rng.choice(junk)))
        Use(model, "loose", schema)
        try:
            Use(model, "strict", schema)
        except Refused:
            refusals += 1
    assert 0 < refusals < 200


def wide_union(count):
    return {"oneOf": [{"properties": {f"k{n}": WHOLE}, "required": [f"k{n}"]} for n in range(count)]}


def doubling(count):
    links = {str(n): {"oneOf": [closed(**{key: {"$ref": f"#/$defs/{n + 1}"}}) for key in "ab"]} for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(count): WHOLE}}


@pytest.mark.parametrize("make", [wide_union, doubling])
def test_what_a_schema_is_rewritten_to_grows_no_faster_than_it(make):
    small, large = (len(json.dumps(SchemaRewriter(make(count), False, bool).rewritten())) for count in (300, 1200))
    assert large < 4.5 * small
