"""A worker's real engine and schedulers, each in its own process, over ranks that cost nothing."""

import asyncio
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

from baton.cluster.up import free_ports
from baton.config.server_args import ServerArgs
from baton.engine.client import EngineClient
from baton.engine.messages import EngineReady, Start
from baton.utils.auth import PeerSecrets
from baton.utils.grammar import Vocabulary
from baton.utils.rpc import encode_frame

RANKS_ON_A_NODE = 8


@dataclass(frozen=True)
class FreeWorker:
    """The clients of a running engine, one for each node's worth of ranks, and the ids of its processes."""

    front_ends: list[EngineClient]
    ready: EngineReady
    engine: int
    schedulers: list[int]  # none if the engine has the only one


@asynccontextmanager
async def free_worker(mode: str, ranks: int, step_s: float) -> AsyncIterator[FreeWorker]:
    nodes = -(-ranks // RANKS_ON_A_NODE)
    args = ServerArgs(
        model_path="free",
        disaggregation_mode=mode,
        tp_size=ranks,
        attn_dp_size=ranks,
        nnodes=nodes,
        dist_init_addr=f"127.0.0.1:{free_ports(1)[0]}",
        tokenizer_worker_num=nodes,
        disaggregation_peer_timeout=10,  # all nodes share this host's cores
        log_level="error",
    )
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))

        async def spawn(module: str, *words: object, node: int = 0, pass_fds: tuple[int, ...] = ()) -> int:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", module, folder, *map(str, words)),
                stdin=asyncio.subprocess.PIPE,
                start_new_session=True,
                pass_fds=pass_fds,
            )
            stack.push_async_callback(_end, process)
            assert process.stdin is not None
            start = Start(replace(args, node_rank=node), "", Vocabulary("", 0, ()), PeerSecrets())
            process.stdin.write(encode_frame(start))
            return process.pid

        ours, theirs = zip(*(map(stack.enter_context, socket.socketpair()) for _ in range(nodes)), strict=True)
        descriptors = tuple(each.fileno() for each in theirs)
        engine = await spawn("baton.engine.process", *descriptors, pass_fds=descriptors)
        for each in theirs:
            each.close()
        schedulers = [await spawn("baton.engine.scheduler", node=node) for node in range(nodes) if nodes > 1]
        await spawn("benchmark.scale.ranks", step_s)
        clients = [await stack.enter_async_context(EngineClient.connect(each, args.watchdog_timeout)) for each in ours]
        ready, *_ = [await client.started() for client in clients]
        yield FreeWorker(clients, ready, engine, schedulers)


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
