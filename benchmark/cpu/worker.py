"""Baton in the comparison: a worker of its own, which streams its replies over HTTP."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from benchmark.common.processes import HOST, free_ports, serving
from benchmark.cpu.timing import Prompts, Timing, from_arrivals

_CHANCE_HIT_TOKENS = 4  # with small pages, random prompts may share fewer than this


@dataclass(frozen=True)
class Worker:
    """A running worker."""

    url: str
    process: psutil.Process

    def __call__(self, prompts: Prompts, new_tokens: int) -> Timing:
        return asyncio.run(self._batch(prompts, new_tokens))

    @property
    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def resident_mib(self) -> float:
        return sum(process.memory_info().rss for process in self.family) / 2**20

    def idle_cores(self, seconds: float) -> float:
        """The share of a core that all its processes use, with nothing to do."""
        family = self.family

        def used_s() -> float:
            return sum(times.user + times.system for times in (process.cpu_times() for process in family))

        before_s = used_s()
        time.sleep(seconds)
        return (used_s() - before_s) / seconds

    async def _batch(self, prompts: Prompts, new_tokens: int) -> Timing:
        params = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}

        async def stream(prompt: list[int]) -> tuple[list[float], list[int]]:
            body, events = {"input_ids": prompt, "sampling_params": params, "stream": True}, []
            async with session.post(f"{self.url}/generate", json=body, raise_for_status=True) as response:
                events += [(time.perf_counter() - began_s, line) async for line in response.content]
            arrivals_s: list[float] = []
            for time_s, event in ((time_s, json.loads(line[5:])) for time_s, line in events if b"{" in line):
                arrivals_s += [time_s] * (event["meta_info"]["completion_tokens"] - len(arrivals_s))
            if event["meta_info"]["cached_tokens"] >= _CHANCE_HIT_TOKENS:
                raise RuntimeError("A prompt hit the prefix cache, so its time would flatter the engine.")
            return arrivals_s, event["output_ids"]

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            began_s = time.perf_counter()
            arrivals_s, replies = zip(*await asyncio.gather(*map(stream, prompts)), strict=True)
        return from_arrivals(arrivals_s, list(replies), new_tokens)


@contextmanager
def start(folder: Path, flags: Sequence[str]) -> Iterator[Worker]:
    port = next(free_ports())
    own = "--model-path", folder, "--device=cpu", "--host", HOST, "--port", port, "--log-level=warning"
    with serving(["-m", "baton.launch_server", *own, *flags]) as process:
        yield Worker(f"http://{HOST}:{port}", process)
