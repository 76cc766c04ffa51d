"""The control connection between two managers: its handshake, and length-prefixed MessagePack frames over TCP."""

import asyncio
from collections.abc import Callable
from typing import Literal, NoReturn, TypeVar

import msgspec
from msgspec import Struct

from baton.core.handoff.events import Cause
from baton.core.handoff.protocol import HEARTBEATS_PER_TIMEOUT, Count, Envelope, Link, Message, ProtocolError
from baton.disaggregation.identity import Identity, PeerError
from baton.disaggregation.rank_messages import Endpoint
from baton.utils.net import plain_address
from baton.utils.rpc import decoder, encode_frame, receive_frame

MAX_HANDSHAKE_BYTES = 4 << 20
MAX_FRAME_BYTES = 32 << 20  # a Want for six million tokens
_MAX_UNSENT_BYTES = 256 << 20


class Challenge(Struct, frozen=True, tag=True):
    """The first frame of the handshake, from prefill."""

    nonce: bytes


class Hello(Struct, frozen=True, tag=True):
    """Decode's answer to the Challenge."""

    identity: Identity
    nonce: bytes
    proof: bytes  # of each secret that it accepts


class Welcome(Struct, frozen=True, tag=True):
    """Prefill's answer to a good Hello, which says how to read its ranks' memory."""

    identity: Identity
    proof: bytes
    voucher: bytes  # shows that it is no client's, if it can
    endpoints: tuple[tuple[Endpoint, ...], ...]  # for each DP rank, one for each of the identity's layouts
    wants_checksums: bool


class Rejection(Struct, frozen=True, tag=True):
    """Prefill's answer to a bad Hello."""

    reason: str


class ChecksumQuery(Struct, frozen=True, tag=True):
    """Asks prefill for the checksum of bytes that decode has read."""

    id: int
    pieces: bytes  # little-endian int64 pairs of offset and size
    dp_rank: Count = 0
    source: Count = 0  # the number of its layout


class ChecksumReply(Struct, frozen=True, tag=True):
    """The answer to a ChecksumQuery."""

    id: int
    value: int | None  # None if the pieces are no longer on offer


Frame = Challenge | Hello | Welcome | Rejection | Envelope | ChecksumQuery | ChecksumReply
F = TypeVar("F")
_DECODER: msgspec.msgpack.Decoder[Frame] = decoder(Frame)

# All that ends a connection without being a fault of ours.
CONNECTION_ERRORS = (PeerError, ProtocolError, OSError, EOFError, UnicodeError)


def describe_error(error: BaseException) -> str:
    """Describes an error in one line of bounded length, since a peer may have written part of it."""
    if isinstance(error, EOFError):
        return "the peer closed the connection"
    if isinstance(error, TimeoutError):
        return "the peer did not answer in time"
    return " ".join(str(error).split())[:1000]


class Connection:
    """A stream of frames, with heartbeats once the handshake is over."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    def address(self, end: Literal["sockname", "peername"]) -> bytes:
        """The address of one end. Both spell it alike, unless a proxy or NAT stands between them."""
        host, port, *_ = self._writer.get_extra_info(end) or ("::", 0)
        return f"{plain_address(host)} {port}".encode()

    def send(self, frame: Frame) -> None:
        if self._writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self.fail(ProtocolError("the peer does not read what it is sent"))
        elif not self._writer.is_closing():
            self._writer.write(encode_frame(frame))

    async def expect(self, kind: type[F]) -> F:
        """The next frame of the handshake."""
        frame = await self._receive(MAX_HANDSHAKE_BYTES)
        if isinstance(frame, Rejection):
            raise PeerError(Cause.MISMATCH, f"the peer refused us: {frame.reason}")
        if not isinstance(frame, kind):
            raise ProtocolError(f"the peer sent {type(frame).__name__} in place of {kind.__name__}")
        return frame

    async def converse(
        self, link: Link, timeout_s: float, on_message: Callable[[Message], None], on_other: Callable[[Frame], None]
    ) -> NoReturn:
        """Delivers frames and sends heartbeats until the connection fails, and raises the cause."""

        async def listen() -> None:
            while True:
                frame = await self._receive(MAX_FRAME_BYTES)
                if not isinstance(frame, Envelope):
                    on_other(frame)
                elif (message := link.open(frame)) is not None:
                    on_message(message)

        async def send_heartbeats() -> None:
            while True:
                await asyncio.sleep(timeout_s / HEARTBEATS_PER_TIMEOUT)
                self.send(link.tick())

        tasks = [asyncio.create_task(listen()), asyncio.create_task(send_heartbeats())]
        for task in tasks:
            task.add_done_callback(self._fail_with)
        try:
            raise await self._failure
        finally:
            for task in tasks:
                task.cancel()

    def fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    def close(self) -> None:
        self._writer.transport.abort()

    def _fail_with(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.fail(error)

    async def _receive(self, limit_bytes: int) -> Frame:
        try:
            return _DECODER.decode(await receive_frame(self._reader, limit_bytes))
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ProtocolError(f"the peer sent a malformed frame: {error}") from None
