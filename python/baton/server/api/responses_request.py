"""The request of OpenAI's `/v1/responses`, and its translation into a chat."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from baton.server.api.conversation import MAX_TOOLS
from baton.server.api.parsing import Items, Json, Objects, Schema
from baton.server.api.translation import Transcript, TranslatedRequest, UnsupportedType, by_type, from_opaque
from baton.server.api.unsupported import FOREIGN_TO_RESPONSES, unsupported
from baton.utils.errors import RequestError

_TEXT_TYPES = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class ItemPart(Schema):
    """One part of an item's content."""

    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None


def _texts(content: str | list[ItemPart], param: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for i, part in enumerate(content):
        if part.type not in _TEXT_TYPES:
            raise unsupported(f"{param}[{i}]", f"content of type {part.type[:100]!r}")
        if (text := part.refusal if part.text is None else part.text) is None:
            raise RequestError(f"{param}[{i}].text: is required.", param=f"{param}[{i}].text")
        texts.append(text)
    return texts


class MessageItem(Schema):
    """A message in `input`."""

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | Objects[ItemPart] = ""
    tool_calls: Any = None

    def plain(self, param: str) -> Json:
        kind: Json = {"type": "output_text", "annotations": []} if self.role == "assistant" else {"type": "input_text"}
        if self.tool_calls:
            raise unsupported(f"{param}.tool_calls", "a chat's form of calls on this route")
        text = "\n".join(_texts(self.content, f"{param}.content"))
        return {"type": self.type, "role": self.role, "content": [kind | {"text": text}]}


class ReasoningItem(Schema):
    """The reasoning of an earlier turn."""

    type: Literal["reasoning"]
    content: Objects[ItemPart] = Field(default_factory=list)
    summary: Objects[ItemPart] = Field(default_factory=list)
    encrypted_content: str = ""

    def plain(self, param: str) -> Json:
        content, summary = _texts(self.content, f"{param}.content"), _texts(self.summary, f"{param}.summary")
        text = "\n".join(content) or from_opaque(self.encrypted_content) or "\n".join(summary)
        return {"type": self.type, "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


class CallItem(Schema):
    """A tool call in an earlier turn. That of a function has `arguments`, and that of a custom tool `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def plain(self, param: str) -> Json:
        return self.model_dump(exclude={"input" if self.type == "function_call" else "arguments"}, exclude_none=True)


class OutputItem(Schema):
    """What a tool has returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Objects[ItemPart] = ""

    def plain(self, param: str) -> Json:
        return {"type": self.type, "call_id": self.call_id, "output": "\n".join(_texts(self.output, f"{param}.output"))}


class ItemReference(Schema):
    """An item of a stored response, by its id."""

    type: Literal["item_reference"] = "item_reference"
    id: str


class FunctionTool(Schema):
    """A tool whose arguments are JSON."""

    type: Literal["function"]
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def function(self) -> Json:
        return {"description": self.description, "parameters": self.parameters, "strict": self.strict}


class InputFormat(Schema):
    """The grammar of a custom tool's input, if it has one."""

    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class CustomTool(Schema):
    """A tool whose input is free text. Open models know no such tools, so it becomes a function of one string."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: InputFormat = Field(default_factory=InputFormat)

    def function(self) -> Json:
        syntax, definition, text = self.format.syntax, self.format.definition, {"type": "string"}
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
        elif syntax == "lark":
            text["description"] = f"A text in this Lark grammar:\n{definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        strictness = {"additionalProperties": False} if syntax == "regex" else {}
        return {"description": self.description, "parameters": parameters | strictness, "strict": bool(strictness)}


if TYPE_CHECKING:
    AnyItem = MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference | UnsupportedType
    InnerTool = FunctionTool | CustomTool | UnsupportedType
else:
    AnyItem = by_type(
        {"message": MessageItem, "reasoning": ReasoningItem, "item_reference": ItemReference}
        | dict.fromkeys(("function_call", "custom_tool_call"), CallItem)
        | dict.fromkeys(("function_call_output", "custom_tool_call_output"), OutputItem),
        lambda fields: "item_reference" if fields.keys() <= {"id", "type"} and fields.get("id") else "message",
    )
    InnerTool = by_type({"function": FunctionTool, "custom": CustomTool})


class ToolNamespace(Schema):
    """A group of tools. The model knows each as `namespace.name`."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[InnerTool] = Field(max_length=MAX_TOOLS)


if TYPE_CHECKING:
    AnyTool = FunctionTool | CustomTool | ToolNamespace | UnsupportedType
else:
    AnyTool = by_type({"function": FunctionTool, "custom": CustomTool, "namespace": ToolNamespace})


class Callee(NamedTuple):
    """A tool, and the namespace that it is in."""

    tool: FunctionTool | CustomTool
    namespace: str | None


def full_name(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


class ChosenTool(Schema):
    """The tool that a `tool_choice` names."""

    type: str
    name: str = ""
    namespace: str | None = None

    def for_chat(self) -> Json:
        if self.type not in ("function", "custom"):
            raise unsupported("tool_choice", f"a hosted tool of type {self.type[:100]!r}")
        return {"type": "function", "function": {"name": full_name(self.name, self.namespace)}}


class ResponsesToolChoice(ChosenTool):
    """A `tool_choice` that names one tool, or lists those that are allowed."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenTool] = Field(default_factory=list, max_length=MAX_TOOLS)

    def for_chat(self) -> Json:
        if self.type != "allowed_tools":
            return super().for_chat()
        return {"type": self.type, "mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}


class TextConfig(Schema):
    """The field `text`."""

    format: Json | None = None
    verbosity: str | None = None


class ReasoningConfig(Schema):
    """The field `reasoning`. What it does not declare goes to the chat's field of that name."""

    model_config = ConfigDict(extra="allow")

    effort: str | None = None
    summary: str = ""
    generate_summary: str = ""

    @property
    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary) not in ("", "none")


class ResponsesRequest(TranslatedRequest):
    """The body of `/v1/responses` and of `/v1/responses/input_tokens`."""

    foreign_fields = FOREIGN_TO_RESPONSES

    input: str | Objects[AnyItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str = ""
    store: bool = True
    tools: Items[AnyTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: Items[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = Field(default_factory=dict, fail_fast=True)

    def field_names(self) -> dict[str, str]:
        return {
            "messages": "input",
            "max_tokens": "max_output_tokens",
            "response_format": "text.format",
            "verbosity": "text.verbosity",
        }

    def items(self) -> Iterator[Json | ItemReference]:
        """The input, in the form in which items are stored and replayed. Each has a few fields, whatever it was."""
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        for i, item in enumerate(items):
            if isinstance(item, UnsupportedType):
                raise item.refusal(f"input[{i}]", "an item")
            yield item if isinstance(item, ItemReference) else item.plain(f"input[{i}]") | {"status": "completed"}

    @cached_property
    def callees(self) -> list[tuple[str, Callee]]:
        """Each tool, under the name by which the model knows it."""
        callees = []
        for i, entry in enumerate(self.tools):
            namespace, tools = (entry.name, entry.tools) if isinstance(entry, ToolNamespace) else (None, [entry])
            for tool in tools:
                if isinstance(tool, UnsupportedType):
                    raise tool.refusal(f"tools[{i}]", "a hosted tool")
                callees.append((full_name(tool.name, namespace), Callee(tool, namespace)))
            if len(callees) > MAX_TOOLS:
                raise RequestError(f"tools has more than {MAX_TOOLS} tools in all its namespaces.", param="tools")
        return callees

    def as_chat(self, conversation: Sequence[Json]) -> Json:
        """The chat for these items. Instructions are a request's own, and do not carry over to the next."""
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "logprobs on this route")
        if not conversation:
            raise RequestError("input: is required.", param="input")
        transcript = Transcript()
        if self.instructions:
            transcript.say("system", self.instructions)
        for item in conversation:
            _replay(transcript, item)
        functions = ({"name": name} | callee.tool.function() for name, callee in self.callees)
        return self.chat_body(
            messages=transcript.messages(),
            tools=[{"type": "function", "function": function} for function in functions],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            response_format=self.text.format,
            verbosity=self.text.verbosity,
            reasoning=self.reasoning.model_dump(exclude_defaults=True),
        )


def _replay(transcript: Transcript, item: Json) -> None:
    """Adds an item of `ResponsesRequest.items`, or one of an earlier response's output."""
    match item["type"]:
        case "message":
            transcript.say(item["role"], item["content"][0]["text"])
        case "reasoning":
            if text := "".join(part["text"] for part in item["content"] or item["summary"]):
                transcript.think(text)
        case "function_call" | "custom_tool_call":
            arguments = item["arguments"] if "arguments" in item else {"input": item["input"]}
            transcript.call(item["call_id"], full_name(item["name"], item.get("namespace")), arguments)
        case _:
            transcript.result(item["call_id"], item["output"])
