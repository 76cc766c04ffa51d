"""What the gateway sends to its workers as they fail, pause and leave."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from baton.core.handoff.protocol import VERSION
from baton.core.messages import Abort, Finish, FinishReason, Load, Output, Prefill, SamplingParams, Submit, Weights
from baton.core.tokens import packed
from baton.server.gateway import router as router_module
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker, UnusableWorker
from baton.server.gateway.router import Router
from baton.server.relay import Greeting, TextFormat
from baton.utils.modes import Mode
from unit.api.actor import CARD

FORMAT = TextFormat(b"", b"")
PROMPT = list(range(64))


@pytest.fixture(autouse=True)
def workers_that_need_no_connection(monkeypatch):
    async def run(worker, *arguments):
        await asyncio.Event().wait()

    monkeypatch.setattr(RemoteWorker, "run", run)
    monkeypatch.setattr(router_module, "HEARTBEAT_S", 0)


class Gateway:
    def __init__(self):
        self.registry = WorkerRegistry(None, 1, "")
        self.router = Router(self.registry, 0).for_format(FORMAT)
        self.outputs = []

    def add(self, role):
        worker = self.registry.add(f"http://127.0.0.1:{len(self.registry._tasks) + 1}", role, 1)
        worker.greeting = Greeting(CARD, FORMAT, {}, Weights(), role, 1, b"")
        worker.problem, worker.load = None, Load(total_tokens=1 << 20)
        return worker

    def open(self, n=1):
        self.router.open(Submit(7, packed(PROMPT), SamplingParams(100), n), self.outputs.append)


@asynccontextmanager
async def gateway():
    own = Gateway()
    running = asyncio.create_task(own.router.run())
    yield own
    assert running.cancel()
    await own.registry.close()


async def sent(worker, kind=Submit):
    """Since the last call, once the gateway has had its turns."""
    for _ in range(20):
        await asyncio.sleep(0)
    messages = [worker._outbox.get_nowait() for _ in range(worker._outbox.qsize())]
    return [message for message in messages if isinstance(message, kind)]


def test_the_samples_of_a_lost_worker_go_on_with_one_copy_of_their_prompt():
    async def run():
        async with gateway() as own:
            lost, other = own.add(Mode.DECODE), own.add(Mode.DECODE)
            own.open(n=5)
            (first,) = await sent(lost)
            for sample, tokens in enumerate([(1,), (2, 3), (4,) * 70]):
                lost._deliver(Output(first.id, sample, tokens))
            lost._lose("it was killed")
            again = await sent(other)
            assert [submit.replies for submit in again] == [{0: [1], 1: [2, 3]}, {2: [4] * 70}, {3: [], 4: []}]
            assert not any(output.finish for output in own.outputs)

    asyncio.run(run())


@pytest.mark.parametrize("has_begun", [False, True])
def test_only_requests_that_have_not_begun_leave_a_paused_decode_worker(has_begun):
    async def run():
        async with gateway() as own:
            paused, other = own.add(Mode.DECODE), own.add(Mode.DECODE)
            own.open()
            (first,) = await sent(paused)
            if has_begun:
                paused._deliver(Output(first.id, 0, (1,)))
            paused.is_paused = True
            assert len(await sent(other)) == len(await sent(paused, Abort)) == (not has_begun)
            paused._deliver(Output(first.id, 0, finish=Finish(FinishReason.ABORT)))
            assert own.router.is_busy != has_begun

    asyncio.run(run())


def test_a_request_waits_for_the_only_prefill_worker_until_there_is_another():
    async def run():
        async with gateway() as own:
            paused, decode = own.add(Mode.PREFILL), own.add(Mode.DECODE)
            paused.is_paused = True
            own.open()
            assert len(await sent(decode)) == 1
            other = own.add(Mode.PREFILL)
            (optimistic,), (again,) = await sent(other, Prefill), await sent(decode)
            assert again.source.room == optimistic.room

    asyncio.run(run())


@pytest.mark.parametrize("end", [lambda own, worker: own.registry.remove(worker), lambda own, _: own.router.drain()])
def test_a_paused_prefill_worker_is_not_waited_for_once_it_is_removed_or_the_gateway_drains(end):
    async def run():
        async with gateway() as own:
            paused, decode = own.add(Mode.PREFILL), own.add(Mode.DECODE)
            own.open()
            (first,) = await sent(decode)
            paused.is_paused = True
            paused._deliver(Output(first.id, 0, finish=Finish(FinishReason.LENGTH)))  # decode has called it off
            end(own, paused)
            (again,) = await sent(decode)
            assert again.source.reason and not paused.is_busy

    asyncio.run(run())


def test_a_worker_of_another_version_is_refused_by_name():
    async def run():
        async with gateway() as own:
            worker = own.add(Mode.DECODE)
            with pytest.raises(UnusableWorker, match="another version of Baton"):
                await own.registry._check(worker, worker.greeting)
            await own.registry._check(worker, replace(worker.greeting, protocol=VERSION))

    asyncio.run(run())
