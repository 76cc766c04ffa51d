"""What all transports share: a base class, and a `Channel` whose thread drives a back end's blocking reader."""

import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Annotated, Protocol, TypeVar

import msgspec

from baton.core.kv_cache.copies import coalesce
from baton.disaggregation.transports import base
from baton.disaggregation.transports.base import Copies, ReadRefused, TransportError, check

CONNECT_TIMEOUT_S = 3.0
CLOSE_TIMEOUT_S = 5.0
LINGER_S = 0.25  # a thread waits this long for another read before it ends
_MIN_POLL_S = 50e-6
_MAX_POLL_S = 0.02

# An address or a size from a peer, small enough that the sum of two fits an int64.
PeerOffset = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Description = TypeVar("Description", bound=msgspec.Struct)
Transfer = TypeVar("Transfer")
_Job = tuple[Callable[[], None], Future[None]] | None  # None releases the reader


class BlockingReader(Protocol):
    """A back end's blocking connection to one peer. Only `interrupt` is called from other threads."""

    def read(self, copies: Copies) -> None:
        """Returns or raises only when no byte can land any more. Only ReadRefused leaves the reader usable."""

    def interrupt(self) -> None:
        """Makes a read in progress return soon, without waiting for it. Never called once `release` has begun."""

    def release(self) -> None: ...


class ThreadedChannel:
    """A channel that runs its reads in order, on a thread that exists only while there are any.

    A failed read closes it; a refused one does not.
    """

    def __init__(self, name: str, reader: BlockingReader, peer_bytes: int, local_bytes: int) -> None:
        self._name = name
        self._reader = reader
        self._peer_bytes = peer_bytes
        self._local_bytes = local_bytes
        self._lock = threading.Lock()
        self._end_cause: str | None = None
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def read(self, copies: Copies) -> Future[None]:
        try:
            check(copies, self._peer_bytes, self._local_bytes)
        except ReadRefused as error:
            refused: Future[None] = Future()
            refused.set_exception(error)
            return refused
        pieces = coalesce(copies)
        return self.run(lambda: self._reader.read(pieces) if len(pieces) else None)

    def run(self, action: Callable[[], None]) -> Future[None]:
        """Queues an action on the reader for the channel's thread."""
        future: Future[None] = Future()
        # A cancelled future would be done while its bytes still land.
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._end_cause is None:
                self._submit((action, future))
                return future
        self._fail(future)
        return future

    def close(self) -> None:
        self._end("the channel was closed")

    def wait_released(self, timeout_s: float = 0.0) -> bool:
        """Returns whether it has been closed and has released its reader, after which no byte can land."""
        with self._lock:
            last = self._thread if self._end_cause is not None else None
        if last is not None:
            last.join(timeout_s)
        return last is not None and not last.is_alive()

    def _end(self, cause: str) -> None:
        with self._lock:
            if self._end_cause is None:
                self._end_cause = cause
                self._reader.interrupt()
                self._submit(None)

    def _submit(self, job: _Job) -> None:
        """The caller holds the lock."""
        self._queue.put(job)
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name=f"baton-read {self._name}", daemon=True)
            self._thread.start()

    def _jobs(self) -> Iterator[_Job]:
        while True:
            try:
                yield self._queue.get(timeout=LINGER_S)
            except Empty:
                with self._lock:
                    if self._queue.empty():
                        self._thread = None
                        return

    def _fail(self, future: Future[None]) -> None:
        future.set_exception(TransportError(f"cannot read from {self._name}: {self._end_cause}"))

    def _work(self) -> None:
        for job in self._jobs():
            if job is None:
                self._reader.release()
                return
            action, future = job
            if self._end_cause is not None:
                self._fail(future)
                continue
            try:
                action()
            except ReadRefused as error:
                future.set_exception(error)
            except Exception as error:
                self._end(str(error) or repr(error))
                self._fail(future)
            else:
                future.set_result(None)


class ThreadedTransport(base.Transport):
    """A base for transports that read through `ThreadedChannel`s, and describe their memory in a Struct."""

    _description: msgspec.Struct  # a subclass sets it if it serves, or else overrides `share`

    def __init__(self, memory: base.Memory, options: base.TransportOptions) -> None:
        self._local_bytes = memory.size_bytes
        self._options = options
        self._lock = threading.Lock()
        self._channels: list[ThreadedChannel] = []
        self._closed = False

    def share(self, may_read: base.MayRead) -> base.Access:
        """Gives every peer the same access. Their reads bypass our code, and so can be neither checked nor revoked."""
        return base.Access(msgspec.msgpack.encode(self._description) if self._options.serve else b"")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for channel in self._channels:
            channel.close()
        deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
        for channel in self._channels:
            channel.wait_released(max(0.0, deadline_s - time.monotonic()))

    def may_still_write(self) -> bool:
        return not all(channel.wait_released() for channel in self._channels)

    def _decode(self, description: bytes, kind: type[Description]) -> Description:
        try:
            return msgspec.msgpack.decode(description, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise TransportError(f"the peer's description is malformed: {error}") from error

    def _open(self, name: str, reader: BlockingReader, peer_bytes: int) -> ThreadedChannel:
        with self._lock:
            if not self._closed:
                channel = ThreadedChannel(name, reader, peer_bytes, self._local_bytes)
                self._channels = [*(other for other in self._channels if not other.wait_released()), channel]
                return channel
        reader.release()
        raise TransportError("the transport is closed")

    def _open_after_trial(self, name: str, reader: "PipelinedReader", peer_bytes: int) -> ThreadedChannel:
        """Opens a channel after a trial read. That runs on the channel's thread, since a frozen peer may block it."""
        channel = self._open(name, reader, peer_bytes)
        try:
            channel.run(partial(reader.try_peer, self._options.trial_offset)).result(CONNECT_TIMEOUT_S)
        except TimeoutError:
            channel.close()
            raise TransportError(f"cannot connect to {name}: no answer in {CONNECT_TIMEOUT_S:g} s") from None
        return channel


def poll_while(pending: Callable[[], bool]) -> None:
    """Polls with a growing interval, so that a frozen peer costs next to no CPU."""
    start_s = time.monotonic()
    while pending():
        time.sleep(min(_MAX_POLL_S, _MIN_POLL_S + (time.monotonic() - start_s) / 4))


class PipelinedReader(BlockingReader):
    """A base for readers whose transfers cannot be cancelled: it keeps few in flight, and waits for each to end."""

    _interrupted = False

    @abstractmethod
    def try_peer(self, offset: int) -> None:
        """Makes first contact with the peer, and reads one byte to this offset."""

    def interrupt(self) -> None:
        self._interrupted = True

    def _pipeline(self, transfers: Iterable[Transfer], wait: Callable[[Transfer], str | None], window: int) -> None:
        """Taking a transfer from `transfers` starts it. `wait` gives the cause if it failed, and does not raise."""
        in_flight: deque[Transfer] = deque()

        def finish_oldest() -> None:
            if (cause := wait(in_flight.popleft())) is not None:
                raise TransportError(cause)

        try:
            for transfer in transfers:
                in_flight.append(transfer)
                if len(in_flight) == window:
                    finish_oldest()
                if self._interrupted:
                    raise TransportError("interrupted")
            while in_flight:
                finish_oldest()
        finally:
            for transfer in in_flight:
                wait(transfer)
