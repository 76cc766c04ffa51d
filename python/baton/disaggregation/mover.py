"""A rank's part in hand-offs: it opens the transports over its arena, and obeys the manager."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from baton.core.copies import overlaps
from baton.core.handoff.io import Cause
from baton.core.layout import Layout
from baton.disaggregation import orders
from baton.disaggregation.grants import Grants
from baton.disaggregation.identity import PeerError
from baton.disaggregation.reader import Reader
from baton.disaggregation.transports.base import Channel, Memory, Transport, TransportError
from baton.disaggregation.transports.checksum import Checksummer


@dataclass
class _Link:
    grants: Grants
    reader: Reader | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)


class Mover:
    def __init__(
        self,
        layout: Layout,
        memory: Memory,
        open_transports: Callable[[], Sequence[Transport]],
        host: str | None,
        peer_timeout_s: float,
    ) -> None:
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
        self._links: dict[str, _Link] = {}

    async def close(self) -> str:
        """Returns why the memory must stay where it is, or nothing."""
        self._is_open.clear()
        for link in self._links.values():
            link.cleanup.close()
        transports, self._transports = self._transports, ()
        for transport in transports:
            await asyncio.to_thread(transport.close)
        self._draining = [transport for transport in (*self._draining, *transports) if transport.may_still_write()]
        return "A read from a frozen prefill worker may still land in the cache." if self._draining else ""

    async def reopen(self) -> str:
        """Returns why it could not."""
        try:
            self._transports = self._transports or await asyncio.to_thread(self._open_transports)
        except TransportError as error:
            return str(error)
        self._checksummer = Checksummer(self._memory)
        self._is_open.set()
        return ""

    def permit(self, order: orders.Grant | orders.Revoke) -> None:
        """Any thread may call it, between the answer to a link's Share and its Forget."""
        grants = self._links[order.link].grants
        if isinstance(order, orders.Grant):
            grants.add(order.lease, order.blocks)
        else:
            grants.remove(order.lease)

    async def obey(self, order: orders.Order) -> object:
        """Orders take effect in the order in which these calls begin."""
        match order:
            case orders.Share():
                return await self._share(self._open(order.link), order)
            case orders.Checksum():
                return await asyncio.to_thread(self._checksum, self._links[order.link].grants, order.pieces)
            case orders.Attach():
                return await self._attach(self._open(order.link), order)
            case orders.Pull():
                reader = self._links[order.link].reader
                assert reader is not None
                return await reader.read(order)
            case orders.Forget():
                self._links.pop(order.link).cleanup.close()
        return True

    def _open(self, name: str) -> _Link:
        self._links[name] = _Link(Grants(self._layout.block_bytes, self._memory.size_bytes))
        return self._links[name]

    async def _share(self, link: _Link, order: orders.Share) -> orders.Endpoint:
        await self._is_open.wait()
        transports = self._transports if order.link in self._links else ()
        shares = {t.name: link.cleanup.enter_context(closing(t.share(link.grants.allow))) for t in transports}
        return orders.Endpoint(self._host, {name: share.description for name, share in shares.items()})

    def _checksum(self, grants: Grants, pieces: bytes) -> orders.Sum:
        offsets, sizes = np.frombuffer(pieces, "<i8").reshape(-1, 2).T
        is_readable = self._is_open.is_set() and grants.allow(offsets, sizes)
        return orders.Sum(self._checksummer.checksum(offsets, sizes) if is_readable else None)

    async def _attach(self, link: _Link, order: orders.Attach) -> orders.Attached:
        await self._is_open.wait()
        useful = [source for source, layout in enumerate(order.layouts) if overlaps(layout, self._layout)]
        channels: list[dict[int, Channel]] = [{} for _ in order.endpoints]
        link.reader = Reader(self._layout, order.layouts, channels, self._checksummer, self._peer_timeout_s)
        link.cleanup.callback(link.reader.close)
        outcomes = set()
        try:
            for opened, endpoints in zip(channels, order.endpoints, strict=True):
                for source in useful:
                    opened[source], outcome = await asyncio.to_thread(self._connect, order.host, endpoints[source])
                    outcomes.add(outcome)
        except PeerError as error:
            return orders.Attached(str(error), succeeded=False, is_mismatch=error.cause is Cause.MISMATCH)
        finally:
            if order.link not in self._links:
                link.reader.close()
        return orders.Attached(", ".join(sorted(outcomes)))

    def _connect(self, bootstrap_host: str, endpoint: orders.Endpoint) -> tuple[Channel, str]:
        failures = []
        for transport in (t for t in self._transports if t.name in endpoint.transports):
            try:
                channel = transport.connect(endpoint.host or bootstrap_host, endpoint.transports[transport.name])
            except TransportError as error:
                failures.append(f"{transport.name}: {error}")
                continue
            return channel, transport.name + (f" (not {'; '.join(failures)})" if failures else "")
        if failures:
            raise PeerError(Cause.UNREACHABLE, "; ".join(failures))
        ours, theirs = ", ".join(t.name for t in self._transports), ", ".join(endpoint.transports)
        raise PeerError(Cause.MISMATCH, f"--disaggregation-transfer-backend gives {ours} here and {theirs} there")
