"""The gateway's side of a migration, message by message, when a part of it fails."""

import asyncio
import time

import pytest

from baton.core.messages import Abort, Finish, FinishReason, Load, Output, Submit, Suspend, Weights
from baton.server.types import Refusal
from baton.utils.modes import Mode
from unit.api.test_router import PROMPT, gateway, sent, workers_that_need_no_connection  # noqa: F401

ROOMY = Load(total_tokens=1 << 20, max_running=8)


def moved(id, tokens=(), **fields):
    return Output(id, 0, tokens, finish=Finish(FinishReason.MOVED, **fields))


async def a_stream_on_a_removed_worker(own, load=ROOMY):
    source = own.add(Mode.DECODE)
    own.open()
    (first,) = await sent(source)
    source._deliver(Output(first.id, 0, (1, 2)))
    target = own.add(Mode.DECODE)
    target.load = load
    own.registry.remove(source)
    own.router.migrator.tick(time.monotonic())
    return source, target


@pytest.mark.parametrize("fate", ["takes it", "refuses it", "is lost", "is lost early", "gets new weights"])
def test_a_stream_goes_on_whatever_becomes_of_its_target(fate):
    async def run():
        async with gateway() as own:
            source, target = await a_stream_on_a_removed_worker(own)
            (precopy,) = await sent(target)
            assert precopy.only_prefetches and list(precopy.prompt) == [*PROMPT, 1, 2]
            assert not await sent(source, Suspend)
            target._deliver(moved(precopy.id, dp_rank=1))
            (suspend,) = await sent(source, Suspend)
            if fate == "is lost early":
                target._lose("it was killed")
            if fate == "gets new weights":
                target.weights = Weights("2")
            source._deliver(moved(suspend.id, (3,), is_held=True))
            if fate not in ("is lost early", "gets new weights"):
                (last,) = await sent(target)
                assert (last.source.room, last.dp_rank) == (suspend.room, 1) and source.is_busy
            if fate == "refuses it":
                target._deliver_refusal(last.id, Refusal(FinishReason.ERROR, message="no"))
            elif fate == "is lost":
                target._lose("it was killed")
            worker = target if fate == "takes it" else source
            if worker is source:
                (last,) = await sent(source)
            assert last.replies == {0: [1, 2, 3]} and last.weights == Weights()
            worker._deliver(Output(last.id, 0, (4,)))
            assert not await sent(worker, Abort)
            worker._deliver(Output(last.id, 0, (5,), finish=Finish(FinishReason.LENGTH)))
            assert [token for output in own.outputs for token in output.tokens] == [1, 2, 3, 4, 5]
            assert [output.finish.reason for output in own.outputs if output.finish] == [FinishReason.LENGTH]
            assert not (source.is_busy or target.is_busy or own.router.is_busy)

    asyncio.run(run())


@pytest.mark.parametrize(
    "load", [Load(total_tokens=1 << 20, max_running=1, running=1), Load(total_tokens=60, max_running=8)]
)
def test_a_stream_stays_if_it_would_wait_for_a_row_or_for_memory(load):
    async def run():
        async with gateway() as own:
            source, target = await a_stream_on_a_removed_worker(own, load)
            assert not await sent(target) and not await sent(source, Suspend)
            target.load = ROOMY
            own.router.migrator.tick(time.monotonic() + 2)
            assert len(await sent(target, Submit)) == 1

    asyncio.run(run())


@pytest.mark.parametrize("is_overdue", [False, True])
def test_a_pre_copy_ends_with_its_stream_or_when_it_is_overdue(is_overdue):
    async def run():
        async with gateway() as own:
            source, target = await a_stream_on_a_removed_worker(own)
            (precopy,) = await sent(target)
            if not is_overdue:
                own.router.abort(Abort(7))
            own.router.migrator.tick(time.monotonic() + 11 * is_overdue)
            assert await sent(target, Abort) == [Abort(precopy.id)]
            target._deliver(moved(precopy.id))
            assert not await sent(source, Suspend)

    asyncio.run(run())
