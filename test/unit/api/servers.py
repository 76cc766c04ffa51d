"""A worker's and a gateway's whole HTTP side in this process, over a back end that says its lines."""

import asyncio
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass

import requests

from baton.core.messages import Weights
from baton.server.gateway.service import GatewayConfig, start_gateway
from baton.server.local import LocalWorker
from baton.server.node import worker_app
from baton.server.serve import AppSwitch, Service, serving
from baton.utils.auth import NO_KEYS
from support.servers import bearer, free_port
from unit.api.actor import Stage


class Backend(Stage):
    is_busy = is_paused = False
    weights = Weights()

    async def flush_cache(self):
        return True


@dataclass
class Running:
    port: int
    service: Service

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def routes(self):
        """Every method and path in the server's own table."""
        return sorted((method, route.path_format) for route in self.service.app.routes for method in route.methods)

    def call(self, method, path, key=None, **options):
        return requests.request(method, self.url + path, headers=bearer(key), timeout=10, **options)


@contextmanager
def _in_thread(starting, origins=()):
    port, started = free_port(), Future()

    async def run():
        try:
            async with serving("127.0.0.1", port, starting, AppSwitch(origins)) as service:
                stop, loop = asyncio.Event(), asyncio.get_running_loop()
                started.set_result((service, lambda: loop.call_soon_threadsafe(stop.set)))
                await stop.wait()
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=(run(),), daemon=True)
    thread.start()
    service, stop = started.result(30)
    try:
        yield Running(port, service)
    finally:
        stop()
        thread.join()


@asynccontextmanager
async def _start_worker(keys, secret):
    backend = Backend()
    backend.reset("hello")
    parts = LocalWorker(backend.frontend, backend, {}, {"hicache_storage_backend": None})
    with closing(backend.frontend):
        yield Service(worker_app(parts, keys, secret), backend.frontend, asyncio.Future())


def worker(keys=NO_KEYS, secret="", origins=()):
    return _in_thread(_start_worker(keys, secret), origins)


def gateway(decode, keys=NO_KEYS, startup_timeout_s=10, **options):
    config = GatewayConfig((), (decode.url,), startup_timeout_s=startup_timeout_s, keys=keys, **options)
    return _in_thread(start_gateway(config))
