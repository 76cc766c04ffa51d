"""Stored responses as a client sees them: their ids, the conversation that a request continues, and its listing."""

import asyncio
import re
from typing import Literal

import msgspec

from baton.server.api.parsing import Json
from baton.server.api.responses_request import ItemReference, ResponsesRequest
from baton.server.response_store import MAX_CONVERSATION_BYTES, ResponseService, Stored, Turn
from baton.utils.errors import RequestError
from baton.utils.tasks import as_a_turn, paced

MAX_ITEMS = 2**15  # of a conversation: about as many as one body can hold
_INLINE_BYTES = 2**16  # translating more on the event loop would hold up every stream
_KEY = re.compile(r"[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_WHY_NOT_STORED = (
    "is not stored here: it has expired or was deleted, --response-store-size had no room for it, its request had "
    "store false, or another server has answered it"
)


class NotStored(RequestError):
    """A request names a response or an item that this server does not have."""


def response_id(turn: Turn) -> str:
    return f"resp_{turn.key}"


def item_id(turn: Turn, type: str, index: int) -> str:
    """An id that tells where the item is: in which turn, and at which position of the conversation."""
    return f"{_PREFIXES.get(type, 'out')}_{turn.key}_{turn.first + index}"


async def find(store: ResponseService, id: str, param: str | None = None) -> Stored:
    """The stored response. One that is missing is a 404 in a path, and a 400 in the field `param`."""
    if id.startswith("resp_") and _KEY.fullmatch(key := id.removeprefix("resp_")) and (stored := await store.get(key)):
        return stored
    message = f"The response {id[:100]!r} {_WHY_NOT_STORED}."
    if param is None:
        raise NotStored(message, status=404, code="not_found")
    raise NotStored(message, param=param, code="previous_response_not_found")


async def read_conversation(store: ResponseService, request: ResponsesRequest) -> tuple[Turn, Json]:
    """Returns the request's turn, which holds its input, and the chat of the whole conversation."""
    id = request.previous_response_id
    turn = Turn((await find(store, id, "previous_response_id")).turn if id else None)
    referenced_bytes = 0
    async for i, item in paced(enumerate(request.items())):
        if isinstance(item, ItemReference):
            referenced_bytes += len(data := await _referenced(store, item.id, f"input[{i}]"))
            if referenced_bytes > MAX_CONVERSATION_BYTES:
                message = f"input refers to more than {MAX_CONVERSATION_BYTES} bytes of items."
                raise RequestError(message, param="input", code="request_too_large")
            item = msgspec.json.decode(data, type=Json)
        turn.append(msgspec.json.encode(item | {"id": item_id(turn, item["type"], i)}))
    turn.inputs = len(turn.items)
    if turn.end > MAX_ITEMS:
        message = f"input makes a conversation of more than {MAX_ITEMS} items; begin a new one."
        raise RequestError(message, param="input", code="request_too_large")

    def translate() -> Json:
        return request.as_chat([msgspec.json.decode(item) for item in turn.conversation()])

    return turn, await (asyncio.to_thread if turn.conversation_bytes > _INLINE_BYTES else as_a_turn)(translate)


async def _referenced(store: ResponseService, id: str, param: str) -> bytes:
    if (match := _ITEM_ID.fullmatch(id)) and (item := await store.item(match[1], int(match[2]))):
        return item
    raise NotStored(f"{param} refers to an item whose response {_WHY_NOT_STORED}.", param=param, code="not_found")


def input_items(turn: Turn, after: str, limit: int, order: Literal["asc", "desc"]) -> Json:
    """One page of all that came before a response's output."""
    items = turn.conversation()[: turn.first + turn.inputs]
    positions = range(len(items))[:: 1 if order == "asc" else -1]
    if after:
        position = int(match[2]) if (match := _ITEM_ID.fullmatch(after)) else -1
        if position not in positions or msgspec.json.decode(items[position])["id"] != after:
            raise RequestError("after is not the id of one of this response's input items.", param="after")
        positions = positions[positions.index(position) + 1 :]
    page = [msgspec.json.decode(items[position]) for position in positions[:limit]]
    ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
    return {"object": "list", "data": page, **ends, "has_more": len(positions) > limit}
