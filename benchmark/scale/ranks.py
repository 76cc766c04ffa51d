"""All ranks of a worker in one process, with a model and a transport that cost nothing. `worker` runs it."""

import asyncio
import sys
import time
from contextlib import suppress
from typing import Any

import uvloop

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.core.plan import Plan, StepResult
from baton.disaggregation import rank_messages as transfers
from baton.engine.messages import Start
from baton.engine.rank_messages import (
    RANK_CONNECTIONS,
    SOCKET,
    InitRank,
    InitResult,
    Ping,
    RankReady,
    Register,
    StepOutput,
    shared_settings,
)
from baton.models.loader.digest import Terms
from baton.utils.auth import prove
from baton.utils.rpc import decoder, read_frame, receive_frame, send_frame
from benchmark.dp_balance.prefill import LAYOUT

STREAMS, PROMPT_TOKENS, REPLY_TOKENS = 128, 2000, 1000  # the first on each rank
_COMMANDS = decoder(tuple[int, Plan | InitRank | Ping | transfers.TransferCommand | transfers.Grant | transfers.Revoke])
_ANSWERS: dict[type, object] = {
    transfers.ExposeMemory: transfers.Endpoint(None, {}),
    transfers.Attach: transfers.Attached("nothing"),
    transfers.ReadPages: transfers.ReadResult(1),
}


def scheduler_config(dp_ranks: int) -> SchedulerConfig:
    """The pool holds little more than the streams, so that it soon evicts."""
    context = PROMPT_TOKENS + 2 * REPLY_TOKENS
    blocks = STREAMS * LAYOUT.blocks_for(PROMPT_TOKENS + REPLY_TOKENS + 256)
    return SchedulerConfig(blocks, 1 << 30, context, STREAMS, dp_ranks=dp_ranks, is_decode_worker=True)


class FreeRank:
    """Speaks a rank's side of its connections. Each step takes the same time."""

    def __init__(self, args: ServerArgs, number: int, step_s: float) -> None:
        self._args, self._number, self._step_s = args, number, step_s
        self._free_at_s = 0.0

    async def serve(self, address: str | tuple[str, int]) -> None:
        await asyncio.gather(*(self._serve(address, kind) for kind in RANK_CONNECTIONS))

    async def _serve(self, address: str | tuple[str, int], kind: Any) -> None:
        reader, writer = await _connect(address)
        proof = prove("", "rank", decoder(bytes).decode(await receive_frame(reader)))
        send_frame(writer, Register(self._number, kind, proof, shared_settings(self._args), None))
        if refusal := decoder(str).decode(await receive_frame(reader)):
            raise RuntimeError(refusal)
        while True:
            id, command = _COMMANDS.decode(await receive_frame(reader))
            if isinstance(command, Plan):
                self._step(writer, id, command)
            elif isinstance(command, InitRank):
                config = scheduler_config(self._args.topology.dp_ranks)
                send_frame(writer, (id, InitResult(RankReady(LAYOUT, config, {}, {}, {}, None, {}, Terms({})))))
                if command.scheduler is not None:
                    await self.serve(command.scheduler)
            elif id >= 0:
                send_frame(writer, (id, _ANSWERS.get(type(command), True)))

    def _step(self, writer: asyncio.StreamWriter, id: int, plan: Plan) -> None:
        samples, now_s = sum(span.samples for span in plan.spans), time.monotonic()
        self._free_at_s = max(self._free_at_s, now_s) + self._step_s
        answer = id, StepOutput(StepResult([(1,)] * samples, [b""] * samples), 0, None)
        asyncio.get_running_loop().call_later(self._free_at_s - now_s, send_frame, writer, answer)


async def _connect(address: str | tuple[str, int]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    while True:
        try:
            return await (
                asyncio.open_unix_connection(address) if isinstance(address, str) else asyncio.open_connection(*address)
            )
        except OSError:
            await asyncio.sleep(0.1)


async def _serve_all(folder: str, step_s: float, args: ServerArgs) -> None:
    address = args.dist_address() if args.nnodes > 1 else f"{folder}/{SOCKET}"
    with suppress(EOFError, ConnectionError):  # the engine has gone
        await asyncio.gather(*(FreeRank(args, n, step_s).serve(address) for n in range(args.topology.ranks)))


if __name__ == "__main__":
    uvloop.run(_serve_all(sys.argv[1], float(sys.argv[2]), decoder(Start).decode(read_frame(sys.stdin.buffer)).args))
