"""KV transfer on a rank: it grants access to the blocks that are on offer, and reads a peer's KV pages into its own."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from baton.core.handoff.events import Cause
from baton.core.kv_cache.copies import Copies, intersect, left_to_others, overlaps
from baton.core.kv_cache.layout import KVCacheLayout
from baton.disaggregation import rank_messages
from baton.disaggregation.channel_cache import ChannelCache
from baton.disaggregation.connection import describe_error
from baton.disaggregation.identity import PeerError
from baton.disaggregation.rank_messages import ReadPages, ReadResult
from baton.disaggregation.transports.base import Memory, ReadRefused, Transport, TransportError, split
from baton.disaggregation.transports.host_access import Checksummer


class Grants:
    """The blocks that one decode worker may read."""

    def __init__(self, block_bytes: int, memory_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._leases: dict[int, list[NDArray[np.int64]]] = {}
        self._counts = np.zeros(memory_bytes // block_bytes, np.int64)  # leases may share a cached prefix
        self._lock = Lock()

    def add(self, lease: int, blocks: list[int]) -> None:
        granted = np.array(blocks, np.int64)
        with self._lock:
            self._leases.setdefault(lease, []).append(granted)
            self._counts[granted] += 1

    def remove(self, lease: int) -> None:
        with self._lock:
            for granted in self._leases.pop(lease, ()):
                self._counts[granted] -= 1

    def allow(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> bool:
        """Transports call this from their own threads."""
        # Offset plus size could overflow.
        if ((offsets < 0) | (sizes <= 0) | (sizes > len(self._counts) * self._block_bytes - offsets)).any():
            return False
        firsts, lasts = offsets // self._block_bytes, (offsets + sizes - 1) // self._block_bytes
        long = lasts - firsts > 1
        with self._lock:
            between = (self._counts[first:last].all() for first, last in zip(firsts[long], lasts[long], strict=True))
            return bool(self._counts[firsts].all() and self._counts[lasts].all()) and all(between)


# Bounds what a lost peer can leave in quarantine. One read may be larger, if it is alone.
MAX_BYTES_IN_FLIGHT = 1 << 30
# A path that carries heartbeats may still drop data. Below this pace, after a grace, it counts as dead.
_SLOWEST_BYTES_PER_S = 1 << 20
_GRACE_TIMEOUTS = 5
_CHECKSUM_PIECES, _CHECKSUM_BYTES = 1 << 16, 1 << 30


class PageReader:
    """Reads KV pages from the ranks of one prefill worker into this rank's KV pool."""

    def __init__(
        self,
        layout: KVCacheLayout,
        sources: Sequence[KVCacheLayout],
        channels: ChannelCache,
        checksummer: Checksummer,
        peer_timeout_s: float,
    ) -> None:
        self._layout = layout
        self._sources = sources
        self._useful = [source for source, theirs in enumerate(sources) if overlaps(theirs, layout)]
        self._channels = channels
        self._checksummer = checksummer
        self._grace_s = _GRACE_TIMEOUTS * peer_timeout_s
        self._bytes_in_flight = 0
        self._turn = asyncio.Lock()
        self._read_ended = asyncio.Event()

    async def connect(self, dp_rank: int) -> str:
        """Opens the channels to one of the peer's DP ranks, and returns over which transports."""
        return ", ".join(sorted({await self._channels.open((dp_rank, source)) for source in self._useful}))

    async def read(self, command: ReadPages) -> ReadResult:
        """Reads this rank's part of the pages. Never cancel it: the core reuses the targets as soon as it answers."""
        batches = {}
        for source in self._useful:
            skipped = left_to_others(self._sources, source, command.turn)
            if len(copies := intersect(self._sources[source], command.sources, self._layout, command.targets, skipped)):
                batches[source] = copies
        size_bytes = sum(int(copies[:, 2].sum()) for copies in batches.values())
        try:
            await self._move(command.dp_rank, batches, size_bytes)
        except (TransportError, PeerError) as error:
            cause = self._channels.closed_because or describe_error(error)
            return ReadResult(0, cause, not isinstance(error, ReadRefused))
        return ReadResult(size_bytes, sums=await asyncio.to_thread(self._sums, batches) if command.verifies else ())

    def close(self, reason: str = "the peer is gone") -> None:
        self._channels.close(reason)
        self._read_ended.set()

    async def _move(self, dp_rank: int, batches: Mapping[int, Copies], size_bytes: int) -> None:
        for source in batches:  # before the alarm is set, since connecting has its own time limits
            await self._channels.open((dp_rank, source))
        async with self._turn:
            while self._bytes_in_flight and self._bytes_in_flight + size_bytes > MAX_BYTES_IN_FLIGHT:
                self._channels.check_open()
                self._read_ended.clear()
                await self._read_ended.wait()
        self._channels.check_open()
        self._bytes_in_flight += size_bytes
        patience_s = self._grace_s + self._bytes_in_flight / _SLOWEST_BYTES_PER_S
        alarm = asyncio.get_running_loop().call_later(patience_s, self.close, "the peer's data has stopped coming")
        reads = (self._channels.read((dp_rank, source), copies) for source, copies in batches.items())
        # One that fails must not end the wait for the others, which may still land.
        errors = [error for error in await asyncio.gather(*reads, return_exceptions=True) if error is not None]
        alarm.cancel()
        self._bytes_in_flight -= size_bytes
        self._read_ended.set()
        if errors:
            raise min(errors, key=lambda error: isinstance(error, ReadRefused))

    def _sums(self, batches: Mapping[int, Copies]) -> tuple[tuple[int, bytes, int], ...]:
        return tuple(
            (source, part[:, [0, 2]].astype("<i8").tobytes(), self._checksummer.checksum(part[:, 1], part[:, 2]))
            for source, copies in batches.items()
            for part in split(copies, _CHECKSUM_PIECES, _CHECKSUM_BYTES)
        )


@dataclass
class _LinkState:
    """What a rank holds for one link."""

    grants: Grants
    reader: PageReader | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)


class TransferWorker:
    """A rank's part in hand-offs. It opens the transports over the KV pool, and carries out the manager's commands."""

    def __init__(
        self,
        layout: KVCacheLayout,
        memory: Memory,
        open_transports: Callable[[], Sequence[Transport]],
        host: str | None,
        peer_timeout_s: float,
        on_filled: Callable[[Sequence[int]], None] | None = None,
        spare: str | None = None,
    ) -> None:
        """`on_filled` is told the blocks of each read, and `spare` names a transport that no hand-off may use."""
        self._on_filled, self._spare = on_filled, spare
        self._layout = layout
        self._memory = memory
        self._open_transports = open_transports
        self._transports = open_transports()  # in order of preference
        self._draining: list[Transport] = []
        self._is_open = asyncio.Event()
        self._is_open.set()
        self._checksummer = Checksummer(memory)
        self._host = host
        self._peer_timeout_s = peer_timeout_s
        self._links: dict[str, _LinkState] = {}

    async def close(self) -> str:
        """Closes the transports. Returns why the memory must stay where it is, or an empty string."""
        self._is_open.clear()
        for link in self._links.values():
            link.cleanup.close()
        transports, self._transports = self._transports, ()
        for transport in transports:
            await asyncio.to_thread(transport.close)
        self._draining = [transport for transport in (*self._draining, *transports) if transport.may_still_write()]
        return "A read from a frozen worker may still land in the cache." if self._draining else ""

    async def reopen(self) -> str:
        """Opens the transports again. Returns why it could not, or an empty string."""
        try:
            self._transports = self._transports or await asyncio.to_thread(self._open_transports)
        except TransportError as error:
            return str(error)
        self._checksummer = Checksummer(self._memory)
        self._is_open.set()
        return ""

    def permit(self, command: rank_messages.Grant | rank_messages.Revoke) -> None:
        """Grants or revokes blocks. Any thread may call it, between a link's ExposeMemory and its CloseLink."""
        grants = self._links[command.link].grants
        if isinstance(command, rank_messages.Grant):
            grants.add(command.lease, command.blocks)
        else:
            grants.remove(command.lease)

    async def handle(self, command: rank_messages.TransferCommand) -> object:
        """Carries out a command. Commands take effect in the order in which these calls begin."""
        match command:
            case rank_messages.ExposeMemory():
                return await self._share(self._open(command.link), command)
            case rank_messages.Checksum():
                return await asyncio.to_thread(self._checksum, self._links[command.link].grants, command.pieces)
            case rank_messages.Attach():
                return await self._attach(self._open(command.link), command)
            case rank_messages.ReadPages():
                reader = self._links[command.link].reader
                assert reader is not None
                result = await reader.read(command)
                if self._on_filled is not None and result.error is None:
                    await asyncio.to_thread(self._on_filled, [b for extent in command.targets for b in extent.blocks])
                return result
            case rank_messages.CloseLink():
                self._links.pop(command.link).cleanup.close()
        return True

    def _open(self, name: str) -> _LinkState:
        self._links[name] = _LinkState(Grants(self._layout.block_bytes, self._memory.size_bytes))
        return self._links[name]

    async def _share(self, link: _LinkState, command: rank_messages.ExposeMemory) -> rank_messages.Endpoint:
        await self._is_open.wait()
        transports = self._transports if command.link in self._links else ()
        shares = {t.name: link.cleanup.enter_context(closing(t.share(link.grants.allow))) for t in transports}
        served = {name: share.description for name, share in shares.items() if share.description}
        return rank_messages.Endpoint(self._host, served)

    def _checksum(self, grants: Grants, pieces: bytes) -> rank_messages.ChecksumResult:
        offsets, sizes = np.frombuffer(pieces, "<i8").reshape(-1, 2).T
        is_readable = self._is_open.is_set() and grants.allow(offsets, sizes)
        return rank_messages.ChecksumResult(self._checksummer.checksum(offsets, sizes) if is_readable else None)

    async def _attach(self, link: _LinkState, command: rank_messages.Attach) -> rank_messages.Attached:
        await self._is_open.wait()
        usable = [transport for transport in self._transports if command.takes_spare or transport.name != self._spare]
        channels = ChannelCache(command, usable)
        link.reader = PageReader(self._layout, command.layouts, channels, self._checksummer, self._peer_timeout_s)
        link.cleanup.callback(link.reader.close)
        if command.link not in self._links:
            link.reader.close()
        try:
            return rank_messages.Attached(await link.reader.connect(command.trial_dp_rank))
        except (TransportError, PeerError) as error:
            is_mismatch = isinstance(error, PeerError) and error.cause is Cause.MISMATCH
            return rank_messages.Attached(str(error), succeeded=False, is_mismatch=is_mismatch)
