"""A rank's process: `python -m baton.engine.rank FOLDER RANK`. It runs plans, and decides nothing."""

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
from baton.engine.child import die, run_child
from baton.engine.orderly import Orderly
from baton.engine.rank_lines import open_lines
from baton.engine.rank_wire import Begin, Begun, Chore, Stepped
from baton.engine.wire import Start
from baton.errors import StartupError
from baton.logs import configure_logging
from baton.rpc import Answer, Callee, CallerGone

if TYPE_CHECKING:
    from baton.engine.assembly import Assembled

logger = logging.getLogger(__name__)

_Step = Plan | Chore
_Report = Callable[[], RankReport | None]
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
        lines = open_lines(args, start.secrets, folder, rank)
    except (StartupError, EOFError, ConnectionError) as error:
        logger.error("%s", error if isinstance(error, StartupError) else "The engine has gone")
        os._exit(2)
    orderly = Orderly()
    threading.Thread(
        target=_or_die, args=(partial(orderly.serve, lines.orders),), name="baton-orders", daemon=True
    ).start()
    begin, answer = lines.steps.receive(Begin)
    try:
        orderly.rank = assemble(start, rank, lines, begin.meeting_port)
    except StartupError as error:
        if args.node_rank:
            logger.error("%s", error)
        answer(Begun(str(error)))
        threading.Event().wait()  # ending now would make the other ranks fail too, and hide the cause
    gc.freeze()  # a full collection would otherwise walk all of torch
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    answer(Begun(orderly.rank.loaded))
    _take_steps(lines.steps, orderly.rank)


def _take_steps(line: Callee, rank: "Assembled") -> NoReturn:
    executor, meter = rank.built.executor, rank.built.meter
    waiter = ThreadPoolExecutor(1, "baton-device", rank.platform.bind_thread)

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
