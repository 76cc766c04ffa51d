"""Carries out the core's reads from one prefill worker."""

import asyncio
from itertools import count

import numpy as np

from baton.core.copies import intersect
from baton.core.handoff.io import Read, ReadDone
from baton.core.handoff.protocol import ProtocolError
from baton.core.layout import FIRST_BLOCK, Layout
from baton.disaggregation.connection import ChecksumQuery, ChecksumReply, Connection, Frame, describe_error
from baton.disaggregation.context import Context
from baton.disaggregation.transports.base import Channel, Copies, ReadRefused, TransportError
from baton.disaggregation.transports.copies import split

# Bounds what a lost peer can leave in quarantine. One read may be larger, if it is alone.
MAX_BYTES_IN_FLIGHT = 1 << 30
# A path that carries heartbeats may still drop data. Below this pace, after a grace, it counts as dead.
_SLOWEST_BYTES_PER_S = 1 << 20
_GRACE_TIMEOUTS = 5
_CHECKSUM_PIECES, _CHECKSUM_BYTES = 1 << 16, 1 << 30


class Reader:
    def __init__(
        self, context: Context, connection: Connection, channel: Channel, source: Layout, verifies: bool
    ) -> None:
        self._context = context
        self._connection = connection
        self._channel = channel
        self._source = source
        self._verifies = verifies
        self._is_closed = False
        self._bytes_in_flight = 0
        self._turn = asyncio.Lock()
        self._landed = asyncio.Event()
        self._queries: dict[int, asyncio.Future[int | None]] = {}
        self._query_ids = count()

    async def read(self, read: Read) -> ReadDone:
        """Never cancel this: the core reuses the targets as soon as it hears the answer."""
        try:
            copies = self._copies(read)
            size_bytes = int(copies[:, 2].sum())
            await self._move(copies, size_bytes)
            if self._verifies and not await self._checksums_agree(copies):
                return ReadDone(read.id, 0, "the bytes that arrived fail their checksum")
        except (TransportError, ProtocolError) as error:
            if not isinstance(error, ReadRefused):
                self._connection.fail(ProtocolError(f"a read failed: {error}"))
            return ReadDone(read.id, 0, describe_error(error))
        return ReadDone(read.id, size_bytes)

    def on_reply(self, reply: Frame) -> None:
        if not isinstance(reply, ChecksumReply) or reply.id not in self._queries:
            raise ProtocolError(f"the peer sent an unexpected {type(reply).__name__}")
        self._queries.pop(reply.id).set_result(reply.value)

    def close(self) -> None:
        self._is_closed = True
        self._channel.close()
        self._landed.set()
        while self._queries:
            self._queries.popitem()[1].set_result(None)

    def _copies(self, read: Read) -> Copies:
        most_blocks = np.iinfo(np.int64).max // self._source.block_bytes
        for group, extent in zip(self._source.groups, read.sources, strict=True):
            is_whole = len(extent.blocks) == group.width * len(self._source.pages(extent.start, extent.end))
            if not is_whole or not all(FIRST_BLOCK <= block < most_blocks for block in extent.blocks):
                raise ProtocolError("an offer's blocks do not match its tokens")
        return intersect(self._source, read.sources, self._context.identity.layout, read.targets)

    async def _move(self, copies: Copies, size_bytes: int) -> None:
        async with self._turn:
            while self._bytes_in_flight and self._bytes_in_flight + size_bytes > MAX_BYTES_IN_FLIGHT:
                self._check_open()
                self._landed.clear()
                await self._landed.wait()
        self._check_open()
        self._bytes_in_flight += size_bytes
        patience_s = _GRACE_TIMEOUTS * self._context.peer_timeout_s + self._bytes_in_flight / _SLOWEST_BYTES_PER_S
        stalled = ProtocolError("the peer's data has stopped coming")
        alarm = asyncio.get_running_loop().call_later(patience_s, self._connection.fail, stalled)
        try:
            await asyncio.wrap_future(self._channel.read(copies))
        finally:
            alarm.cancel()
            self._bytes_in_flight -= size_bytes
            self._landed.set()

    async def _checksums_agree(self, copies: Copies) -> bool:
        for batch in split(copies, _CHECKSUM_PIECES, _CHECKSUM_BYTES):
            self._check_open()
            query = ChecksumQuery(next(self._query_ids), batch[:, [0, 2]].astype("<i8").tobytes())
            theirs = self._queries[query.id] = asyncio.get_running_loop().create_future()
            self._connection.send(query)
            if await asyncio.to_thread(self._context.checksummer.checksum, batch[:, 1], batch[:, 2]) != await theirs:
                return False
        return True

    def _check_open(self) -> None:
        if self._is_closed:
            raise TransportError("the peer is gone")
