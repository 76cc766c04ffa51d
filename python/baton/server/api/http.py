"""HTTP plumbing for every route: reading JSON bodies within limits, streaming responses, and errors."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from baton.server.api.errors import error_shape
from baton.server.api.parsing import BODY, Json, JsonLimits, ModelT, decode_body, offload_if_large, parse
from baton.utils.errors import Overloaded, RequestError

MAX_BODY_BYTES = 32 * 2**20
MAX_ARRIVING_BYTES = 512 * 2**20
SMALL_BODY_BYTES = 2**18  # never refused for the sake of others; a connection's own buffers hold as much
BODY_TIMEOUT_S = 120.0
IDLE_WRITE_S = 1.0
# In a scope: the HTTP server's own `send`. The layers between watch only for headers, and each would cost every token.
DIRECT_SEND = "baton.send"

T = TypeVar("T")

_arriving_bytes = 0


async def read_json(request: Request, if_empty: bytes = b"") -> Json:
    """Reads the body as a JSON object, whatever the content type says: `curl -d` calls JSON a form."""
    return await decode_body(await read_body(request) or if_empty)


async def read_body(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            return await _gather(request)
    except ClientDisconnect:
        raise RequestError("The connection closed before the request body ended.") from None
    except TimeoutError:
        raise RequestError(f"{BODY} did not arrive within {BODY_TIMEOUT_S:g} s.", status=408) from None


async def _gather(request: Request) -> bytearray:
    global _arriving_bytes
    body, limits = bytearray(), JsonLimits(BODY)
    try:
        async for chunk in request.stream():
            body += chunk
            _arriving_bytes += len(chunk)
            _check_size(len(body))
            if _arriving_bytes > MAX_ARRIVING_BYTES and len(body) > SMALL_BODY_BYTES:
                raise RequestError("Too many large requests are arriving at once; try again.", status=503)
            limits.feed(chunk)
    finally:
        _arriving_bytes -= len(body)
    return body


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:  # not 413: routers retry that, and count it against the worker
        raise RequestError(f"{BODY} is larger than {MAX_BODY_BYTES} bytes.", code="request_too_large")


class PartialChunk(bytes):
    """A chunk that ends in the middle of a JSON value or an event, so that no keep-alive bytes may follow it."""


def stream_response(chunks: AsyncGenerator[bytes, None], media_type: str, *, keep_alive: bytes = b"\n") -> Response:
    """A streaming response that sends its headers at once, and `keep_alive` while `chunks` is silent.

    A router learns that its client has left only when it next writes. SSE comments would do, but benchmark clients
    fail on them.
    """
    return _StreamingResponse(chunks, media_type, keep_alive)


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work`, and cancels it if the client leaves. The request's body must have been read."""
    async with _running(work) as task, _running(_disconnect(request.receive)) as disconnect:
        await asyncio.wait((task, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise RequestError("The client closed the connection.")
        return task.result()


class _StreamingResponse(Response):
    """A streaming response that costs two tasks, one timer a second, and only the write for each chunk."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str, keep_alive: bytes) -> None:
        super().__init__(media_type=media_type, headers={"cache-control": "no-cache"})
        del self.headers["content-length"]
        self._chunks = chunks
        self._keep_alive = keep_alive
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
            if self._is_idle and not isinstance(self._last, PartialChunk):
                await send({"type": "http.response.body", "body": self._keep_alive, "more_body": True})
            self._is_idle = True


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Runs `work` as a task, which is cancelled and awaited when the block is left."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        if task.cancel():
            await asyncio.wait([task])


class RouteSpec(Route):
    """A route that parses its own body, with what the OpenAPI document says of it."""

    def __init__(
        self,
        path: str,
        endpoint: Callable[[Request], Awaitable[Response]],
        methods: Sequence[str],
        body: type[BaseModel],
        media_types: Sequence[str] = (),
        status: int = 200,
    ) -> None:
        super().__init__(path, endpoint, methods=list(methods))
        self.methods = set(methods)  # without the HEAD that comes with GET: some of these change the server
        self.body = body
        self.media_types = media_types
        self.status = status


def json_route(
    router: APIRouter,
    paths: str | Sequence[str],
    model: type[ModelT],
    handler: Callable[[ModelT], Coroutine[Any, Any, Any]],
    methods: Sequence[str] = ("POST",),
    status: int = 200,
    changes_nothing: bool = False,
) -> None:
    """Answers with the handler's `Response`, or else with its value as JSON. An empty body is `{}`.

    A handler that changes nothing is cancelled when its client leaves.
    """

    async def endpoint(request: Request) -> Response:
        body = await read_json(request, if_empty=b"{}")
        work = handler(await offload_if_large(body, lambda: parse(model, body)))
        answer = await (unless_disconnected(request, work) if changes_nothing else work)
        return answer if isinstance(answer, Response) else json_response(answer, status)

    for path in [paths] if isinstance(paths, str) else paths:
        router.routes.append(RouteSpec(path, endpoint, methods, model, status=status))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


class ErrorResponse(Response):
    """An error, in the shape that the clients of the request's route know."""

    def __init__(self, error: RequestError, headers: Mapping[str, str] | None = None) -> None:
        retry = {"retry-after": str(error.retry_after_s)} if isinstance(error, Overloaded) else {}
        super().__init__(status_code=error.status)
        self._error, self._own_headers = error, {**(headers or {}), **retry}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = error_shape(scope["path"])(self._error)
        await json_response(body, self.status_code, self._own_headers)(scope, receive, send)


def as_request_error(error: Exception) -> RequestError:
    """Converts an exception to the client's error. The text of an unexpected one is for the log alone."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        return RequestError(error.detail, status=error.status_code)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return RequestError(f"{first['loc'][-1]}: {first['msg']}.", param=str(first["loc"][-1]))
    return RequestError("Internal server error. The server's log has the details.", status=500)


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return ErrorResponse(as_request_error(error), error.headers if isinstance(error, HTTPException) else None)

    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)
