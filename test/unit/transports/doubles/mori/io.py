"""A double of the part of `mori.io` that Baton uses, with the real names, argument orders and types.

As in the real one, first contact goes over TCP and needs the peer's process. Reads then run in order on a queue pair,
here a thread that reads the peer's memory, so they succeed while the peer is frozen. One failure fails all that follow.
"""

import contextlib
import ctypes
import itertools
import os
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import msgspec

SEND_QUEUE_PIECES = 8192

BackendType = Enum("BackendType", "Unknown XGMI RDMA TCP FABRIC")
MemoryLocationType = Enum("MemoryLocationType", "Unknown CPU GPU")
PollCqMode = Enum("PollCqMode", "POLLING EVENT")


def _expect(value, kind, depth=0):
    """Refuses what pybind11 would: `depth` is how many lists deep the values lie."""
    if not isinstance(value, list if depth else kind):
        raise TypeError(f"incompatible function arguments: {value!r}")
    for item in value if depth else ():
        _expect(item, kind, depth - 1)


class IOEngineConfig(msgspec.Struct):
    host: str = ""
    port: int = 0


class RdmaBackendConfig(msgspec.Struct):
    qp_per_transfer: int = 1
    post_batch_size: int = -1
    num_worker_threads: int = -1
    poll_cq_mode: PollCqMode = PollCqMode.POLLING
    enable_notification: bool = True


class _Packed(msgspec.Struct, frozen=True):
    def pack(self):
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed, /):
        _expect(packed, bytes)
        try:
            return msgspec.msgpack.decode(packed, type=cls)
        except msgspec.DecodeError as error:
            raise RuntimeError("std::bad_cast") from error


class EngineDesc(_Packed, frozen=True):
    key: str
    host: str
    port: int
    pid: int


class MemoryDesc(_Packed, frozen=True):
    engine_key: str
    device_id: int
    data: int
    size: int
    loc: MemoryLocationType


class TransferStatus:
    def __init__(self, outcome):
        self._outcome = outcome

    def Wait(self):
        self._outcome.exception()

    def Succeeded(self):
        return self._outcome.done() and self._outcome.exception() is None

    def Message(self):
        return str(self._outcome.exception(0) or "success")


class _QueuePair:
    def __init__(self, peer):
        try:
            timeout_s = int(os.environ["MORI_IO_CP_TIMEOUT_MS"]) / 1000
            with socket.create_connection((peer.host, peer.port), timeout_s) as control:
                control.recv(1)
            self._memory = os.open(f"/proc/{peer.pid}/mem", os.O_RDONLY)
        except OSError as error:
            raise RuntimeError(f"connect({peer.host}:{peer.port}): {error}") from error
        weakref.finalize(self, os.close, self._memory)
        self._worker = ThreadPoolExecutor(1)
        self._room = threading.Semaphore(SEND_QUEUE_PIECES)

    def post(self, pieces):
        if not all(self._room.acquire(blocking=False) for _ in pieces):
            raise RuntimeError("SQ full")
        return TransferStatus(self._worker.submit(self._read, pieces))

    def _read(self, pieces):
        try:
            for destination, source, size in pieces:
                if os.preadv(self._memory, [(ctypes.c_char * size).from_address(destination)], source) != size:
                    raise RuntimeError("transport retry counter exceeded")
        finally:
            self._room.release(len(pieces))


def _answer_first_contacts(listener):
    with listener, contextlib.suppress(OSError):
        while True:
            listener.accept()[0].close()


class IOEngine:
    def __init__(self, key, config):
        _expect(key, str)
        _expect(config, IOEngineConfig)
        self._desc = EngineDesc(key, config.host, config.port, os.getpid())
        self._peers = {}
        self._queue_pairs = {}
        self._uids = itertools.count()

    def get_engine_desc(self):
        return self._desc

    def create_backend(self, type, config=None):
        assert type is BackendType.RDMA
        _expect(config, RdmaBackendConfig | None)
        socket.inet_aton(self._desc.host)
        listener = socket.create_server((self._desc.host, self._desc.port))
        self._desc = msgspec.structs.replace(self._desc, port=listener.getsockname()[1])
        threading.Thread(target=_answer_first_contacts, args=(listener,), daemon=True).start()
        weakref.finalize(self, listener.shutdown, socket.SHUT_RDWR)

    def register_remote_engine(self, engine_desc):
        _expect(engine_desc, EngineDesc)
        self._peers[engine_desc.key] = engine_desc

    def register_memory(self, ptr, size, device_id, mem_loc):
        _expect([ptr, size, device_id], int, 1)
        _expect(mem_loc, MemoryLocationType)
        assert (device_id == -1) == (mem_loc is MemoryLocationType.CPU)
        return MemoryDesc(self._desc.key, device_id, ptr, size, mem_loc)

    def allocate_transfer_uid(self):
        return next(self._uids)

    def batch_read(self, local_regions, local_offsets, remote_regions, remote_offsets, sizes, transfer_uids, /):
        _expect([local_regions, remote_regions], MemoryDesc, 2)
        _expect([local_offsets, remote_offsets, sizes], int, 3)
        _expect(transfer_uids, int, 1)
        assert len(transfer_uids) == len(sizes)
        transfers = zip(local_regions, local_offsets, remote_regions, remote_offsets, sizes, strict=True)
        return [self._start(*transfer) for transfer in transfers]

    def _start(self, local, local_offsets, remote, remote_offsets, sizes):
        assert local.engine_key == self._desc.key
        pieces = []
        for destination, source, size in zip(local_offsets, remote_offsets, sizes, strict=True):
            assert 0 < size < 1 << 32 and 0 <= destination <= local.size - size and 0 <= source <= remote.size - size
            pieces.append((local.data + destination, remote.data + source, size))
        if remote.engine_key not in self._queue_pairs:
            self._queue_pairs[remote.engine_key] = _QueuePair(self._peers[remote.engine_key])
        return self._queue_pairs[remote.engine_key].post(pieces)
