"""The tools of a chat request, and what the model may or must do with them."""

import re
from typing import Literal

from pydantic import Field

from baton.errors import RequestError
from baton.parsers.calls import NAME_CHARACTER
from baton.parsers.formats import PLAIN_ARRAY, TOOL_CALL_PARSERS
from baton.server.api.schema import Items, Json, Schema
from baton.server.card import ModelCard
from baton.server.grammars.source import Callee, Calls

MAX_TOOLS = 512
_NAME = re.compile(NAME_CHARACTER + "{1,128}")


class Function(Schema):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False

    def callee(self) -> Callee:
        """An empty list of parameters means none, although as a schema it would allow any."""
        takes_none = not self.parameters or self.parameters.get("properties") == {}
        return Callee(self.name, ({"additionalProperties": False} if takes_none else {}) | self.parameters, self.strict)


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Schema):
    name: str


class NamedChoice(Schema):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolFields(Schema):
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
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
        callees, is_required = self._callees(), self.tool_choice != "auto"
        if is_required and not callees:
            raise RequestError("tool_choice asks for a tool that is not among tools.", param="tool_choice")
        if not (is_required or (callees and card.tool_call_parser)):
            return None
        format = TOOL_CALL_PARSERS[card.tool_call_parser] if card.tool_call_parser else PLAIN_ARRAY
        return Calls(format, callees, is_required, self.parallel_tool_calls and isinstance(self.tool_choice, str))

    def _callees(self) -> list[Callee]:
        callees: dict[str, Callee] = {}
        for i, tool in enumerate(self.tools):
            name, param = tool.function.name, f"tools[{i}].function.name"
            if not _NAME.fullmatch(name):
                raise RequestError(f"{param} must be 1 to 128 letters, digits or characters of _-.:/", param=param)
            if name in callees:
                raise RequestError(f"{param} is {name!r}, like an earlier tool's.", param=param)
            callees[name] = tool.function.callee()
        chosen = self.tool_choice
        return [callee for name, callee in callees.items() if isinstance(chosen, str) or name == chosen.function.name]
