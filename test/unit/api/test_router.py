"""What the gateway sends to its workers as they fail, pause and leave."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from baton.core.handoff.protocol import VERSION
from baton.core.kv_cache.events import CacheCleared, PagesRemoved, PagesStored
from baton.core.kv_cache.hashes import page_hashes, root_hash, shortened
from baton.core.messages import (
    Abort,
    Finish,
    FinishReason,
    Holder,
    Load,
    Output,
    Prefill,
    SamplingParams,
    Source,
    Submit,
    Weights,
)
from baton.core.tokens import packed
from baton.server.gateway import router as router_module
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.server.gateway.router import Router
from baton.server.prefix_index import PrefixIndex
from baton.server.relay import Greeting, TextFormat
from baton.server.types import Peering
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
    def __init__(self, local_prefill_tokens):
        self.registry = WorkerRegistry(None, 1, "")
        self.router = Router(self.registry, local_prefill_tokens).view(None, FORMAT)
        self.outputs = []

    def add(self, role):
        worker = self.registry.add(f"http://127.0.0.1:{len(self.registry._tasks) + 1}", role, 1)
        worker.greeting = Greeting(
            CARD, FORMAT, {}, Weights(), role, 1, b"", VERSION, Peering(manager_port=len(self.registry._tasks))
        )
        worker.problem, worker.load = None, Load(total_tokens=1 << 20)
        return worker

    def open(self, n=1, id=7, salt=""):
        self.router.open(Submit(id, packed(PROMPT), SamplingParams(100), n, salt), self.outputs.append)


@asynccontextmanager
async def gateway(local_prefill_tokens=0):
    own = Gateway(local_prefill_tokens)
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


HASHES = shortened(page_hashes(root_hash(Weights(), ""), packed(PROMPT), 16))


def stored(pages, tier=Source.DEVICE):
    return PagesStored(tier, HASHES[:pages], None, packed(PROMPT[: 16 * pages]), "")


def test_a_prompt_goes_where_the_events_say_that_it_is_and_names_the_other_holders():
    async def run():
        async with gateway() as own:
            cold, warm, decode = own.add(Mode.PREFILL), own.add(Mode.PREFILL), own.add(Mode.DECODE)
            warm.index.apply({0: [stored(2), stored(2, Source.HOST), PagesRemoved(Source.DEVICE, HASHES[:2])]})
            decode.index.apply({1: [stored(3)]})
            own.open()
            (optimistic,), (submit,) = await sent(warm, Prefill), await sent(decode)
            assert optimistic.holders == submit.source.holders == (Holder("127.0.0.1", 3, 48),)
            assert submit.holders == ()

            own.open(id=8, salt="another tenant")
            assert [optimistic.holders for optimistic in await sent(cold, Prefill)] == [()]
            decode.index.apply({1: [CacheCleared()]})
            own.open(id=9)  # it follows the prompt that is still being computed
            assert [optimistic.holders for optimistic in await sent(warm, Prefill)] == [()]

    asyncio.run(run())


@pytest.mark.parametrize(
    ("pages", "streams", "handoff_s", "limit"),
    [
        (3, 0, 0.02, 48),
        (3, 1, 0.02, 20),  # each of its 16 tokens holds up another stream for 1 ms
        (3, 2, 0.02, 0),
        (3, 2, 0.2, 48),  # the prefill worker has a queue
        (1, 0, 0.2, 0),  # it is mostly new
        (3, 0, None, 0),  # nothing has been measured
    ],
)
def test_a_turn_skips_the_hand_off_when_the_measured_costs_say_so(pages, streams, handoff_s, limit):
    async def run():
        async with gateway(local_prefill_tokens=None) as own:
            prefill, decode = own.add(Mode.PREFILL), own.add(Mode.DECODE)
            prefill.load, decode.load = Load(timed_tokens=1000, timed_s=1), Load(running=streams)
            decode.index.apply({0: [stored(pages)]})
            decode.handoff_s = handoff_s
            own.open()
            (submit,) = await sent(decode)
            assert submit.source.local_tokens == limit and len(await sent(prefill, Prefill)) == (not limit)

    asyncio.run(run())


def test_a_gateway_that_comes_late_learns_the_hashes_and_never_the_prompts():
    index, copy = PrefixIndex(), PrefixIndex()
    index.apply({0: [stored(3), stored(1, Source.HOST), PagesRemoved(Source.DEVICE, HASHES[2:3])], 1: [stored(2)]})
    copy.apply(index.snapshot())
    assert copy.pages == index.pages == {HASHES[0]: 3, HASHES[1]: 2}
    assert not any(event.tokens for events in index.snapshot().values() for event in events)
