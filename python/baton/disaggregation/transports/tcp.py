"""The built-in transport: plain sockets, with no copy in user space for host memory."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec

from baton.disaggregation.transports import tcp_stream
from baton.disaggregation.transports.base import (
    Access,
    Channel,
    Copies,
    MayRead,
    Memory,
    ReadRefused,
    Transport,
    TransportError,
    TransportOptions,
    UnguardedAccess,
)
from baton.disaggregation.transports.channel import Channels, Extent, parse_description
from baton.disaggregation.transports.tcp_server import TcpServer


class TcpDescription(msgspec.Struct, frozen=True):
    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
    token: Annotated[bytes, msgspec.Meta(min_length=tcp_stream.TOKEN_BYTES, max_length=tcp_stream.TOKEN_BYTES)]
    size_bytes: Extent


@dataclass(frozen=True)
class _TcpAccess:
    description: bytes
    close: Callable[[], None]


class TcpTransport(Transport):
    name = "tcp"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        self._memory = memory
        self._server = TcpServer(memory, options.bind_host) if options.serve else None
        self._channels = Channels(memory.size_bytes)

    def share(self, may_read: MayRead) -> Access:
        if self._server is None:
            return UnguardedAccess(b"")
        token = self._server.grant(may_read)
        description = TcpDescription(self._server.port, token, self._memory.size_bytes)
        return _TcpAccess(msgspec.msgpack.encode(description), partial(self._server.revoke, token))

    def connect(self, host: str, description: bytes) -> Channel:
        peer = parse_description(description, TcpDescription)
        name = f"{host}:{peer.port} over tcp"
        try:
            link = _TcpLink(host, peer, self._memory)
        except (OSError, RuntimeError, ValueError) as error:
            raise TransportError(f"cannot connect to {name}: {error}") from error
        return self._channels.open(name, link, peer.size_bytes)

    def close(self) -> None:
        self._channels.close()
        if self._server is not None:
            self._server.close()


class _TcpLink:
    """Bytes land only inside `read`, so a read that has returned is fenced."""

    def __init__(self, host: str, peer: TcpDescription, memory: Memory) -> None:
        self._connection = socket.create_connection((host.strip("[]"), peer.port), tcp_stream.HANDSHAKE_TIMEOUT_S)
        try:
            self._connection.sendall(peer.token)
            if tcp_stream.receive_exactly(self._connection, len(tcp_stream.WELCOME)) != tcp_stream.WELCOME:
                raise ConnectionError("the peer speaks another protocol")
            tcp_stream.enter_data_phase(self._connection)
            self._stream = tcp_stream.MemoryStream(self._connection, memory)
        except BaseException:
            self._connection.close()
            raise

    def read(self, copies: Copies) -> None:
        for first in range(0, len(copies), tcp_stream.MAX_REQUEST_PIECES):
            request = copies[first : first + tcp_stream.MAX_REQUEST_PIECES]
            body = request[:, [0, 2]].astype(tcp_stream.FIELD).tobytes()
            self._connection.sendall(tcp_stream.COUNT.pack(len(request)) + body)
            if tcp_stream.receive_exactly(self._connection, len(tcp_stream.GRANTED)) != tcp_stream.GRANTED:
                raise ReadRefused("the peer refused a read of bytes that it has not offered")
            self._stream.receive(request[:, 1], request[:, 2])

    def interrupt(self) -> None:
        tcp_stream.shut_down(self._connection)

    def release(self) -> None:
        self._connection.close()
        # Frees the staging area even while the caller keeps the closed channel.
        del self._stream
