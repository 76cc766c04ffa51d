"""A scheduler: the step loop over some of a worker's DP ranks, and the links over which they read from peers.

A worker with one scheduler runs it inside the engine process. Otherwise each has a process on its own node, which this
module runs. It imports no torch.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

import uvloop

from baton.config.server_args import ServerArgs, comma_list
from baton.core.data_parallel import DataParallelController
from baton.core.handoff.events import Effect, HangUp, LinkDown, LinkUp, PeerEvent, Received, Send
from baton.core.lockstep import Agreement, Wake
from baton.core.messages import Load
from baton.disaggregation.manager import HandoffManager, ManagerContext
from baton.engine import scheduler_messages as messages
from baton.engine.launch import EXIT_ENGINE_GONE, EXIT_REFUSED, die, run_scheduler
from baton.engine.messages import EngineFailed, Start
from baton.engine.rank_connections import register_scheduler
from baton.engine.rank_group import SILENT_RANK, RankHandle, RankHeartbeat, Registry
from baton.engine.rank_messages import ControlResult, Ping
from baton.engine.scheduler_messages import Condition, FromScheduler, InitScheduler, ToScheduler
from baton.engine.step_loop import StepLoop
from baton.utils.admin_messages import SwitchRole
from baton.utils.auth import PeerSecrets
from baton.utils.errors import StartupError
from baton.utils.process import shorten_gc_pauses
from baton.utils.rpc import Caller, Duplex
from baton.utils.tasks import on_fault, spawn

logger = logging.getLogger(__name__)

T = TypeVar("T")

YOUNG_OBJECTS = 3_000  # few, since a prompt or a block table is one object with many items to walk


class LocalScheduler:
    """A scheduler in this process. `tell` and `call` are those of a connection to one in another."""

    def __init__(
        self,
        args: ServerArgs,
        secrets: PeerSecrets,
        share: range,
        ranks: Mapping[int, RankHandle],
        to_broker: Callable[[FromScheduler], None],
    ) -> None:
        """`ranks` has those of its `share` of the DP ranks, by their numbers."""
        self._args, self._secrets, self._share, self._to_broker = args, secrets, share, to_broker
        self._members = {dp_rank: [ranks[n] for n in args.topology.members(dp_rank)] for dp_rank in share}
        self._ranks = list(ranks.values())
        self._heartbeat = RankHeartbeat([rank.control for rank in self._ranks], args.disaggregation_peer_timeout)
        self._manager = HandoffManager()

    def tell(self, message: ToScheduler) -> None:
        self.handle(message)

    def call(self, message: ToScheduler, answer: type[T]) -> asyncio.Future[T]:
        return asyncio.ensure_future(_outcome(self.handle(message)))

    def handle(self, message: ToScheduler) -> object:
        """Acts on a message at once. Returns its answer, or a future of that."""
        match message:
            case Wake() | Agreement():
                self._loop.agree(message)
            case LinkUp() | LinkDown() | Received():
                self._loop.post(message)
            case _ if isinstance(message, messages.Request):
                self._loop.take(message)
            case Ping():
                pass
            case InitScheduler():
                return self._start(message)
            case messages.BetweenSteps(command):
                return asyncio.gather(*(rank.steps.call(command, ControlResult) for rank in self._ranks))
            case _:
                self._loop.post(None)
                return self._control(message)
        return True

    def _start(self, init: InitScheduler) -> list[Load]:
        args = replace(self._args, tokenizer_worker_num=init.front_ends)
        self._core = DataParallelController(init.identity.layouts[0], init.config, args.topology.dp, self._share)
        self._core.change_weights(init.weights)
        self._loop = StepLoop(args, self._core, self._members, self._heartbeat, self._to_broker, self._apply)
        if args.has_peers:
            from baton.disaggregation.dialer import Dialer  # spares other workers the import of an HTTP client

            own = [[rank.control for rank in self._members.get(n, ())] for n in range(args.topology.dp_ranks)]
            context = manager_context(args, self._secrets, init, own, self._loop.post)
            self._manager = HandoffManager(Dialer(context))
        spawn(self._heartbeat.watch(self._needs_heartbeats, self._on_silence))
        return self._core.loads()

    def _needs_heartbeats(self) -> bool:
        return self._loop.is_busy or self._manager.has_links or self._core.has_incoming_links

    def _on_silence(self) -> None:
        self._manager.hang_up(SILENT_RANK)
        self._loop.post(None)  # its report has the broker hang up too

    def _apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Send | HangUp) and not self._manager.has_link(effect.link):
                self._to_broker(effect)  # which has the links that peers have dialled
            else:
                self._manager.apply(effect)

    def _control(self, message: messages.Control) -> bool | Awaitable[bool]:
        core = self._core
        match message:
            case messages.Check(condition, waits):
                return self._loop.check(partial(self._holds, condition), waits)
            case messages.FlushCache():
                return core.flush_cache()
            case messages.SetPaused(is_paused):
                core.is_paused = is_paused
            case messages.HoldArrivals(reason, holds):
                self._loop.hold_arrivals(reason, holds)
            case messages.Retract():
                core.retract()
            case messages.ReleaseCache():
                core.release_cache()
            case messages.SetWeights(weights, retracts):
                if retracts:
                    core.retract()
                core.change_weights(weights)
            case messages.CloseLinks(reason):
                self._manager.hang_up(reason)
            case SwitchRole(is_decode):
                core.switch_role(is_decode)
        return True

    def _holds(self, condition: Condition) -> bool:
        core = self._core
        match condition:
            case Condition.NO_STEPS:
                return not core.is_stepping
            case Condition.NO_READS:
                return not core.is_reading
            case Condition.NO_REPLIES:
                return not core.is_replying
            case Condition.NO_REPLIES_OR_PAUSED:
                return core.is_paused or not core.is_replying
            case Condition.STILL:
                return core.is_still
        return True


def manager_context(
    args: ServerArgs,
    secrets: PeerSecrets,
    init: InitScheduler,
    ranks: Sequence[Sequence[Caller]],
    post: Callable[[PeerEvent], None],
) -> ManagerContext:
    checks = args.disaggregation_peer_timeout, args.disaggregation_enable_kv_checksum
    return ManagerContext(init.identity, ranks, post, *checks, secrets, comma_list(args.disaggregation_allowed_peers))


async def _outcome(answer: Any) -> Any:
    return await answer if isinstance(answer, asyncio.Future) else answer


async def _run(start: Start) -> NoReturn:
    args = start.args
    args.start_logging(f"{args.log_name} scheduler".strip())
    on_fault(asyncio.get_running_loop(), partial(die, "The scheduler"))
    try:
        connection, listener = await asyncio.to_thread(register_scheduler, args, start.secrets)
    except StartupError as error:
        logger.error("%s", error)
        os._exit(EXIT_REFUSED)
    except (EOFError, ConnectionError):
        os._exit(EXIT_ENGINE_GONE)
    reader, writer = await asyncio.open_connection(sock=connection)
    engine, share = Duplex(reader, writer), args.schedulers[args.node_rank]
    numbers = sorted(number for dp_rank in share for number in args.topology.members(dp_rank))
    registry = Registry(args, start.secrets, numbers, (), lambda loss: engine.tell(EngineFailed(loss)))
    await registry.listen(listener)
    scheduler: LocalScheduler | None = None

    async def start_scheduler(init: InitScheduler) -> object:
        nonlocal scheduler
        scheduler = LocalScheduler(args, start.secrets, share, await registry.ranks(), engine.tell)
        loads = scheduler.handle(init)
        shorten_gc_pauses(YOUNG_OBJECTS)
        return loads

    def handle(message: ToScheduler) -> object:
        if scheduler is not None:
            return scheduler.handle(message)
        return asyncio.ensure_future(start_scheduler(message)) if isinstance(message, InitScheduler) else True

    await engine.serve(ToScheduler, handle)
    os._exit(EXIT_ENGINE_GONE)


if __name__ == "__main__":
    run_scheduler(lambda start: uvloop.run(_run(start)))
