"""One workload against a fresh server, and what it cost that server's front ends."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import uvloop

from baton.cluster.up import free_ports
from benchmark.common.output import MIB
from benchmark.common.processes import serving
from benchmark.front_end.client import CHAT, KEY, Tally, Workload, stream_all

BARE, FRONT_END, GATEWAY = "bare ASGI", "front end", "gateway"
_SAMPLE_S = 0.02


@dataclass(frozen=True)
class Cost:
    """The CPU time and memory that one workload cost a server's front ends, together."""

    tokens: int
    events: int
    opening_cpu_s: float  # until all streams are open
    streaming_cpu_s: float
    streaming_s: float
    added_mib: float  # the peak of resident memory, over that of the idle server

    @property
    def cpu_s(self) -> float:
        return self.opening_cpu_s + self.streaming_cpu_s


def measure(server: str, workload: Workload, tokens_per_s: float, route: str = CHAT, front_ends: int = 1) -> Cost:
    port, worker_port = free_ports(2)
    worker = ["-m", "benchmark.front_end.server", "--streams", workload.streams, "--rate", tokens_per_s]
    worker += ["--front-ends", front_ends]
    if server != GATEWAY:
        with serving([*worker, "--port", port, *(["--bare"] if server == BARE else [])]) as process:
            return uvloop.run(_load(process, port, route, workload))
    gateway: list[object] = [
        "-m",
        "baton.launch_router",
        "--decode",
        f"http://127.0.0.1:{worker_port}",
        "--api-key",
        KEY,
    ]
    gateway += ["--log-level", "warning", "--worker-startup-timeout-secs", 10, "--tokenizer-worker-num", front_ends]
    with serving([*worker, "--port", worker_port]), serving([*gateway, "--port", port]) as process:
        return uvloop.run(_load(process, port, route, workload))


async def _load(process: psutil.Process, port: int, route: str, workload: Workload) -> Cost:
    await stream_all(port, route, Workload(1, workload.prompt_tokens, 1), Tally())
    processes = [process, *(child for child in process.children() if child.name() == "baton-front-end")]
    tally, resident = Tally(), [_resident(processes)]
    cpu_s, times_s = [_cpu_s(processes)], []

    def mark() -> None:
        cpu_s.append(_cpu_s(processes))
        times_s.append(time.perf_counter())

    async def mark_first_token() -> None:
        await tally.first_token.wait()
        mark()

    marking, streaming = (
        asyncio.create_task(mark_first_token()),
        asyncio.create_task(stream_all(port, route, workload, tally)),
    )
    while not streaming.done():
        await asyncio.wait([streaming], timeout=_SAMPLE_S)
        resident.append(_resident(processes))
    await streaming
    await marking
    mark()
    (idle, opened, ended), added_mib = cpu_s, (max(resident) - resident[0]) / MIB
    return Cost(tally.tokens, tally.events, opened - idle, ended - opened, times_s[1] - times_s[0], added_mib)


def _cpu_s(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _resident(processes: Sequence[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)
