"""A server as real processes, which can be frozen, killed and started again on the same ports."""

import asyncio
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.utils.process import signal_when_parent_dies

HOST = "127.0.0.1"
START_TIMEOUT_S = 180
_ANSWER_TIMEOUT = aiohttp.ClientTimeout(total=30)
_LOG_TAIL_CHARACTERS = 4000
# Below those that the kernel gives to outgoing connections, one of which could take a port during a restart.
_PORTS = range(10_000, 20_000)


def free_ports() -> Iterator[int]:
    for port in random.sample(_PORTS, len(_PORTS)):
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            continue
        yield port


class Server:
    """As a context manager, it starts on entry and is killed on exit. It has one thread for each of `cores`, or one."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        name: str,
        arguments: Sequence[object],
        port: int,
        logs: Path,
        cores: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.url = f"http://{HOST}:{port}"
        self.processes: list[psutil.Process] = []  # the front end, and then its children; known once it is ready
        self._session = session
        self._command = [sys.executable, *map(str, arguments), "--host", HOST, "--port", str(port)]
        self._log = logs / f"{name}.log"
        self._cores = cores

    def __enter__(self) -> Self:
        self._log.write_bytes(b"")
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def start(self) -> None:
        """In a session of its own, so that Ctrl-C reaches only the benchmark; it dies with us even on SIGKILL."""
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"OMP_NUM_THREADS": str(len(self._cores) or 1)},
                start_new_session=True,
                preexec_fn=self._confine,
            )

    def log_tail(self) -> str:
        return self._log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]

    async def until_ready(self, timeout_s: float = START_TIMEOUT_S) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not await self._is_healthy():
            if self._child.poll() is not None or time.monotonic() > deadline_s:
                raise RuntimeError(f"{self.name} did not become ready:\n{self.log_tail()}")
            await asyncio.sleep(0.2)
        self.processes = self._family()

    def signal(self, number: signal.Signals) -> None:
        for process in self.processes or self._family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._child.wait()
        self.processes = []

    async def get(self, route: str) -> Any:
        async with self._session.get(self.url + route, timeout=_ANSWER_TIMEOUT, raise_for_status=True) as response:
            return await response.json()

    async def metrics(self) -> dict[str, int]:
        """Each series, summed over its labels."""
        async with self._session.get(f"{self.url}/metrics", timeout=_ANSWER_TIMEOUT, raise_for_status=True) as response:
            lines = (await response.text()).splitlines()
        # The histograms are most of the text, and parsing them would hold up the timing of the streams.
        wanted = "\n".join(line for line in lines if "_bucket{" not in line and not line.startswith("#"))
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                totals[sample.name] += int(sample.value)
        return dict(totals)

    def _confine(self) -> None:
        signal_when_parent_dies(signal.SIGKILL)
        if self._cores:
            os.sched_setaffinity(0, self._cores)

    async def _is_healthy(self) -> bool:
        try:
            async with self._session.get(f"{self.url}/health", timeout=_ANSWER_TIMEOUT) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    def _family(self) -> list[psutil.Process]:
        if self._child.poll() is not None:
            return []
        parent = psutil.Process(self._child.pid)
        return [parent, *parent.children(recursive=True)]
