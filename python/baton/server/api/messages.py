"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import asyncio
from contextlib import suppress

from pydantic_core import from_json

from baton.core.messages import Finish, FinishReason
from baton.parsers.parts import Kind
from baton.parsers.reply import Syntax
from baton.server.api.blocks import Block, BlockReply
from baton.server.api.chat_request import ChatRequest
from baton.server.api.errors import anthropic_error
from baton.server.api.messages_request import CountTokensRequest, MessagesRequest
from baton.server.api.parsing import Json, offload_if_large
from baton.server.api.reply import Reply
from baton.server.api.translation import opaque
from baton.server.frontend import Frontend
from baton.server.types import Job
from baton.utils.errors import RequestError

_DELTAS = {
    Kind.CONTENT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    """A message, or its events."""

    def __init__(
        self, frontend: Frontend, request: MessagesRequest, chat: ChatRequest, jobs: list[Job], syntax: Syntax
    ) -> None:
        super().__init__(frontend, chat, jobs, syntax)
        self._max_tokens = request.max_tokens
        self._hides_thinking = request.thinking.display == "omitted"
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._has_started = False

    def body(self) -> Json:
        header = {"id": self.jobs[0].rid, "type": "message", "role": "assistant"}
        model = self.frontend.card.served_model_name
        return header | {"model": model, "content": list(self._content), **self._stop, "usage": self._usage()}

    def opened(self, block: Block) -> list[Json]:
        event = {"type": "content_block_start", "index": block.position, "content_block": self._shown(block, "")}
        return [*self._start(), event]

    def added(self, block: Block, text: str) -> list[Json]:
        if self._hides_thinking and block.kind is Kind.REASONING:
            return []
        type, key = _DELTAS[block.first.kind]
        return [{"type": "content_block_delta", "index": block.position, "delta": {"type": type, key: text}}]

    def closed(self, block: Block, is_whole: bool) -> list[Json]:
        self._content.append(shown := self._shown(block, block.text))
        events: list[Json] = [{"type": "content_block_stop", "index": block.position}]
        if block.kind is Kind.REASONING:
            delta = {"type": "signature_delta", "signature": shown["signature"]}
            events.insert(0, {"type": "content_block_delta", "index": block.position, "delta": delta})
        return events

    def ended(self, finish: Finish) -> list[Json]:
        start, reason = self._start(), self._stop_reason(finish)
        self._stop = {"stop_reason": reason, "stop_sequence": finish.matched if reason == "stop_sequence" else None}
        return [
            *start,
            {"type": "message_delta", "delta": self._stop, "usage": self._usage()},
            {"type": "message_stop"},
        ]

    def error_body(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def _start(self) -> list[Json]:
        """The `message_start` event, once. It has the usage, so it waits until the cached tokens are known."""
        events = [] if self._has_started else [{"type": "message_start", "message": self.body()}]
        self._has_started = True
        return events

    def _shown(self, block: Block, text: str) -> Json:
        if block.kind is Kind.CONTENT:
            return {"type": "text", "text": text}
        if block.kind is Kind.CALL:
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _whole_arguments(text)}
        shown, hidden = ("", text) if self._hides_thinking else (text, "")
        # Clients drop a block without a signature.
        return {"type": "thinking", "thinking": shown, "signature": text and opaque(hidden)}

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason is FinishReason.LENGTH:
            return "max_tokens" if len(self.sample.tokens) >= self._max_tokens else "model_context_window_exceeded"
        if finish.reason is not FinishReason.STOP:
            return "pause_turn"  # it was aborted
        if self.parser.ends_in_calls(finish) and not self.has_flawed_call:
            return "tool_use"
        return "stop_sequence" if isinstance(finish.matched, str) else "end_turn"

    def _usage(self) -> Json:
        sample = self.sample
        return {
            "input_tokens": len(sample.job.prompt) - sample.report.cached_tokens,
            "cache_read_input_tokens": sample.report.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(sample.tokens),
        }


def _whole_arguments(text: str) -> Json:
    """Parses a tool call's arguments. If they were cut off it keeps the whole ones, as Anthropic's SDK does."""
    with suppress(ValueError):
        if isinstance(arguments := from_json(text, allow_partial=True, allow_inf_nan=False), dict):
            return arguments
    return {}


async def prepare(frontend: Frontend, body: Json) -> Reply:
    request = await MessagesRequest.read(body)
    chat_body = await offload_if_large(body, request.as_chat)
    with request.renaming_params():
        chat = await ChatRequest.read(frontend, chat_body)
        jobs, syntax = await chat.admitted_jobs(frontend, "msg_", least_room=1)
    return MessageReply(frontend, request, chat, jobs, syntax)


async def count_tokens(frontend: Frontend, request: CountTokensRequest) -> Json:
    return {"input_tokens": await request.count_tokens(frontend, await asyncio.to_thread(request.as_chat))}
