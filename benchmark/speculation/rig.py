"""Starts workers, and times and counts what they do."""

import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from benchmark.common.output import Json
from benchmark.common.processes import Server, free_ports

FIXED = "--disable-adaptive-speculation"


def drafting(algorithm: str, draft: Path | None = None) -> list[object]:
    return ["--speculative-algorithm", algorithm, *(["--speculative-draft-model-path", draft] if draft else [])]


def sampling(new_tokens: int, **others: object) -> Json:
    return {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True, **others}


@dataclass(frozen=True)
class Measurement:
    """The time, the replies and the draft counters of one run."""

    seconds: float
    results: Sequence[Json]
    verifications: int
    accepted: int

    @property
    def replies(self) -> list[list[int]]:
        return [result["output_ids"] for result in self.results]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.replies))

    @property
    def accept_length(self) -> float | None:
        return 1 + self.accepted / self.verifications if self.verifications else None


@dataclass(frozen=True)
class WorkerClient:
    """Sends batches to one worker, and measures them."""

    server: Server
    session: aiohttp.ClientSession

    async def generate(self, body: Json) -> list[Json]:
        """`body` holds a batch."""
        async with self.session.post(f"{self.server.url}/generate", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"{self.server.name} answered {response.status}: {await response.text()}")
            results: list[Json] = await response.json()
        return results

    async def flush_cache(self) -> None:
        (await self.session.post(f"{self.server.url}/flush_cache?timeout=30", raise_for_status=True)).release()

    async def measure(self, work: Awaitable[Sequence[Json]]) -> Measurement:
        before = await self.server.metrics()
        began_s = time.perf_counter()
        results = await work
        seconds, after = time.perf_counter() - began_s, await self.server.metrics()
        if any(result["meta_info"]["finish_reason"]["type"] != "length" for result in results):
            raise RuntimeError("A reply ended early, so the runs did not do the same work.")
        counters = "baton:draft_verifications_total", "baton:accepted_drafts_total"
        return Measurement(seconds, results, *(after[name] - before[name] for name in counters))


class Rig:
    """Starts workers with the benchmark's flags, and scales the lengths of a workload."""

    def __init__(self, session: aiohttp.ClientSession, folder: Path, flags: Sequence[str], scale: float) -> None:
        self.folder = folder
        self.ports = free_ports()
        self._session = session
        self._flags = flags
        self._scale = scale

    def scaled(self, tokens: int) -> int:
        return max(2, round(tokens * self._scale))

    @asynccontextmanager
    async def worker(self, model: Path, *flags: Any) -> AsyncIterator[WorkerClient]:
        port, arguments = next(self.ports), ["-m", "baton.launch_server", "--model-path", model, *flags, *self._flags]
        with Server(self._session, f"worker-{port}", arguments, port, self.folder) as server:
            await server.until_ready()
            yield WorkerClient(server, self._session)
