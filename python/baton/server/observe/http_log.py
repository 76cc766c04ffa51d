"""The HTTP log: counts every HTTP request, and logs it if --log-level-http asks for that."""

import time
from collections.abc import Awaitable, Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.server.observe.metrics import Metrics
from baton.utils.logs import HTTP_LOGGER

OTHER = "other"  # a client must not be able to make up labels
_METHODS = {"GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"}
_LOGGED_CHARACTERS = 200


class HttpLog:
    """ASGI middleware that counts and logs HTTP requests by route, method and status."""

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

        def note_status(message: Message) -> Awaitable[None]:  # not a coroutine, which every token would pay for
            nonlocal status
            status = message.get("status", status)
            return send(message)

        route, method = self._route(scope["path"]), scope["method"] if scope["method"] in _METHODS else OTHER
        self._metrics.http_started(route, method)
        try:
            await self._app(scope, receive, note_status)
        finally:
            self._metrics.http_ended(route, method, status)
            # The path is escaped. The query is left out, as some clients put their key there.
            host, _ = scope.get("client") or ("-", 0)
            path, elapsed_s = scope["path"][:_LOGGED_CHARACTERS], time.monotonic() - started_s
            HTTP_LOGGER.info("%s %s %a %d %.1f ms", host, scope["method"], path, status, elapsed_s * 1e3)

    def _route(self, path: str) -> str:
        if path in self._paths:
            return path
        return next((route.path_format for route in self._patterns if route.path_regex.match(path)), OTHER)
