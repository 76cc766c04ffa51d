"""MessagePack between Baton's processes, and RPC with it. It imports no torch."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import count
from threading import Lock
from typing import Any, BinaryIO, TypeVar

from msgspec import Raw, msgpack

from baton.core.tokens import TokenIds, packed

LENGTH = struct.Struct(">I")
_UNANSWERED = -1
_FIRST_ANSWER = -2  # where both ends call, an answer has this less the id of its request
_FRAMES_AT_ONCE = 32

T = TypeVar("T")
Answer = Callable[[object], None]


def encode(content: object) -> bytes:
    """MessagePack, in which `TokenIds` are their bytes."""
    return msgpack.encode(content, enc_hook=memoryview)


@cache
def decoder(kind: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(kind, dec_hook=_token_ids)


def _token_ids(kind: type, data: bytes) -> TokenIds:
    tokens = packed()
    tokens.frombytes(data)
    return tokens


def encode_frame(content: object) -> bytes:
    body = encode(content)
    return LENGTH.pack(len(body)) + body


def read_frame(stream: BinaryIO) -> bytes:
    """Reads one length-prefixed frame. Raises EOFError once the other end has gone."""
    if len(header := stream.read(LENGTH.size)) == LENGTH.size:
        (size_bytes,) = LENGTH.unpack(header)
        if len(body := stream.read(size_bytes)) == size_bytes:
            return body
    raise EOFError


async def receive_frame(reader: asyncio.StreamReader, limit_bytes: int | None = None) -> bytes:
    (size_bytes,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    if limit_bytes is not None and size_bytes > limit_bytes:
        raise ValueError(f"a frame has {size_bytes} bytes, and the limit is {limit_bytes}")
    return await reader.readexactly(size_bytes)


def send_frame(writer: asyncio.StreamWriter, content: object) -> None:
    """Sends one frame. It never blocks, whether the other end is busy, frozen or dead."""
    if not writer.is_closing():
        writer.write(encode_frame(content))


def send_at_once(writer: asyncio.StreamWriter) -> None:
    """Turns off uvloop's batching, which holds a write below the buffer's limit until all ready callbacks have run."""
    writer.transport.set_write_buffer_limits(0)


class Caller:
    """The RPC client of a rank. Sending never blocks, whether the rank is busy, frozen or dead."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._ids = count()
        self._open: dict[int, tuple[asyncio.Future[Any], Any]] = {}

    def call(self, request: object, answer: type[T]) -> asyncio.Future[T]:
        id, future = next(self._ids), self._loop.create_future()
        self._open[id] = future, answer
        self._send(id, request)
        return future

    def tell(self, request: object) -> None:
        self._send(_UNANSWERED, request)

    async def listen(self) -> None:
        """Returns when the rank has gone. Its open calls never end, as the engine does not outlive it."""
        while True:
            try:
                id, body = decoder(tuple[int, Raw]).decode(await receive_frame(self._reader))
            except (EOFError, OSError):
                return
            self._resolve(id, body)

    def _resolve(self, id: int, body: Raw) -> None:
        future, kind = self._open.pop(id)
        if not future.cancelled():
            future.set_result(decoder(kind).decode(body))

    def _send(self, id: int, request: object) -> None:
        send_frame(self._writer, (id, request))


class Duplex(Caller):
    """RPC between two event loops, of which each may call the other. Requests and answers keep their order."""

    async def serve(self, kind: Any, handle: Callable[[Any], object]) -> None:
        """Returns when the other end has gone. `handle` returns each request's answer, or a future of it."""
        requests, frames = decoder(kind), decoder(tuple[int, Raw])
        for number in count(1):
            if number % _FRAMES_AT_ONCE == 0:  # receiving never suspends while more have come
                await asyncio.sleep(0)
            try:
                id, body = frames.decode(await receive_frame(self._reader))
            except (EOFError, OSError):
                return
            if id < _UNANSWERED:
                self._resolve(_FIRST_ANSWER - id, body)
            elif isinstance(answer := handle(requests.decode(body)), asyncio.Future):
                answer.add_done_callback(partial(self._answer_with, id))
            else:
                self._answer(id, answer)

    def close(self) -> None:
        self._writer.close()

    def _answer_with(self, id: int, done: asyncio.Future[Any]) -> None:
        if not done.cancelled():
            self._answer(id, done.result())

    def _answer(self, id: int, answer: object) -> None:
        if id != _UNANSWERED:
            self._send(_FIRST_ANSWER - id, answer)


class CallerGone(Exception):
    """The engine has closed the RPC connection."""


class Callee:
    """The RPC server, in a rank. One thread receives, and any thread may answer."""

    def __init__(self, connection: socket.socket, stream: BinaryIO) -> None:
        self._connection = connection
        self._stream = stream
        self._sending = Lock()

    def receive(self, kind: Any) -> tuple[Any, Answer]:
        """The next request, and the function that answers it."""
        try:
            id, request = decoder(tuple[int, kind]).decode(read_frame(self._stream))
        except (EOFError, OSError):
            raise CallerGone from None

        def answer(content: object) -> None:
            if id != _UNANSWERED:
                with self._sending, suppress(OSError):  # the receiving thread reports it
                    self._connection.sendall(encode_frame((id, content)))

        return request, answer
