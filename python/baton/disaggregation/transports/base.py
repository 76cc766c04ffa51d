"""The interface of a KV transport, and the batches of copies that it executes.

A `Transport` registers a rank's KV pool as its `Memory`. The prefill side calls `share` and sends the description to
its peer, which passes it to `connect` and reads KV pages through the resulting `Channel`. A transport only moves bytes:
topology, retries and the hand-off protocol stay outside.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Shape [n, 3]: source offset, destination offset and size, all in bytes. In a read, the source is the peer's memory.
Copies = NDArray[np.int64]
# Whether a peer may read these offsets and sizes, which lie inside the memory. Pieces that adjoin may come as one.
MayRead = Callable[[NDArray[np.int64], NDArray[np.int64]], bool]


class TransportError(Exception):
    """A transport cannot start, reach a peer or finish a read. The message names the cause."""


class ReadRefused(TransportError):
    """The batch was out of range, or not the reader's to read. Part of it may have landed; the channel stays usable."""


class Staging(Protocol):
    """A host staging buffer, for transports that cannot address device memory. Each call blocks until it is done."""

    @property
    def buffer(self) -> memoryview:
        """The host side of every move."""

    def download(self, copies: Copies) -> None:
        """Copies from offsets in the device memory to offsets in the buffer."""

    def upload(self, copies: Copies) -> None:
        """Copies from offsets in the buffer to offsets in the device memory."""


class Memory(Protocol):
    """One contiguous range of host or CUDA memory, which outlives the transports that register it."""

    @property
    def address(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...

    @property
    def cuda_device(self) -> int | None:
        """The CUDA device's index, or None for host memory."""

    def staging(self) -> Staging | None:
        """A new staging buffer, for one thread at a time, or None where the host can address the memory itself."""


@dataclass(frozen=True)
class TransportOptions:
    """The addresses and RDMA devices with which a transport is opened."""

    serve: bool  # whether peers read from this worker; one that only reads listens nowhere, if it can help it
    bind_host: str = "127.0.0.1"
    advertised_host: str = "127.0.0.1"
    ib_devices: tuple[str, ...] = ()
    # A byte of the memory that holds nothing. A trial read lands there, so that it takes the path of the data.
    trial_offset: int = 0
    # Hand-offs depend on its serving. Otherwise a transport only reads, if serving would fail or newly expose the pool.
    must_serve: bool = True
    finds_rdma: bool = True  # `auto` uses this host's RDMA devices even if none is named
    needs_every_device: bool = True  # or else those of `ib_devices` that cannot be used are left out


class Channel(Protocol):
    """A connection for reads from one peer. A slow, frozen or dead peer holds up no other channel."""

    def read(self, copies: Copies) -> Future[None]:
        """Starts a batch of reads and returns at once.

        The future ends, well or with a TransportError, only when no byte of the batch can land any more. The
        caller keeps the destination out of use until then. Every failure but ReadRefused closes the channel.
        """

    def close(self) -> None:
        """Returns at once, and ends the open reads as soon as the transport can fence them."""


@dataclass(frozen=True)
class Access:
    """One peer's access to our memory."""

    description: bytes  # all that the peer needs to read this memory, apart from the host at which it reached us
    close: Callable[[], None] = lambda: None  # returns at once, and takes the access away where the transport can


class Transport(Protocol):
    """A KV transfer back end, which lets peers read one registered memory and reads theirs into it."""

    name: str
    keeps_idle_channels: bool = False  # they cost less to keep than to open again

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        """Registers the memory."""

    @staticmethod
    def probe() -> str | None:
        """Loads the back end without opening a port. Raises why it cannot work on this host, or returns a remark."""
        return None

    def share(self, may_read: MayRead) -> Access:
        """Grants one peer access. A transport that can enforce `may_read` calls it for each read, on any thread."""

    def connect(self, host: str, description: bytes) -> Channel:
        """Opens a channel to a peer, in a few seconds at most. Raises TransportError if it cannot reach the peer."""

    def close(self) -> None: ...

    def may_still_write(self) -> bool:
        """After `close`: whether a read from a frozen peer, a trial one too, may yet land in the memory."""


def within(offsets: NDArray[np.int64], sizes: NDArray[np.int64], limit_bytes: int) -> bool:
    # Offset plus size could overflow.
    return bool(((offsets >= 0) & (sizes >= 0) & (offsets <= limit_bytes - sizes)).all())


def check(copies: Copies, source_bytes: int, destination_bytes: int) -> None:
    if copies.dtype != np.int64 or copies.ndim != 2 or copies.shape[1] != 3:
        raise ReadRefused(f"copies must be int64 of shape [n, 3], not {copies.dtype} of shape {list(copies.shape)}")
    if not within(copies[:, 0], copies[:, 2], source_bytes):
        raise ReadRefused(f"a read lies outside the peer's {source_bytes} bytes")
    if not within(copies[:, 1], copies[:, 2], destination_bytes):
        raise ReadRefused(f"a read would land outside our {destination_bytes} bytes")


def cut(copies: Copies, max_piece_bytes: int) -> Copies:
    """Returns the same copies in the same order, cut so that no piece is larger than the limit."""
    counts = (copies[:, 2] + max_piece_bytes - 1) // max_piece_bytes
    pieces = np.repeat(copies, counts, axis=0)
    skipped_bytes = (np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)) * max_piece_bytes
    pieces[:, :2] += skipped_bytes[:, None]
    pieces[:, 2] = np.minimum(pieces[:, 2] - skipped_bytes, max_piece_bytes)
    return pieces


def split(copies: Copies, max_pieces: int, max_bytes: int, done_bytes: int = 0) -> Iterator[Copies]:
    """Yields the same copies in the same order, in batches within both limits. A piece is cut where a batch fills.

    The first `done_bytes` are left out.
    """
    ends = np.cumsum(copies[:, 2])
    total_bytes = int(ends[-1]) if len(ends) else 0
    while done_bytes < total_bytes:
        first = int(np.searchsorted(ends, done_bytes, side="right"))
        stop_bytes = min(done_bytes + max_bytes, int(ends[min(first + max_pieces, len(ends)) - 1]))
        last = int(np.searchsorted(ends, stop_bytes, side="left"))
        batch = copies[first : last + 1].copy()
        skipped_bytes = done_bytes - (ends[first] - copies[first, 2])
        batch[0] += (skipped_bytes, skipped_bytes, -skipped_bytes)
        batch[-1, 2] -= ends[last] - stop_bytes
        yield batch
        done_bytes = stop_bytes
