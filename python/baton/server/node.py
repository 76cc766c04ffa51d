"""What `launch_server` runs on each node of a worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from starlette.types import ASGIApp

from baton.config.server_args import ServerArgs
from baton.server.admin_routes import admin_router
from baton.server.app import build_app, shared_routers
from baton.server.local import LocalWorker, start_other_node, start_worker
from baton.server.relay import relay_router
from baton.server.serve import Service, serve, supervise
from baton.utils.auth import Keys, take_keys
from baton.utils.cors import read_origins
from baton.utils.net import HEAD_TIMEOUT_S, listen


async def run_node(args: ServerArgs) -> int:
    args.start_logging(args.log_name)
    keys = take_keys(args.api_key, args.admin_api_key)
    args = replace(args, api_key=keys.user or None, admin_api_key=keys.admin or None)
    if args.node_rank:
        return await _run_other_node(args)
    return await serve(args.host, args.port, _start(args, keys), read_origins(args.allowed_origins))


@asynccontextmanager
async def _start(args: ServerArgs, keys: Keys) -> AsyncIterator[Service]:
    async with start_worker(args) as worker:
        yield Service(worker_app(worker, keys, args.peer_secret), worker.frontend, worker.engine.failure)


def worker_app(worker: LocalWorker, keys: Keys, peer_secret: str) -> ASGIApp:
    own = [relay_router(worker, peer_secret), admin_router(worker)]
    return build_app(worker.frontend, [*shared_routers(worker.frontend, worker.settings), *own], keys, is_worker=True)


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
        return await supervise(death, lambda: asyncio.wait([death]), may_end_draining=True)
