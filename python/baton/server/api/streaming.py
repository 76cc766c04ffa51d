"""Responses that take a while, and end their work when the client leaves: a router's only way to abort."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from baton.errors import RequestError

IDLE_WRITE_S = 1.0
# In a scope: the HTTP server's own `send`. The layers between watch only for headers, and each would cost every token.
DIRECT_SEND = "baton.send"

T = TypeVar("T")


class Unfinished(bytes):
    """A chunk that no filler may follow."""


def stream_response(chunks: AsyncGenerator[bytes, None], media_type: str, *, filler: bytes = b"\n") -> Response:
    """Sends its headers at once, and `filler` while `chunks` is silent.

    A router learns that its client has left only when it next writes. SSE comments would do, but benchmark clients
    fail on them.
    """
    return _Stream(chunks, media_type, filler)


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work`, and cancels it if the client leaves. The request's body must have been read."""
    async with _running(work) as task, _running(_disconnect(request.receive)) as disconnect:
        await asyncio.wait((task, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise RequestError("The client closed the connection.")
        return task.result()


class _Stream(Response):
    """Costs two tasks a stream and one timer a second, and nothing but the write for each chunk."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str, filler: bytes) -> None:
        super().__init__(media_type=media_type, headers={"cache-control": "no-cache"})
        del self.headers["content-length"]
        self._chunks = chunks
        self._filler = filler
        self._is_idle = True
        self._last = b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            async with (
                _running(self._pump(scope.get(DIRECT_SEND, send))) as pump,
                _running(_disconnect(receive)) as disconnect,
            ):
                await self._fill_silences(send, pump, disconnect)
                if not pump.done():
                    return
                pump.result()  # a failed stream must break off, not end as if it were whole
        await send({"type": "http.response.body", "body": b""})

    async def _pump(self, send: Send) -> None:
        async for chunk in self._chunks:
            self._is_idle, self._last = False, chunk
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def _fill_silences(self, send: Send, *until: asyncio.Task[None]) -> None:
        while True:
            done, _ = await asyncio.wait(until, timeout=IDLE_WRITE_S, return_when=asyncio.FIRST_COMPLETED)
            if done:
                return
            if self._is_idle and not isinstance(self._last, Unfinished):
                await send({"type": "http.response.body", "body": self._filler, "more_body": True})
            self._is_idle = True


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """A task that has ended, its clean-up included, when the block is left."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        if task.cancel():
            await asyncio.wait([task])
