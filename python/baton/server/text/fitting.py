"""Fits a chat to its template, so that the template neither fails on a replayed turn nor drops anything in silence.

A template is a program, and only running it tells what it shows. So a copy of the chat gets a mark in each part that
may get lost, and is reshaped until all marks come through. The chat itself then takes the same steps.
"""

import re
from collections.abc import Callable, Mapping
from enum import Flag, StrEnum, auto
from functools import partial
from typing import Any

from baton.server.text import reshaping
from baton.server.text.reshaping import RESULT_ROLES, Message, Messages
from baton.server.text.template import ChatTemplate
from baton.utils.errors import RequestError

Json = dict[str, Any]
Step = Callable[[Messages], Messages]

_MARK = re.compile(r"BATONMARK(\d{1,9})X")


class UnshownTools(StrEnum):
    """What becomes of tools that the template does not show."""

    REFUSED = auto()
    LISTED = auto()  # in the system message
    NEEDLESS = auto()  # a grammar forces the call


class _Lost(Flag):
    NOTHING = 0
    INSTRUCTIONS = auto()
    CALLS = auto()
    ARGUMENTS = auto()  # that are no object
    RESULTS = auto()
    TOOLS = auto()
    DOCUMENTS = auto()
    PROMPT = auto()  # the template has failed


_EVERYTHING = ~_Lost.NOTHING
# Each with what it may bring back, the mildest first. A template may fail for several reasons at once, so the steps
# that do no harm are kept even while it still does.
_HARMLESS_STEPS: tuple[tuple[Step, _Lost], ...] = (
    (reshaping.with_one_system_message, _Lost.INSTRUCTIONS),
    (reshaping.with_objects_for_arguments, _Lost.ARGUMENTS),
    (reshaping.with_short_call_ids, _Lost.RESULTS),
    (reshaping.with_no_empty_reply, _Lost.PROMPT),
)
_OTHER_STEPS: tuple[tuple[Step, _Lost], ...] = (
    (reshaping.with_calls_apart_from_text, _Lost.CALLS),
    (reshaping.with_one_call_a_turn, _Lost.CALLS),
    (reshaping.with_results_from_the_user, _Lost.RESULTS),
    (reshaping.with_calls_as_text, _Lost.CALLS),
    (reshaping.with_only_text, _Lost.PROMPT),
)
_REFUSALS = {
    _Lost.TOOLS: ("tools", "tools", "force a call with tool_choice, or start with a --chat-template that lists them"),
    _Lost.DOCUMENTS: ("documents", "documents", "put their text in a message"),
    _Lost.INSTRUCTIONS: ("messages", "system messages", "put their text in a message of the user"),
    _Lost.CALLS | _Lost.RESULTS: ("messages", "tool calls or their results", "start with another --chat-template"),
}


def render_whole(
    template: ChatTemplate,
    messages: Messages,
    *,
    tools: list[Json] | None = None,
    unshown_tools: str = UnshownTools.REFUSED,
    documents: list[Json] | None = None,
    variables: Mapping[str, Any] | None = None,
    **options: bool,
) -> str:
    """As `ChatTemplate.render`, for messages whose content is text."""

    def render(messages: Messages, tools: list[Json] | None, documents: list[Json] | None) -> str:
        given = {"documents": documents, **(variables or {})}
        return template.render(messages, tools=tools, variables=given, **options)

    marks = _Marks()
    marked = list(map(marks.in_message, messages))
    marked_tools = tools if unshown_tools == UnshownTools.NEEDLESS else marks.in_tools(tools)
    marked_documents = marks.in_documents(documents)
    if not (marks.parts or any(m.get("role") == "system" or reshaping.is_empty_reply(m) for m in messages)):
        return render(messages, tools, documents)

    def losses(messages: Messages) -> _Lost:
        if options.get("continue_final_message") and messages[-1]["role"] != marked[-1]["role"]:
            return _EVERYTHING  # another message would be continued
        try:
            return marks.missing_from(render(messages, marked_tools, marked_documents))
        except RequestError:
            return _EVERYTHING

    fit = _Fit(messages, marked, losses)
    for step, parts in _HARMLESS_STEPS:
        fit.attempt(step, parts, is_harmless=not options.get("continue_final_message"))
    for step, parts in _OTHER_STEPS:
        fit.attempt(step, parts)
    if _Lost.PROMPT in fit.lost:  # the template gives its own reason
        return render(fit.messages, tools, documents)
    if tools and marked_tools and unshown_tools == UnshownTools.LISTED and _Lost.TOOLS in fit.lost:
        listing = reshaping.with_tools_listed
        fit = _Fit(listing(fit.messages, tools), listing(fit.marked, marked_tools), losses)
    fit.attempt(reshaping.without_system_role, _Lost.INSTRUCTIONS | _Lost.TOOLS)
    for parts, (param, what, remedy) in _REFUSALS.items():
        if fit.lost & parts:
            message = f"This model's chat template does not show {what}, so they would be ignored; {remedy}."
            raise RequestError(message, param=param, code="unsupported_parameter")
    return render(fit.messages, tools, documents)


class _Fit:
    """The best form of a chat so far, and of its marked copy."""

    def __init__(self, messages: Messages, marked: Messages, losses: Callable[[Messages], _Lost]) -> None:
        self.messages, self.marked, self.lost = messages, marked, losses(marked)
        self._losses = losses

    def attempt(self, step: Step, parts: _Lost, is_harmless: bool = False) -> None:
        if not self.lost & parts or (marked := step(self.marked)) == self.marked:
            return
        lost = self._losses(marked)
        if lost in self.lost and (lost != self.lost or (is_harmless and _Lost.PROMPT in lost)):
            self.messages, self.marked, self.lost = step(self.messages), marked, lost


class _Marks:
    def __init__(self) -> None:
        self.parts: list[_Lost] = []  # of each mark

    def missing_from(self, prompt: str) -> _Lost:
        shown = set(map(int, _MARK.findall(prompt)))
        return _Lost(sum({part.value for number, part in enumerate(self.parts) if number not in shown}))

    def in_message(self, message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(self._in_call, message["tool_calls"]))}
        role = message.get("role")
        if role in RESULT_ROLES or (role == "system" and message["content"]):
            mark = self._new(_Lost.INSTRUCTIONS if role == "system" else _Lost.RESULTS)
            return message | {"content": message["content"] + mark}
        return message

    def in_tools(self, tools: list[Json] | None) -> list[Json] | None:
        """They share a mark, as a template may leave out the tools that its model knows by heart."""
        if not tools:
            return tools
        mark = self._new(_Lost.TOOLS)
        return [tool | {"function": _in_texts(tool["function"], mark)} for tool in tools]

    def in_documents(self, documents: list[Json] | None) -> list[Json] | None:
        if not documents:
            return documents
        return list(map(partial(_in_texts, mark=self._new(_Lost.DOCUMENTS)), documents))

    def _in_call(self, call: Json) -> Json:
        """Either its name or its arguments count as the call."""
        mark, function = self._new(_Lost.CALLS), call["function"]
        arguments: str | Json = {mark: mark}
        if isinstance(function["arguments"], str):
            arguments = mark + self._new(_Lost.ARGUMENTS)
        return call | {"function": {"name": function["name"] + mark, "arguments": arguments}}

    def _new(self, part: _Lost) -> str:
        self.parts.append(part)
        return f"BATONMARK{len(self.parts) - 1}X"


def _in_texts(fields: Json, mark: str) -> Json:
    return {key: value + mark if isinstance(value, str) else value for key, value in fields.items()}
