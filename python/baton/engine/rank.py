"""A rank's process. It runs the plans that its scheduler sends, and decides nothing.

A rank has two connections to the engine. Its main thread takes steps from one, and the commands that must fall between
two steps. A control thread takes from the other whatever must not wait behind a step. If its scheduler has a process of
its own, the rank has two such connections to that as well, and its steps come from there.
"""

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
from baton.engine.launch import EXIT_ENGINE_GONE, EXIT_REFUSED, die, run_ranks
from baton.engine.messages import Start
from baton.engine.rank_connections import connect_to_engine, connect_to_scheduler
from baton.engine.rank_messages import (
    CommitWeights,
    CompileGrammar,
    ControlResult,
    DiscardGrammar,
    DiscardWeights,
    InitRank,
    InitResult,
    KeepReleased,
    MoveExperts,
    Ping,
    RankCommand,
    RecordGraphs,
    StageWeights,
    StepOutput,
    TakeExpertLoads,
    TierRequest,
)
from baton.utils.admin_messages import JoinGroup, LeaveGroup, StartProfile, StopProfile
from baton.utils.errors import StartupError
from baton.utils.logs import configure_logging
from baton.utils.rpc import Answer, Callee, CallerGone
from baton.utils.tasks import on_fault, spawn

if TYPE_CHECKING:
    from baton.disaggregation.kv_transfer import TransferWorker
    from baton.engine.rank_tiers import TierWorker
    from baton.executor.worker import RankWorker

logger = logging.getLogger(__name__)

_Step = Plan | RankCommand
_SlowCommand = (
    TransferCommand | TierRequest | CloseTransports | OpenTransports | CompileGrammar | DiscardGrammar | JoinGroup
)
_ControlCommand = _SlowCommand | Grant | Revoke | Ping
_Report = Callable[[], RankReport | None]
_GRAMMAR_THREADS = 2
_BLOCKING_CALLS = 256  # connects that hang must leave threads for the rest
# The launching thread gives up the GIL in every operator. This bounds how long another may then keep it.
_SWITCH_INTERVAL_S = 1e-4


class ControlThread:
    """Answers heartbeats, grammar compilations and the commands of hand-offs and cache tiers, while steps run."""

    worker: "RankWorker"  # each is set before the first command for it comes
    transfers: "TransferWorker"
    tiers: "TierWorker"

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(
            ThreadPoolExecutor(_BLOCKING_CALLS, "baton-peer", lambda: self.worker.platform.bind_thread())
        )
        self._compilers = ThreadPoolExecutor(_GRAMMAR_THREADS, "baton-grammar")
        self._grammars: dict[int, object] = {}  # keeps them compiled
        on_fault(self._loop, partial(die, "This rank"))
        threading.Thread(target=self._loop.run_forever, name="baton-transfer", daemon=True).start()

    def serve(self, connection: Callee) -> NoReturn:
        """This thread is never inside a collective, so it is the one that sees the engine go, also during a load."""
        while True:
            command, answer = connection.receive(_ControlCommand)
            # These come during every step of a busy prefill worker. Waking the loop would take the GIL once more.
            if isinstance(command, Grant | Revoke):
                self.transfers.permit(command)
            if isinstance(command, Grant | Revoke | Ping):
                answer(True)
            else:
                self._loop.call_soon_threadsafe(spawn, self._handle(command, answer))

    async def _handle(self, command: _SlowCommand, answer: Answer) -> None:
        match command:
            case CompileGrammar(id, source):
                compiling = self._loop.run_in_executor(self._compilers, self.worker.compile_grammar, source)
                self._grammars[id] = compiling
                await compiling
                answer(True)
            case DiscardGrammar(id):
                self._grammars.pop(id, None)
            case JoinGroup():
                answer(await asyncio.to_thread(_run_command, self.worker, command))
            case CloseTransports():
                answer(ControlResult(await self.transfers.close()))
            case OpenTransports():
                answer(ControlResult(await self.transfers.reopen()))
            case _ if isinstance(command, TierRequest):
                answer(await self.tiers.handle(command))
            case _:
                answer(await self.transfers.handle(command))


def _main(folder: str, rank: int, start: Start) -> None:
    from baton.engine.rank_init import init_rank  # the launcher imports torch only once it ignores signals

    args = start.args
    name = f"{args.log_name} rank {rank}".strip() if args.topology.ranks > 1 else args.log_name
    quiet = args.log_level == "info" and rank != args.local_ranks[0]
    configure_logging("warning" if quiet else args.log_level, name)
    control = ControlThread()

    def serve(connection: Callee) -> None:
        threading.Thread(
            target=_or_die, args=(start, control.serve, connection), name="baton-control", daemon=True
        ).start()

    try:
        connections = connect_to_engine(args, start.secrets, folder, rank)
        serve(connections.control)
        (init, answer), steps = connections.steps.receive(InitRank), connections.steps
        if init.scheduler is not None:
            steps, schedulers_control = connect_to_scheduler(args, start.secrets, init.scheduler, rank)
            serve(schedulers_control)
    except StartupError as error:
        logger.error("%s", error)
        os._exit(EXIT_REFUSED)
    except (EOFError, ConnectionError):
        os._exit(EXIT_ENGINE_GONE)
    try:
        control.worker, transfers, tiers, ready = init_rank(start, rank, connections, init.rendezvous_port)
    except StartupError as error:
        if args.node_rank:
            logger.error("%s", error)
        answer(InitResult(str(error)))
        threading.Event().wait()  # ending now would make the other ranks fail too, and hide the cause
    if transfers is not None:
        control.transfers = transfers
    if tiers is not None:
        control.tiers = tiers
    gc.freeze()  # a full collection would otherwise walk all of torch
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    answer(InitResult(ready))
    _run_steps(start, steps, control.worker)


def _run_steps(start: Start, connection: Callee, worker: "RankWorker") -> NoReturn:
    executor, rank_info = worker.executor, worker.rank_info
    waiter = ThreadPoolExecutor(1, "baton-device", worker.platform.bind_thread)
    has_results = rank_info.is_last_stage and rank_info.shard.index == 0

    def finish(answer: Answer, wait: Callable[[], StepResult], graph_steps: int, report: _Report) -> None:
        result = wait()
        answer(StepOutput(result if has_results else None, graph_steps, report()))

    while True:
        plan, answer = connection.receive(_Step)
        if not isinstance(plan, Plan):
            answer(_run_command(worker, plan))
            continue
        gc.disable()  # a collection in mid-forward would hold up every rank that waits for this one
        wait = executor.launch(plan)
        gc.enable()
        finishing = partial(finish, answer, wait, executor.graph_steps, worker.dispatcher.end_step())
        if worker.platform.is_gpu:
            waiter.submit(_or_die, start, finishing)
        else:
            finishing()
        worker.profiler.count_step()


def _run_command(worker: "RankWorker", command: RankCommand | JoinGroup) -> ControlResult:
    """Does this rank's part of an operator's or a trainer's request."""
    try:
        match command:
            case StageWeights(source):
                return ControlResult(terms=worker.stage_weights(source))
            case CommitWeights():
                worker.commit_weights()
            case DiscardWeights():
                worker.updater.discard()
            case KeepReleased(memory):
                worker.memory_saver.keep_released(memory)
            case RecordGraphs():
                worker.memory_saver.record_graphs()
            case TakeExpertLoads() if worker.expert_maps:
                return ControlResult(expert_loads=worker.expert_maps.take_loads())
            case MoveExperts(layer, placement) if worker.expert_maps:
                if not worker.expert_maps.move(layer, placement):
                    return ControlResult("the ranks hold them in different formats")
            case JoinGroup():
                worker.join_group(command)
            case LeaveGroup(name):
                worker.leave_group(name)
            case StartProfile():
                worker.profiler.start(command)
            case StopProfile():
                worker.profiler.stop()
    except (StartupError, OSError, ValueError, RuntimeError, MemoryError) as error:
        if isinstance(command, CommitWeights | RecordGraphs | MoveExperts):
            raise  # it ends the worker: half of two models must not serve, nor ranks wait for each other
        logger.debug("%s has failed", type(command).__name__, exc_info=error)
        return ControlResult(str(error).partition("\n")[0] or type(error).__name__)
    return ControlResult()


def _or_die(start: Start, work: Callable[..., object], *arguments: object) -> None:
    try:
        work(*arguments)
    except CallerGone:
        os._exit(EXIT_ENGINE_GONE if start.args.node_rank else 1)  # on node 0, the front end knows why, and says so
    except Exception as error:
        die("This rank", error)


if __name__ == "__main__":
    run_ranks(lambda folder, rank, start: _or_die(start, _main, folder, rank, start))
