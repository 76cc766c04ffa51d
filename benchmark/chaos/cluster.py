"""The chaos run's workers and gateway, and the readings of their metrics and memory."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

import aiohttp
import psutil

from baton.core.arithmetic import cdiv
from benchmark.chaos.record import ProcessInfo, RunRecord
from benchmark.common.output import MIB
from benchmark.common.processes import Server, free_ports, process_kind, until_healthy

PAGE_TOKENS = 16
_WORKERS_PER_ROLE = 2
_WORKER_FLAGS = {
    "--page-size": PAGE_TOKENS,
    "--max-total-tokens": 8192,  # full within seconds, so that blocks are evicted and reused all the time
    "--chunked-prefill-size": 64,  # a hand-off then has several pieces, between which a fault can land
    "--disaggregation-transfer-backend": "tcp",
    "--served-model-name": "tiny",
}
_COUNTERS = {
    "resumes": "baton:resumed_streams_total",
    "fallbacks": "baton:handoff_fallbacks_total",
    "migrations": "baton:migrations_total",
    "role_changes": "baton:role_changes_total",
}
_REQUEST_GAUGES = (
    "sglang:num_running_reqs",
    "sglang:num_queue_reqs",
    "sglang:num_prefill_bootstrap_queue_reqs",
    "sglang:num_prefill_inflight_queue_reqs",
    "sglang:num_decode_prealloc_queue_reqs",
    "sglang:num_decode_transfer_queue_reqs",
)
_IDLE_TIMEOUT_S = 10


def version_flags(model: Path) -> list[str]:
    """A version is named after its folder."""
    return [f"--model-path={model}", f"--weight-version={model.name}"]


def worker_arguments(model: Path) -> list[str]:
    return ["-m", "baton.launch_server", *version_flags(model), "--device", "cpu", "--dtype", "float32"]


class Cluster:
    """The running workers, by role, and their gateway."""

    def __init__(self, workers: dict[str, list[Server]], gateway: Server) -> None:
        self.workers = workers  # by role
        self.gateway = gateway
        self._all_workers = [*workers["prefill"], *workers["decode"]]
        self._latest_metrics: dict[int, dict[str, int]] = {}  # by process, as a restart resets the counters

    async def until_healthy(self) -> None:
        await until_healthy(self._all_workers, self.gateway)

    async def counts(self) -> dict[str, int]:
        """Counts the events of `_COUNTERS` over all processes so far. A dead process counts as it was last read."""
        for server in (self.gateway, *self._all_workers):
            self._latest_metrics[server.processes[0].pid] = await server.metrics()
        return {
            name: sum(metrics.get(series, 0) for metrics in self._latest_metrics.values())
            for name, series in _COUNTERS.items()
        }

    async def held_once_idle(self) -> dict[str, int]:
        deadline_s = time.monotonic() + _IDLE_TIMEOUT_S
        while any((held := await self._held()).values()) and time.monotonic() < deadline_s:
            await asyncio.sleep(0.2)
        return held

    async def watch_memory(self, record: RunRecord) -> NoReturn:
        while True:
            for server in (*self._all_workers, self.gateway):
                for process in server.processes:
                    with suppress(psutil.NoSuchProcess):
                        info = ProcessInfo(server.name, process_kind(process), process.pid)
                        if resident_bytes := process.memory_info().rss:  # a dying process has none
                            record.memory[info].append((record.now_s(), resident_bytes / MIB))
            await asyncio.sleep(1)

    async def _held(self) -> dict[str, int]:
        scrapes = [await worker.metrics() for worker in self._all_workers]
        tokens = sum(metrics["sglang:num_used_tokens"] + metrics["baton:quarantined_tokens"] for metrics in scrapes)
        requests = sum(metrics[gauge] for metrics in scrapes for gauge in _REQUEST_GAUGES)
        return {"blocks": cdiv(tokens, PAGE_TOKENS), "requests": requests}


@asynccontextmanager
async def start_cluster(session: aiohttp.ClientSession, model: Path, logs: Path) -> AsyncIterator[Cluster]:
    ports = free_ports()
    workers: dict[str, list[Server]] = {"prefill": [], "decode": []}
    routing: list[object] = ["-m", "baton.launch_router"]
    with ExitStack() as stack:
        for role, servers in workers.items():
            for index in range(_WORKERS_PER_ROLE):
                flags = _WORKER_FLAGS | {"--disaggregation-mode": role, "--disaggregation-bootstrap-port": next(ports)}
                arguments = [*worker_arguments(model), *(f"{name}={value}" for name, value in flags.items())]
                arguments.append("--enable-pd-role-switch")
                servers.append(stack.enter_context(Server(session, f"{role}-{index}", arguments, next(ports), logs)))
                routing += [f"--{role}", servers[-1].url]
        cluster = Cluster(workers, stack.enter_context(Server(session, "gateway", routing, next(ports), logs)))
        await cluster.until_healthy()
        yield cluster
