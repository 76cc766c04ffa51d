"""What `launch_server` runs on each node of a worker, and the admin routes that only a worker has."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from starlette.types import ASGIApp

from baton.config.server_args import ServerArgs
from baton.engine.launch import EXIT_REFUSED, NOT_STARTED
from baton.server.api import admin
from baton.server.api.errors import openai_error
from baton.server.api.http import json_response, json_route
from baton.server.app import build_app
from baton.server.group import FrontEndGroup, Member
from baton.server.local import FrontEndSettings, LocalWorker, join_worker, start_other_node, start_worker
from baton.server.relay import relay_router
from baton.server.serve import Service, run_other_front_end, serve, supervise
from baton.utils.auth import Keys, take_keys
from baton.utils.cors import read_origins
from baton.utils.errors import RequestError
from baton.utils.net import HEAD_TIMEOUT_S, listen

_POST, _GET_OR_POST = ("POST",), ("GET", "POST")
_ADMIN_ROUTES: dict[str, tuple[type[admin.AdminBody], tuple[str, ...]]] = {
    "/pause_generation": (admin.PauseBody, _POST),
    "/continue_generation": (admin.ContinueBody, _POST),
    "/update_weights_from_disk": (admin.UpdateFromDisk, _POST),
    "/update_weights_from_distributed": (admin.UpdateFromGroup, _POST),
    "/update_weights_from_tensor": (admin.UpdateFromPickle, _POST),
    "/begin_weight_update": (admin.RepackWeights, _POST),
    "/end_weight_update": (admin.RepackWeights, _POST),
    "/post_process_weights": (admin.RepackWeights, _POST),
    "/update_weight_version": (admin.RenameWeights, _POST),
    "/init_weights_update_group": (admin.JoinGroupBody, _POST),
    "/destroy_weights_update_group": (admin.LeaveGroupBody, _POST),
    "/release_memory_occupation": (admin.ReleaseMemory, _GET_OR_POST),
    "/resume_memory_occupation": (admin.ResumeMemory, _GET_OR_POST),
    "/hicache/storage-backend/clear": (admin.ClearStoreBody, _POST),
    "/pd_role_switch": (admin.SwitchRoleBody, _POST),
    "/start_profile": (admin.StartProfileBody, _GET_OR_POST),
    "/stop_profile": (admin.StopProfileBody, _GET_OR_POST),
    "/start_expert_distribution_record": (admin.StartExpertRecord, _GET_OR_POST),
    "/stop_expert_distribution_record": (admin.StopExpertRecord, _GET_OR_POST),
    "/dump_expert_distribution_record": (admin.DumpExpertRecord, _GET_OR_POST),
}


async def run_node(args: ServerArgs) -> int:
    args.start_logging(args.log_name)
    keys = take_keys(args.api_key, args.admin_api_key)
    args = replace(args, api_key=keys.user or None, admin_api_key=keys.admin or None)
    if args.node_rank:
        return await _run_other_node(args)
    return await serve(
        args.host, args.port, _start(args, keys), read_origins(args.allowed_origins), args.tokenizer_worker_num
    )


@asynccontextmanager
async def _start(args: ServerArgs, keys: Keys) -> AsyncIterator[Service]:
    async with start_worker(args) as worker:
        yield Service(worker_app(worker, keys, args.peer_secret), worker.frontend, worker.engine.failure)


@asynccontextmanager
async def _join(settings: FrontEndSettings, group: FrontEndGroup, member: Member) -> AsyncIterator[Service]:
    args = settings.args
    args.start_logging(f"{args.log_name} front end {group.number}".strip())
    async with join_worker(settings, group, socket.socket(fileno=member.engine)) as worker:
        yield Service(worker_app(worker, args.keys, args.peer_secret), worker.frontend, worker.engine.failure)


def worker_app(worker: LocalWorker, keys: Keys, peer_secret: str) -> ASGIApp:
    relay = relay_router(worker, peer_secret, keys)
    return build_app(worker.frontend, worker.settings, worker.storing, _admin_router(worker), keys, relay=relay)


def _admin_router(worker: LocalWorker) -> APIRouter:
    """The routes by which a trainer or an operator pauses a worker, updates its weights or profiles it."""

    async def answer(request: admin.AdminBody) -> Any:
        try:
            reply = await request.apply(worker)
        except RequestError as error:
            if not isinstance(request, admin.TrainerBody):
                raise
            return json_response({"success": False, "message": error.message} | openai_error(error), error.status)
        return PlainTextResponse(reply) if isinstance(reply, str) else reply

    router = APIRouter()

    @router.get("/get_weight_version")
    async def weight_version() -> Response:
        return json_response({"weight_version": worker.engine.weight_version})

    for path, (model, methods) in _ADMIN_ROUTES.items():
        json_route(router, path, model, answer, methods)
    return router


async def _run_other_node(args: ServerArgs) -> int:
    """Lives as long as its ranks, and answers only the probes of a supervisor."""
    from aiohttp import web

    async def is_alive(request: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.get("/health", is_alive), web.get("/health_generate", is_alive)])
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=HEAD_TIMEOUT_S)
    await runner.setup()
    await web.SockSite(runner, listen(args.host, args.port, "--port")).start()
    async with start_other_node(args) as children:
        death = asyncio.ensure_future(children.first_death())
        # Node 0 needs these ranks until it has drained.
        status = await supervise(death, lambda: asyncio.wait([death]), may_end_draining=True)
        return EXIT_REFUSED if status and death.result().endswith(NOT_STARTED) else status


if __name__ == "__main__":
    run_other_front_end(FrontEndSettings, _join)
