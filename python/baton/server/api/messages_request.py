"""The request of Anthropic's `/v1/messages`, and its translation into a chat."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from baton.server.api.conversation import MAX_TOOLS
from baton.server.api.parsing import Items, Json, Objects, Schema
from baton.server.api.translation import Transcript, TranslatedRequest, UnsupportedType, by_type, from_opaque
from baton.server.api.unsupported import FOREIGN_TO_MESSAGES
from baton.utils.errors import RequestError

# Claude Code opens its system prompt with this line, whose hash changes with every request and would defeat the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class TextBlock(Schema):
    """Text in a system prompt, a message or a tool's result."""

    type: Literal["text"]
    text: str


class ThinkingBlock(Schema):
    """The reasoning of an earlier turn. Another server's `redacted_thinking` holds none that can be read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Schema):
    """A tool call in an earlier turn."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class ClientTool(Schema):
    """A tool that the client runs, and describes with a schema."""

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json | None = None
    input_examples: Objects[Json] = Field(default_factory=list)
    strict: bool = False


if TYPE_CHECKING:
    TextOrOther = TextBlock | UnsupportedType
    AnyTool = ClientTool | UnsupportedType
else:
    TextOrOther = by_type({"text": TextBlock})
    AnyTool = by_type({"custom": ClientTool}, lambda fields: "custom")


class ToolResultBlock(Schema):
    """What a tool has returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Objects[TextOrOther] = ""


if TYPE_CHECKING:
    AnyBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | UnsupportedType
else:
    AnyBlock = by_type(
        {"text": TextBlock, "tool_use": ToolUseBlock, "tool_result": ToolResultBlock}
        | dict.fromkeys(("thinking", "redacted_thinking"), ThinkingBlock)
    )


class OutputConfig(Schema):
    """Anthropic's `output_config`."""

    effort: str | None = None
    format: Json | None = None


class InputMessage(Schema):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Objects[AnyBlock] = ""
    clear_at: Literal["never", "next_user_message"] = "never"  # of a system message, like the next
    output_config: OutputConfig = Field(default_factory=OutputConfig)


class MessagesToolChoice(Schema):
    """Anthropic's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Schema):
    """Anthropic's `thinking`. Every type but `disabled` turns it on."""

    type: str | None = None
    display: str = ""


class CountTokensRequest(TranslatedRequest):
    """The body of `/v1/messages/count_tokens`: the fields that decide the prompt."""

    foreign_fields = FOREIGN_TO_MESSAGES

    messages: Objects[InputMessage] = Field(min_length=1)
    system: str | Objects[TextOrOther] = ""
    tools: Items[AnyTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Json | None = None  # the older place of `output_config.format`

    def field_names(self) -> dict[str, str]:
        return {
            "messages": "messages",  # without an index, which would be that of the chat's
            "stop": "stop_sequences",
            "response_format": "output_config.format" if self.output_config.format else "output_format",
        }

    def as_chat(self) -> Json:
        messages = self._transcript().messages()
        last = messages[-1] if messages else {}
        continues = last.get("role") == "assistant" and "tool_calls" not in last
        if continues and not any(last.get(key) for key in ("content", "reasoning_content")):
            messages, continues = messages[:-1], False
        efforts = [self.output_config.effort, *(message.output_config.effort for message in self.messages)]
        return self.chat_body(
            messages=messages,
            continue_final_message=continues or None,
            tools=[_function(tool, f"tools[{i}]") for i, tool in enumerate(self.tools)],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            thinking=self.thinking.type and {"type": self.thinking.type},
            reasoning_effort=next(filter(None, reversed(efforts)), None),
            response_format=self.output_config.format or self.output_format,
        )

    def _shown_messages(self) -> Iterator[tuple[int, InputMessage]]:
        last_question = max((i for i, message in enumerate(self.messages) if message.role == "user"), default=0)
        for i, message in enumerate(self.messages):
            is_cleared = message.clear_at == "next_user_message" and i < last_question
            if message.role != "system" or (message.content and not is_cleared):
                yield i, message

    def _transcript(self) -> Transcript:
        """Translates the system prompt and the messages. Consecutive messages of one role are one turn."""
        transcript = Transcript()
        texts = (text for text in _texts(self.system, "system") if not _is_billing_line(text))
        if system := "\n".join(texts):
            transcript.say("system", system)
        for role, turn in groupby(self._shown_messages(), lambda entry: entry[1].role):
            for is_text, run in groupby(_blocks(turn), lambda entry: isinstance(entry[1], TextBlock)):
                if is_text:
                    transcript.say(role, "\n".join(block.text for _, block in run if isinstance(block, TextBlock)))
                    continue
                for param, block in run:
                    _replay(transcript, role, block, param)
        return transcript


class MessagesRequest(CountTokensRequest):
    """The body of `/v1/messages`."""

    max_tokens: int
    top_k: int | None = None
    stop_sequences: Items[str] | None = None

    def as_chat(self) -> Json:
        own = {"max_tokens": self.max_tokens, "top_k": self.top_k, "stop": self.stop_sequences}
        return super().as_chat() | {name: value for name, value in own.items() if value is not None}


def _is_billing_line(text: str) -> bool:
    return text.startswith(_BILLING_LINE) and "\n" not in text.rstrip()


def _blocks(messages: Iterable[tuple[int, InputMessage]]) -> Iterator[tuple[str, AnyBlock]]:
    for i, message in messages:
        if isinstance(message.content, str) or not message.content:
            yield "", TextBlock.model_construct(text=message.content or "")
        else:
            yield from ((f"messages[{i}].content[{j}]", block) for j, block in enumerate(message.content))


def _replay(transcript: Transcript, role: str, block: AnyBlock, param: str) -> None:
    match block, role:
        case ThinkingBlock(), "assistant":
            if text := block.thinking or from_opaque(block.signature):
                transcript.think(text)
        case ToolUseBlock(), "assistant":
            transcript.call(block.id, block.name, block.input)
        case ToolResultBlock(), "user":
            transcript.result(block.tool_use_id, "\n".join(_texts(block.content, f"{param}.content")))
        case UnsupportedType(), _:
            raise block.refusal(param, "content")
        case _:
            raise RequestError(f"{param}: a message of the {role} cannot have a {block.type} block.", param=param)


def _texts(content: str | list[TextOrOther], param: str) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        return
    for i, block in enumerate(content):
        if isinstance(block, UnsupportedType):
            raise block.refusal(f"{param}[{i}]", "content")
        yield block.text


def _function(tool: AnyTool, param: str) -> Json:
    if isinstance(tool, UnsupportedType):
        raise tool.refusal(param, "a built-in tool")
    examples = (f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples)
    description = "\n".join(filter(None, [tool.description, *examples]))
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}
