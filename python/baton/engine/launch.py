"""The child processes of one node, from both sides: its ranks, its scheduler, and on node 0 the engine. No torch here.

The front end starts its children before it has found the model, so that they import their libraries meanwhile. It then
sends each a `Start` on its standard input, and holds that pipe open. A child exits when the pipe closes, which happens
however the front end ends.

Importing torch takes seconds and hundreds of MiB, so a node does it once. The *rank launcher* imports it, touches no
device, and forks the ranks. When one of them ends, it tells the front end which, and ends them all. If the node has a
single rank, the launcher is that rank.
"""

import asyncio
import gc
import logging
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from threading import Thread
from typing import Any, NoReturn

import msgspec

from baton.config.server_args import ServerArgs
from baton.engine.messages import Start
from baton.utils.process import name_process, signal_when_parent_dies, threads_for
from baton.utils.rpc import encode_frame, read_frame

_ENGINE, _SCHEDULER, _LAUNCHER = "The engine process", "The scheduler", "The rank launcher"
EXIT_REFUSED, EXIT_ENGINE_GONE = 2, 3  # a child's exit statuses, beside 1 for its own failure
NOT_STARTED = "could not start."
_STOP_RANKS = signal.SIGUSR1  # until the launcher has forked any, it simply ends it
_STOP_TIMEOUT_S = 30


class _CausePipe(asyncio.Protocol):
    """The pipe over which the launcher says which rank has ended. Every rank holds it open until it has exited."""

    def __init__(self) -> None:
        self.cause: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.cause.set_result(data.decode())

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


@dataclass(frozen=True)
class ChildProcesses:
    """The front end's handle on its child processes."""

    folder: str  # for the ranks' socket; only its owner can enter it
    engine_sockets: Sequence[socket.socket]  # for each front end; only the first node has their other ends
    _processes: dict[str, asyncio.subprocess.Process]
    _rank_death: asyncio.Future[str]

    def start(self, start: Start) -> None:
        for process in self._processes.values():
            if process.stdin is not None and not process.stdin.is_closing():
                process.stdin.write(encode_frame(start))

    async def first_death(self) -> str:
        """Waits until a child or a rank has ended, and says which and how."""
        waits: list[asyncio.Future[Any]] = [asyncio.ensure_future(each.wait()) for each in self._processes.values()]
        try:
            await asyncio.wait([*waits, self._rank_death], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        codes = {name: each.returncode for name, each in self._processes.items() if each.returncode is not None}
        killed = [name for name in (_ENGINE, _SCHEDULER) if codes.get(name, 0) < 0]  # the others end because of that
        killed += [_SCHEDULER] * (codes.get(_SCHEDULER) == 1)
        if self._rank_death.done() and not killed:
            return self._rank_death.result()
        name = killed[0] if killed else min(codes, key=codes.__getitem__)
        return describe_exit(name, codes[name])


@asynccontextmanager
async def spawn_children(args: ServerArgs) -> AsyncIterator[ChildProcesses]:
    folder, processes, ranks = tempfile.mkdtemp(prefix="baton-"), {}, args.local_ranks
    ours, launchers_end = os.pipe()
    _, pipe = await asyncio.get_running_loop().connect_read_pipe(_CausePipe, os.fdopen(ours, "rb", buffering=0))
    engine_sockets, engines_ends = zip(*(socket.socketpair() for _ in range(args.tokenizer_worker_num)), strict=True)

    async def spawn(name: str, *command: object, pass_fds: tuple[int, ...] = ()) -> None:
        processes[name] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", *map(str, command)),
            stdin=asyncio.subprocess.PIPE,
            env=_environment(len(ranks)),
            start_new_session=True,
            pass_fds=pass_fds,
        )

    try:
        try:
            name = _LAUNCHER if len(ranks) > 1 else f"Rank {ranks[0]}"
            await spawn(name, "baton.engine.rank", folder, launchers_end, *ranks, pass_fds=(launchers_end,))
        finally:
            os.close(launchers_end)
        if args.node_rank == 0:
            descriptors = tuple(each.fileno() for each in engines_ends)
            await spawn(_ENGINE, "baton.engine.process", folder, *descriptors, pass_fds=descriptors)
        if len(args.schedulers) > 1 and args.node_rank in args.schedulers:
            await spawn(_SCHEDULER, "baton.engine.scheduler", folder)
        _close(engines_ends)
        yield ChildProcesses(folder, engine_sockets, processes, pipe.cause)
    finally:
        _close(engines_ends)
        for name, process in reversed(processes.items()):
            with suppress(ProcessLookupError):
                if process.returncode is None and name == _LAUNCHER:
                    os.kill(process.pid, _STOP_RANKS)  # killed with them, it would leave them as zombies
                    os.kill(process.pid, signal.SIGCONT)
                elif process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
        with suppress(TimeoutError):
            await asyncio.wait_for(pipe.closed.wait(), _STOP_TIMEOUT_S)  # until the ranks' devices are free
        for process in processes.values():
            with suppress(ProcessLookupError):
                if process.returncode is None and not pipe.closed.is_set():
                    os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        _close(engine_sockets)
        shutil.rmtree(folder, ignore_errors=True)


def _close(sockets: Sequence[socket.socket]) -> None:
    for each in sockets:
        each.close()


def describe_exit(name: str, code: int) -> str:
    if code == EXIT_ENGINE_GONE:
        return "The engine on node 0 has ended, or cannot be reached; that node's log says why."
    if code == EXIT_REFUSED:
        return f"{name} {NOT_STARTED}"
    return f"{name} was killed by signal {-code}." if code < 0 else f"{name} has failed."


def _environment(ranks: int) -> dict[str, str]:
    # malloc would otherwise hand a step's activations back to the kernel, and fault them in again in every layer.
    defaults = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
    # In huge pages, a CPU reads its weights and its KV cache about a tenth faster.
    defaults["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    # By default OpenMP's threads spin for milliseconds between operators. If another process needs one of their
    # cores, as a second worker does, that makes a step some 25 times slower. A short spin is as fast on a quiet host.
    if "OMP_WAIT_POLICY" not in os.environ:
        defaults["GOMP_SPINCOUNT"] = "1000"
    defaults["OMP_NUM_THREADS"] = str(threads_for(1 / ranks))
    return defaults | dict(os.environ)


# The children's side


def run_engine(main: Callable[[str, list[socket.socket], Start], object]) -> NoReturn:
    """Runs `python -m baton.engine.process FOLDER SOCKET...`."""
    front_ends = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[2:]]
    for front_end in front_ends:
        front_end.set_inheritable(False)
    _run_child("engine", partial(main, sys.argv[1], front_ends))


def run_scheduler(main: Callable[[Start], object]) -> NoReturn:
    """Runs `python -m baton.engine.scheduler FOLDER`."""
    _run_child("scheduler", main)


def _run_child(name: str, main: Callable[[Start], object]) -> NoReturn:
    become_child(f"baton-{name}")
    start = _wait_for_start(folder := sys.argv[1])
    _follow_front_end(folder, _end_process_group)
    try:
        main(start)
    except Exception as error:
        die(f"The {name}", error)
    os._exit(1)


def run_ranks(main: Callable[[str, int, Start], object]) -> NoReturn:
    """Runs `python -m baton.engine.rank FOLDER PIPE RANK...`, and calls `main` in each rank's process."""
    folder, (cause_pipe, *ranks) = sys.argv[1], map(int, sys.argv[2:])
    os.set_inheritable(cause_pipe, False)
    become_child("baton-launcher")
    signal_when_parent_dies(signal.SIGKILL)  # nothing watches standard input meanwhile
    (hang_up := select.poll()).register(sys.stdin, select.POLLHUP)
    if hang_up.poll(0):  # the front end died before that was asked for
        _leave(folder)
    import_module("baton.engine.rank_init")  # and so torch
    start = _wait_for_start(folder)
    if len(ranks) > 1:
        rank = _fork_ranks(ranks, folder, cause_pipe)
    else:
        (rank,) = ranks
        _follow_front_end(folder, _end_process_group)
    name_process(f"baton-rank-{rank}")
    main(folder, rank, start)
    os._exit(1)


def die(name: str, error: BaseException) -> NoReturn:
    logging.getLogger("baton").error("%s has failed", name, exc_info=error)
    os._exit(1)  # other threads may be inside a device or a transport, and never return


def _supervise(forked: dict[int, int], folder: str, cause_pipe: int) -> NoReturn:
    """Waits until one of the ranks has ended, says which, and then ends and reaps the others."""

    def kill_ranks(*_: object) -> None:
        for pid in list(forked):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    signal.signal(_STOP_RANKS, kill_ranks)
    _follow_front_end(folder, kill_ranks)
    pid, status = os.wait()
    with suppress(BrokenPipeError):
        os.write(cause_pipe, describe_exit(f"Rank {forked.pop(pid)}", os.waitstatus_to_exitcode(status)).encode())
    kill_ranks()
    while forked:
        del forked[os.wait()[0]]
    _end_process_group()


def _fork_ranks(ranks: list[int], folder: str, cause_pipe: int) -> int:
    """Returns only in a rank's process, with its number. The launcher starts no thread until it has forked them all."""
    gc.freeze()  # a collection in a rank would write to every object, and so copy the pages that all of them share
    launcher, forked = os.getpid(), {}
    for rank in ranks:
        if not (pid := os.fork()):
            signal_when_parent_dies(signal.SIGKILL)
            if os.getppid() != launcher:
                os._exit(1)
            return rank
        forked[pid] = rank
    _supervise(forked, folder, cause_pipe)


def become_child(name: str) -> None:
    # A supervisor may signal every process of a worker. The front end decides when they stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    name_process(name)


def _wait_for_start(folder: str) -> Start:
    signal_when_parent_dies(signal.SIGCONT)  # even if stopped, it must get to see the pipe close
    try:
        return msgspec.msgpack.decode(read_frame(sys.stdin.buffer), type=Start)
    except EOFError:
        _leave(folder)


def _leave(folder: str) -> NoReturn:
    shutil.rmtree(folder, ignore_errors=True)
    _end_process_group()


def _follow_front_end(folder: str, on_end: Callable[[], object]) -> None:
    def follow() -> None:
        sys.stdin.buffer.read()
        shutil.rmtree(folder, ignore_errors=True)
        on_end()

    Thread(target=follow, name="baton-parent", daemon=True).start()


def _end_process_group() -> NoReturn:
    """The front end has made this child the leader of a group, which holds only what the child has started."""
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
