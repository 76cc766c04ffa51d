"""Routes that take JSON, and errors, for every route of the server."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.routing import Route

from baton.errors import RequestError
from baton.server.api.body import read_json
from baton.server.api.schema import Json, ModelT, parse
from baton.server.api.streaming import unless_disconnected


class Operation(Route):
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
        work = handler(parse(model, await read_json(request, if_empty=b"{}")))
        answer = await (unless_disconnected(request, work) if changes_nothing else work)
        return answer if isinstance(answer, Response) else json_response(answer, status)

    for path in [paths] if isinstance(paths, str) else paths:
        router.routes.append(Operation(path, endpoint, methods, model, status=status))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def error_response(error: RequestError, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error_body(error), error.status, headers)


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
        return error_response(as_request_error(error), error.headers if isinstance(error, HTTPException) else None)

    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, respond)
