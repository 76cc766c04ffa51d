"""Supervision of the worker processes of `baton up`."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial

from baton.server.serve import READY_PREFIX
from baton.utils.process import signal_when_parent_dies

logger = logging.getLogger(__name__)

BACK_OFF_S = (1.0, 2.0, 4.0, 8.0)  # before each new start; the next failure is the last
STEADY_S = 60.0  # of serving, after which earlier failures no longer count
_EXIT_TIMEOUT_S = 5
_POLL_S = 0.1


class Supervisor:
    """Runs one worker process, and restarts it with back-off when it ends."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str], cores: Sequence[int]) -> None:
        self.started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()  # the first time
        self._name = name
        self._command = command
        self._environment = environment
        self._cores = cores
        self._ready_s: float | None = None

    @asynccontextmanager
    async def running(self, failure: asyncio.Future[str]) -> AsyncIterator[None]:
        """Keeps the worker running during the body. `failure` gets a message if the worker keeps failing."""
        task = asyncio.create_task(self._supervise(failure))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _supervise(self, failure: asyncio.Future[str]) -> None:
        failures = 0
        while True:
            self._ready_s = None
            try:
                ending = await self._run()
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                ending = f"could not be started ({error})"
            if not self.started.done():  # a mistake in its flags, most likely, which would only repeat
                logger.info("%s %s", self._name, ending)
                self.started.set_result(False)
                return
            has_been_steady = self._ready_s is not None and time.monotonic() - self._ready_s >= STEADY_S
            failures = 1 if has_been_steady else failures + 1
            if failures > len(BACK_OFF_S):
                if not failure.done():
                    failure.set_result(f"{self._name} {ending}, and has now failed {failures} times in a row.")
                return
            logger.warning("%s %s; starting it again in %g s", self._name, ending, BACK_OFF_S[failures - 1])
            await asyncio.sleep(BACK_OFF_S[failures - 1])

    async def _run(self) -> str:
        """Runs the worker once, in its own session: Ctrl-C reaches only us, and we stop the gateway first."""
        process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
            preexec_fn=partial(_confine, self._cores),
        )
        try:
            loop = asyncio.get_running_loop()
            pipe, _ = await loop.connect_read_pipe(lambda: _WorkerLog(self._on_ready), process.stdout)
            with closing(pipe):
                while (status := process.poll()) is None:  # the end of its output is no sign: its children share that
                    await asyncio.sleep(_POLL_S)
        finally:
            _stop(process)
        return f"was killed by signal {-status}" if status < 0 else f"has ended with status {status}"

    def _on_ready(self) -> None:
        self._ready_s = time.monotonic()
        if not self.started.done():
            self.started.set_result(True)


class _WorkerLog(asyncio.Protocol):
    """Watches a worker's standard output for its ready line, and forwards all other lines to standard error."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        self._unfinished = b""

    def data_received(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            if line.startswith(READY_PREFIX.encode()):
                self._on_ready()
            else:
                sys.stderr.buffer.write(line + b"\n")

    def connection_lost(self, error: Exception | None) -> None:
        sys.stderr.buffer.write(self._unfinished)


def _confine(cores: Sequence[int]) -> None:
    """Runs in the child: it stays on its cores, and dies with us even if we are killed."""
    signal_when_parent_dies(signal.SIGKILL)
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGINT)
    try:
        process.wait(_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
