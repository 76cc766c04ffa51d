"""The receiving side of KV transfer: it dials other workers, and has the ranks read KV pages from them."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from baton.core.handoff.events import Cause, Dial, Effect, LinkDown, LinkUp, Read, ReadDone, Received, Send
from baton.core.handoff.protocol import Link, Message, ProtocolError
from baton.core.kv_cache.layout import FIRST_BLOCK
from baton.disaggregation import rank_messages
from baton.disaggregation.bootstrap import look_up
from baton.disaggregation.connection import (
    CONNECTION_ERRORS,
    Challenge,
    ChecksumQuery,
    ChecksumReply,
    Connection,
    Frame,
    Hello,
    Welcome,
    describe_error,
)
from baton.disaggregation.identity import PeerError, check_compatible, prove_each, proved_secret, shares_draft
from baton.disaggregation.manager import ManagerContext, PeerLink, Side
from baton.utils.auth import prove
from baton.utils.peers import is_listed, resolve_peer
from baton.utils.rpc import Caller
from baton.utils.tasks import spawn

logger = logging.getLogger(__name__)

_GONE = "the peer is gone"


@dataclass
class _DialledLink(PeerLink):
    """The link to one worker from which this one reads."""

    welcome: Welcome
    ranks: Sequence[Caller]  # of the DP rank that has dialled
    is_trusted: bool
    is_up: bool = True
    turns: "count[int]" = field(default_factory=count)
    queries: dict[int, asyncio.Future[int | None]] = field(default_factory=dict)
    query_ids: "count[int]" = field(default_factory=count)

    def ask_for_checksum(self, dp_rank: int, source: int, pieces: bytes) -> asyncio.Future[int | None]:
        query = ChecksumQuery(next(self.query_ids), pieces, dp_rank, source)
        self.queries[query.id] = asyncio.get_running_loop().create_future()
        self.connection.send(query)
        return self.queries[query.id]

    def on_reply(self, reply: Frame) -> None:
        if not isinstance(reply, ChecksumReply) or reply.id not in self.queries:
            raise ProtocolError(f"the peer sent an unexpected {type(reply).__name__}")
        self.queries.pop(reply.id).set_result(reply.value)

    def close(self) -> None:
        self.is_up = False
        while self.queries:
            self.queries.popitem()[1].set_result(None)


class Dialer(Side):
    """Makes links and reads over them. Each link has its own task, so no peer can delay another."""

    def __init__(self, context: ManagerContext) -> None:
        self._context = context
        self.peers: dict[str, _DialledLink] = {}

    def apply(self, effect: Effect) -> None:
        peer = self.peers.get(effect.link)
        if isinstance(effect, Dial):
            spawn(self._run(effect))
        elif isinstance(effect, Read):
            spawn(self._report(peer, effect))
        elif isinstance(effect, Send) and peer is not None:
            peer.send(effect.message)

    async def _report(self, peer: _DialledLink | None, read: Read) -> None:
        self._context.post(await self._read(peer, read) if peer and peer.is_up else ReadDone(read.id, 0, _GONE))

    async def _read(self, peer: _DialledLink, read: Read) -> ReadDone:
        """Has every rank read its part of some KV pages, and checks their checksums if either side wants that."""
        if fault := _fault_in(read, peer.welcome):
            peer.hang_up(fault)
            return ReadDone(read.id, 0, fault)
        verifies = self._context.wants_checksums or peer.welcome.wants_checksums
        reads = []
        for turn, rank in enumerate(peer.ranks, next(peer.turns)):
            command = rank_messages.ReadPages(read.link, read.dp_rank, turn, read.sources, read.targets, verifies)
            reads.append(rank.call(command, rank_messages.ReadResult))
            reads[-1].add_done_callback(lambda done: _hang_up_if_broken(peer, done.result()))
        parts = await asyncio.gather(*reads)
        if error := next((part.error for part in parts if part.error), None):
            return ReadDone(read.id, 0, error)
        for source, pieces, value in (check for part in parts for check in part.sums):
            if not peer.is_up or value != await peer.ask_for_checksum(read.dp_rank, source, pieces):
                return ReadDone(read.id, 0, "the bytes that arrived fail their checksum" if peer.is_up else _GONE)
        return ReadDone(read.id, sum(part.size_bytes for part in parts))

    async def _run(self, dial: Dial) -> None:
        def on_message(message: Message) -> None:
            self._context.post(Received(dial.link, message))

        with ExitStack() as cleanup:
            try:
                peer = self.peers[dial.link] = cleanup.enter_context(closing(await self._connect(dial, cleanup)))
                has_our_draft = shares_draft(self._context.identity, peer.welcome.identity)
                self._context.post(LinkUp(dial.link, shares_draft=has_our_draft, is_trusted=peer.is_trusted))
                await peer.connection.converse(peer.link, self._context.peer_timeout_s, on_message, peer.on_reply)
            except CONNECTION_ERRORS as error:
                cause = Cause.PEER_LOST if self.peers.pop(dial.link, None) else Cause.UNREACHABLE
                detail = f"{dial.host}:{dial.port}: {describe_error(error)}"
                level = logging.DEBUG if dial.is_direct else logging.WARNING  # a source's faults are logged sparingly
                logger.log(level, "No link to %s %s", _kind_of(dial), detail)
                self._context.post(LinkDown(dial.link, error.cause if isinstance(error, PeerError) else cause, detail))

    async def _connect(self, dial: Dial, cleanup: ExitStack) -> _DialledLink:
        context = self._context
        async with asyncio.timeout(context.peer_timeout_s):
            address, connection = await self._open(dial)
            cleanup.callback(connection.close)
            welcome, has_vouched = await self._greet(connection)
            endpoints = await _resolved_endpoints(welcome, address)
        link, ranks = Link(context.identity.incarnation, welcome.identity.incarnation), context.ranks[dial.dp_rank]
        trial = dial.dp_rank % len(endpoints)  # spreads our DP ranks over the peer's
        attach = rank_messages.Attach(dial.link, address, welcome.identity.layouts, endpoints, dial.is_direct, trial)
        attaching = asyncio.gather(*(rank.call(attach, rank_messages.Attached) for rank in ranks))
        for rank in ranks:
            cleanup.callback(rank.tell, rank_messages.CloseLink(dial.link))
        # Mapping a large KV pool can take a while, and the peer is already listening for heartbeats.
        while not (await asyncio.wait([attaching], timeout=context.peer_timeout_s / 4))[0]:
            connection.send(link.heartbeat())
        for attached in attaching.result():
            if not attached.succeeded:
                raise PeerError(Cause.MISMATCH if attached.is_mismatch else Cause.UNREACHABLE, attached.outcome)
        outcomes = dict.fromkeys(attached.outcome for attached in attaching.result())
        logger.info("Reading from %s %s:%d over %s", _kind_of(dial), dial.host, dial.port, ", ".join(outcomes))
        is_trusted = has_vouched or not context.secrets.has_keys or is_listed(dial.host, context.allowed_peers)
        if not (is_trusted or dial.is_direct):
            logger.info("The cache from %s:%d serves only the requests that name that worker", dial.host, dial.port)
        return _DialledLink(connection, link, welcome, ranks, is_trusted)

    async def _open(self, dial: Dial) -> tuple[str, Connection]:
        """Connects to a peer's manager. It dials only addresses, as a name might resolve to another the next time."""
        context = self._context
        if not dial.is_direct:
            address, listing = await look_up(await addresses_of(dial.host), dial.port)
            check_compatible(context.identity, listing.identity)
            return address, Connection(*await asyncio.open_connection(address, listing.port))
        # A front end checks a request's bootstrap_host, but another worker may have named this one.
        if context.allowed_peers and not is_listed(dial.host, context.allowed_peers):
            raise PeerError(Cause.UNREACHABLE, "it is not among --disaggregation-allowed-peers")
        *earlier, last = await addresses_of(dial.host)
        for address in earlier:
            with suppress(OSError):
                return address, Connection(*await asyncio.open_connection(address, dial.port))
        return last, Connection(*await asyncio.open_connection(last, dial.port))

    async def _greet(self, connection: Connection) -> tuple[Welcome, bool]:
        """The handshake. It also returns whether the peer knows a secret that clients do not."""
        context, ours, nonce = self._context, self._context.secrets, secrets.token_bytes(16)
        nonces = (await connection.expect(Challenge)).nonce, nonce
        connection.send(Hello(context.identity, nonce, prove_each(ours.accepted, "decode", *nonces)))
        welcome = await connection.expect(Welcome)
        proved_secret(welcome.proof, ours.accepted, "prefill", *nonces)
        check_compatible(context.identity, welcome.identity)
        # It covers the address, or a client could pass a real worker's greeting on as that of its own.
        voucher = prove(ours.private, "voucher", *nonces, connection.address("peername"))
        return welcome, bool(ours.private) and hmac.compare_digest(welcome.voucher, voucher)


def _kind_of(dial: Dial) -> str:
    return "the cache of worker" if dial.is_direct else "prefill worker"


async def addresses_of(host: str) -> list[str]:
    try:
        return await resolve_peer(host)
    except ValueError as error:
        raise PeerError(Cause.UNREACHABLE, str(error)) from None


async def _resolved_endpoints(welcome: Welcome, address: str) -> tuple[tuple[rank_messages.Endpoint, ...], ...]:
    """Resolves each endpoint's host to one address, if possible of the family that has reached the peer."""
    if not welcome.endpoints or any(len(ranks) != len(welcome.identity.layouts) for ranks in welcome.endpoints):
        raise ProtocolError("the peer does not say where each of its ranks is")
    chosen: dict[str | None, str] = {}
    for host in {endpoint.host for ranks in welcome.endpoints for endpoint in ranks if endpoint.host}:
        chosen[host] = min(await addresses_of(host), key=lambda other: (":" in other) != (":" in address))
    return tuple(tuple(replace(each, host=chosen.get(each.host)) for each in ranks) for ranks in welcome.endpoints)


def _fault_in(read: Read, welcome: Welcome) -> str | None:
    layouts = welcome.identity.layouts
    max_blocks = (2**63 - 1) // max(layout.block_bytes for layout in layouts)
    for group, extent in zip(layouts[0].groups, read.sources, strict=True):
        is_whole = len(extent.blocks) == group.width * len(layouts[0].pages(extent.start, extent.end))
        if not is_whole or not all(FIRST_BLOCK <= block < max_blocks for block in extent.blocks):
            return "an offer's blocks do not match its tokens"
    return None if read.dp_rank < len(welcome.endpoints) else "an offer names a DP rank that the peer lacks"


def _hang_up_if_broken(peer: _DialledLink, result: rank_messages.ReadResult) -> None:
    """Closes a link whose read has failed. That is what ends the other ranks' reads."""
    if result.breaks_link:
        peer.hang_up(f"a read failed: {result.error}")
