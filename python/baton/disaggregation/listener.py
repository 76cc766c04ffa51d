"""The sending side of KV transfer: it accepts links from other workers, and lets them read the blocks on offer."""

import asyncio
import logging
import secrets
import socket
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count

from baton.core.handoff.events import Cause, Effect, LinkDown, LinkUp, Received, Send
from baton.core.handoff.protocol import Ask, Cancel, Confirmed, Link, Message, Offer, ProtocolError, Want
from baton.disaggregation import rank_messages
from baton.disaggregation.connection import (
    CONNECTION_ERRORS,
    Challenge,
    ChecksumQuery,
    ChecksumReply,
    Connection,
    Frame,
    Hello,
    Rejection,
    Welcome,
    describe_error,
)
from baton.disaggregation.identity import PeerError, check_compatible, proved_secret
from baton.disaggregation.manager import ManagerContext, PeerLink, Side
from baton.utils.auth import prove
from baton.utils.net import listen
from baton.utils.tasks import spawn

logger = logging.getLogger(__name__)


@dataclass
class _AcceptedLink(PeerLink):
    """The link to one worker that reads from this one."""

    name: str
    leases: dict[int, int | None] = field(default_factory=dict)  # the open ones, with the DP rank that has granted
    sending: asyncio.Lock = field(default_factory=asyncio.Lock)  # keeps messages in order


class Listener(Side):
    """Sends the KV sender's and the lender's messages, each once the ranks have granted the blocks that it offers."""

    def __init__(self, context: ManagerContext, host: str, is_prefill: bool) -> None:
        """Of a worker with keys, only one that may prefill admits a peer that knows no more than a client does."""
        self._context, ours = context, context.secrets
        self._accepted = ours.accepted if is_prefill or not ours.has_keys else tuple(filter(None, [ours.private]))
        self.peers: dict[str, _AcceptedLink] = {}
        self._numbers = count()
        listener = listen(host, 0, "--host")
        self.port: int = listener.getsockname()[1]
        spawn(self._accept(listener))

    def apply(self, effect: Effect) -> None:
        # If the link is gone, its LinkDown is on the way to the core.
        if not isinstance(effect, Send) or (peer := self.peers.get(effect.link)) is None:
            return
        # An offer may have crossed the peer's Cancel, and nothing would revoke its grant.
        if not isinstance(effect.message, Offer) or effect.message.lease in peer.leases:
            spawn(self._send(peer, effect.message, self._update_grants(peer, effect.message)))

    async def _accept(self, listener: socket.socket) -> None:
        await (await asyncio.start_server(self._serve, sock=listener)).serve_forever()

    def _update_grants(self, peer: _AcceptedLink, message: Message) -> list[asyncio.Future[bool]]:
        """Grants or revokes a lease's blocks. A block is readable from its Offer until its lease ends."""
        ranks = self._context.ranks
        if isinstance(message, Offer):
            peer.leases[message.lease] = message.dp_rank
            blocks = [block for extent in message.extents for block in extent.blocks]
            grant = rank_messages.Grant(peer.name, message.lease, blocks)
            return [rank.call(grant, bool) for rank in ranks[message.dp_rank]]
        if isinstance(message, Confirmed | Cancel) and (dp_rank := peer.leases.pop(message.lease, None)) is not None:
            for rank in ranks[dp_rank]:
                rank.tell(rank_messages.Revoke(peer.name, message.lease))
        return []

    async def _send(self, peer: _AcceptedLink, message: Message, grants: list[asyncio.Future[bool]]) -> None:
        async with peer.sending:
            await asyncio.gather(*grants)
            peer.send(message)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port, *_ = writer.get_extra_info("peername") or ("?", 0)
        name, context = f"{host}:{port}/{next(self._numbers)}", self._context
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(closing(Connection(reader, writer)))
            try:
                async with asyncio.timeout(context.peer_timeout_s):
                    peer = self.peers[name] = await self._greet(name, connection, cleanup)
                logger.info("The worker at %s has connected", name)
                context.post(LinkUp(name, incoming=True))
                on_message, on_other = partial(self._on_message, peer), partial(self._on_query, peer)
                await connection.converse(peer.link, context.peer_timeout_s, on_message, on_other)
            except CONNECTION_ERRORS as error:
                if self.peers.pop(name, None) is None:
                    logger.warning("Refused a connection from %s: %s", name, describe_error(error))
                else:
                    logger.info("The worker at %s is gone: %s", name, describe_error(error))
                    context.post(LinkDown(name, Cause.PEER_LOST, describe_error(error)))

    async def _greet(self, name: str, connection: Connection, cleanup: ExitStack) -> _AcceptedLink:
        """The handshake. It says nothing about this worker's memory until the peer has proved itself."""
        context, nonce = self._context, secrets.token_bytes(16)
        connection.send(Challenge(nonce))
        hello = await connection.expect(Hello)
        try:
            shared = proved_secret(hello.proof, self._accepted, "decode", nonce, hello.nonce)
            check_compatible(context.identity, hello.identity)
        except PeerError as error:
            connection.send(Rejection(str(error)))
            raise
        expose = rank_messages.ExposeMemory(name)
        exposing = [[rank.call(expose, rank_messages.Endpoint) for rank in ranks] for ranks in context.ranks]
        for rank in chain(*context.ranks):
            cleanup.callback(rank.tell, rank_messages.CloseLink(name))
        endpoints = tuple([tuple(await asyncio.gather(*calls)) for calls in exposing])
        proof, voucher = prove(shared, "prefill", nonce, hello.nonce), b""
        if context.secrets.private == shared:  # a client that knows only its own key learns nothing of this one
            voucher = prove(shared, "voucher", nonce, hello.nonce, connection.address("sockname"))
        connection.send(Welcome(context.identity, proof, voucher, endpoints, context.wants_checksums))
        return _AcceptedLink(connection, Link(context.identity.incarnation, hello.identity.incarnation), name)

    def _on_message(self, peer: _AcceptedLink, message: Message) -> None:
        if isinstance(message, Want | Ask):
            peer.leases.setdefault(message.lease, None)
        elif isinstance(message, Cancel):
            self._update_grants(peer, message)
        self._context.post(Received(peer.name, message))

    def _on_query(self, peer: _AcceptedLink, query: Frame) -> None:
        ranks = self._context.ranks
        if not isinstance(query, ChecksumQuery) or len(query.pieces) % 16:
            raise ProtocolError(f"the peer sent an unexpected {type(query).__name__}")
        if query.dp_rank >= len(ranks) or query.source >= len(ranks[0]):
            raise ProtocolError("the peer asks for a checksum of a rank that this worker lacks")
        rank = ranks[query.dp_rank][query.source]
        summing = rank.call(rank_messages.Checksum(peer.name, query.pieces), rank_messages.ChecksumResult)
        summing.add_done_callback(lambda done: peer.connection.send(ChecksumReply(query.id, done.result().value)))
