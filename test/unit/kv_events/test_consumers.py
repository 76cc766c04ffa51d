"""The publisher against SGLang's own classes and publisher, and against Dynamo's indexer."""

import asyncio
import json
import random

import msgspec
import pytest
import zmq

from baton.config.kv_events import KVEventsConfig, read_kv_events_config
from baton.core.kv_cache.events import CacheCleared, PagesRemoved, PagesStored
from baton.core.messages import Source
from baton.core.tokens import packed
from support.kv_events import DynamoIndexer, dynamo_python, free_ports, sglang_events
from support.netns import private_network
from support.servers import running
from unit.kv_events.rig import PAGE, Rig

pytestmark = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def sglang():
    return sglang_events()


def test_every_key_of_sglang_is_read(sglang):
    keys = sglang.KVEventsConfig(publisher="zmq").model_dump()
    assert set(keys) == set(KVEventsConfig.__struct_fields__)
    assert read_kv_events_config(json.dumps(keys)).bound_ports(1) == [5557]


def test_a_replay_has_the_bytes_that_sglangs_has(sglang, monkeypatch):
    ours = [
        PagesStored(Source.DEVICE, [-(2**63), 2**63 - 1], None, packed([0, 200, 70_000, 3]), ""),
        PagesStored(Source.HOST, [5], -7, packed([1, 2]), "sél"),
        PagesRemoved(Source.DEVICE, [1, -1]),
        PagesRemoved(Source.HOST, [5]),
    ]
    gpu, cpu = sglang.StorageMedium.GPU.value, sglang.StorageMedium.CPU.value
    theirs = [
        sglang.AllBlocksCleared(),
        sglang.BlockStored([-(2**63), 2**63 - 1], None, [0, 200, 70_000, 3], PAGE, None, gpu),
        sglang.BlockStored([5], -7, [1, 2], PAGE, None, cpu, cache_salt="sél"),
        sglang.BlockRemoved([1, -1], gpu),
        sglang.BlockRemoved([5], cpu),
    ]

    async def replay_at(rig, port):
        await (client := rig.socket(zmq.DEALER, port)).send_multipart([b"", bytes(8)])
        return [await client.recv_multipart() for _ in range(2)]

    async def work(rig):
        rig.publisher.publish({1: ours})
        replayed = await replay_at(rig, rig.replay_port + 1)
        batch = msgspec.msgpack.decode(replayed[0][-1], type=sglang.KVEventBatch)
        port = free_ports(4)
        endpoints = (f"tcp://127.0.0.1:{port + offset}" for offset in (0, 2))
        reference = sglang.ZmqEventPublisher(1, *endpoints, topic="kv", bind=True)
        try:
            reference.publish(sglang.KVEventBatch(batch.ts, theirs))
            await asyncio.to_thread(reference._event_queue.join)
            assert replayed == await replay_at(rig, port + 3)
        finally:
            reference.shutdown()

    Rig(dp_ranks=2, topic="kv").run(work)


class Caches:
    """Two DP ranks' device pages, changed at random. A page is named by its salt and all its tokens so far."""

    def __init__(self, seed):
        self._random = generator = random.Random(seed)
        self._pages = [set(), set()]
        self.prompts = [(salt, *generator.choices([1, 2], k=4 * PAGE)) for salt in ("", "pepper") for _ in range(10)]

    def _prefixes(self, prompt):
        return [prompt[: 1 + end] for end in range(PAGE, len(prompt), PAGE)]

    def cached(self, prompt):
        return [PAGE * sum(page in pages for page in self._prefixes(prompt)) for pages in self._pages]

    def change(self):
        dp_rank, prompt, draw = self._random.randrange(2), self._random.choice(self.prompts), self._random.random()
        pages, held = self._pages[dp_rank], self.cached(prompt)[dp_rank]
        if draw < 0.02:
            pages.clear()
            return {dp_rank: [CacheCleared()]}
        if draw < 0.4:
            pages -= (gone := {page for page in pages if page[: 1 + 2 * PAGE] == prompt[: 1 + 2 * PAGE]})
            return {dp_rank: [PagesRemoved(Source.DEVICE, [*map(hash, sorted(gone, reverse=True))])] if gone else []}
        pages.update(new := self._prefixes(prompt)[held // PAGE :])
        parent, tokens = hash(prompt[: 1 + held]) if held else None, packed(prompt[1 + held :])
        return {dp_rank: [PagesStored(Source.DEVICE, [*map(hash, new)], parent, tokens, prompt[0])] if new else []}


def test_dynamos_indexer_catches_up_by_replay_and_then_follows():
    caches = Caches(seed=1)

    async def work(rig):
        def disagreements():
            return [p for p in caches.prompts if indexer.cached(p[1:], salt=p[0])[0] != caches.cached(p)]

        for phase in range(8):
            for _ in range(40):
                rig.publisher.publish(caches.change())
            if not phase:
                indexer.follow(rig.publisher.description)
                assert disagreements()
            while disagreements():  # it asks for a replay only once a batch has shown it a gap
                rig.publisher.publish({dp_rank: [PagesRemoved(Source.DEVICE, [])] for dp_rank in range(2)})
                await asyncio.sleep(0.05)

    python = dynamo_python()
    with private_network(), running(DynamoIndexer(python)) as indexer:
        Rig(dp_ranks=2).run(work)
        assert indexer.log.count("Replay complete") == 2
        assert "Replay incomplete" not in indexer.log
