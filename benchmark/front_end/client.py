"""A streaming HTTP client that only counts bytes, as it shares the host with what it measures."""

import asyncio
import json
from dataclasses import dataclass, field
from functools import partial

KEY = "benchmark"
REPLY_WORD = "~"  # every generated token, and nothing else in a reply
_PROMPT_WORD = " the"  # one token
_TOKEN = REPLY_WORD.encode()
_EVENT = b'"' + _TOKEN
_TAIL_BYTES = 800
_REPETITION = b"output_text.done"  # from there on, the events of /v1/responses repeat the whole text
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
# For each route: the fields of the conversation and of its limit, and what is in the last bytes of a whole stream.
_ROUTES = {
    CHAT: ("messages", "max_tokens", b"data: [DONE]"),
    RESPONSES: ("input", "max_output_tokens", b'"reason":"max_output_tokens"'),
    MESSAGES: ("messages", "max_tokens", b"event: message_stop"),
}


@dataclass(frozen=True)
class Workload:
    """The number of concurrent streams, and the lengths of each one's prompt and reply."""

    streams: int
    prompt_tokens: int
    reply_tokens: int


@dataclass
class Tally:
    """The tokens and SSE events that all streams have received."""

    tokens: int = 0
    events: int = 0  # fewer than the tokens if the server fell behind, and merged some
    first_token: asyncio.Event = field(default_factory=asyncio.Event)


class _Reader(asyncio.Protocol):
    """Counts the tokens and events on one connection, and keeps its last bytes."""

    def __init__(self, tally: Tally, ending: asyncio.Future[bytes]) -> None:
        self._tally = tally
        self._ending = ending
        self._tail = b""
        self._is_repeating = False

    def data_received(self, data: bytes) -> None:
        before = self._tail
        self._tail = (before + data)[-_TAIL_BYTES:]
        text, marker, _ = (before + data).partition(_REPETITION)
        new = b"" if self._is_repeating else text[len(before) :]
        self._is_repeating |= bool(marker)
        if tokens := new.count(_TOKEN):
            self._tally.tokens += tokens
            self._tally.events += (before[-1:] + new).count(_EVENT)
            self._tally.first_token.set()

    def connection_lost(self, error: Exception | None) -> None:
        if not self._ending.done():
            self._ending.set_result(self._tail)


async def stream_all(port: int, route: str, workload: Workload, tally: Tally) -> None:
    """Opens every stream at once, and raises unless each gets all of its tokens."""
    messages = [{"role": "user", "content": _PROMPT_WORD * workload.prompt_tokens}]
    conversation, limit, last = _ROUTES[route]
    body = json.dumps({conversation: messages, limit: workload.reply_tokens, "stream": True})
    head = f"Host: benchmark\r\nAuthorization: Bearer {KEY}\r\nConnection: close\r\nContent-Length: {len(body)}"
    request = f"POST {route} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()
    await asyncio.gather(*(_stream(port, request, last, tally) for _ in range(workload.streams)))
    if tally.tokens != workload.streams * workload.reply_tokens:
        raise RuntimeError(f"{workload} gave {tally.tokens} tokens.")


async def _stream(port: int, request: bytes, last: bytes, tally: Tally) -> None:
    loop = asyncio.get_running_loop()
    ending: asyncio.Future[bytes] = loop.create_future()
    transport, _ = await loop.create_connection(partial(_Reader, tally, ending), "127.0.0.1", port)
    transport.write(request)
    if last not in (tail := await ending):
        raise RuntimeError(f"A stream ended with {tail!r}.")
