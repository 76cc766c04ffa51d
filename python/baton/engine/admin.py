"""Admin requests in the engine: pauses, weight updates, memory release and profiles, on all schedulers and ranks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import chain

from msgspec.structs import replace

from baton.config.server_args import ServerArgs
from baton.core.messages import Weights
from baton.disaggregation.rank_messages import CloseTransports, OpenTransports
from baton.engine.broker import Broker
from baton.engine.experts import ExpertBalancer
from baton.engine.rank_messages import (
    CommitWeights,
    ControlResult,
    DiscardWeights,
    KeepReleased,
    MoveExperts,
    RankCommand,
    RecordGraphs,
    StageWeights,
    TakeExpertLoads,
)
from baton.engine.scheduler_messages import (
    BetweenSteps,
    Check,
    CloseLinks,
    Condition,
    Control,
    FlushCache,
    HoldArrivals,
    ReleaseCache,
    Retract,
    SetPaused,
    SetWeights,
)
from baton.models.loader.digest import tensor_hashes, weights_digest
from baton.utils import admin_messages
from baton.utils.admin_messages import ChangeWeights, MemoryTag, PauseMode
from baton.utils.errors import RequestError, StartupError
from baton.utils.rpc import Caller

logger = logging.getLogger(__name__)

_READS_TIMEOUT_S = 10


class AdminHandler:
    """Carries out admin requests, one at a time unless they must wait for a trainer or for replies to end."""

    def __init__(self, args: ServerArgs, broker: Broker, ranks: Sequence[Caller], hashes: dict[str, int]) -> None:
        """`ranks` are their control connections, and `hashes` those of their tensors."""
        self.balancer: ExpertBalancer | None = None
        self._timeout_s, self._has_peers = args.dist_timeout, args.has_peers
        self._broker = broker
        self._ranks = ranks
        self._is_paused = False  # by request; it also stops stepping during an update, and while memory is released
        self._released: frozenset[MemoryTag] = frozenset()
        self._one_at_a_time = asyncio.Lock()
        self._one_update = asyncio.Lock()
        self._hashes = hashes

    async def handle(self, request: admin_messages.AdminRequest) -> str:
        """Returns why it failed, or else an empty string, once the front ends have been told all that came of it."""
        broker, is_update = self._broker, isinstance(request, ChangeWeights)
        broker.admin_requests, broker.updates = broker.admin_requests + 1, broker.updates + is_update
        try:
            await self._dispatch(request)
        except RequestError as error:
            return error.message
        finally:
            await self._until(Condition.ANY)
            broker.admin_requests, broker.updates = broker.admin_requests - 1, broker.updates - is_update
            broker.deliver()
        return ""

    async def _dispatch(self, request: admin_messages.AdminRequest) -> None:
        """Runs a request. One that waits for a trainer, for replies or for the store must hold up no pause."""
        if isinstance(request, admin_messages.JoinGroup):
            await self._join(request)
        elif isinstance(request, admin_messages.SwitchRole):
            await self._all(request)
        elif isinstance(request, ChangeWeights):
            await self._update_when_clear(request)
        elif isinstance(request, admin_messages.ClearStore):
            await self._beside_steps(request)
        elif isinstance(request, admin_messages.RecordExperts | admin_messages.DumpExperts):
            if self.balancer is None:
                raise RequestError(
                    "Nothing is counted; start the worker with --expert-distribution-recorder-mode stat."
                )
            await self.balancer.handle(request)
        else:
            async with self._alone():
                await self._execute(request)

    async def on_experts(self, command: TakeExpertLoads | MoveExperts) -> list[ControlResult]:
        """Runs a command of the balancer, but never in the middle of an update or a release of the weights."""
        async with self._one_at_a_time:
            if isinstance(command, MoveExperts) and MemoryTag.WEIGHTS in self._released:
                raise RequestError("the weights are released")
            return await self._between_steps(command)

    @property
    def _is_halted(self) -> bool:
        return self._is_paused or bool(self._released)

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._one_at_a_time:
            try:
                yield
            finally:
                self._broker.is_paused = self._is_halted
                self._tell(SetPaused(self._is_halted))
                self._tell(HoldArrivals("memory", MemoryTag.CACHE in self._released))  # no hand-off could begin

    async def _execute(self, request: admin_messages.AdminRequest) -> None:
        match request:
            case admin_messages.Flush():
                if not (await self._holds(Condition.STILL) and await self._all(FlushCache())):
                    raise RequestError("The cache was not flushed, because requests are in progress.")
            case admin_messages.Pause(mode):
                self._is_paused = True
                await self._stop_stepping()
                if mode is PauseMode.RETRACT:
                    await self._all(Retract())
            case admin_messages.Continue():
                self._is_paused = False
            case admin_messages.Release(memory):
                await self._keep_released(self._released | memory)
            case admin_messages.Resume(memory):
                await self._keep_released(self._released - memory)
            case admin_messages.StartProfile():  # on every rank, or on none
                await self._between_steps(replace(request, only_checks=True))
                await self._between_steps(request)
            case admin_messages.LeaveGroup() | admin_messages.StopProfile():
                await self._between_steps(request)

    async def _stop_stepping(self) -> None:
        """A scheduler that has paused still takes the steps that others have proposed, so all must pause first."""
        self._broker.is_paused = True
        await self._all(SetPaused(True))
        await self._until(Condition.NO_STEPS)

    async def _join(self, request: admin_messages.JoinGroup) -> None:
        if request.rank_offset + len(self._ranks) > request.world_size:
            raise RequestError(
                f"world_size has no room for this worker's {len(self._ranks)} ranks from rank_offset on."
            )
        try:
            await self._beside_steps(request)
        except RequestError:
            await self._between_steps(admin_messages.LeaveGroup(request.name))
            raise

    async def _update_when_clear(self, request: ChangeWeights) -> None:
        """Changes the weights once no reply is under way, so that each comes from one set unless it was paused."""
        async with self._one_update:
            self._tell(HoldArrivals("update", True))
            try:
                while True:
                    await self._until(Condition.NO_REPLIES_OR_PAUSED)
                    async with self._alone():
                        await self._stop_stepping()
                        if self._is_halted or await self._holds(Condition.NO_REPLIES):  # a hand-off may have ended
                            return await self._update(request)
            finally:
                self._tell(HoldArrivals("update", False))

    async def _update(self, request: ChangeWeights) -> None:
        old = self._broker.weights
        digest = old.digest if request.source is None else await self._replace(request.source)
        weights = Weights(old.version if request.version is None else request.version, digest)
        await self._all(SetWeights(weights, not self._is_halted))  # what has been fetched since is of the old weights
        self._broker.weights = weights
        self._is_paused |= request.keeps_pause
        logger.info("The weights are now %s", weights)

    async def _replace(self, source: admin_messages.WeightSource) -> str:
        if MemoryTag.WEIGHTS in self._released:
            if isinstance(source, admin_messages.FromGroup):  # or the next call would take this one's broadcasts
                await self._between_steps(admin_messages.LeaveGroup(source.group))
            raise RequestError("The weights are released; resume them first.")
        try:
            staged = await self._between_steps(StageWeights(source))
            hashes = tensor_hashes(done.terms for done in staged if done.terms is not None)
        except (RequestError, StartupError) as error:
            await self._between_steps(DiscardWeights())
            raise RequestError(str(error)) from None
        await self._between_steps(CommitWeights())
        self._hashes |= hashes
        return weights_digest(self._hashes)

    async def _keep_released(self, memory: frozenset[MemoryTag]) -> None:
        """Releases this memory and takes back the rest. Until that succeeds, all that it touches counts as released."""
        if memory == self._released:
            return
        await self._stop_stepping()
        if MemoryTag.CACHE in memory - self._released:
            await self._release_cache()
        before, self._released = self._released, self._released | memory
        await self._between_steps(KeepReleased(memory))
        if MemoryTag.CACHE in before - memory and self._has_peers:
            await self._hang_up("this worker's cache has moved")  # on those that were still greeting it
            await self._beside_steps(OpenTransports())
        if not memory:
            await self._between_steps(RecordGraphs())
        self._released = memory

    async def _release_cache(self) -> None:
        await self._all(ReleaseCache())
        if not self._has_peers:  # then it has no host tier either
            return
        await self._until(Condition.ANY)  # sends the Cancels
        await self._hang_up("this worker has released its cache")
        try:
            async with asyncio.timeout(_READS_TIMEOUT_S):
                await self._until(Condition.NO_READS)
        except TimeoutError:
            raise RequestError("A read from a frozen worker may still land in the cache.") from None
        try:
            await self._beside_steps(CloseTransports())
        except RequestError:
            await self._beside_steps(OpenTransports())
            raise

    async def _hang_up(self, reason: str) -> None:
        self._broker.manager.hang_up(reason)
        await self._all(CloseLinks(reason))

    def _tell(self, command: Control) -> None:
        for scheduler in self._broker.schedulers:
            scheduler.tell(command)

    async def _all(self, command: Control) -> bool:
        return all(await asyncio.gather(*[scheduler.call(command, bool) for scheduler in self._broker.schedulers]))

    async def _holds(self, condition: Condition) -> bool:
        return await self._all(Check(condition, waits=False))

    async def _until(self, condition: Condition) -> None:
        await self._all(Check(condition, waits=True))

    async def _beside_steps(self, command: object) -> None:
        """Runs a command on every rank's control thread."""
        _check(await asyncio.gather(*[rank.call(command, ControlResult) for rank in self._ranks]))

    async def _between_steps(self, command: RankCommand) -> list[ControlResult]:
        """Runs a command on every rank. A rank that is stuck in one ends the worker, since no step could follow."""
        calls = [scheduler.call(BetweenSteps(command), list[ControlResult]) for scheduler in self._broker.schedulers]
        try:
            async with asyncio.timeout(self._timeout_s):
                return _check(list(chain(*await asyncio.gather(*calls))))
        except TimeoutError:
            raise RuntimeError(f"A rank has not finished {type(command).__name__} in time (--dist-timeout).") from None


def _check(answers: list[ControlResult]) -> list[ControlResult]:
    if error := next((done.error for done in answers if done.error), None):
        raise RequestError(error)
    return answers
