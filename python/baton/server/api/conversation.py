"""Chat messages as clients and other servers write them, and the plainer form in which chat templates expect them."""

import json
from typing import Any, Literal

from pydantic import ConfigDict, Field

from baton.errors import RequestError
from baton.server.api.schema import Json, Objects, Schema, decode_object
from baton.server.api.unsupported import unsupported
from baton.server.text.template import REASONING_KEYS

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


class TextPart(Schema):
    type: str = "text"
    text: str | None = None


class ContentPart(TextPart):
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
    name: str = ""
    arguments: Any = ""

    def parsed_arguments(self) -> str | Json:
        """Templates want an object. A model may have written something else, and that is replayed as it was."""
        if isinstance(self.arguments, dict):
            return self.arguments
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)
        try:
            return decode_object(text.strip().encode() or b"{}")
        except RequestError:
            return text


class CustomCall(Schema):
    name: str
    input: str = ""


class ToolCall(Schema):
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
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_call_id`, `reasoning_content` and more

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Objects[str | ContentPart] = ""
    refusal: str = ""
    tool_calls: Objects[ToolCall] = Field(default_factory=list)

    @property
    def is_prefix(self) -> bool:
        """DeepSeek's and Mistral's way to have a reply continued."""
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
        """Some servers send it under several names at once."""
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
