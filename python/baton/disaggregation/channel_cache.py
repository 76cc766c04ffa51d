"""A rank's channels to the ranks of one peer. Each is opened when it is first read from, and closed when idle."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from baton.core.handoff.events import Cause
from baton.disaggregation.connection import describe_error
from baton.disaggregation.identity import PeerError
from baton.disaggregation.rank_messages import Attach
from baton.disaggregation.transports.base import Channel, Copies, Transport, TransportError

logger = logging.getLogger(__name__)

IDLE_TIMEOUT_S = 60.0

PeerRank = tuple[int, int]  # its DP rank, and the number of its layout


@dataclass
class _Entry:
    """An open channel."""

    channel: Channel
    transport: Transport
    outcome: str  # the transport's name, and why none that is preferred would do
    open_reads: int = 0
    idle_timer: asyncio.TimerHandle | None = None


class ChannelCache:
    """The channels of one link. It is for the event loop's thread."""

    def __init__(self, peer: Attach, transports: Sequence[Transport]) -> None:
        """The transports are in order of preference."""
        self._peer = peer
        self._transports = transports
        self._entries: dict[PeerRank, _Entry] = {}
        self._chosen: dict[PeerRank, str] = {}  # a transport that has failed may take seconds to fail again
        self._connecting = asyncio.Lock()  # so a frozen peer takes one of the loop's threads, however many ranks it has
        self._closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @property
    def closed_because(self) -> str | None:
        return self._closed.result() if self._closed.done() else None

    def check_open(self) -> None:
        if self._closed.done():
            raise TransportError(self._closed.result())

    async def open(self, rank: PeerRank) -> str:
        """Connects unless it has, and returns over what. A failure closes every channel, as it ends the link."""
        if rank not in self._entries:
            async with self._connecting:
                self.check_open()
                if rank not in self._entries:
                    self._add(rank, await self._connect_unless_closed(rank))
        return self._entries[rank].outcome

    async def read(self, rank: PeerRank, copies: Copies) -> None:
        """Returns or raises only when no byte can land any more."""
        await self.open(rank)
        entry = self._entries[rank]
        entry.open_reads += 1
        try:
            await asyncio.wrap_future(entry.channel.read(copies))
        finally:
            entry.open_reads -= 1
            self._restart_idle_timer(rank, entry)

    def close(self, reason: str) -> None:
        if not self._closed.done():
            self._closed.set_result(reason)
        self._transports = ()  # a closed link must not keep their buffers allocated
        while self._entries:
            rank, entry = self._entries.popitem()
            entry.channel.close()
            self._restart_idle_timer(rank, entry)  # which only stops it now

    def _add(self, rank: PeerRank, entry: _Entry) -> None:
        if self._chosen and entry.transport.name not in self._chosen.values():
            logger.info("Reading from DP rank %d of %s over %s", rank[0], self._peer.host, entry.outcome)
        self._entries[rank], self._chosen[rank] = entry, entry.transport.name
        self._restart_idle_timer(rank, entry)

    def _restart_idle_timer(self, rank: PeerRank, entry: _Entry) -> None:
        def expire() -> None:
            if not entry.open_reads:
                self._entries.pop(rank).channel.close()

        if entry.idle_timer is not None:
            entry.idle_timer.cancel()
        if not (self._closed.done() or entry.transport.keeps_idle_channels):
            entry.idle_timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_S, expire)

    async def _connect_unless_closed(self, rank: PeerRank) -> _Entry:
        """No read has begun while it connects, so one whose peer is given up need not wait for the attempt."""
        attempt = asyncio.get_running_loop().run_in_executor(None, self._connect, rank)
        either: list[asyncio.Future[_Entry] | asyncio.Future[str]] = [attempt, self._closed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._closed.done():
            attempt.add_done_callback(_discard)
        self.check_open()
        try:
            return attempt.result()
        except PeerError as error:
            self.close(describe_error(error))
            raise

    def _connect(self, rank: PeerRank) -> _Entry:
        endpoint, failures = self._peer.endpoints[rank[0]][rank[1]], []
        shared = (transport for transport in self._transports if transport.name in endpoint.transports)
        for transport in sorted(shared, key=lambda transport: transport.name != self._chosen.get(rank)):
            try:
                channel = transport.connect(endpoint.host or self._peer.host, endpoint.transports[transport.name])
            except TransportError as error:
                failures.append(f"{transport.name}: {error}")
                continue
            return _Entry(channel, transport, transport.name + (f" (not {'; '.join(failures)})" if failures else ""))
        if failures:
            raise PeerError(Cause.UNREACHABLE, "; ".join(failures))
        ours, theirs = ", ".join(transport.name for transport in self._transports), ", ".join(endpoint.transports)
        raise PeerError(Cause.MISMATCH, f"--disaggregation-transfer-backend gives {ours} here and {theirs} there")


def _discard(attempt: asyncio.Future[_Entry]) -> None:
    if attempt.exception() is None:
        attempt.result().channel.close()
