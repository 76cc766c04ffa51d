"""The decode end of a manager: one task for each prefill worker, so that none can delay another."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from baton.core.handoff.io import Cause, Dial, Effect, HangUp, LinkDown, LinkUp, Read, ReadDone, Received, Send
from baton.core.handoff.link import Link
from baton.core.handoff.protocol import Message, ProtocolError
from baton.disaggregation.bootstrap import look_up
from baton.disaggregation.connection import (
    CONNECTION_ERRORS,
    Challenge,
    Connection,
    Hello,
    Welcome,
    describe_error,
)
from baton.disaggregation.context import Context
from baton.disaggregation.identity import PeerError, check_compatible, prove
from baton.disaggregation.reader import Reader
from baton.disaggregation.transports.base import Channel, TransportError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Peer:
    connection: Connection
    link: Link
    reader: Reader


class Dialer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers: dict[str, _Peer] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def apply(self, effect: Effect) -> None:
        peer = self._peers.get(effect.link)
        if isinstance(effect, Dial):
            self._spawn(self._run(effect))
        elif isinstance(effect, Read):
            self._spawn(self._read(peer, effect))
        elif isinstance(effect, Send) and peer is not None:
            peer.connection.send(peer.link.seal(effect.message))
        elif isinstance(effect, HangUp) and peer is not None:
            peer.connection.fail(ProtocolError(effect.reason))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        task.result()  # hands a fault of ours to the loop's handler

    async def _read(self, peer: _Peer | None, read: Read) -> None:
        self._context.post(await peer.reader.read(read) if peer else ReadDone(read.id, 0, "the peer is gone"))

    async def _run(self, dial: Dial) -> None:
        def on_message(message: Message) -> None:
            self._context.post(Received(dial.link, message))

        with ExitStack() as cleanup:
            try:
                peer = self._peers[dial.link] = await self._connect(dial, cleanup)
                self._context.post(LinkUp(dial.link))
                await peer.connection.converse(
                    peer.link, self._context.peer_timeout_s, on_message, peer.reader.on_reply
                )
            except CONNECTION_ERRORS as error:
                cause = Cause.PEER_LOST if self._peers.pop(dial.link, None) else Cause.UNREACHABLE
                detail = f"{dial.host}:{dial.port}: {describe_error(error)}"
                logger.warning("No link to prefill worker %s", detail)
                self._context.post(LinkDown(dial.link, error.cause if isinstance(error, PeerError) else cause, detail))

    async def _connect(self, dial: Dial, cleanup: ExitStack) -> _Peer:
        context, host = self._context, dial.host.strip("[]")
        async with asyncio.timeout(context.peer_timeout_s):
            listing = await look_up(host, dial.port)
            check_compatible(context.identity, listing.identity)
            connection = cleanup.enter_context(closing(Connection(*await asyncio.open_connection(host, listing.port))))
            welcome = await self._greet(connection)
        link = Link(context.identity.incarnation, welcome.identity.incarnation)
        opening = asyncio.ensure_future(asyncio.to_thread(self._open_channel, dial, welcome))
        # Mapping a large arena can take a while, and the peer is already listening for heartbeats.
        while not (await asyncio.wait([opening], timeout=context.peer_timeout_s / 4))[0]:
            connection.send(link.heartbeat())
        verifies = context.wants_checksums or welcome.wants_checksums
        reader = Reader(context, connection, opening.result(), welcome.identity.layout, verifies)
        return _Peer(connection, link, cleanup.enter_context(closing(reader)))

    async def _greet(self, connection: Connection) -> Welcome:
        context, nonce = self._context, secrets.token_bytes(16)
        challenge = await connection.expect(Challenge)
        connection.send(Hello(context.identity, nonce, prove(context.secret, "decode", challenge.nonce, nonce)))
        welcome = await connection.expect(Welcome)
        if not hmac.compare_digest(welcome.proof, prove(context.secret, "prefill", challenge.nonce, nonce)):
            raise PeerError(Cause.MISMATCH, "the peer does not know --disaggregation-secret")
        check_compatible(context.identity, welcome.identity)
        return welcome

    def _open_channel(self, dial: Dial, welcome: Welcome) -> Channel:
        failures = []
        for transport in (t for t in self._context.transports if t.name in welcome.transports):
            try:
                channel = transport.connect(dial.host, welcome.transports[transport.name])
            except TransportError as error:
                failures.append(f"{transport.name}: {error}")
                continue
            passed_over = f" (not {'; '.join(failures)})" if failures else ""
            logger.info(
                "Reading from prefill worker %s:%d over %s%s", dial.host, dial.port, transport.name, passed_over
            )
            return channel
        if failures:
            raise PeerError(Cause.UNREACHABLE, "; ".join(failures))
        ours, theirs = ", ".join(t.name for t in self._context.transports), ", ".join(welcome.transports)
        raise PeerError(Cause.MISMATCH, f"--disaggregation-transfer-backend gives {ours} here and {theirs} there")
