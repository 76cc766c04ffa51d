"""Workers and gateways as child processes of a benchmark."""

import asyncio
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from baton.server.serve import READY_PREFIX
from baton.utils.process import signal_when_parent_dies
from benchmark import ROOT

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


def process_kind(process: psutil.Process) -> str:
    """Returns "engine", "launcher" or "rank" by the process's name, and "front end" for that and its subprocesses."""
    return next(
        (kind for kind in ("engine", "launcher", "rank") if process.name().startswith(f"baton-{kind}")), "front end"
    )


def python_path(*folders: Path) -> dict[str, str]:
    """The environment variable that puts `folders` first on a child's module path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))}


@contextmanager
def serving(arguments: Sequence[object], environment: Mapping[str, str] | None = None) -> Iterator[psutil.Process]:
    """Runs Python with `arguments`. Enters as soon as it prints a server's ready line, and interrupts it on exit."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, **(environment or {})},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=partial(signal_when_parent_dies, signal.SIGKILL),
    ) as process:
        try:
            if not any(line.startswith(READY_PREFIX) for line in process.stdout or ()):
                raise RuntimeError(f"`{shlex.join(command)}` did not start; its own message is above.")
            yield psutil.Process(process.pid)
        finally:
            process.send_signal(signal.SIGINT)


class Server:
    """A worker or gateway as real processes, which can be frozen, killed and started again on the same ports.

    As a context manager, it starts on entry and is killed on exit. It has one thread for each of `cores`, or one.
    """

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

    def start(self, *more_flags: str) -> None:
        """Starts it in a session of its own, so that Ctrl-C reaches only the benchmark. It dies when the benchmark
        does. `more_flags` stay for later starts.
        """
        self._command += more_flags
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

    async def drain(self, timeout_s: float) -> None:
        """Sends SIGTERM, and waits until it has exited by itself."""
        self._child.terminate()
        if status := await asyncio.to_thread(self._child.wait, timeout_s):
            raise RuntimeError(f"{self.name} exited with status {status}:\n{self.log_tail()}")
        self.kill()

    def log_tail(self) -> str:
        return self._log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]

    async def until_ready(self, timeout_s: float = START_TIMEOUT_S) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not await self._is_healthy():
            if self._child.poll() is not None or time.monotonic() > deadline_s:
                raise RuntimeError(f"{self.name} did not become ready:\n{self.log_tail()}")
            await asyncio.sleep(0.2)
        self.processes = self._process_tree()

    def signal(self, number: signal.Signals) -> None:
        for process in self.processes or self._process_tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self._child.wait()
        self.processes = []

    async def get(self, route: str) -> Any:
        async with self._session.get(self.url + route, timeout=_ANSWER_TIMEOUT, raise_for_status=True) as response:
            return await response.json()

    async def post(self, route: str, body: object) -> None:
        async with self._session.post(self.url + route, json=body, timeout=_ANSWER_TIMEOUT, raise_for_status=True):
            pass

    async def metrics(self, **labels: str) -> dict[str, int]:
        """Each series that has these labels, summed over its others."""
        async with self._session.get(f"{self.url}/metrics", timeout=_ANSWER_TIMEOUT, raise_for_status=True) as response:
            lines = (await response.text()).splitlines()
        # The histograms are most of the text, and parsing them would hold up the timing of the streams.
        wanted = "\n".join(line for line in lines if "_bucket{" not in line and not line.startswith("#"))
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                totals[sample.name] += int(sample.value) * (labels.items() <= sample.labels.items())
        return dict(totals)

    async def metric(self, name: str, **labels: str) -> int:
        return (await self.metrics(**labels))[name]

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

    def _process_tree(self) -> list[psutil.Process]:
        if self._child.poll() is not None:
            return []
        parent = psutil.Process(self._child.pid)
        return [parent, *parent.children(recursive=True)]


async def until_healthy(workers: Sequence[Server], gateway: Server, timeout_s: float = START_TIMEOUT_S) -> None:
    """Waits until every worker is ready, and the gateway knows it."""
    for server in (*workers, gateway):
        await server.until_ready(timeout_s)
    async with asyncio.timeout(timeout_s):
        while not all(worker["is_healthy"] for worker in (await gateway.get("/workers"))["workers"]):
            await asyncio.sleep(0.1)
