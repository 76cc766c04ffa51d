"""The engine's wait for its ranks to load."""

import asyncio
import tempfile

from baton.config.server_args import ServerArgs
from baton.engine.rank_connections import connect_to_engine
from baton.engine.rank_group import Registry
from baton.utils.auth import PeerSecrets


def test_a_rank_that_freezes_while_it_loads_ends_start_up():
    async def first_loss(folder):
        args, losses = ServerArgs(model_path="any", dist_timeout=2), asyncio.Queue()
        loading = asyncio.create_task(Registry(args, PeerSecrets(), [0], [], losses.put_nowait).load(folder))
        never_read = await asyncio.to_thread(connect_to_engine, args, PeerSecrets(), folder, 0)
        loss = await asyncio.wait_for(losses.get(), 60)
        assert never_read and not loading.done()
        return loss

    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        assert asyncio.run(first_loss(folder)) == "A rank has been silent for 2 s (--dist-timeout)."
