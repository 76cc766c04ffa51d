"""Other ways to say the same conversation, for templates that do not take it as it is. None changes its input."""

import json
from collections.abc import Iterator
from hashlib import blake2s
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from baton.server.text.template import KEPT_NULL

Message = dict[str, Any]
Messages = list[Message]

RESULT_ROLES = ("tool", "function")
CALL_ID_LENGTH = 9  # Mistral's templates take only ids of nine letters or digits


def with_one_system_message(messages: Messages) -> Messages:
    instructions, rest = _split_system(messages)
    return [_joined(instructions), *rest] if instructions else messages


def without_system_role(messages: Messages) -> Messages:
    """The instructions open the first turn of the user."""
    instructions, rest = _split_system(messages)
    for index, message in enumerate(rest):
        if message["role"] == "user":
            return [*rest[:index], _joined([*instructions, message]) | {"role": "user"}, *rest[index + 1 :]]
    return messages


def with_tools_listed(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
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
            return message | {"role": "tool", "tool_call_id": _short_id(str(message.get("tool_call_id", "")))}
        return message

    return list(map(shortened, messages))


def is_empty_reply(message: Message) -> bool:
    return message.get("role") == "assistant" and not (message["content"] or "tool_calls" in message)


def with_no_empty_reply(messages: Messages) -> Messages:
    """Mistral's templates refuse one, such as a reply that ended while it was thinking."""
    return [message | {"content": " "} if is_empty_reply(message) else message for message in messages]


def with_calls_apart_from_text(messages: Messages) -> Messages:
    """DeepSeek's first templates write a turn's calls only if its content is null."""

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
    def turns(message: Message) -> Iterator[Message]:
        calls = message.get("tool_calls", ())
        yield message | {"tool_calls": calls[:1]} if calls else message
        yield from ({"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:])

    return [turn for message in messages for turn in turns(message)]


def with_calls_as_text(messages: Messages) -> Messages:
    """In the form that a model with no format of its own is made to write them."""

    def written(message: Message) -> Message:
        calls = _as_json([call["function"] for call in message["tool_calls"]])
        return _without_calls(message) | {"content": "\n\n".join(filter(None, (message["content"], calls)))}

    return [written(message) if "tool_calls" in message else message for message in messages]


def with_results_from_the_user(messages: Messages) -> Messages:
    """Results join the user's words beside them, since some templates want the roles to alternate."""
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
