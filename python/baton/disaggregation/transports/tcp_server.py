"""The serving side of the tcp transport: a thread that accepts, and one for each connection."""

import logging
import secrets
import selectors
import socket
import threading
from dataclasses import dataclass

import numpy as np

from baton.disaggregation.transports import tcp_stream
from baton.disaggregation.transports.base import MayRead, Memory, TransportError
from baton.disaggregation.transports.channel import CLOSE_TIMEOUT_S
from baton.disaggregation.transports.copies import within

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_ACCEPT_RETRY_S = 0.05


def _listen(host: str) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = found[0]
        return socket.create_server(address, family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        raise TransportError(f"the tcp transport cannot listen on {host}: {error}") from error


@dataclass
class _Client:
    thread: threading.Thread
    token: bytes | None = None


class TcpServer:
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
        self._acceptor = threading.Thread(target=self._accept_until_closed, name="baton-tcp-accept", daemon=True)
        self._acceptor.start()

    def grant(self, may_read: MayRead) -> bytes:
        token = secrets.token_bytes(tcp_stream.TOKEN_BYTES)
        with self._lock:
            self._grants[token] = may_read
        return token

    def revoke(self, token: bytes) -> None:
        with self._lock:
            self._grants.pop(token, None)
            for connection, client in self._connections.items():
                if client.token == token:
                    tcp_stream.shut_down(connection)

    def close(self) -> None:
        self._closed.set()
        self._wake_writer.close()
        self._acceptor.join()
        with self._lock:
            threads = [client.thread for client in self._connections.values()]
            for connection in self._connections:
                tcp_stream.shut_down(connection)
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
            stream = tcp_stream.MemoryStream(connection, self._memory)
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
        connection.settimeout(tcp_stream.HANDSHAKE_TIMEOUT_S)
        token = bytes(tcp_stream.receive_exactly(connection, tcp_stream.TOKEN_BYTES))
        with self._lock:
            if (may_read := self._grants.get(token)) is None:
                raise TransportError("it did not open with the token of an open share")
            self._connections[connection].token = token
        connection.sendall(tcp_stream.WELCOME)
        tcp_stream.enter_data_phase(connection)
        return may_read

    def _answer(self, connection: socket.socket, stream: tcp_stream.MemoryStream, may_read: MayRead) -> None:
        (count,) = tcp_stream.COUNT.unpack(tcp_stream.receive_exactly(connection, tcp_stream.COUNT.size))
        if not 0 < count <= tcp_stream.MAX_REQUEST_PIECES:
            raise TransportError(f"it asked for {count} pieces")
        body = tcp_stream.receive_exactly(connection, count * 2 * tcp_stream.FIELD.itemsize)
        offsets, sizes = np.frombuffer(body, tcp_stream.FIELD).reshape(count, 2).T
        if within(offsets, sizes, self._memory.size_bytes) and may_read(offsets, sizes):
            connection.sendall(tcp_stream.GRANTED)
            stream.send(offsets, sizes)
        else:
            connection.sendall(tcp_stream.REFUSED)
