"""Tools as Kimi's tokenizer class passes them to a template."""

import asyncio
import json
from contextlib import closing

import pytest

from baton.server.text.files import TextFiles, read_text_files
from baton.server.text.fitting import render_whole
from baton.server.text.renderer import ChatRenderer
from baton.server.text.template import ChatTemplate

FILES = TextFiles("", chat_templates={"default": "{{ tools_ts_str or tools | tojson }}"})
TEMPLATE = ChatTemplate(FILES)
CHAT = [{"role": "user", "content": "hi"}]
OPENING = "# Tools\n\n## functions\nnamespace functions {\n"
TEXT = {"type": "string"}


def tool(parameters, name="f", description=""):
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def taking(**properties):
    return {"type": "object", "properties": properties}


def declared(*tools):
    prompt = render_whole(TEMPLATE, CHAT, tools=list(tools))
    assert prompt.startswith(OPENING) and prompt.endswith("\n}\n")
    return prompt[len(OPENING) : -len("}\n")]


BOOKING = """\
// Books a table.

// Ask first.
type book = (_: {
  // maximum: 12, minimum: 1
  guests: number,
  // Où ?
  venue: {
    // maxLength: 40, pattern: ^\\w+$
    city?: string,
    [k: string]: never
  },
  // minItems: 1
  // Default: [{"a": "é", "b": 2}]
  dishes?: Array<
    // One dish
    {
      [k: string]: number
    }
  >,
  // Default: False
  outside?: boolean
}) => any;
type ping = (_: {}) => any;
"""


def test_required_fields_come_first_under_their_comments():
    city = TEXT | {"pattern": r"^\w+$", "maxLength": 40, "format": "hostname"}
    dish = {"type": "object", "description": "One dish", "additionalProperties": {"type": "number"}}
    parameters = taking(
        venue=taking(city=city) | {"description": "Où ?", "additionalProperties": False},
        outside={"type": "boolean", "default": False},
        guests={"type": "integer", "minimum": 1, "maximum": 12, "default": None},
        dishes={"type": "array", "items": dish, "minItems": 1, "default": [{"b": 2, "a": "é"}]},
    )
    booking = tool(parameters | {"required": ["venue", "guests"]}, "book", "Books a table.\n\nAsk first.")
    untouched = json.dumps(booking)
    assert declared(booking, tool({}, "ping")) == BOOKING
    assert json.dumps(booking) == untouched


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({}, "any"),
        (True, "any"),
        (False, "null"),
        ({"type": "array"}, "Array<any>"),
        ({"type": "array", "items": {"type": "integer"}}, "Array<number>"),
        ({"type": ["integer", "array", "object", "null"], "minimum": 0}, "number | Array<any> | {} | null"),
        ({"enum": ['a"b', 1.5, True, None]}, '"a"b" | 1.5 | True | None'),
        ({"type": ["null", "string"], "enum": ["z", "a", None]}, '"z" | "a" | None'),
        (TEXT | {"enum": ["a"], "maxLength": 1}, '"a"'),
        ({"anyOf": [TEXT | {"description": "unseen"}, {"type": "null"}]}, "string | null"),
        ({"type": "object", "additionalProperties": True}, "{\n    [k: string]: any\n  }"),
    ],
)
def test_a_type(schema, expected):
    assert declared(tool(taking(x=schema))) == f"type f = (_: {{\n  x?: {expected}\n}}) => any;\n"


TREE = """\
interface parameters {
  left?: parameters,
  value: Leaf
}
interface Colour "red"
// An end
interface Leaf {
  colour?: Colour,
  next?: Leaf
}
// Plants it
type f = (_: parameters) => any;
"""


def test_references_are_names_of_interfaces():
    leaf = taking(next={"$ref": "#/$defs/Leaf"}, colour={"$ref": "#/$defs/Colour"}) | {"description": "An end"}
    parameters = taking(value={"$ref": "#/$defs/Leaf"}, left={"$ref": "#"}) | {"required": ["value"]}
    parameters["$defs"] = {"Leaf": leaf, "Colour": {"enum": ["red"]}}
    assert declared(tool(parameters, description="Plants it")) == TREE


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [TEXT]},
        {"description": "no type"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#/definitions/Known"},
        TEXT | {"enum": [1]},
        TEXT | {"description": 1},
        {"type": ["string", "integer"], "enum": ["a"]},
        {"type": ["text"]},
        {"type": "array", "items": [TEXT]},
        taking(a=TEXT) | {"required": True},
        "string",
    ],
)
def test_one_schema_that_cannot_be_written_leaves_all_tools_in_sorted_json(schema):
    tools = [tool({}), tool(taking(x=schema) | {"$defs": {"Known": TEXT}}, "g")]
    assert render_whole(TEMPLATE, CHAT, tools=tools) == json.dumps(tools, sort_keys=True)


def test_a_variable_of_the_request_does_not_replace_the_declaration():
    assert TEMPLATE.render(CHAT, tools=[tool({})], variables={"tools_ts_str": "mine"}).startswith(OPENING)


def test_deep_schemas_and_doubling_references_stay_short_in_the_subprocess():
    deep = TEXT
    for _ in range(58):
        deep = {"type": "array", "description": "d", "items": deep}
    doubling = {f"D{n}": {"anyOf": [{"$ref": f"#/$defs/D{(n + 1) % 100}"}] * 2} for n in range(100)}
    tools = [tool(taking(deep=deep, wide={"$ref": "#/$defs/D0"}) | {"$defs": doubling})]
    with closing(ChatRenderer(FILES, 60)) as renderer:
        prompt = asyncio.run(renderer.render(CHAT, tools=tools))
    assert (prompt.count("Array<"), prompt.count("interface ")) == (58, 100)
    assert "interface D99 D0 | D0\n" in prompt


@pytest.mark.parametrize(("tokenizer_class", "is_sorted"), [("TikTokenTokenizer", True), ("Qwen2Tokenizer", False)])
def test_only_kimis_tokenizer_class_sorts_tools(tmp_path, tokenizer_class, is_sorted):
    config = {"tokenizer_class": tokenizer_class, "chat_template": "{{ tools | tojson }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").write_text("{}")
    tools = [tool(taking(z={"enum": ["b", "a"]}, a={"anyOf": [TEXT | {"format": "date"}]}))]
    with closing(ChatRenderer(read_text_files(tmp_path))) as renderer:
        assert asyncio.run(renderer.render(CHAT, tools=tools)) == json.dumps(tools, sort_keys=is_sorted)
