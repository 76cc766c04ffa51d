"""OpenAI's chat messages, and the plainer form in which chat templates expect them."""

from typing import Literal

from pydantic import ConfigDict, Field

from baton.errors import RequestError
from baton.server.api.schema import Json, Objects, Schema, decode_object
from baton.server.api.unsupported import unsupported


class ContentPart(Schema):
    type: str
    text: str | None = None

    def as_text(self, param: str) -> str:
        if self.type != "text":
            raise unsupported(param, f"content of type {self.type!r}")
        if self.text is None:
            raise RequestError(f"{param}.text: is required.", param=f"{param}.text")
        return self.text


class FunctionCall(Schema):
    name: str
    arguments: str | Json = ""

    def parsed_arguments(self) -> str | Json:
        """Templates want an object. A model may have written something else, and that is replayed as it was."""
        if not isinstance(self.arguments, str):
            return self.arguments
        try:
            return decode_object(self.arguments.strip().encode() or b"{}")
        except RequestError:
            return self.arguments


class ToolCall(Schema):
    id: str = ""
    function: FunctionCall

    def for_template(self) -> Json:
        function = {"name": self.function.name, "arguments": self.function.parsed_arguments()}
        return {"id": self.id, "type": "function", "function": function}


class Message(Schema):
    model_config = ConfigDict(extra="allow")  # templates read `name`, `tool_call_id`, `reasoning_content` and more

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Objects[ContentPart] = ""
    tool_calls: Objects[ToolCall] = Field(default_factory=list)

    def for_template(self, param: str) -> Json:
        extra = self.model_extra or {}
        if extra.get("function_call"):
            raise unsupported(f"{param}.function_call", "the older form of tools")
        role = "system" if self.role == "developer" else self.role  # some templates drop a role that they do not know
        message: Json = {"role": role, "content": self.text(param), **extra}
        if self.tool_calls:  # templates test for the key, not for its length
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message

    def text(self, param: str) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.as_text(f"{param}.content[{i}]") for i, part in enumerate(self.content))
