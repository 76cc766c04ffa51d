"""Reading requests and reporting errors, for every route of the server."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from baton.errors import RequestError
from baton.server.api.schema import Json, ModelT, decode_object, parse
from baton.server.api.streaming import stream_response

__all__ = [
    "MAX_BODY_BYTES",
    "as_request_error",
    "error_body",
    "install_error_handlers",
    "json_response",
    "json_route",
    "parse",
    "read_body",
    "read_json",
    "stream_response",
]

MAX_BODY_BYTES = 32 * 2**20


async def read_body(request: Request, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)), limit_bytes)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body), limit_bytes)
    except ClientDisconnect:
        raise RequestError("The connection closed before the request body ended.") from None
    return bytes(body)


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:  # not 413: routers retry that, and count it against the worker
        raise RequestError(f"The request body is larger than {limit_bytes} bytes.", code="request_too_large")


async def read_json(request: Request) -> Json:
    """Whatever the content type says: `curl -d` calls JSON a form."""
    return decode_object(await read_body(request))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def json_route(
    router: APIRouter,
    paths: str | Sequence[str],
    model: type[ModelT],
    handler: Callable[[ModelT], Awaitable[Any]],
    methods: Sequence[str] = ("POST",),
) -> None:
    """Answers with the handler's `Response`, or else with its value as JSON. An empty body is `{}`."""

    async def endpoint(request: Request) -> Response:
        answer = await handler(parse(model, decode_object(await read_body(request) or b"{}")))
        return answer if isinstance(answer, Response) else json_response(answer)

    for path in [paths] if isinstance(paths, str) else paths:
        for method in methods:
            router.add_api_route(path, endpoint, methods=[method])


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def as_request_error(error: Exception) -> RequestError:
    """What the client is told. The text of an unexpected exception is for the log alone."""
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
        reported = as_request_error(error)
        headers = error.headers if isinstance(error, HTTPException) else None
        return json_response(error_body(reported), reported.status, headers)

    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)
