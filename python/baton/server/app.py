"""The HTTP routes that workers and the gateway share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from baton.core.messages import FinishReason, SamplingParams
from baton.errors import RequestError
from baton.server import info
from baton.server.api.http import install_error_handlers, json_response, parse, read_json
from baton.server.api.routes import model_router
from baton.server.api.schema import Schema
from baton.server.frontend import Frontend
from baton.server.job import Job
from baton.version import __version__

_PROBE_TIMEOUT_S = 20.0
_FLUSH_RETRY_S = 0.05


class AbortRequest(Schema):
    rid: str = ""
    abort_all: bool = False


def build_app(frontend: Frontend, settings: Mapping[str, Any]) -> FastAPI:
    app = FastAPI(title="Baton", version=__version__, docs_url=None, redoc_url=None)
    install_error_handlers(app)
    for router in (model_router(frontend), _info_router(frontend, settings), _control_router(frontend)):
        app.include_router(router)
    return app


def _info_router(frontend: Frontend, settings: Mapping[str, Any]) -> APIRouter:
    def endpoint(answer: Callable[[], Any]) -> Callable[[], Awaitable[Response]]:
        async def describe() -> Response:
            return json_response(answer())

        return describe

    answers: dict[tuple[str, ...], Callable[[], Any]] = {
        ("/v1/models",): lambda: {"object": "list", "data": [info.model_entry(frontend)]},
        ("/v1/models/{name:path}",): lambda: info.model_entry(frontend),  # any name is served
        ("/model_info", "/get_model_info"): lambda: info.model_info(frontend),
        ("/server_info", "/get_server_info"): lambda: info.server_info(frontend, settings),
        ("/get_load",): lambda: info.short_load(frontend),
        ("/v1/loads",): lambda: info.loads(frontend),
    }
    router = APIRouter()
    for paths, answer in answers.items():
        for path in paths:
            router.add_api_route(path, endpoint(answer))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(frontend.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    return router


def _control_router(frontend: Frontend) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/ready")
    @router.get("/readiness")
    async def health() -> Response:
        return Response(status_code=200 if frontend.is_healthy else 503)

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """A busy engine shows its health by its progress, so a probe never takes a slot from a request."""
        is_well = frontend.is_healthy and (frontend.backend.is_busy or await _generates(frontend))
        return Response(status_code=200 if is_well else 503)

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        deadline_s = asyncio.get_running_loop().time() + timeout
        while not await frontend.backend.flush_cache():
            if asyncio.get_running_loop().time() >= deadline_s:
                raise RequestError("The cache was not flushed, because requests are in progress.")
            await asyncio.sleep(_FLUSH_RETRY_S)
        return PlainTextResponse("Cache flushed.\n")

    @router.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        abort = parse(AbortRequest, await read_json(request))
        if abort.abort_all or abort.rid:
            frontend.abort_requests("" if abort.abort_all else abort.rid)
        return Response()

    return router


async def _generates(frontend: Frontend) -> bool:
    probe = Job("health", [0], SamplingParams(max_new_tokens=1), ignore_eos=True)
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_S), aclosing(frontend.generate([probe])) as deltas:
            finishes = [delta.finish async for delta in deltas]
    except TimeoutError:
        return False
    return all(finish is None or finish.reason is not FinishReason.ERROR for finish in finishes)
