"""Starts workers behind a gateway, and holds conversations with them."""

import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from baton.bench_serving.client import RequestOutcome, StreamingClient
from baton.bench_serving.load import run_load
from baton.bench_serving.words import load_words
from baton.bench_serving.workloads import Author, Conversation
from baton.utils.errors import StartupError
from benchmark.common.processes import Server, free_ports, until_healthy

_START_TIMEOUT_S = 900  # FlashInfer may have to compile
_SILENCE_S = 30  # no worker fails here, so one that is slow must not count as lost


@dataclass(frozen=True)
class WorkerSpec:
    """The disaggregation mode, flags and cores of one worker."""

    mode: str
    flags: Sequence[object] = ()
    cores: Sequence[int] = ()


def on_two_cores(first_mode: str, second_mode: str, second_flags: Sequence[object] = ()) -> list[WorkerSpec]:
    """Two workers with one core each. The gateway and the benchmark itself go wherever there is room."""
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise StartupError("This part needs two cores.")
    flags = "--device=cpu", "--max-total-tokens=8192"
    return [WorkerSpec(first_mode, flags, cores[:1]), WorkerSpec(second_mode, [*flags, *second_flags], cores[1:2])]


@dataclass(frozen=True)
class Deployment:
    """Running workers, and a client of their gateway."""

    client: StreamingClient
    workers: Sequence[Server]
    gateway: Server

    @property
    def url(self) -> str:
        return self.gateway.url

    async def converse(
        self, conversations: Sequence[Conversation], arrivals_s: Sequence[float], max_concurrency: int | None = None
    ) -> list[list[RequestOutcome]]:
        run = await run_load(self.client, conversations, arrivals_s, max_concurrency)
        for outcome in run.outcomes:
            if outcome.failure:
                raise RuntimeError(f"A request failed as {outcome.failure}: {outcome.detail}")
        return run.conversations

    async def moved_bytes(self) -> int:
        """The KV bytes handed off so far. Raises if a hand-off failed, as the figures would then be the fallback's."""
        metrics = await self.workers[-1].metrics()
        if fallbacks := metrics.get("baton:handoff_fallbacks_total"):
            raise RuntimeError(f"{fallbacks} hand-offs failed.")
        return metrics.get("baton:handoff_bytes_total", 0)


class Rig:
    """Starts deployments of one model, and scales the lengths of a workload."""

    def __init__(
        self, session: aiohttp.ClientSession, model: Path, logs: Path, flags: Sequence[str], divisor: int
    ) -> None:
        self.model = model
        self._session = session
        self._logs = logs
        self._flags = flags
        self._divisor = divisor
        self._ports = free_ports()

    def scaled(self, tokens: int) -> int:
        return max(2, tokens // self._divisor)

    def author(self, seed: object) -> Author:
        return Author(load_words(str(self.model)), seed)

    @asynccontextmanager
    async def deploy(self, specs: Sequence[WorkerSpec], *gateway_flags: object) -> AsyncIterator[Deployment]:
        """Starts the workers, of which the last decodes, and a gateway. Every log is shown if anything fails."""
        with ExitStack() as stack:
            workers = [stack.enter_context(self._worker(spec)) for spec in specs]
            roles = ["prefill" if spec.mode == "prefill" else "decode" for spec in specs]
            routing = [f"--{role}={worker.url}" for role, worker in zip(roles, workers, strict=True)]
            arguments = ["-m", "baton.launch_router", *routing, f"--worker-timeout={_SILENCE_S}", *gateway_flags]
            gateway = stack.enter_context(Server(self._session, "gateway", arguments, next(self._ports), self._logs))
            try:
                await until_healthy(workers, gateway, _START_TIMEOUT_S)
                # A special token would otherwise send no event, which would look like a stall.
                fields = {"skip_special_tokens": False}
                yield Deployment(
                    StreamingClient(self._session, gateway.url, "any", is_chat=True, extra_fields=fields),
                    workers,
                    gateway,
                )
            except Exception:
                for server in (*workers, gateway):
                    print(f"--- {server.name}\n{server.log_tail()}", file=sys.stderr)
                raise

    def _worker(self, spec: WorkerSpec) -> Server:
        port = next(self._ports)
        own = {"mode": spec.mode, "bootstrap-port": next(self._ports), "peer-timeout": _SILENCE_S}
        handoff = [f"--disaggregation-{name}={value}" for name, value in own.items()]
        arguments = ["-m", "baton.launch_server", "--model-path", self.model, *handoff, *spec.flags, *self._flags]
        return Server(self._session, f"{spec.mode}-{port}", arguments, port, self._logs, spec.cores)
