"""Starts a gateway."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import aiohttp

from baton.config.response_store import ResponseStoreArgs
from baton.core.config import Targets
from baton.server.app import build_app
from baton.server.gateway.fleet_metrics import share_counts
from baton.server.gateway.frontends import Frontends
from baton.server.gateway.label_selectors import PodSelectors
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.router import Router
from baton.server.gateway.routes import workers_router
from baton.server.gateway.session import Credentials, peer_socket
from baton.server.group import FrontEndGroup, Member
from baton.server.observe.observer import ObserverOptions
from baton.server.relay import PROOF_HEADER, gateway_proof
from baton.server.serve import Service, run_other_front_end
from baton.utils.auth import NO_KEYS, Keys
from baton.utils.errors import RequestError, StartupError
from baton.utils.logs import LogArgs
from baton.utils.modes import Mode

if TYPE_CHECKING:
    from baton.server.gateway.discovery import Discovery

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
    targets: Targets | None = None  # if given, roles follow the load
    pods: PodSelectors | None = None  # if given, workers are also discovered
    checks_names: bool = False  # of requests, even while there is one model
    storing: ResponseStoreArgs = field(default_factory=ResponseStoreArgs)
    front_ends: int = 1
    logs: LogArgs = field(default_factory=LogArgs)  # for the front ends after the first


@asynccontextmanager
async def start_gateway(config: GatewayConfig) -> AsyncIterator[Service]:
    """Starts all of its front ends. Each is a whole gateway, with its own connection to every worker."""
    async with FrontEndGroup.start(config.front_ends, __name__, config) as group, _start(config, group) as service:
        yield service


def _join(config: GatewayConfig, group: FrontEndGroup, member: Member) -> AbstractAsyncContextManager[Service]:
    config.logs.start_logging(f"{Mode.GATEWAY} front end {group.number}")
    if logging.getLogger(__package__).getEffectiveLevel() == logging.INFO:  # the first tells what becomes of workers
        logging.getLogger(__package__).setLevel(logging.WARNING)
    return _start(config, group)


@asynccontextmanager
async def _start(config: GatewayConfig, group: FrontEndGroup) -> AsyncIterator[Service]:
    connector = aiohttp.TCPConnector(limit=0, socket_factory=peer_socket)
    headers = {PROOF_HEADER: gateway_proof(config.secret, config.keys)}
    middlewares = [Credentials(config.keys)]
    async with aiohttp.ClientSession(connector=connector, middlewares=middlewares, headers=headers) as session:
        registry = WorkerRegistry(session, config.worker_timeout_s, config.secret)
        router = Router(registry, config.local_prefill_tokens, config.targets)
        parsers = {"tool_call_parser": config.tool_call_parser, "reasoning_parser": config.reasoning_parser}
        frontends = Frontends(
            registry,
            router,
            config.observing,
            {flag: name for flag, name in parsers.items() if name},
            config.checks_names,
            group,
        )
        registry.on_decode = frontends.learn
        failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        discovery = None
        running = [asyncio.create_task(_run(router, failure))]
        try:
            for url, bootstrap_port in config.prefill:
                registry.add(url, Mode.PREFILL, bootstrap_port)
            for url in config.decode:
                registry.add(url, Mode.DECODE)
            if config.pods is not None:
                from baton.server.gateway.discovery import Discovery  # which needs an extra

                discovery = Discovery(config.pods, registry)
                running.append(asyncio.create_task(discovery.run()))
            await _wait_for_workers(registry, frontends, discovery, config.startup_timeout_s)
            if group.is_first and config.keys and not headers[PROOF_HEADER]:
                logger.warning("With only an API key, what decode workers have cached is unknown; see docs/caching.md")
            frontend = frontends.root
            frontends.for_each_model()  # which fixes their order as that of the flags
            settings = {"tp_size": 1, "pp_size": 1}
            own = workers_router(registry, router.balancer, group)
            share_counts(registry, group)
            app = build_app(frontend, settings, config.storing, own, config.keys, config.secret)
            yield Service(app, frontend, failure)
        except RequestError as error:
            raise StartupError(error.message) from None
        finally:
            for task in running:
                task.cancel()
            await registry.close()
            await asyncio.wait(running)
            router.close()
            frontends.close()


async def _run(router: Router, failure: asyncio.Future[str]) -> None:
    try:
        await router.run()
    except Exception as error:
        logger.exception("The gateway has failed")
        failure.set_result(f"The gateway has failed: {error!r}.")


async def _wait_for_workers(
    registry: WorkerRegistry, frontends: Frontends, discovery: "Discovery | None", timeout_s: float
) -> None:
    """Waits until a worker of each role is up. Prefill workers are waited for only while they are loading."""

    def awaits_prefill() -> bool:
        is_loading = any(worker.is_starting for worker in registry.workers.values() if worker.role is Mode.PREFILL)
        return is_loading and not registry.usable(Mode.PREFILL)

    started_s = reminded_s = time.monotonic()
    if discovery is not None:
        await discovery.first_try()
    while not registry.usable(Mode.DECODE) or awaits_prefill() or registry.has_untried:
        await asyncio.sleep(0.05)
        if frontends.flag_error is not None:
            raise frontends.flag_error
        problems = [f"{w.url}: {w.problem}" for w in registry.workers.values() if w.problem]
        if discovery is not None and discovery.problem:
            problems.append(f"discovery: {discovery.problem}")
        missing = "; ".join(problems)
        if time.monotonic() > started_s + timeout_s:
            raise StartupError(f"The workers did not come up in {timeout_s:g} s ({missing}); check their logs.")
        if time.monotonic() > reminded_s + _REMINDER_S:
            reminded_s = time.monotonic()
            logger.info("Waiting for %s", missing)


if __name__ == "__main__":
    run_other_front_end(GatewayConfig, _join)
