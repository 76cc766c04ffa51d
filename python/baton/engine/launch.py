"""What the engine's process and each rank's have in common: they start on their parent's word, and end with it."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn

import msgspec

from baton.config.server_args import ServerArgs
from baton.engine.messages import Start
from baton.utils.process import signal_when_parent_dies
from baton.utils.rpc import encode_frame, read_frame


@dataclass(frozen=True)
class ChildProcesses:
    folder: str  # for their sockets; only its owner can enter it
    _processes: dict[str, asyncio.subprocess.Process]

    def start(self, start: Start) -> None:
        for process in self._processes.values():
            if process.stdin is not None and not process.stdin.is_closing():
                process.stdin.write(encode_frame(start))

    async def first_death(self) -> str:
        waits = {asyncio.ensure_future(process.wait()): name for name, process in self._processes.items()}
        try:
            ended, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        code, name = min((wait.result(), waits[wait]) for wait in ended)  # one that was killed is the cause
        return f"{name} was killed by signal {-code}." if code < 0 else f"{name} has failed."


@asynccontextmanager
async def spawn_children(args: ServerArgs) -> AsyncIterator[ChildProcesses]:
    folder, processes = tempfile.mkdtemp(prefix="baton-"), {}
    commands = {f"Rank {rank}": ["baton.engine.rank", folder, str(rank)] for rank in args.local_ranks}
    if args.node_rank == 0:
        commands["The engine process"] = ["baton.engine.process", folder]
    try:
        for name, command in commands.items():
            processes[name] = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", *command),
                stdin=asyncio.subprocess.PIPE,
                env=_environment(len(args.local_ranks)),
                start_new_session=True,
            )
        yield ChildProcesses(folder, processes)
    finally:
        for process in processes.values():
            with suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
        for process in processes.values():
            await process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _environment(ranks: int) -> dict[str, str]:
    # malloc would otherwise hand a step's activations back to the kernel, and fault them in again in every layer.
    defaults = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
    # By default OpenMP's threads spin for milliseconds between operators. If another process needs one of their
    # cores, as a second worker does, that makes a step some 25 times slower. A short spin is as fast on a quiet host.
    if "OMP_WAIT_POLICY" not in os.environ:
        defaults["GOMP_SPINCOUNT"] = "1000"
    if ranks > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, _cores() // ranks))
    return defaults | dict(os.environ)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_child(name: str, folder: str, main: Callable[[Callable[[], Start]], object]) -> NoReturn:
    """`main` is given the function that waits for the settings, so that it can import what it needs meanwhile."""
    # A supervisor may signal every process of a worker. The front end decides when they stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal_when_parent_dies(signal.SIGCONT)  # even if stopped, it must get to see that
    starts: SimpleQueue[Start] = SimpleQueue()
    Thread(target=_follow_parent, args=(folder, starts), name="baton-parent", daemon=True).start()
    try:
        main(starts.get)
    except Exception as error:
        die(name, error)
    os._exit(1)


def die(name: str, error: BaseException) -> NoReturn:
    logging.getLogger("baton").error("%s has failed", name, exc_info=error)
    os._exit(1)  # other threads may be inside a device or a transport, and never return


def _follow_parent(folder: str, starts: SimpleQueue[Start]) -> NoReturn:
    """Standard input is a pipe from the parent, and ends with it however it dies."""
    try:
        while True:
            starts.put(msgspec.msgpack.decode(read_frame(sys.stdin.buffer), type=Start))
    except EOFError:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)
