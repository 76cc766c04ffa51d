"""The wire format of the tcp transport, and moving scattered memory through a socket.

    reader                                        server
    token ──────────────────────────────────────►
          ◄────────────────────────────────────── WELCOME
    count, then count times (offset, size) ─────►                (repeated)
          ◄────────────────────────────────────── REFUSED, or GRANTED and the pieces, back to back

The server answers anything else by closing the connection.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import Memory
from baton.disaggregation.transports.copies import split
from baton.disaggregation.transports.host_access import host_view, windows

TOKEN_BYTES = 16
WELCOME = b"baton/1\n"
GRANTED = b"+"
REFUSED = b"-"
COUNT = struct.Struct("<I")
FIELD = np.dtype("<i8")
MAX_REQUEST_PIECES = 16384
HANDSHAKE_TIMEOUT_S = 3.0

_MAX_CALL_PIECES = os.sysconf("SC_IOV_MAX")
_MAX_CALL_BYTES = 1 << 30
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def enter_data_phase(connection: socket.socket) -> None:
    # Without a timeout the kernel moves a whole call's pieces before the thread wants the GIL again.
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A host that vanishes sends no reset, and would hold an idle connection's thread for ever.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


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
