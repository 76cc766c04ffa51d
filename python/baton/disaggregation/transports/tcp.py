"""The built-in `tcp` transport: plain sockets, with no copy in user space for host memory.

A reader connects and sends the token of its share, and the server answers WELCOME. Each request is then a count and
that many pairs of offset and size. The answer is GRANTED followed by the bytes, or REFUSED.
"""

import contextlib
import logging
import secrets
import select
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import msgspec
import numpy as np

from baton.disaggregation.transports.base import (
    Access,
    Channel,
    Copies,
    MayRead,
    Memory,
    ReadRefused,
    TransportError,
    TransportOptions,
    within,
)
from baton.disaggregation.transports.channel import CLOSE_TIMEOUT_S, LINGER_S, PeerOffset, ThreadedTransport
from baton.disaggregation.transports.host_access import MAX_WINDOW_PIECES, StagingPool
from baton.disaggregation.transports.tcp_stream import Stream, open_stream, receive_exactly, wait_until_ready
from baton.utils.net import set_tcp_options

logger = logging.getLogger(__name__)

TOKEN_BYTES = 16
WELCOME = b"baton/1\n"
GRANTED = b"+"
REFUSED = b"-"
COUNT = struct.Struct("<I")
FIELD = np.dtype("<i8")
MAX_REQUEST_PIECES = MAX_WINDOW_PIECES
MAX_CONNECTIONS = 1024
HANDSHAKE_TIMEOUT_S = 3.0

_ACCEPT_RETRY_S = 0.05
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def enter_data_phase(connection: socket.socket) -> None:
    # Without a timeout the kernel moves a whole call's pieces before the thread wants the GIL again.
    connection.settimeout(None)
    # A host that vanishes sends no reset, and would hold an idle connection for ever.
    set_tcp_options(connection, _KEEPALIVE)


def shut_down(connection: socket.socket) -> None:
    """Wakes a thread that is blocked on the connection, which closing it would not."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _listen(host: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = found[0]
        return socket.create_server(address, family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        raise TransportError(f"the tcp transport cannot listen on {host}: {error}") from error


@dataclass(eq=False)
class _Client:
    """An accepted connection."""

    connection: socket.socket
    host: str
    thread: threading.Thread | None = None  # None while it is idle
    token: bytes | None = None
    answer: Callable[[], None] | None = None  # serves one request; None until the handshake is over


class TcpServer:
    """Serves reads of a memory to peers that hold a token.

    A connection has a thread of its own while it asks, so that it can stall no other. One thread watches the idle ones.
    """

    def __init__(self, pool: StagingPool, bind_host: str) -> None:
        self._pool = pool
        self._listener = _listen(bind_host)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._grants: dict[bytes, MayRead] = {}
        self._clients: set[_Client] = set()
        self._closed = threading.Event()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._watcher = threading.Thread(target=self._watch_until_closed, name="baton-tcp-accept", daemon=True)
        self._watcher.start()

    def grant(self, may_read: MayRead) -> bytes:
        token = secrets.token_bytes(TOKEN_BYTES)
        with self._lock:
            self._grants[token] = may_read
        return token

    def revoke(self, token: bytes) -> None:
        with self._lock:
            self._grants.pop(token, None)
            for client in self._clients:
                if client.token == token:
                    shut_down(client.connection)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._wake_writer.close()
        self._watcher.join()
        with self._lock:
            threads = [client.thread for client in self._clients if client.thread is not None]
            for client in list(self._clients):
                shut_down(client.connection)
                if client.thread is None:
                    self._drop(client)
        for thread in threads:
            thread.join(CLOSE_TIMEOUT_S)

    def _watch_until_closed(self) -> None:
        with self._listener, self._wake_reader, self._selector:
            while not self._closed.is_set():
                for key, _ in self._selector.select():
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.data is not None:
                        with self._lock:
                            self._selector.unregister(key.fileobj)
                            self._start_thread(key.data)

    def _accept(self) -> None:
        try:
            connection, address = self._listener.accept()
        except OSError:
            # Out of descriptors, say: the listener stays readable, so do not spin on it.
            self._closed.wait(_ACCEPT_RETRY_S)
            return
        with self._lock:
            if len(self._clients) >= MAX_CONNECTIONS:
                connection.close()
                return
            self._clients.add(client := _Client(connection, address[0]))
            self._start_thread(client)

    def _start_thread(self, client: _Client) -> None:
        client.thread = threading.Thread(target=self._serve, args=(client,), name="baton-tcp-serve", daemon=True)
        client.thread.start()

    def _drop(self, client: _Client) -> None:
        self._clients.remove(client)
        client.connection.close()

    def _serve(self, client: _Client) -> None:
        is_idle = False
        try:
            client.answer = client.answer or self._welcome(client)
            while wait_until_ready(client.connection, select.POLLIN, LINGER_S):
                client.answer()
            is_idle = True
        except TransportError as error:
            logger.warning("Dropped a tcp connection from %s: %s", client.host, error)
        except OSError as error:
            logger.debug("A tcp connection from %s ended: %s", client.host, error)
        except Exception:
            logger.exception("Cannot serve reads to %s", client.host)
        with self._lock:
            client.thread = None
            if is_idle and not self._closed.is_set():
                self._selector.register(client.connection, selectors.EVENT_READ, client)
            else:
                self._drop(client)

    def _welcome(self, client: _Client) -> Callable[[], None]:
        connection = client.connection
        connection.settimeout(HANDSHAKE_TIMEOUT_S)
        token = bytes(receive_exactly(connection, TOKEN_BYTES))
        with self._lock:
            if (may_read := self._grants.get(token)) is None:
                raise TransportError("it did not open with the token of an open share")
            client.token = token
        connection.sendall(WELCOME)
        enter_data_phase(connection)
        return partial(self._answer, connection, open_stream(connection, self._pool), may_read)

    def _answer(self, connection: socket.socket, stream: Stream, may_read: MayRead) -> None:
        (count,) = COUNT.unpack(receive_exactly(connection, COUNT.size))
        if not 0 < count <= MAX_REQUEST_PIECES:
            raise TransportError(f"it asked for {count} pieces")
        body = receive_exactly(connection, count * 2 * FIELD.itemsize)
        offsets, sizes = np.frombuffer(body, FIELD).reshape(count, 2).T
        if within(offsets, sizes, self._pool.memory.size_bytes) and may_read(offsets, sizes):
            connection.sendall(GRANTED)
            stream.send(offsets, sizes)
        else:
            connection.sendall(REFUSED)


class TcpDescription(msgspec.Struct, frozen=True):
    """What a peer needs to read this memory over TCP."""

    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
    token: Annotated[bytes, msgspec.Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
    size_bytes: PeerOffset


class TcpTransport(ThreadedTransport):
    """KV transfer over TCP, which checks every read against what the peer has been offered."""

    name = "tcp"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        super().__init__(memory, options)
        self._pool = StagingPool(memory)
        self._server = TcpServer(self._pool, options.bind_host) if options.serve else None

    def share(self, may_read: MayRead) -> Access:
        if self._server is None:
            return Access(b"")
        token = self._server.grant(may_read)
        description = TcpDescription(self._server.port, token, self._local_bytes)
        return Access(msgspec.msgpack.encode(description), partial(self._server.revoke, token))

    def connect(self, host: str, description: bytes) -> Channel:
        peer = self._decode(description, TcpDescription)
        name = f"{host}:{peer.port} over tcp"
        try:
            reader = _TcpReader(host, peer, self._pool)
        except (OSError, RuntimeError, ValueError) as error:
            raise TransportError(f"cannot connect to {name}: {error}") from error
        return self._open(name, reader, peer.size_bytes)

    def close(self) -> None:
        super().close()
        if self._server is not None:
            self._server.close()


class _TcpReader:
    """Reads from one peer over TCP. Bytes land only inside `read`, so a read that has returned is fenced."""

    def __init__(self, host: str, peer: TcpDescription, pool: StagingPool) -> None:
        self._connection = socket.create_connection((host, peer.port), HANDSHAKE_TIMEOUT_S)
        try:
            self._connection.sendall(peer.token)
            if receive_exactly(self._connection, len(WELCOME)) != WELCOME:
                raise ConnectionError("the peer speaks another protocol")
            enter_data_phase(self._connection)
            self._stream = open_stream(self._connection, pool)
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
        # Lets the pool be freed even while the caller keeps the closed channel.
        del self._stream
