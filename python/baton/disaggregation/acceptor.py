"""The prefill end of a manager: takes connections from decode workers."""

import asyncio
import hmac
import logging
import secrets
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from baton.core.handoff.io import Cause, Effect, HangUp, LinkDown, LinkUp, Received, Send
from baton.core.handoff.link import Link
from baton.core.handoff.protocol import Cancel, Message, ProtocolError
from baton.disaggregation.connection import (
    CONNECTION_ERRORS,
    Challenge,
    ChecksumQuery,
    ChecksumReply,
    Connection,
    Frame,
    Hello,
    Refusal,
    Welcome,
    describe_error,
)
from baton.disaggregation.context import Context
from baton.disaggregation.grants import Grants
from baton.disaggregation.identity import PeerError, check_compatible, prove

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Peer:
    name: str
    connection: Connection
    link: Link
    grants: Grants


class Acceptor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers: dict[str, _Peer] = {}
        self._numbers = count()

    def apply(self, effect: Effect) -> None:
        if (peer := self._peers.get(effect.link)) is None:
            return  # its LinkDown is on the way to the core
        if isinstance(effect, Send):
            peer.grants.observe(effect.message)
            peer.connection.send(peer.link.seal(effect.message))
        elif isinstance(effect, HangUp):
            peer.connection.fail(ProtocolError(effect.reason))

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        host, port, *_ = writer.get_extra_info("peername") or ("?", 0)
        name = f"{host}:{port}#{next(self._numbers)}"
        with ExitStack() as cleanup:
            connection = cleanup.enter_context(closing(Connection(reader, writer)))
            try:
                async with asyncio.timeout(self._context.peer_timeout_s):
                    peer = self._peers[name] = await self._greet(name, connection, cleanup)
                logger.info("Decode worker %s has connected", name)
                self._context.post(LinkUp(name, incoming=True))
                on_message, on_other = partial(self._on_message, peer), partial(self._on_query, peer)
                await connection.converse(peer.link, self._context.peer_timeout_s, on_message, on_other)
            except CONNECTION_ERRORS as error:
                if self._peers.pop(name, None) is None:
                    logger.warning("Refused a connection from %s: %s", name, describe_error(error))
                else:
                    logger.info("Decode worker %s is gone: %s", name, describe_error(error))
                    self._context.post(LinkDown(name, Cause.PEER_LOST, describe_error(error)))

    async def _greet(self, name: str, connection: Connection, cleanup: ExitStack) -> _Peer:
        """Says nothing about this worker's memory until the peer has proved itself."""
        context, nonce = self._context, secrets.token_bytes(16)
        connection.send(Challenge(nonce))
        hello = await connection.expect(Hello)
        try:
            if not hmac.compare_digest(hello.proof, prove(context.secret, "decode", nonce, hello.nonce)):
                raise PeerError(Cause.MISMATCH, "the two workers have different values of --disaggregation-secret")
            check_compatible(context.identity, hello.identity)
        except PeerError as error:
            connection.send(Refusal(str(error)))
            raise
        grants = Grants(context.identity.layout.block_bytes)
        shares = {t.name: cleanup.enter_context(closing(t.share(grants.allow))).description for t in context.transports}
        proof = prove(context.secret, "prefill", nonce, hello.nonce)
        connection.send(Welcome(context.identity, proof, shares, context.wants_checksums))
        return _Peer(name, connection, Link(context.identity.incarnation, hello.identity.incarnation), grants)

    def _on_message(self, peer: _Peer, message: Message) -> None:
        if isinstance(message, Cancel):
            peer.grants.observe(message)
        self._context.post(Received(peer.name, message))

    def _on_query(self, peer: _Peer, query: Frame) -> None:
        if not isinstance(query, ChecksumQuery) or len(query.pieces) % 16:
            raise ProtocolError(f"the peer sent an unexpected {type(query).__name__}")
        offsets, sizes = np.frombuffer(query.pieces, "<i8").reshape(-1, 2).T

        def checksum() -> int | None:
            return self._context.checksummer.checksum(offsets, sizes) if peer.grants.allow(offsets, sizes) else None

        def reply(done: asyncio.Future[int | None]) -> None:
            peer.connection.send(ChecksumReply(query.id, None if done.exception() else done.result()))

        asyncio.get_running_loop().run_in_executor(None, checksum).add_done_callback(reply)
