"""The messages and tools of a chat request, and their form for a chat template."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Discriminator, Field, Tag, model_validator

from baton.parsers.calls import NAME_CHARACTER
from baton.parsers.formats import PLAIN_ARRAY, TOOL_CALL_PARSERS
from baton.server.api.parsing import Items, Json, Objects, Schema, decode_object
from baton.server.api.unsupported import unsupported
from baton.server.grammars.source import CallableTool, Calls
from baton.server.text.template import REASONING_KEYS
from baton.server.types import ModelCard
from baton.utils.errors import RequestError

MAX_TOOLS = 512
_NAME = re.compile(NAME_CHARACTER + "{1,128}")
_OTHER_PARAMETERS = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames", "required")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


class TextPart(Schema):
    """A part of a message that holds only text."""

    type: str = "text"
    text: str | None = None


class ContentPart(TextPart):
    """One part of a message's content: text, a refusal or reasoning."""

    refusal: str | None = None
    thinking: str | Objects[TextPart] = ""
    reasoning: str = ""

    def as_text(self, param: str) -> str:
        if self.type not in _TEXT_PARTS:
            raise unsupported(param, f"content of type {self.type[:100]!r}")
        if (text := self.refusal if self.text is None else self.text) is None:
            raise RequestError(f"{param}.text: is required.", param=f"{param}.text")
        return text

    def as_reasoning(self) -> str:
        thinking = self.thinking if isinstance(self.thinking, str) else "".join(p.text or "" for p in self.thinking)
        return thinking or self.reasoning or self.text or ""


class FunctionCall(Schema):
    """The name and arguments of a tool call in an earlier turn."""

    name: str = ""
    arguments: Any = ""

    def parsed_arguments(self) -> str | Json:
        """The arguments as the object that templates want. Anything else is replayed as the model wrote it."""
        if isinstance(self.arguments, dict):
            return self.arguments
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)
        try:
            return decode_object(text.strip().encode() or b"{}")
        except RequestError:
            return text


class CustomCall(Schema):
    """A call of one of OpenAI's custom tools, whose input is free text."""

    name: str
    input: str = ""


class ToolCall(Schema):
    """A tool call in an earlier turn of the assistant."""

    id: str | int = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def for_template(self, param: str) -> Json:
        if self.function is not None:
            function = {"name": self.function.name, "arguments": self.function.parsed_arguments()}
        elif self.custom is not None:
            function = {"name": self.custom.name, "arguments": {"input": self.custom.input}}
        else:
            raise RequestError(f"{param}.function: is required.", param=f"{param}.function")
        return {"id": str(self.id), "type": "function", "function": function}


class Message(Schema):
    """One message of a chat."""

    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_call_id`, `reasoning_content` and more

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Objects[str | ContentPart] = ""
    refusal: str = ""
    tool_calls: Objects[ToolCall] = Field(default_factory=list)

    @property
    def is_prefix(self) -> bool:
        """Whether the reply is to continue this message, as DeepSeek's and Mistral's clients ask for it."""
        return self.role == "assistant" and (self.model_extra or {}).get("prefix") is True

    def for_template(self, param: str) -> Json:
        extra = self.model_extra or {}
        _refuse_unsupported(extra, param)
        role = "system" if self.role == "developer" else self.role  # some templates drop a role that they do not know
        message: Json = {"role": role, "content": self.text(param)}
        message |= {key: value for key, value in extra.items() if key not in REASONING_KEYS or isinstance(value, str)}
        if (reasoning := self._reasoning()) is not None:
            message["reasoning_content"] = reasoning
        if self.tool_calls:  # templates test for the key, not for its length
            calls = enumerate(self.tool_calls)
            message["tool_calls"] = [call.for_template(f"{param}.tool_calls[{i}]") for i, call in calls]
        return message

    def text(self, param: str) -> str:
        if isinstance(self.content, str):
            return self.content or self.refusal
        texts = (
            part if isinstance(part, str) else part.as_text(f"{param}.content[{i}]")
            for i, part in enumerate(self.content)
            if isinstance(part, str) or part.type not in _REASONING_PARTS
        )
        return "\n".join(texts) or self.refusal

    def _reasoning(self) -> str | None:
        """The message's reasoning, which some servers send under several names at once."""
        texts = [text for key in REASONING_KEYS if isinstance(text := (self.model_extra or {}).get(key), str)]
        parts = () if isinstance(self.content, str) else self.content
        if thoughts := [p.as_reasoning() for p in parts if not isinstance(p, str) and p.type in _REASONING_PARTS]:
            texts.append("\n".join(filter(None, thoughts)))
        return max(texts, key=bool, default=None)


def _refuse_unsupported(extra: Json, param: str) -> None:
    call = extra.get("function_call")
    if any(call.values()) if isinstance(call, dict) else call:
        raise unsupported(f"{param}.function_call", "the older form of tools")
    if extra.get("audio"):
        raise unsupported(f"{param}.audio", "audio input")
    if isinstance(extra.get("tools"), list) and extra["tools"]:
        raise unsupported(f"{param}.tools", "tools inside a message")


class _Nesting(Schema):
    """An object whose fields, but for its type, belong under one key. Clients also write them beside it."""

    inner_key: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        key = cls.inner_key
        outer = {name: value for name, value in fields.items() if name not in ("type", key) and value is not None}
        inner = {} if fields.get(key) is None and outer else fields.get(key)
        return fields | {key: outer | inner} if isinstance(inner, dict) else fields


class Function(Schema):
    """A tool's definition: its name, description and JSON schema."""

    name: str
    description: str = ""
    parameters: Json = Field(
        default_factory=lambda: {"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "input_schema", "inputSchema", "schema"),
    )
    strict: bool = False

    def callee(self) -> CallableTool:
        """The tool for a grammar. An empty list of parameters means none, although as a schema it would allow any."""
        schema = self.parameters
        is_empty = not schema or schema.get("properties") == {}
        takes_none = is_empty and not any(schema.get(keyword) for keyword in _OTHER_PARAMETERS)
        return CallableTool(self.name, ({"additionalProperties": False} if takes_none else {}) | schema, self.strict)


class _AboutFunction(_Nesting):
    """An object of the type `function`, whose fields may be nested under that key or not."""

    inner_key = "function"
    type: Literal["function"] = "function"


class Tool(_AboutFunction):
    """One entry of `tools`."""

    function: Function


class FunctionName(Schema):
    """The tool that a `tool_choice` names."""

    name: str


class NamedChoice(_AboutFunction):
    """A `tool_choice` that forces one tool."""

    function: FunctionName


class AllowedTools(Schema):
    """The tools that may be called, and whether one must be."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice] = Field(max_length=MAX_TOOLS)


class AllowedChoice(_Nesting):
    """A `tool_choice` that allows only some of the tools."""

    inner_key = "allowed_tools"
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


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
    """The fields for tool calling."""

    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def tools_for_template(self) -> list[Json] | None:
        """All the tools, even if one is chosen, which keeps a conversation's prefix the same."""
        if not self.tools or self.tool_choice == "none":
            return None
        return [{"type": tool.type, "function": tool.function.model_dump(exclude={"strict"})} for tool in self.tools]

    def calls(self, card: ModelCard) -> Calls | None:
        """The calls that the reply may or must make, or None if none is to be looked for."""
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

    def _callees(self) -> dict[str, CallableTool]:
        callees: dict[str, CallableTool] = {}
        for i, tool in enumerate(self.tools):
            name, param = tool.function.name, f"tools[{i}].function.name"
            if not _NAME.fullmatch(name):
                raise RequestError(f"{param} must be 1 to 128 letters, digits or characters of _-.:/", param=param)
            if name in callees:
                raise RequestError(f"{param} is {name!r}, like an earlier tool's.", param=param)
            callees[name] = tool.function.callee()
        return callees
