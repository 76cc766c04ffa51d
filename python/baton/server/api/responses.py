"""OpenAI's `/v1/responses`."""

import time
from contextlib import suppress
from itertools import count

import msgspec
from pydantic_core import from_json

from baton.core.messages import Finish, FinishReason
from baton.parsers.parts import Kind
from baton.parsers.reply import Syntax
from baton.server.api.blocks import Block, BlockReply
from baton.server.api.chat_request import ChatRequest
from baton.server.api.errors import openai_error
from baton.server.api.parsing import Json, parse
from baton.server.api.reply import Reply
from baton.server.api.request import BootstrapFields
from baton.server.api.responses_request import CustomTool, ResponsesRequest
from baton.server.api.stored_responses import NotStored, item_id, read_conversation, response_id
from baton.server.api.translation import opaque
from baton.server.frontend import Frontend
from baton.server.response_store import ResponseService, Turn
from baton.server.types import Job
from baton.utils.errors import RequestError

_INSTRUCTING = ("system", "developer")
_ECHOED = ("tools", "tool_choice", "text")
_REPEATED = ("instructions", "max_output_tokens", "parallel_tool_calls", "truncation", "metadata")


class ResponseReply(BlockReply):
    """A response, or its events. Each block is one item of its output."""

    def __init__(
        self,
        frontend: Frontend,
        request: ResponsesRequest,
        chat: ChatRequest,
        jobs: list[Job],
        syntax: Syntax,
        turn: Turn,
        store: ResponseService,
        body: Json,
    ) -> None:
        super().__init__(frontend, chat, jobs, syntax)
        self._request, self._turn, self._store = request, turn, store
        self._callees = dict(request.callees)
        self._wants_summary = wants_summary = request.reasoning.wants_summary
        self._numbers = count()
        self._output: list[Json] = []
        self._stem = ""  # of the types of the open item's events
        self._place: Json = {}  # the fields by which they name it
        self._response = {
            "id": response_id(turn),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": frontend.card.served_model_name,
            "output": [],
            **dict.fromkeys(("usage", "error", "incomplete_details")),
            "previous_response_id": request.previous_response_id or None,
            "store": request.store and not jobs[0].is_prefill_copy and store.has_room_for(turn),
            "temperature": jobs[0].params.temperature,
            "top_p": jobs[0].params.top_p,
            "tools": [],
            "tool_choice": "auto",
            "text": {"format": {"type": "text"}},
            "reasoning": {"effort": request.reasoning.effort, "summary": "detailed" if wants_summary else None},
            **{name: body[name] for name in _ECHOED if body.get(name)},
            **{name: getattr(request, name) for name in _REPEATED},
        }

    def body(self) -> Json:
        return self._response

    def before_tokens(self) -> list[Json]:
        return [self._event(name, response=self._response) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, None) | {"status": "in_progress"}
        self._place = {"item_id": item["id"], "output_index": block.position}
        if block.kind is Kind.CALL:
            self._stem = "function_call_arguments" if item["type"] == "function_call" else "custom_tool_call_input"
        elif block.kind is Kind.CONTENT:
            self._stem, self._place = "output_text", self._place | {"content_index": 0, "logprobs": ()}
        elif self._wants_summary:
            self._stem, self._place = "reasoning_summary_text", self._place | {"summary_index": 0}
        else:
            self._stem, self._place = "reasoning_text", self._place | {"content_index": 0}
        added = self._event("output_item.added", output_index=block.position, item=item)
        return [added, *self._part_events(block, "added", "")]

    def added(self, block: Block, text: str) -> list[Json]:
        # A custom tool's input is inside the arguments, and is known only once they are whole.
        return [] if self._stem == "custom_tool_call_input" else [self._delta(text)]

    def closed(self, block: Block, is_whole: bool) -> list[Json]:
        item = self._item(block, text := block.text) | {"status": "completed" if is_whole else "incomplete"}
        self._output.append(item)
        key = next((key for key in ("arguments", "input") if key in item), "text")
        events = [self._delta(item["input"])] if key == "input" else []
        name = {"name": item["name"]} if key == "arguments" else {}
        events.append(self._event(f"{self._stem}.done", **self._place, **name, **{key: item.get(key, text)}))
        events += self._part_events(block, "done", text)
        return [*events, self._event("output_item.done", output_index=block.position, item=item)]

    def ended(self, finish: Finish) -> list[Json]:
        """The last event. The response is stored first, since the client's next request may follow at once."""
        outcome: Json = {"status": "completed", "completed_at": int(time.time())}
        if finish.reason is not FinishReason.STOP:
            reason = "max_output_tokens" if finish.reason is FinishReason.LENGTH else None
            outcome = {"status": "incomplete", "incomplete_details": {"reason": reason}}
        self._response = response = self._response | outcome | {"output": self._output, "usage": self._usage()}
        if response["store"]:
            for item in self._output:
                self._turn.append(msgspec.json.encode(item))
            response["store"] = self._store.put(self._turn, msgspec.json.encode(response))
        return [self._event(outcome["status"], response=response)]

    def error_events(self, error: RequestError) -> list[Json]:
        """The `error` and `failed` events. The specification wants the error's fields flat, and the SDK nested."""
        nested = openai_error(error)
        event = nested["error"] | nested | {"type": "error", "sequence_number": next(self._numbers)}
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        outcome = {"status": "failed", "error": cause, "output": self._output, "store": False}
        return [event, self._event("failed", response=self._response | outcome)]

    def _event(self, type: str, /, **fields: object) -> Json:
        return {"type": f"response.{type}", "sequence_number": next(self._numbers), **fields}

    def _delta(self, text: str) -> Json:
        type = f"response.{self._stem}.delta"
        return {"type": type, "sequence_number": next(self._numbers), **self._place, "delta": text}

    def _part_events(self, block: Block, verb: str, text: str) -> list[Json]:
        if block.kind is Kind.CALL:
            return []
        place = {name: value for name, value in self._place.items() if name != "logprobs"}
        noun = "reasoning_summary_part" if "summary_index" in place else "content_part"
        return [self._event(f"{noun}.{verb}", **place, part=self._part(block, text))]

    def _part(self, block: Block, text: str) -> Json:
        if block.kind is Kind.CONTENT:
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if self._wants_summary else "reasoning_text", "text": text}

    def _item(self, block: Block, text: str | None) -> Json:
        """The block as an item, which is empty while `text` is None."""
        item: Json
        if block.kind is Kind.CALL:
            item = self._call(block, text or "")
        else:
            parts = [] if text is None else [self._part(block, text)]
            item = self._reasoning(parts, text) if block.kind is Kind.REASONING else _message(parts)
        return {"id": item_id(self._turn, item["type"], self._turn.inputs + block.position)} | item

    def _reasoning(self, parts: list[Json], text: str | None) -> Json:
        item: Json = {"type": "reasoning", "summary": [], "content": []}
        item["summary" if self._wants_summary else "content"] = parts
        if text is not None and "reasoning.encrypted_content" in self._request.include:
            item["encrypted_content"] = opaque(text)
        return item

    def _call(self, block: Block, arguments: str) -> Json:
        tool, namespace = self._callees[block.name]
        call = {"call_id": block.call_id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if isinstance(tool, CustomTool):
            return {"type": "custom_tool_call", **call, "input": _input_in(arguments)}
        return {"type": "function_call", **call, "arguments": arguments}

    def _usage(self) -> Json:
        sample = self.sample
        inputs, outputs = len(sample.job.prompt), len(sample.tokens)
        return {
            "input_tokens": inputs,
            "input_tokens_details": {"cached_tokens": sample.report.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outputs,
            "output_tokens_details": {"reasoning_tokens": sample.reasoning_tokens},
            "total_tokens": inputs + outputs,
        }


def _message(parts: list[Json]) -> Json:
    return {"type": "message", "role": "assistant", "content": parts}


def _input_in(arguments: str) -> str:
    """A custom tool's input, as far as it was written. If the model has passed something else, that is the input."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
    return arguments


class LeftToDecode(Reply):
    """A prefill worker's answer when the conversation is stored on the decode worker, which will send the prompt."""

    streamed = False

    def body(self) -> Json:
        return {"object": "response", "status": "incomplete", "output": []}


async def prepare(store: ResponseService, frontend: Frontend, body: Json) -> Reply:
    request = await ResponsesRequest.read(body)
    try:
        turn, chat_body = await read_conversation(store, request)
    except NotStored:
        (bootstrap,) = parse(BootstrapFields, body).bootstraps(1, 1, frontend.default_bootstrap_port)
        if await frontend.is_prefill_of(bootstrap):
            return LeftToDecode(frontend, [])
        raise
    with request.renaming_params():
        while True:
            chat, context = await ChatRequest.read(frontend, chat_body), frontend.card.context_length
            fewer = _without_oldest(chat_body["messages"]) if request.truncation == "auto" else None
            room = min(chat.max_new_tokens or context // 8, context // 2) if fewer else 1
            try:
                jobs, syntax = await chat.admitted_jobs(frontend, "", least_room=room)
                return ResponseReply(frontend, request, chat, jobs, syntax, turn, store, body)
            except RequestError as error:
                if not (fewer and error.code == "context_length_exceeded"):
                    raise
                chat_body["messages"] = fewer


def _without_oldest(messages: list[Json]) -> list[Json] | None:
    """Drops a quarter to a half of a chat's turns. Instructions stay, and so does the question of a remaining answer.

    The cut is at a power of two, so that it stays in place, and the cache hits, while the chat grows.
    """
    roles = [message["role"] for message in messages]
    starts = [i for i, role in enumerate(roles) if role in ("user", "assistant")]  # a result stays with its call
    for cut in starts[2 ** max(0, (len(starts) // 2).bit_length() - 1) :][:2]:
        question = next((i for i in range(cut, -1, -1) if roles[i] == "user"), None)
        kept = [each for i, each in enumerate(messages) if i >= cut or i == question or roles[i] in _INSTRUCTING]
        if len(kept) < len(messages):
            return kept
    return None


async def count_tokens(store: ResponseService, frontend: Frontend, request: ResponsesRequest) -> Json:
    _, chat_body = await read_conversation(store, request)
    return {"object": "response.input_tokens", "input_tokens": await request.count_tokens(frontend, chat_body)}
