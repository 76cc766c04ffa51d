"""Moves pieces of a memory through a socket: host memory directly, and any other through a pool of staging buffers.

All of a rank's connections share the pool, so no peer may keep a buffer. A connection borrows one for a single call,
and only once its socket is ready. The call waits for the peer briefly, and not at all if it took the last buffer. What
a call has not sent is downloaded again for the next.
"""

import os
import select
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import Memory, Staging, split
from baton.disaggregation.transports.host_access import StagingPool, host_view, windows

MAX_HOLD_US = 50_000  # how long a call that holds a staging buffer may wait for its peer
_MIN_WINDOW_BYTES = 256 << 10
_MAX_CALL_PIECES = os.sysconf("SC_IOV_MAX")
_MAX_CALL_BYTES = 1 << 30
_TIMEVAL = struct.Struct("ll")


def wait_until_ready(connection: socket.socket, event: int, timeout_s: float | None = None) -> bool:
    """A connection that has ended counts as ready."""
    poll = select.poll()
    poll.register(connection, event)
    return bool(poll.poll(None if timeout_s is None else timeout_s * 1000))


def receive_exactly(connection: socket.socket, size_bytes: int) -> bytearray:
    data = bytearray(size_bytes)
    _receive_all(connection, [memoryview(data)], size_bytes)
    return data


def open_stream(connection: socket.socket, pool: StagingPool) -> "Stream":
    return StagedStream(connection, pool) if pool.is_needed else MemoryStream(connection, pool.memory)


class MemoryStream:
    """Sends pieces of host memory down a socket, or fills them from it, with no copy in user space."""

    def __init__(self, connection: socket.socket, memory: Memory) -> None:
        self._connection = connection
        self._host = host_view(memory)

    def send(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        for views, size_bytes in self._views(offsets, sizes):
            _move_all(self._connection.sendmsg, views, size_bytes)

    def receive(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        for views, size_bytes in self._views(offsets, sizes):
            _receive_all(self._connection, views, size_bytes)

    def _views(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> Iterator[tuple[list[memoryview], int]]:
        host = self._host
        for call in split(np.column_stack([offsets, offsets, sizes]), _MAX_CALL_PIECES, _MAX_CALL_BYTES):
            bounds = zip(call[:, 0].tolist(), (call[:, 0] + call[:, 2]).tolist(), strict=True)
            yield [host[start:stop] for start, stop in bounds], int(call[:, 2].sum())


class StagedStream:
    """Sends or fills pieces of device memory through staging buffers, over a socket that has no timeout."""

    def __init__(self, connection: socket.socket, pool: StagingPool) -> None:
        self._connection = connection
        self._pool = pool
        self._window_bytes = _MAX_CALL_BYTES

    def send(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        done_bytes, total_bytes = 0, int(sizes.sum())
        while done_bytes < total_bytes:
            with self._turn(select.POLLOUT, socket.SO_SNDTIMEO) as (staging, flags):
                max_bytes = min(len(staging.buffer), self._window_bytes)
                window, size_bytes = next(windows(offsets, sizes, max_bytes, done_bytes))
                staging.download(window)
                sent_bytes = self._connection.send(staging.buffer[:size_bytes], flags)
                done_bytes += sent_bytes
                # The window follows what the socket takes, so that little is downloaded twice.
                if sent_bytes < size_bytes or sent_bytes == max_bytes:
                    self._window_bytes = max(_MIN_WINDOW_BYTES, 2 * sent_bytes)

    def receive(self, offsets: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        """It takes at most MAX_WINDOW_PIECES, so that one window holds whatever arrives."""
        done_bytes, total_bytes = 0, int(sizes.sum())
        while done_bytes < total_bytes:
            with self._turn(select.POLLIN, socket.SO_RCVTIMEO) as (staging, flags):
                view = staging.buffer[: total_bytes - done_bytes]
                if not (size_bytes := self._connection.recv_into(view, 0, flags or socket.MSG_WAITALL)):
                    raise ConnectionError("the peer closed the connection")
                window, _ = next(windows(offsets, sizes, size_bytes, done_bytes))
                staging.upload(window[:, [1, 0, 2]])
                done_bytes += size_bytes

    @contextmanager
    def _turn(self, event: int, timeout_option: int) -> Iterator[tuple[Staging, int]]:
        """Yields a buffer, and the flags for one call on the socket. A call that moves nothing only ends the turn."""
        wait_until_ready(self._connection, event)
        # Under the kernel's timeout, unlike Python's, a call moves all that it can before it wants the GIL again.
        self._connection.setsockopt(socket.SOL_SOCKET, timeout_option, _TIMEVAL.pack(0, MAX_HOLD_US))
        with self._pool.borrow() as staging, suppress(BlockingIOError):
            yield staging, socket.MSG_DONTWAIT if self._pool.is_exhausted else 0
        self._connection.setsockopt(socket.SOL_SOCKET, timeout_option, _TIMEVAL.pack(0, 0))


Stream = MemoryStream | StagedStream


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
