"""Passes a front end's HTTP requests for shared state to the first of its group, which has that state."""

import logging
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.server.api.http import read_body
from baton.server.auth import IS_ADMIN
from baton.server.group import FrontEndGroup

logger = logging.getLogger(__name__)

Headers = list[tuple[bytes, bytes]]


class Forwarded(Struct, frozen=True):
    """A request whose key has been checked."""

    method: str
    path: str
    query: bytes
    body: bytes
    is_admin: bool


class _Answer(Struct):
    """The first front end's whole response to a forwarded request."""

    status: int = 500
    headers: Headers = []
    body: bytes = b""


def serve_in_first(group: FrontEndGroup, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
    """Has only the first front end answer these routes of `app`."""

    async def forward(scope: Scope, receive: Receive, send: Send) -> None:
        # No GET has a use for one, and some need no key.
        body = b"" if scope["method"] in ("GET", "HEAD") else bytes(await read_body(Request(scope, receive)))
        request = Forwarded(scope["method"], scope["path"], scope["query_string"], body, scope[IS_ADMIN])
        answer = await group.ask_first(request, _Answer)
        await send({"type": "http.response.start", "status": answer.status, "headers": answer.headers})
        await send({"type": "http.response.body", "body": answer.body})

    if group.is_first:
        group.handle(Forwarded, lambda request: _answer(app, request))
        return
    for route in routes:
        assert isinstance(route, Route)
        route.app = forward


async def _answer(app: ASGIApp, request: Forwarded) -> _Answer:
    answer = _Answer()

    async def receive() -> Message:
        return {"type": "http.request", "body": request.body}

    async def send(message: Message) -> None:
        if "status" in message:
            answer.status, answer.headers = message["status"], list(message["headers"])
        answer.body += message.get("body", b"")

    scope: dict[str, Any] = {"type": "http", "method": request.method, "path": request.path, "headers": []}
    try:
        await app(scope | {"query_string": request.query, IS_ADMIN: request.is_admin}, receive, send)
    except Exception:  # the application has answered 500 by now, and an HTTP server would log it likewise
        logger.exception("A request to %s has failed", ascii(request.path[:200]))
    return answer
