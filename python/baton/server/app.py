"""The ASGI application, and the routes for health, information and aborts that workers and the gateway share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Route
from starlette.types import ASGIApp

from baton.config.response_store import ResponseStoreArgs
from baton.core.messages import FinishReason, SamplingParams
from baton.core.tokens import packed
from baton.server import info
from baton.server.api.http import RouteSpec, install_error_handlers, json_response, read_json
from baton.server.api.openapi import openapi_document
from baton.server.api.parsing import Schema, parse
from baton.server.api.routes import model_router, store_router
from baton.server.auth import IS_ADMIN, AuthMiddleware, needs_admin_key
from baton.server.forwarding import serve_in_first
from baton.server.frontend import Frontend
from baton.server.observe.http_log import HttpLog
from baton.server.response_store import ResponseService
from baton.server.types import Job
from baton.utils.auth import Keys
from baton.utils.errors import RequestError
from baton.utils.modes import Mode

_PROBE_TIMEOUT_S = 20.0
_FLUSH_RETRY_S = 0.05


class AbortRequest(Schema):
    """The body of `/abort_request`."""

    rid: str = ""
    abort_all: bool = False


def build_app(
    frontend: Frontend,
    settings: Mapping[str, Any],
    storing: ResponseStoreArgs,
    admin: APIRouter,
    keys: Keys,
    peer_secret: str = "",
    relay: APIRouter | None = None,
) -> ASGIApp:
    """Puts all routes behind the auth middleware and the HTTP log. `peer_secret` is a gateway's, `relay` a worker's."""
    app = FastAPI(openapi_url=None)
    install_error_handlers(app)
    store = ResponseService(frontend.group, storing)
    by_any = [model_router(frontend, store), _health_router(frontend), *filter(None, [relay])]
    by_first = [store_router(store), _info_router(frontend, settings), _control_router(frontend), admin]
    app.router.routes += [route for router in (*by_any, *by_first) for route in router.routes]
    serve_in_first(frontend.group, app, (route for router in by_first for route in router.routes))
    frontend.metrics.share(frontend.group)
    document = cache(lambda: openapi_document(routes))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(document))

    routes = [route for route in app.routes if isinstance(route, Route)]
    is_worker = frontend.mode is not Mode.GATEWAY
    return HttpLog(AuthMiddleware(app, keys, peer_secret, is_worker), frontend.metrics, routes)


def _info_router(frontend: Frontend, settings: Mapping[str, Any]) -> APIRouter:
    def endpoint(answer: Callable[[], Any]) -> Callable[[], Awaitable[Response]]:
        async def describe() -> Response:
            await frontend.group.gather_counts()
            return json_response(answer())

        return describe

    answers: dict[tuple[str, ...], Callable[[], Any]] = {
        ("/v1/models",): lambda: {"object": "list", "data": list(map(info.model_entry, frontend.for_each_model()))},
        ("/model_info", "/get_model_info"): lambda: info.model_info(frontend.current()),
        ("/server_info", "/get_server_info"): lambda: info.server_info(frontend.current(), settings),
        ("/get_load",): lambda: info.short_load(frontend),
    }
    router = APIRouter()
    for paths, answer in answers.items():
        for path in paths:
            router.add_api_route(path, endpoint(answer))

    @router.get("/v1/loads")
    async def loads(dp_rank: Annotated[int | None, Query(ge=0)] = None, format: str = "json") -> Response:
        if format != "json":
            message = "format must be json; /metrics has the loads for Prometheus."
            raise RequestError(message, param="format", code="unsupported_parameter")
        await frontend.group.gather_counts()
        return json_response(info.loads(frontend, settings, dp_rank))

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Where there is one model, any name is served."""
        return json_response(info.model_entry(frontend.current(name)))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        await frontend.group.gather_counts()
        return Response(frontend.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return router


def _health_router(frontend: Frontend) -> APIRouter:
    router = APIRouter(default_response_class=Response)

    @router.get("/health")
    @router.get("/ping")
    @router.get("/ready")
    @router.get("/readiness")
    async def health() -> Response:
        return Response(status_code=200 if frontend.is_healthy else 503)

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """A busy engine shows its health by its progress, so a probe never takes a slot from a request."""
        backend = frontend.backend
        is_well = frontend.is_healthy and (backend.is_busy or backend.is_paused or await _generates(frontend.current()))
        return Response(status_code=200 if is_well else 503)

    return router


def _control_router(frontend: Frontend) -> APIRouter:
    router = APIRouter(default_response_class=Response)

    @router.get("/flush_cache", response_class=PlainTextResponse)
    @router.post("/flush_cache", response_class=PlainTextResponse)
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        deadline_s = asyncio.get_running_loop().time() + timeout
        while not await frontend.backend.flush_cache():
            if asyncio.get_running_loop().time() >= deadline_s:
                raise RequestError("The cache was not flushed, because requests are in progress.")
            await asyncio.sleep(_FLUSH_RETRY_S)
        return PlainTextResponse("Cache flushed.\n")

    async def abort_request(request: Request) -> Response:
        """Clients share one key, so a client must know the whole rid of what it aborts."""
        abort, is_admin = parse(AbortRequest, await read_json(request, if_empty=b"{}")), request.scope[IS_ADMIN]
        if abort.abort_all and not is_admin:
            raise needs_admin_key("abort_all")
        if abort.abort_all or abort.rid:
            frontend.abort_requests("" if abort.abort_all else abort.rid, by_prefix=is_admin)
            await frontend.group.settle()
        return Response()

    router.routes.append(RouteSpec("/abort_request", abort_request, ("POST",), AbortRequest))
    return router


async def _generates(frontend: Frontend) -> bool:
    probe = Job(packed([0]), SamplingParams(max_new_tokens=1), "health", ignore_eos=True)
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_S), aclosing(frontend.generate([probe])) as deltas:
            finishes = [delta.finish async for delta in deltas]
    except TimeoutError:
        return False
    return all(finish is None or finish.reason is not FinishReason.ERROR for finish in finishes)
