"""Starts a gateway, and gives it the routes that list, add and remove workers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Annotated, Literal
from urllib.parse import urlsplit

import aiohttp
from fastapi import APIRouter, Response
from pydantic import Field

from baton.server.api.http import json_response, json_route
from baton.server.api.parsing import Json, Schema
from baton.server.app import build_app
from baton.server.gateway.frontends import Frontends
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import Credentials, RemoteWorker, peer_socket
from baton.server.gateway.router import Router
from baton.server.observe.observer import ObserverOptions
from baton.server.serve import Service
from baton.utils.auth import NO_KEYS, Keys
from baton.utils.errors import RequestError, StartupError
from baton.utils.modes import Mode
from baton.utils.peers import HostChecker

logger = logging.getLogger(__name__)

_REMINDER_S = 30


@dataclass(frozen=True)
class GatewayConfig:
    """The settings of a gateway."""

    prefill: tuple[tuple[str, int | None], ...]  # URLs, and their bootstrap ports unless the workers are to be asked
    decode: tuple[str, ...]
    local_prefill_tokens: int | None = None
    worker_timeout_s: float = 3.0
    startup_timeout_s: float = 1800.0
    secret: str = field(default="", repr=False)
    # Each is the decode workers' unless it is given.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    observing: ObserverOptions = field(default_factory=ObserverOptions)
    keys: Keys = NO_KEYS  # asked of clients, and shown to workers


class NewWorker(Schema):
    """The body of `POST /workers`."""

    url: Annotated[str, Field(max_length=2048, pattern=r"^[!-~]+$")]
    worker_type: Literal["prefill", "decode", "regular"] = "regular"
    bootstrap_port: Annotated[int, Field(ge=1, le=65535)] | None = None


@asynccontextmanager
async def start_gateway(config: GatewayConfig) -> AsyncIterator[Service]:
    connector = aiohttp.TCPConnector(limit=0, socket_factory=peer_socket)
    async with aiohttp.ClientSession(connector=connector, middlewares=[Credentials(config.keys)]) as session:
        registry = WorkerRegistry(session, config.worker_timeout_s, config.secret)
        router = Router(registry, config.local_prefill_tokens)
        parsers = {"tool_call_parser": config.tool_call_parser, "reasoning_parser": config.reasoning_parser}
        frontends = Frontends(
            registry, router, config.observing, {flag: name for flag, name in parsers.items() if name}
        )
        registry.on_decode = frontends.learn
        failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        running = asyncio.create_task(_run(router, failure))
        try:
            for url, bootstrap_port in config.prefill:
                registry.add(url, Mode.PREFILL, bootstrap_port)
            for url in config.decode:
                registry.add(url, Mode.DECODE)
            await _wait_for_workers(registry, frontends, config.startup_timeout_s)
            frontend = frontends.choose()
            settings = {"tp_size": 1, "pp_size": 1}
            app = build_app(frontend, settings, [_workers_router(registry)], config.keys, config.secret)
            yield Service(app, frontend, failure)
        except RequestError as error:
            raise StartupError(error.message) from None
        finally:
            await registry.close()
            running.cancel()
            router.close()
            frontends.close()


async def _run(router: Router, failure: asyncio.Future[str]) -> None:
    try:
        await router.run()
    except Exception as error:
        logger.exception("The gateway has failed")
        failure.set_result(f"The gateway has failed: {error!r}.")


async def _wait_for_workers(registry: WorkerRegistry, frontends: Frontends, timeout_s: float) -> None:
    """Waits until a worker of each role is up. Prefill workers are waited for only while they are loading."""

    def awaits_prefill() -> bool:
        is_loading = any(worker.is_starting for worker in registry.workers.values() if worker.role is Mode.PREFILL)
        return is_loading and not registry.usable(Mode.PREFILL)

    started_s = reminded_s = time.monotonic()
    while not registry.usable(Mode.DECODE) or awaits_prefill() or registry.has_untried:
        await asyncio.sleep(0.05)
        if frontends.flag_error is not None:
            raise frontends.flag_error
        missing = "; ".join(f"{w.url}: {w.problem}" for w in registry.workers.values() if w.problem)
        if time.monotonic() > started_s + timeout_s:
            raise StartupError(f"The workers did not come up in {timeout_s:g} s ({missing}); check their logs.")
        if time.monotonic() > reminded_s + _REMINDER_S:
            reminded_s = time.monotonic()
            logger.info("Waiting for %s", missing)


def _workers_router(registry: WorkerRegistry) -> APIRouter:
    router = APIRouter()

    def find(worker_id: str) -> RemoteWorker:
        if worker_id not in registry.workers:
            raise RequestError("No worker has that id; GET /workers lists them.", status=404)
        return registry.workers[worker_id]

    @router.get("/workers")
    async def list_workers() -> Response:
        return json_response(
            {"workers": list(map(_describe, registry.workers.values())), "total": len(registry.workers)}
        )

    @router.get("/workers/{worker_id}")
    async def get_worker(worker_id: str) -> Response:
        return json_response(_describe(find(worker_id)))

    async def add_worker(new: NewWorker) -> Json:
        try:
            await HostChecker().check(filter(None, [urlsplit(new.url).hostname]))
        except ValueError as error:
            raise RequestError(f"{new.url!r} is not a worker's URL: {error}.", param="url") from None
        worker = registry.add(
            new.url, Mode.PREFILL if new.worker_type == "prefill" else Mode.DECODE, new.bootstrap_port
        )
        return {"status": "accepted", "worker_id": worker.id, "url": worker.url}

    json_route(router, "/workers", NewWorker, add_worker, status=202)

    @router.delete("/workers/{worker_id}", status_code=202)
    async def remove_worker(worker_id: str) -> Response:
        registry.remove(find(worker_id))
        return json_response({"status": "accepted", "worker_id": worker_id}, 202)

    return router


def _describe(worker: RemoteWorker) -> Json:
    return {
        "id": worker.id,
        "url": worker.url,
        "worker_type": worker.role,
        "is_healthy": worker.problem is None,
        "problem": worker.problem,
        "load": worker.assigned_tokens,
        "bootstrap_port": (worker.bootstrap_port or None) if worker.role is Mode.PREFILL else None,
    }
