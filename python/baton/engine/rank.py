"""A rank's process: `python -m baton.engine.rank FOLDER RANK`. It runs plans, and decides nothing."""

import asyncio
import gc
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from baton.core.messages import RankReport
from baton.core.plan import Plan, StepResult
from baton.disaggregation.rank_messages import CloseTransports, Grant, OpenTransports, Revoke, TransferCommand
from baton.engine.launch import die, run_child
from baton.engine.messages import Start
from baton.engine.rank_connections import connect_to_engine
from baton.engine.rank_messages import (
    CompileGrammar,
    ControlResult,
    DiscardGrammar,
    InitRank,
    InitResult,
    Ping,
    RankCommand,
    StepOutput,
)
from baton.utils.admin_messages import JoinGroup
from baton.utils.errors import StartupError
from baton.utils.logs import configure_logging
from baton.utils.rpc import Answer, Callee, CallerGone
from baton.utils.tasks import on_fault, spawn

if TYPE_CHECKING:
    from baton.disaggregation.kv_transfer import TransferWorker
    from baton.engine.rank_worker import Assembled

_Slow = TransferCommand | CloseTransports | OpenTransports | CompileGrammar | DiscardGrammar | JoinGroup
_Request = _Slow | Grant | Revoke | Ping
_COMPILERS = 2
_BLOCKING_CALLS = 256  # connects that hang must leave threads for the rest


class ControlThread:
    rank: "Assembled"  # set before the first order comes

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(
            ThreadPoolExecutor(_BLOCKING_CALLS, "baton-peer", lambda: self.rank.platform.bind_thread())
        )
        self._compilers = ThreadPoolExecutor(_COMPILERS, "baton-grammar")
        self._grammars: dict[int, object] = {}  # keeps them compiled
        on_fault(self._loop, partial(die, "This rank"))

    def serve(self, line: Callee) -> NoReturn:
        """Its thread is never inside a collective, so it is the one that sees the engine go, also during a load."""
        threading.Thread(target=self._loop.run_forever, name="baton-mover", daemon=True).start()
        while True:
            order, answer = line.receive(_Request)
            # These come during every step of a busy prefill worker. Waking the loop would take the GIL once more.
            if isinstance(order, Grant | Revoke):
                self._transfer_worker.permit(order)
            if isinstance(order, Grant | Revoke | Ping):
                answer(True)
            else:
                self._loop.call_soon_threadsafe(spawn, self._answer(order, answer))

    @property
    def _transfer_worker(self) -> "TransferWorker":
        assert self.rank.transfer_worker is not None
        return self.rank.transfer_worker

    async def _answer(self, order: _Slow, answer: Answer) -> None:
        match order:
            case CompileGrammar(id, source):
                if (grammars := self.rank.built.executor.grammars) is not None:
                    compiling = self._grammars[id] = self._loop.run_in_executor(
                        self._compilers, grammars.compile, source
                    )
                    await compiling
                answer(True)
            case DiscardGrammar(id):
                self._grammars.pop(id, None)
            case JoinGroup():
                answer(await asyncio.to_thread(self.rank.chores.do, order))
            case CloseTransports():
                answer(ControlResult(await self._transfer_worker.close()))
            case OpenTransports():
                answer(ControlResult(await self._transfer_worker.reopen()))
            case _:
                answer(await self._transfer_worker.handle(order))


logger = logging.getLogger(__name__)

_Step = Plan | RankCommand
_Report = Callable[[], RankReport | None]
# The launching thread gives up the GIL in every operator. This bounds how long another may then keep it.
_SWITCH_INTERVAL_S = 1e-4


def _run(folder: str, rank: int, settings: Callable[[], Start]) -> None:
    from baton.engine.rank_worker import assemble  # torch loads while the front end is still finding the model

    start = settings()
    args = start.args
    name = f"{args.log_name} rank {rank}".strip() if args.topology.ranks > 1 else args.log_name
    quiet = args.log_level == "info" and rank != args.local_ranks[0]
    configure_logging("warning" if quiet else args.log_level, name)
    try:
        lines = connect_to_engine(args, start.secrets, folder, rank)
    except (StartupError, EOFError, ConnectionError) as error:
        logger.error("%s", error if isinstance(error, StartupError) else "The engine has gone")
        os._exit(2)
    control_thread = ControlThread()
    threading.Thread(
        target=_or_die, args=(partial(control_thread.serve, lines.orders),), name="baton-orders", daemon=True
    ).start()
    begin, answer = lines.steps.receive(InitRank)
    try:
        control_thread.rank = assemble(start, rank, lines, begin.rendezvous_port)
    except StartupError as error:
        if args.node_rank:
            logger.error("%s", error)
        answer(InitResult(str(error)))
        threading.Event().wait()  # ending now would make the other ranks fail too, and hide the cause
    gc.freeze()  # a full collection would otherwise walk all of torch
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    answer(InitResult(control_thread.rank.loaded))
    _take_steps(lines.steps, control_thread.rank)


def _take_steps(line: Callee, rank: "Assembled") -> NoReturn:
    executor, meter = rank.built.executor, rank.built.meter
    waiter = ThreadPoolExecutor(1, "baton-device", rank.platform.bind_thread)

    def finish(answer: Answer, wait: Callable[[], StepResult], graph_steps: int, report: _Report) -> None:
        result = wait()
        answer(StepOutput(result if rank.answers else None, graph_steps, report()))

    while True:
        plan, answer = line.receive(_Step)
        if not isinstance(plan, Plan):
            answer(rank.chores.do(plan))
            continue
        gc.disable()  # a collection in mid-forward would hold up every rank that waits for this one
        wait = executor.launch(plan)
        gc.enable()
        finishing = partial(finish, answer, wait, executor.graph_steps, meter.end_step() if meter else lambda: None)
        if rank.platform.is_gpu:
            waiter.submit(_or_die, finishing)
        else:
            finishing()
        rank.chores.profiler.count_step()


def _or_die(work: Callable[[], object]) -> None:
    try:
        work()
    except CallerGone:
        logger.warning("The engine has gone")  # on another node, a drain ends this way too
        os._exit(1)
    except Exception as error:
        die("This rank", error)


if __name__ == "__main__":
    run_child(
        "This rank", sys.argv[1], lambda settings: _or_die(partial(_run, sys.argv[1], int(sys.argv[2]), settings))
    )
