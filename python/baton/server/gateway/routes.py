"""The gateway's routes that list, add and remove workers."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Response
from pydantic import Field

from baton.server.api.http import json_response, json_route
from baton.server.api.parsing import Json, Schema
from baton.server.gateway.balancer import Balancer
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.peers import HostChecker


class NewWorker(Schema):
    """The body of `POST /workers`."""

    url: Annotated[str, Field(max_length=2048, pattern=r"^[!-~]+$")]
    worker_type: Literal["prefill", "decode", "regular"] = "regular"
    bootstrap_port: Annotated[int, Field(ge=1, le=65535)] | None = None


def workers_router(registry: WorkerRegistry, balancer: Balancer | None) -> APIRouter:
    router = APIRouter()

    def find(worker_id: str) -> RemoteWorker:
        if worker_id not in registry.workers:
            raise RequestError("No worker has that id; GET /workers lists them.", status=404)
        return registry.workers[worker_id]

    @router.get("/workers")
    async def list_workers() -> Response:
        workers = list(map(_describe, registry.workers.values()))
        needed = {model: balancer.needed_workers(model) for model in registry.models()} if balancer else {}
        return json_response({"workers": workers, "total": len(workers), "needed_workers": needed})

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
    load, greeting = worker.load, worker.greeting
    is_reporting = load.total_tokens > 0  # the load of one that is not connected is empty
    return {
        "id": worker.id,
        "url": worker.url,
        "worker_type": worker.role,
        "is_healthy": worker.problem is None,
        "problem": worker.problem,
        "load": worker.assigned_tokens,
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
