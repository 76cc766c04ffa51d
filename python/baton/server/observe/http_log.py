"""The HTTP log: gives every HTTP request its id, counts it, and logs it if --log-level-http asks for that."""

import logging
import re
import time
from collections.abc import Awaitable, Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.server.api.http import ErrorResponse
from baton.server.observe.logs import quoted
from baton.server.observe.metrics import Metrics
from baton.server.observe.request_id import HEADER, REQUEST_ID, RequestId
from baton.utils.logs import HTTP_LOGGER

OTHER = "other"  # a client must not be able to make up labels
_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"}
_LOGGED_CHARACTERS = 200
_RESPONSE_ID = re.compile(r"resp_\w+")  # whoever knows one can read its conversation


class HttpLog:
    """ASGI middleware that names HTTP requests, and counts and logs them by route, method and status."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Sequence[Route]) -> None:
        self.routes = routes
        self._app = app
        self._metrics = metrics
        self._paths = {route.path for route in routes if not route.param_convertors}
        self._patterns = [route for route in routes if route.param_convertors]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_s, status = time.monotonic(), 500
        header = next((value for name, value in scope["headers"] if name == HEADER), b"")
        REQUEST_ID.set(request_id := RequestId(header.decode("latin-1").strip(" \t")))

        def note_start(message: Message) -> Awaitable[None]:  # not a coroutine, which every token would pay for
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (HEADER, request_id.in_reply.encode())]
            return send(message)

        route, method = self._route(scope["path"]), scope["method"] if scope["method"] in _METHODS else OTHER
        self._metrics.http_started(route, method)
        try:
            app = ErrorResponse(refusal) if (refusal := request_id.refusal) else self._app
            await app(scope, receive, note_start)
        except Exception as error:
            error.add_note(f"It was serving {_named(request_id)}")  # uvicorn logs the traceback
            raise
        finally:
            self._metrics.http_ended(route, method, status)
            if HTTP_LOGGER.isEnabledFor(logging.INFO):
                # The path is escaped. The query is left out, as some clients put their key there.
                host, _ = scope.get("client") or ("-", 0)
                path = _RESPONSE_ID.sub("{response_id}", scope["path"][:_LOGGED_CHARACTERS])
                name, elapsed_ms = _named(request_id), (time.monotonic() - started_s) * 1e3
                HTTP_LOGGER.info("%s %s %a %d %.1f ms %s", host, scope["method"], path, status, elapsed_ms, name)

    def _route(self, path: str) -> str:
        if path in self._paths:
            return path
        return next((route.path_format for route in self._patterns if route.path_regex.match(path)), OTHER)


def _named(request_id: RequestId) -> str:
    """The rid, and the reply's header too if that differs, so that either leads to the other."""
    rid, header = request_id.rid, request_id.in_reply
    return f"rid={quoted(rid)}" + ("" if header == rid else f" x-request-id={quoted(header)}")
