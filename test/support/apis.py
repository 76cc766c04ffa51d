"""Streams of `/v1/responses` and `/v1/messages`, checked against their SDKs' own types and the order of events."""

import json
import re

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_RESPONSE_EVENT, _MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent)
_ITEMS = "|".join(
    rf"{before}(?:{stem}.delta )*{stem}.done {after}"
    for before, stem, after in [
        ("content_part.added ", "output_text", "content_part.done "),
        ("content_part.added ", "reasoning_text", "content_part.done "),
        ("reasoning_summary_part.added ", "reasoning_summary_text", "reasoning_summary_part.done "),
        ("", "function_call_arguments", ""),
        ("", "custom_tool_call_input", ""),
    ]
)
_RESPONSE_ORDER = rf"created in_progress (?:output_item.added (?:{_ITEMS})output_item.done )*(?:completed|incomplete) "
_MESSAGE_ORDER = r"message_start (?:block_start (?:block_delta )*block_stop )*message_delta message_stop "


def named_events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    lines = [line.decode() for line in reply.content.split(b"\n") if line]
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event['type']}" for event in events]
    return events


def valid_response_events(events):
    for event in events:
        _RESPONSE_EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def response_of(events):
    """The response that a stream ends with, once it is clear that its deltas add up to that."""
    valid_response_events(events)
    order = "".join(event["type"].removeprefix("response.") + " " for event in events)
    assert re.fullmatch(_RESPONSE_ORDER, order), order
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == item_text(item)
    assert events[0]["response"]["output"] == [] and events[0]["response"]["status"] == "in_progress"
    return response


def item_text(item):
    parts = item.get("content") or item.get("summary") or ()
    return item.get("arguments") or item.get("input") or "".join(part["text"] for part in parts)


def valid_response(body):
    Response.model_validate(body)
    return body


def check_message_events(events):
    for event in events:
        _MESSAGE_EVENT.validate_python(event)
    order = "".join(event["type"].removeprefix("content_") + " " for event in events)
    assert re.fullmatch(_MESSAGE_ORDER, order), order
    starts = [event["index"] for event in events if event["type"] == "content_block_start"]
    assert starts == list(range(len(starts)))


def valid_message(body):
    Message.model_validate(body)
    return body
