"""The gateway's routes that list, add and remove workers."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Response
from msgspec import Struct
from pydantic import Field

from baton.server.api.http import json_response, json_route
from baton.server.api.parsing import Json, Schema
from baton.server.gateway.balancer import Balancer
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.server.group import FrontEndGroup
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.peers import HostChecker


class NewWorker(Schema):
    """The body of `POST /workers`."""

    url: Annotated[str, Field(max_length=2048, pattern=r"^[!-~]+$")]
    worker_type: Literal["prefill", "decode", "regular"] = "regular"
    bootstrap_port: Annotated[int, Field(ge=1, le=65535)] | None = None


class _WorkerAdded(Struct, frozen=True):
    """Tells the other front ends of a new worker."""

    url: str
    role: Mode
    bootstrap_port: int | None


class _WorkerRemoved(Struct, frozen=True):
    """Tells the other front ends of a worker's removal."""

    url: str


class _AssignedTokens(Struct, frozen=True):
    """Asks another front end for the tokens that it has given each worker, by URL."""


def workers_router(registry: WorkerRegistry, balancer: Balancer | None, group: FrontEndGroup) -> APIRouter:
    router = APIRouter()

    def follow_addition(added: _WorkerAdded) -> None:
        with suppress(RequestError):  # discovery has found it meanwhile
            registry.add(added.url, added.role, added.bootstrap_port)

    def follow_removal(removed: _WorkerRemoved) -> None:
        for worker in [worker for worker in registry.workers.values() if worker.url == removed.url]:
            registry.remove(worker)

    async def describe(workers: Iterable[RemoteWorker]) -> list[Json]:
        others = await group.poll_others(_AssignedTokens(), dict[str, int])
        return [_describe(worker, sum(other.get(worker.url, 0) for other in others)) for worker in workers]

    group.handle(_WorkerAdded, follow_addition)
    group.handle(_WorkerRemoved, follow_removal)
    group.handle(_AssignedTokens, lambda _: {w.url: w.assigned_tokens for w in registry.workers.values()})

    def find(worker_id: str) -> RemoteWorker:
        if worker_id not in registry.workers:
            raise RequestError("No worker has that id; GET /workers lists them.", status=404)
        return registry.workers[worker_id]

    @router.get("/workers")
    async def list_workers() -> Response:
        workers = await describe(registry.workers.values())
        needed = {model: balancer.needed_workers(model) for model in registry.models()} if balancer else {}
        return json_response({"workers": workers, "total": len(workers), "needed_workers": needed})

    @router.get("/workers/{worker_id}")
    async def get_worker(worker_id: str) -> Response:
        return json_response((await describe([find(worker_id)]))[0])

    async def add_worker(new: NewWorker) -> Json:
        try:
            await HostChecker().check(filter(None, [urlsplit(new.url).hostname]))
        except ValueError as error:
            raise RequestError(f"{new.url!r} is not a worker's URL: {error}.", param="url") from None
        worker = registry.add(
            new.url, Mode.PREFILL if new.worker_type == "prefill" else Mode.DECODE, new.bootstrap_port
        )
        group.announce(_WorkerAdded(worker.url, worker.role, new.bootstrap_port))
        await group.settle()
        return {"status": "accepted", "worker_id": worker.id, "url": worker.url}

    json_route(router, "/workers", NewWorker, add_worker, status=202)

    @router.delete("/workers/{worker_id}", status_code=202)
    async def remove_worker(worker_id: str) -> Response:
        registry.remove(worker := find(worker_id))
        group.announce(_WorkerRemoved(worker.url))
        await group.settle()
        return json_response({"status": "accepted", "worker_id": worker_id}, 202)

    return router


def _describe(worker: RemoteWorker, assigned_by_others: int) -> Json:
    load, greeting = worker.load, worker.greeting
    is_reporting = load.total_tokens > 0  # the load of one that is not connected is empty
    return {
        "id": worker.id,
        "url": worker.url,
        "worker_type": worker.role,
        "is_healthy": worker.problem is None,
        "problem": worker.problem,
        "load": worker.assigned_tokens + assigned_by_others,
        "bootstrap_port": (worker.bootstrap_port or None) if worker.role is Mode.PREFILL else None,
        "state": worker.state,
        "model": greeting.card.served_model_name if greeting else None,
        "weight_version": worker.weights.version if greeting else None,
        "weights_digest": worker.weights.digest if greeting else None,
        "running": load.running if is_reporting else None,
        "waiting": load.waiting if is_reporting else None,
        "cache_usage": load.usage if is_reporting else None,
        "host_cache_usage": load.host_used_tokens / load.host_total_tokens if load.host_total_tokens else None,
        "ttft_ms": worker.ttft_s and worker.ttft_s * 1e3,
        "tpot_ms": worker.tpot_s and worker.tpot_s * 1e3,
        "role_changes": worker.role_changes,
    }
