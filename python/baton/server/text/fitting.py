"""Fits a chat to its template, so that the template neither fails on a replayed turn nor drops anything in silence.

A template is a program, and only running it tells what it shows. So a copy of the chat gets a mark in each part that
may get lost, and is reshaped until all marks come through. The chat itself then takes the same steps. The steps come
first here: each says the same conversation in another way, and none changes its input.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from enum import Flag, StrEnum, auto
from hashlib import blake2s
from itertools import count, groupby
from typing import Any

from pydantic_core import from_json

from baton.parsers.formats import KIMI_CALL_ID
from baton.server.text.template import KEPT_NULL, REASONING_KEYS, ChatTemplate
from baton.utils.errors import RequestError

Json = dict[str, Any]
Message = dict[str, Any]
Messages = list[Message]
Step = Callable[[Messages], Messages]

RESULT_ROLES = ("tool", "function")
CALL_ID_LENGTH = 9  # Mistral's templates take only ids of nine letters or digits
_MARK = re.compile(r"BATONMARK(\d{1,9})X")


def with_one_system_message(messages: Messages) -> Messages:
    instructions, rest = _split_system(messages)
    return [_joined(instructions), *rest] if instructions else messages


def without_system_role(messages: Messages) -> Messages:
    """Puts the instructions at the start of the user's first turn."""
    instructions, rest = _split_system(messages)
    for index, message in enumerate(rest):
        if message["role"] == "user":
            return [*rest[:index], _joined([*instructions, message]) | {"role": "user"}, *rest[index + 1 :]]
    return messages


def with_tools_listed(messages: Messages, tools: list[Json]) -> Messages:
    lines = ["You can call these tools:", *(_as_json(tool["function"]) for tool in tools)]
    return with_one_system_message([*messages, {"role": "system", "content": "\n".join(lines)}])


def with_objects_for_arguments(messages: Messages) -> Messages:
    def mended(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": _as_object(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(mended, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def with_short_call_ids(messages: Messages) -> Messages:
    def shortened(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": _short_id(call["id"])} for call in message["tool_calls"]]}
        if message["role"] in RESULT_ROLES:
            return message | {"role": "tool", "tool_call_id": _short_id(_answered_id(message))}
        return message

    return list(map(shortened, messages))


def with_names_in_call_ids(messages: Messages) -> Messages:
    """Gives calls the ids that Kimi writes itself. Its template shows a call's name only as part of the id."""
    numbers, new_ids = count(), defaultdict[str, deque[str]](deque)

    def renamed(call: Json) -> Json:
        id = KIMI_CALL_ID.format(name=call["function"]["name"], number=next(numbers))
        new_ids[call["id"]].append(id)
        return call | {"id": id}

    def with_new_ids(message: Message) -> Message:
        if "tool_calls" in message:
            new_ids.clear()
            return message | {"tool_calls": list(map(renamed, message["tool_calls"]))}
        if message["role"] in RESULT_ROLES and (unanswered := new_ids[_answered_id(message)]):
            return message | {"tool_call_id": unanswered.popleft()}
        return message

    return list(map(with_new_ids, messages))


def with_text_of_calls_as_reasoning(messages: Messages) -> Messages:
    """Joins the text before a call to its reasoning: gpt-oss's template has one place for both, and takes only one."""

    def joined(message: Message) -> Message:
        if not ("tool_calls" in message and message["content"] and message.get("reasoning_content")):
            return message
        rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return rest | {"content": "", "reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}"}

    return list(map(joined, messages))


def is_empty_reply(message: Message) -> bool:
    return message.get("role") == "assistant" and not (message["content"] or "tool_calls" in message)


def with_no_empty_reply(messages: Messages) -> Messages:
    """Puts a space in an empty reply, such as one that ended while thinking, which Mistral's templates refuse."""
    return [message | {"content": " "} if is_empty_reply(message) else message for message in messages]


def with_calls_apart_from_text(messages: Messages) -> Messages:
    """Gives calls a turn of their own: DeepSeek's first templates write them only if the content is null."""

    def turns(message: Message) -> Iterator[Message]:
        if "tool_calls" not in message:
            yield message
        elif not message["content"]:
            yield message | {"content": KEPT_NULL}
        else:
            yield _without_calls(message)
            yield {"role": message["role"], "content": KEPT_NULL, "tool_calls": message["tool_calls"]}

    return [turn for message in messages for turn in turns(message)]


def with_one_call_a_turn(messages: Messages) -> Messages:
    """Each call is followed by its result, since gpt-oss's template takes a result for that of the latest call."""
    groups: list[Messages] = []
    unanswered = defaultdict[str, deque[Messages]](deque)  # the groups of calls, by id
    for message in messages:
        if message["role"] in RESULT_ROLES:
            if not (candidates := unanswered[_answered_id(message)]):
                groups.append([])
            (candidates.popleft() if candidates else groups[-1]).append(message)
            continue
        unanswered.clear()
        calls = message.get("tool_calls", ())
        if not calls:
            groups.append([message])
        for number, call in enumerate(calls):
            groups.append([({"role": message["role"], "content": ""} if number else message) | {"tool_calls": [call]}])
            unanswered[call["id"]].append(groups[-1])
    return [turn for group in groups for turn in group]


def with_calls_as_text(messages: Messages) -> Messages:
    """Writes calls as text, in the form that a model with no format of its own is made to write them."""

    def written(message: Message) -> Message:
        calls = _as_json([call["function"] for call in message["tool_calls"]])
        return _without_calls(message) | {"content": "\n\n".join(filter(None, (message["content"], calls)))}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_results_from_the_user(messages: Messages) -> Messages:
    """Joins tool results to the user's words beside them, since some templates want the roles to alternate."""
    turns: Messages = []
    for _, group in groupby(messages, lambda message: message["role"] in ("user", *RESULT_ROLES)):
        run = list(group)
        has_results = any(message["role"] in RESULT_ROLES for message in run)
        turns += [{"role": "user", "content": _joined(run)["content"]}] if has_results else run
    return turns


def with_only_text(messages: Messages) -> Messages:
    return with_calls_as_text(with_results_from_the_user(messages))


def _split_system(messages: Messages) -> tuple[Messages, Messages]:
    return [m for m in messages if m["role"] == "system"], [m for m in messages if m["role"] != "system"]


def _joined(messages: Messages) -> Message:
    return messages[0] | {"content": "\n\n".join(message["content"] for message in messages if message["content"])}


def _answered_id(result: Message) -> str:
    return str(result.get("tool_call_id") or "")


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """As much as was written of an object that was cut off. Anything else becomes the value of one key."""
    if isinstance(arguments, dict):
        return arguments
    try:
        value = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        value = arguments
    return value if isinstance(value, dict) else {} if value in (None, "", []) else {"arguments": value}


def _short_id(id: str) -> str:
    is_short = len(id) == CALL_ID_LENGTH and id.isalnum()
    return id if is_short else blake2s(id.encode()).hexdigest()[:CALL_ID_LENGTH]


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class UnshownTools(StrEnum):
    """What becomes of tools that the template does not show."""

    REFUSED = auto()
    LISTED = auto()  # in the system message
    NEEDLESS = auto()  # a grammar forces the call


class _Lost(Flag):
    """The parts of a chat that a template has left out of its prompt."""

    NOTHING = 0
    INSTRUCTIONS = auto()
    CALLS = auto()
    NAMES = auto()  # of calls
    ARGUMENTS = auto()  # that are no object
    RESULTS = auto()
    TOOLS = auto()
    DOCUMENTS = auto()
    PROMPT = auto()  # the template has failed


_EVERYTHING = ~_Lost.NOTHING
# Each with what it may bring back, the mildest first. A template may fail for several reasons at once, so the steps
# that do no harm are kept even while it still does.
_HARMLESS_STEPS: tuple[tuple[Step, _Lost], ...] = (
    (with_one_system_message, _Lost.INSTRUCTIONS),
    (with_objects_for_arguments, _Lost.ARGUMENTS),
    (with_short_call_ids, _Lost.RESULTS),
    (with_no_empty_reply, _Lost.PROMPT),
)
_OTHER_STEPS: tuple[tuple[Step, _Lost], ...] = (
    (with_text_of_calls_as_reasoning, _Lost.PROMPT),
    (with_names_in_call_ids, _Lost.NAMES),
    (with_calls_apart_from_text, _Lost.CALLS),
    (with_one_call_a_turn, _Lost.CALLS),
    (with_results_from_the_user, _Lost.RESULTS),
    (with_calls_as_text, _Lost.CALLS),
    (with_only_text, _Lost.PROMPT),
)
_REFUSALS = {
    _Lost.TOOLS: ("tools", "tools", "force a call, or name a --tool-call-parser or a --chat-template"),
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
    """Renders a chat whose content is text, reshaping it until the template shows all of it."""

    def render(messages: Messages, tools: list[Json] | None, documents: list[Json] | None) -> str:
        given = {"documents": documents, **(variables or {})}
        return template.render(messages, tools=tools, variables=given, **options)

    marks = _Marks()
    marked = list(map(marks.in_message, messages))
    marked_tools = tools if unshown_tools == UnshownTools.NEEDLESS else marks.in_tools(tools)
    marked_documents = marks.in_documents(documents)
    if not (marks.parts or any(m.get("role") == "system" or is_empty_reply(m) for m in messages)):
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
        fit = _Fit(with_tools_listed(fit.messages, tools), with_tools_listed(fit.marked, marked_tools), losses)
    fit.attempt(without_system_role, _Lost.INSTRUCTIONS | _Lost.TOOLS)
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
    """The marks that are put into a copy of a chat, to find what its template leaves out."""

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
        """Gives the tools one mark for all, as a template may leave out those that its model knows by heart."""
        if not tools:
            return tools
        mark = self._new(_Lost.TOOLS)
        return [tool | {"function": _in_texts(tool["function"], mark)} for tool in tools]

    def in_documents(self, documents: list[Json] | None) -> list[Json] | None:
        if not documents:
            return documents
        mark = self._new(_Lost.DOCUMENTS)
        return [_in_texts(document, mark) for document in documents]

    def _in_call(self, call: Json) -> Json:
        """Marks a call, which counts as shown if either its name or its arguments are."""
        mark, function = self._new(_Lost.CALLS), call["function"]
        arguments: str | Json = {mark: mark}
        if isinstance(function["arguments"], str):
            arguments = mark + self._new(_Lost.ARGUMENTS)
        return call | {"function": {"name": function["name"] + mark + self._new(_Lost.NAMES), "arguments": arguments}}

    def _new(self, part: _Lost) -> str:
        self.parts.append(part)
        return f"BATONMARK{len(self.parts) - 1}X"


def _in_texts(fields: Json, mark: str) -> Json:
    return {key: value + mark if isinstance(value, str) else value for key, value in fields.items()}
