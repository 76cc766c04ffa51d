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
from typing import TYPE_CHECKING, Any, NoReturn

from baton.core.control import JoinGroup
from baton.core.messages import RankReport
from baton.core.plan import Plan, StepResult
from baton.disaggregation.orders import CloseTransports, Grant, OpenTransports, Order, Revoke
from baton.engine.child import die, run_child
from baton.engine.rank_lines import open_lines
from baton.engine.rank_wire import Begin, Begun, Chore, Compile, Discard, Done, Ping, Stepped
from baton.engine.wire import Start
from baton.errors import StartupError
from baton.logs import configure_logging
from baton.rpc import Answer, Callee, CallerGone
from baton.tasks import on_fault, spawn

if TYPE_CHECKING:
    from baton.engine.assembly import Assembled

logger = logging.getLogger(__name__)

_Slow = Order | CloseTransports | OpenTransports | Compile | Discard | JoinGroup
_Request = _Slow | Grant | Revoke | Ping
_Step = Plan | Chore
_Report = Callable[[], RankReport | None]
_COMPILERS = 2
_BLOCKING_CALLS = 256  # connects that hang must leave threads for the rest
# The launching thread gives up the GIL in every operator. This bounds how long another may then keep it.
_SWITCH_INTERVAL_S = 1e-4


def _run(folder: str, rank: int, settings: Callable[[], Start]) -> None:
    from baton.engine.assembly import assemble  # torch loads while the front end is still finding the model

    start = settings()
    args = start.args
    name = f"{args.log_name} rank {rank}".strip() if args.topology.ranks > 1 else args.log_name
    quiet = args.log_level == "info" and rank != args.local_ranks[0]
    configure_logging("warning" if quiet else args.log_level, name)
    try:
        lines = open_lines(args, folder, rank)
    except (StartupError, EOFError, ConnectionError) as error:
        logger.error("%s", error if isinstance(error, StartupError) else "The engine has gone")
        os._exit(2)
    parts: list[Assembled] = []
    threading.Thread(target=_take_orders, args=(lines.orders, parts), name="baton-orders", daemon=True).start()
    begin, answer = lines.steps.receive(Begin)
    try:
        parts.append(assemble(start, rank, lines, begin.meeting_port))
    except StartupError as error:
        if args.node_rank:
            logger.error("%s", error)
        answer(Begun(str(error)))
        threading.Event().wait()  # ending now would make the other ranks fail too, and hide the cause
    gc.freeze()  # a full collection would otherwise walk all of torch
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    answer(Begun(parts[0].loaded))
    _take_steps(lines.steps, parts[0])


def _take_steps(line: Callee, rank: "Assembled") -> NoReturn:
    executor, meter = rank.built.executor, rank.built.meter
    waiter = ThreadPoolExecutor(1, "baton-device", rank.bind_thread)

    def finish(answer: Answer, wait: Callable[[], StepResult], graph_steps: int, report: _Report) -> None:
        result = wait()
        answer(Stepped(result if rank.answers else None, graph_steps, report()))

    while True:
        plan, answer = line.receive(_Step)
        if not isinstance(plan, Plan):
            answer(rank.chores.do(plan))
            continue
        gc.disable()  # a collection in mid-forward would hold up every rank that waits for this one
        wait = executor.launch(plan)
        gc.enable()
        finishing = partial(finish, answer, wait, executor.graph_steps, meter.end_step() if meter else lambda: None)
        if executor.arena.blocks.is_cuda:
            waiter.submit(_or_die, finishing)
        else:
            finishing()
        rank.chores.profiler.count_step()


def _take_orders(line: Callee, parts: "list[Assembled]") -> None:
    """This thread is never inside a collective, so it is the one that sees the engine go."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_CALLS, "baton-peer", lambda: parts[0].bind_thread()))
    compilers = ThreadPoolExecutor(_COMPILERS, "baton-grammar")
    grammars: dict[int, asyncio.Future[Any]] = {}  # keeps them compiled
    on_fault(loop, partial(die, "This rank"))
    threading.Thread(target=loop.run_forever, name="baton-mover", daemon=True).start()

    async def obey(order: _Slow, answer: Answer) -> None:
        mover, guides = parts[0].mover, parts[0].built.executor.guides
        if isinstance(order, Discard):
            grammars.pop(order.id, None)
        elif isinstance(order, JoinGroup):
            answer(await asyncio.to_thread(parts[0].chores.do, order))
        elif isinstance(order, CloseTransports | OpenTransports):
            assert mover is not None
            answer(Done(await (mover.close() if isinstance(order, CloseTransports) else mover.reopen())))
        elif not isinstance(order, Compile):
            assert mover is not None
            answer(await mover.obey(order))
        else:
            if guides is not None:
                grammars[order.id] = loop.run_in_executor(compilers, guides.compile, order.source)
                await grammars[order.id]
            answer(True)

    def relay() -> None:
        while True:
            order, answer = line.receive(_Request)
            # These come during every step of a busy prefill worker. Waking the loop would take the GIL once more.
            if isinstance(order, Grant | Revoke):
                assert parts[0].mover is not None
                parts[0].mover.permit(order)
            if isinstance(order, Grant | Revoke | Ping):
                answer(True)
            else:
                loop.call_soon_threadsafe(spawn, obey(order, answer))

    _or_die(relay)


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
