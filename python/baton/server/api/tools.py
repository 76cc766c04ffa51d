"""The tools of a chat request, and what the model may or must do with them."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Discriminator, Field, Tag, model_validator

from baton.errors import RequestError
from baton.parsers.calls import NAME_CHARACTER
from baton.parsers.formats import PLAIN_ARRAY, TOOL_CALL_PARSERS
from baton.server.api.schema import Items, Json, Schema
from baton.server.card import ModelCard
from baton.server.grammars.source import Callee, Calls

MAX_TOOLS = 512
_NAME = re.compile(NAME_CHARACTER + "{1,128}")
_OTHER_PARAMETERS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames", "required")


def _nested(fields: Any, key: str) -> Any:
    """Clients also write the fields that belong under this key beside it."""
    if not isinstance(fields, dict):
        return fields
    outer = {name: value for name, value in fields.items() if name not in ("type", key) and value is not None}
    inner = {} if fields.get(key) is None and outer else fields.get(key)
    return fields | {key: outer | inner} if isinstance(inner, dict) else fields


class Function(Schema):
    name: str
    description: str = ""
    parameters: Json = Field(
        default_factory=lambda: {"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "input_schema", "inputSchema", "schema"),
    )
    strict: bool = False

    def callee(self) -> Callee:
        """An empty list of parameters means none, although as a schema it would allow any."""
        schema = self.parameters
        is_empty = not schema or schema.get("properties") == {}
        takes_none = is_empty and not any(schema.get(keyword) for keyword in _OTHER_PARAMETERS)
        return Callee(self.name, ({"additionalProperties": False} if takes_none else {}) | schema, self.strict)


class _AboutFunction(Schema):
    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        return _nested(fields, "function")


class Tool(_AboutFunction):
    function: Function


class FunctionName(Schema):
    name: str


class NamedChoice(_AboutFunction):
    function: FunctionName


class AllowedTools(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice] = Field(max_length=MAX_TOOLS)


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        return _nested(fields, "allowed_tools")


def _kind_of_choice(choice: Any) -> str:
    if not isinstance(choice, dict):
        return "word"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("word")]
    | Annotated[NamedChoice, Tag("named")]
    | Annotated[AllowedChoice, Tag("allowed")],
    Discriminator(_kind_of_choice),
]


class ToolFields(Schema):
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def tools_for_template(self) -> list[Json] | None:
        """All of them even if one is chosen, which keeps a conversation's prefix the same."""
        if not self.tools or self.tool_choice == "none":
            return None
        return [{"type": tool.type, "function": tool.function.model_dump(exclude={"strict"})} for tool in self.tools]

    def calls(self, card: ModelCard) -> Calls | None:
        """None if no call is to be looked for in the reply."""
        if self.tool_choice == "none":
            return None
        known = self._callees()
        is_required, names = self._choice(known)
        if (is_required and not names) or not names <= known.keys():
            raise RequestError("tool_choice asks for a tool that is not among tools.", param="tool_choice")
        if not (is_required or (names and card.tool_call_parser)):
            return None
        format = TOOL_CALL_PARSERS[card.tool_call_parser] if card.tool_call_parser else PLAIN_ARRAY
        callees = [callee for name, callee in known.items() if name in names]
        may_be_several = self.parallel_tool_calls and not isinstance(self.tool_choice, NamedChoice)
        return Calls(format, callees, is_required, may_be_several, are_some_barred=len(callees) < len(known))

    def _choice(self, known: Iterable[str]) -> tuple[bool, set[str]]:
        """Whether a call is required, and the names of the tools that may be called."""
        match self.tool_choice:
            case NamedChoice(function=function):
                return True, {function.name}
            case AllowedChoice(allowed_tools=allowed):
                return allowed.mode == "required", {tool.function.name for tool in allowed.tools}
        return self.tool_choice == "required", set(known)

    def _callees(self) -> dict[str, Callee]:
        callees: dict[str, Callee] = {}
        for i, tool in enumerate(self.tools):
            name, param = tool.function.name, f"tools[{i}].function.name"
            if not _NAME.fullmatch(name):
                raise RequestError(f"{param} must be 1 to 128 letters, digits or characters of _-.:/", param=param)
            if name in callees:
                raise RequestError(f"{param} is {name!r}, like an earlier tool's.", param=param)
            callees[name] = tool.function.callee()
        return callees
