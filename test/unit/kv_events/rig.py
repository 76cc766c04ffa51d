"""A publisher of KV events in the test's own event loop."""

import asyncio
import json

import zmq
import zmq.asyncio

from baton.config.kv_events import read_kv_events_config
from baton.core.kv_cache.events import CacheCleared, PagesRemoved
from baton.core.messages import Source
from baton.server import kv_events
from baton.utils.tasks import on_fault
from support.kv_events import free_ports

PAGE = 2


class Rig:
    """A publisher on loopback, and clients of it."""

    def __init__(self, dp_ranks=1, host="127.0.0.1", **keys):
        self.port = free_ports(2 * dp_ranks)
        self.replay_port = self.port + dp_ranks
        keys = {"endpoint": f"tcp://127.0.0.1:{self.port}", "bind": True, **keys}
        keys = {"publisher": "zmq", "replay_endpoint": f"tcp://127.0.0.1:{self.replay_port}", **keys}
        self._arguments = read_kv_events_config(json.dumps(keys)), host, dp_ranks, PAGE

    def run(self, work=None):
        async def run():
            on_fault(asyncio.get_running_loop(), faults.append)
            async with asyncio.timeout(60), kv_events.open_publisher(*self._arguments) as self.publisher:
                self._context, self._sockets = zmq.asyncio.Context(), []
                try:
                    return work and await work(self)
                finally:
                    self._context.destroy(linger=0)

        faults = []
        result = asyncio.run(run())
        assert not faults
        return result

    def socket(self, kind, port=None, **options):
        self._sockets.append(made := self._context.socket(kind))
        for name, value in options.items():
            setattr(made, name, value)
        if port:
            made.connect(f"tcp://127.0.0.1:{port}")
        return made

    async def joined(self, subscriber, dp_rank=0):
        """Publishes until the subscriber hears, and reads all of that."""
        subscriber.subscribe(b"")
        while not await subscriber.poll(10):
            self.publisher.publish({dp_rank: [CacheCleared()]})
        self.publisher.publish({dp_rank: [PagesRemoved(Source.HOST, [])]})
        while b"BlockRemoved" not in (await subscriber.recv_multipart())[2]:
            pass
        return subscriber

    async def ask(self, first, dp_rank=0, **options):
        client = self.socket(zmq.DEALER, self.replay_port + dp_rank, **options)
        await client.send_multipart([b"", first.to_bytes(8, "big")])
        return client

    async def replayed(self, first, dp_rank=0):
        return await read_replay(await self.ask(first, dp_rank))


async def read_replay(client):
    """The payloads by their numbers."""
    batches = {}
    while (frames := await client.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
        batches[int.from_bytes(frames[2], "big")] = frames[3]
    return batches
