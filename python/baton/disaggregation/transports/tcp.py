"""The built-in `tcp` transport: plain sockets, with no copy in user space for host memory.

A reader connects and sends the token of its share, and the server answers WELCOME. Each request is then a count and
that many pairs of offset and size. The answer is GRANTED followed by the bytes, or REFUSED.
"""

import contextlib
import logging
import os
import secrets
import selectors
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import (
    Access,
    Channel,
    Copies,
    MayRead,
    Memory,
    ReadRefused,
    TransportError,
    TransportOptions,
    split,
    within,
)
from baton.disaggregation.transports.channel import CLOSE_TIMEOUT_S, Extent, ThreadedTransport
from baton.disaggregation.transports.host_access import host_view, windows
from baton.utils.net import set_tcp_options

logger = logging.getLogger(__name__)

TOKEN_BYTES = 16
WELCOME = b"baton/1\n"
GRANTED = b"+"
REFUSED = b"-"
COUNT = struct.Struct("<I")
FIELD = np.dtype("<i8")
MAX_REQUEST_PIECES = 16384
MAX_CONNECTIONS = 1024
HANDSHAKE_TIMEOUT_S = 3.0

_ACCEPT_RETRY_S = 0.05
_MAX_CALL_PIECES = os.sysconf("SC_IOV_MAX")
_MAX_CALL_BYTES = 1 << 30
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def enter_data_phase(connection: socket.socket) -> None:
    # Without a timeout the kernel moves a whole call's pieces before the thread wants the GIL again.
    connection.settimeout(None)
    # A host that vanishes sends no reset, and would hold an idle connection's thread for ever.
    set_tcp_options(connection, _KEEPALIVE)


def shut_down(connection: socket.socket) -> None:
    """Wakes a thread that is blocked on the connection, which closing it would not."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def receive_exactly(connection: socket.socket, size_bytes: int) -> bytearray:
    data = bytearray(size_bytes)
    _receive_all(connection, [memoryview(data)], size_bytes)
    return data


class MemoryStream:
    """Sends pieces of a memory down a socket, or fills them from it. For one thread's use."""

    def __init__(self, connection: socket.socket, memory: Memory) -> None:
        self._connection = connection
        self._staging = memory.staging()
        if self._staging is None:
            self._host = host_view(memory)

    def send(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        if self._staging is None:
            for views, size_bytes in self._views(offsets, sizes):
                _move_all(self._connection.sendmsg, views, size_bytes)
            return
        for window, view in windows(self._staging, offsets, sizes):
            self._staging.download(window)
            self._connection.sendall(view)

    def receive(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        if self._staging is None:
            for views, size_bytes in self._views(offsets, sizes):
                _receive_all(self._connection, views, size_bytes)
            return
        for window, view in windows(self._staging, offsets, sizes):
            _receive_all(self._connection, [view], len(view))
            self._staging.upload(window[:, [1, 0, 2]])

    def _views(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> Iterator[tuple[list[memoryview], int]]:
        host = self._host
        for call in split(np.column_stack([offsets, offsets, sizes]), _MAX_CALL_PIECES, _MAX_CALL_BYTES):
            bounds = zip(call[:, 0].tolist(), (call[:, 0] + call[:, 2]).tolist(), strict=True)
            yield [host[start:stop] for start, stop in bounds], int(call[:, 2].sum())


def _receive_all(connection: socket.socket, views: list[memoryview], size_bytes: int) -> None:
    _move_all(lambda rest: connection.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0], views, size_bytes)


def _move_all(move: Callable[[list[memoryview]], int], views: list[memoryview], left_bytes: int) -> None:
    """One call moves everything, unless a signal or the end of the connection cuts it short."""
    while (moved_bytes := move(views)) < left_bytes:
        if moved_bytes == 0:
            raise ConnectionError("the peer closed the connection")
        left_bytes -= moved_bytes
        first = 0
        while moved_bytes >= len(views[first]):
            moved_bytes -= len(views[first])
            first += 1
        views = [views[first][moved_bytes:], *views[first + 1 :]]


def _listen(host: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = found[0]
        return socket.create_server(address, family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        raise TransportError(f"the tcp transport cannot listen on {host}: {error}") from error


@dataclass
class _Client:
    """A connection's serving thread, and the token that it has presented."""

    thread: threading.Thread
    token: bytes | None = None


class TcpServer:
    """Serves reads of a memory to peers that hold a token, with one thread for each connection."""

    def __init__(self, memory: Memory, bind_host: str) -> None:
        self._memory = memory
        self._listener = _listen(bind_host)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._grants: dict[bytes, MayRead] = {}
        self._connections: dict[socket.socket, _Client] = {}
        self._closed = threading.Event()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._accept_thread = threading.Thread(target=self._accept_until_closed, name="baton-tcp-accept", daemon=True)
        self._accept_thread.start()

    def grant(self, may_read: MayRead) -> bytes:
        token = secrets.token_bytes(TOKEN_BYTES)
        with self._lock:
            self._grants[token] = may_read
        return token

    def revoke(self, token: bytes) -> None:
        with self._lock:
            self._grants.pop(token, None)
            for connection, client in self._connections.items():
                if client.token == token:
                    shut_down(connection)

    def close(self) -> None:
        self._closed.set()
        self._wake_writer.close()
        self._accept_thread.join()
        with self._lock:
            threads = [client.thread for client in self._connections.values()]
            for connection in self._connections:
                shut_down(connection)
        for thread in threads:
            thread.join(CLOSE_TIMEOUT_S)

    def _accept_until_closed(self) -> None:
        with self._listener, self._wake_reader, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            selector.register(self._wake_reader, selectors.EVENT_READ)
            while not self._closed.is_set():
                selector.select()
                try:
                    connection, address = self._listener.accept()
                except OSError:
                    # Out of descriptors, say: the listener stays readable, so do not spin on it.
                    self._closed.wait(_ACCEPT_RETRY_S)
                else:
                    self._admit(connection, address[0])

    def _admit(self, connection: socket.socket, peer: str) -> None:
        with self._lock:
            if len(self._connections) >= MAX_CONNECTIONS:
                connection.close()
                return
            thread = threading.Thread(target=self._serve, args=(connection, peer), name="baton-tcp-serve", daemon=True)
            self._connections[connection] = _Client(thread)
            thread.start()

    def _serve(self, connection: socket.socket, peer: str) -> None:
        try:
            may_read = self._welcome(connection)
            stream = MemoryStream(connection, self._memory)
            while True:
                self._answer(connection, stream, may_read)
        except TransportError as error:
            logger.warning("Dropped a tcp connection from %s: %s", peer, error)
        except OSError as error:
            logger.debug("A tcp connection from %s ended: %s", peer, error)
        except Exception:
            logger.exception("Cannot serve reads to %s", peer)
        finally:
            with self._lock:
                del self._connections[connection]
                connection.close()

    def _welcome(self, connection: socket.socket) -> MayRead:
        connection.settimeout(HANDSHAKE_TIMEOUT_S)
        token = bytes(receive_exactly(connection, TOKEN_BYTES))
        with self._lock:
            if (may_read := self._grants.get(token)) is None:
                raise TransportError("it did not open with the token of an open share")
            self._connections[connection].token = token
        connection.sendall(WELCOME)
        enter_data_phase(connection)
        return may_read

    def _answer(self, connection: socket.socket, stream: MemoryStream, may_read: MayRead) -> None:
        (count,) = COUNT.unpack(receive_exactly(connection, COUNT.size))
        if not 0 < count <= MAX_REQUEST_PIECES:
            raise TransportError(f"it asked for {count} pieces")
        body = receive_exactly(connection, count * 2 * FIELD.itemsize)
        offsets, sizes = np.frombuffer(body, FIELD).reshape(count, 2).T
        if within(offsets, sizes, self._memory.size_bytes) and may_read(offsets, sizes):
            connection.sendall(GRANTED)
            stream.send(offsets, sizes)
        else:
            connection.sendall(REFUSED)


class TcpDescription(msgspec.Struct, frozen=True):
    """What a peer needs to read this memory over TCP."""

    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
    token: Annotated[bytes, msgspec.Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
    size_bytes: Extent


class TcpTransport(ThreadedTransport):
    """KV transfer over TCP, which checks every read against what the peer has been offered."""

    name = "tcp"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        super().__init__(memory, options)
        self._memory = memory
        self._server = TcpServer(memory, options.bind_host) if options.serve else None

    def share(self, may_read: MayRead) -> Access:
        if self._server is None:
            return Access(b"")
        token = self._server.grant(may_read)
        description = TcpDescription(self._server.port, token, self._memory.size_bytes)
        return Access(msgspec.msgpack.encode(description), partial(self._server.revoke, token))

    def connect(self, host: str, description: bytes) -> Channel:
        peer = self._decode(description, TcpDescription)
        name = f"{host}:{peer.port} over tcp"
        try:
            reader = _TcpReader(host, peer, self._memory)
        except (OSError, RuntimeError, ValueError) as error:
            raise TransportError(f"cannot connect to {name}: {error}") from error
        return self._open(name, reader, peer.size_bytes)

    def close(self) -> None:
        super().close()
        if self._server is not None:
            self._server.close()


class _TcpReader:
    """Reads from one peer over TCP. Bytes land only inside `read`, so a read that has returned is fenced."""

    def __init__(self, host: str, peer: TcpDescription, memory: Memory) -> None:
        self._connection = socket.create_connection((host, peer.port), HANDSHAKE_TIMEOUT_S)
        try:
            self._connection.sendall(peer.token)
            if receive_exactly(self._connection, len(WELCOME)) != WELCOME:
                raise ConnectionError("the peer speaks another protocol")
            enter_data_phase(self._connection)
            self._stream = MemoryStream(self._connection, memory)
        except BaseException:
            self._connection.close()
            raise

    def read(self, copies: Copies) -> None:
        for first in range(0, len(copies), MAX_REQUEST_PIECES):
            request = copies[first : first + MAX_REQUEST_PIECES]
            body = request[:, [0, 2]].astype(FIELD).tobytes()
            self._connection.sendall(COUNT.pack(len(request)) + body)
            if receive_exactly(self._connection, len(GRANTED)) != GRANTED:
                raise ReadRefused("the peer refused a read of bytes that it has not offered")
            self._stream.receive(request[:, 1], request[:, 2])

    def interrupt(self) -> None:
        shut_down(self._connection)

    def release(self) -> None:
        self._connection.close()
        # Frees the staging area even while the caller keeps the closed channel.
        del self._stream
