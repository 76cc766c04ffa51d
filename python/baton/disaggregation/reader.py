"""Carries out one rank's reads from the ranks of one prefill worker."""

import asyncio
from collections.abc import Mapping, Sequence

from baton.core.copies import Copies, intersect, left_to_others
from baton.core.layout import Layout
from baton.disaggregation.connection import describe_error
from baton.disaggregation.orders import Landed, Pull
from baton.disaggregation.transports.base import Channel, ReadRefused, TransportError
from baton.disaggregation.transports.checksum import Checksummer
from baton.disaggregation.transports.copies import split

# Bounds what a lost peer can leave in quarantine. One read may be larger, if it is alone.
MAX_BYTES_IN_FLIGHT = 1 << 30
# A path that carries heartbeats may still drop data. Below this pace, after a grace, it counts as dead.
_SLOWEST_BYTES_PER_S = 1 << 20
_GRACE_TIMEOUTS = 5
_CHECKSUM_PIECES, _CHECKSUM_BYTES = 1 << 16, 1 << 30


class Reader:
    def __init__(
        self,
        layout: Layout,
        sources: Sequence[Layout],
        channels: Sequence[Mapping[int, Channel]],
        checksummer: Checksummer,
        peer_timeout_s: float,
    ) -> None:
        """`channels` has, for each of the peer's DP ranks, one to each of the `sources` that is of use."""
        self._layout = layout
        self._sources = sources
        self._channels = channels
        self._checksummer = checksummer
        self._grace_s = _GRACE_TIMEOUTS * peer_timeout_s
        self._closed_because: str | None = None
        self._bytes_in_flight = 0
        self._turn = asyncio.Lock()
        self._landed = asyncio.Event()

    async def read(self, pull: Pull) -> Landed:
        """Never cancel this: the core reuses the targets as soon as it hears the answer."""
        batches = {}
        for source in self._channels[pull.dp_rank]:
            skipped = left_to_others(self._sources, source, pull.turn)
            if len(copies := intersect(self._sources[source], pull.sources, self._layout, pull.targets, skipped)):
                batches[source] = copies
        size_bytes = sum(int(copies[:, 2].sum()) for copies in batches.values())
        try:
            await self._move(self._channels[pull.dp_rank], batches, size_bytes)
        except TransportError as error:
            return Landed(0, self._closed_because or describe_error(error), not isinstance(error, ReadRefused))
        return Landed(size_bytes, sums=await asyncio.to_thread(self._sums, batches) if pull.verifies else ())

    def close(self, reason: str = "the peer is gone") -> None:
        self._closed_because = self._closed_because or reason
        for channels in self._channels:
            for channel in channels.values():
                channel.close()
        self._landed.set()

    async def _move(self, channels: Mapping[int, Channel], batches: Mapping[int, Copies], size_bytes: int) -> None:
        async with self._turn:
            while self._bytes_in_flight and self._bytes_in_flight + size_bytes > MAX_BYTES_IN_FLIGHT:
                self._check_open()
                self._landed.clear()
                await self._landed.wait()
        self._check_open()
        self._bytes_in_flight += size_bytes
        patience_s = self._grace_s + self._bytes_in_flight / _SLOWEST_BYTES_PER_S
        alarm = asyncio.get_running_loop().call_later(patience_s, self.close, "the peer's data has stopped coming")
        reads = (asyncio.wrap_future(channels[source].read(copies)) for source, copies in batches.items())
        # One that fails must not end the wait for the others, which may still land.
        errors = [error for error in await asyncio.gather(*reads, return_exceptions=True) if error is not None]
        alarm.cancel()
        self._bytes_in_flight -= size_bytes
        self._landed.set()
        if errors:
            raise min(errors, key=lambda error: isinstance(error, ReadRefused))

    def _sums(self, batches: Mapping[int, Copies]) -> tuple[tuple[int, bytes, int], ...]:
        return tuple(
            (source, part[:, [0, 2]].astype("<i8").tobytes(), self._checksummer.checksum(part[:, 1], part[:, 2]))
            for source, copies in batches.items()
            for part in split(copies, _CHECKSUM_PIECES, _CHECKSUM_BYTES)
        )

    def _check_open(self) -> None:
        if self._closed_because is not None:
            raise TransportError(self._closed_because)
