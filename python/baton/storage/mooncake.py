"""The `mooncake` back end: Mooncake Store, in which a master places objects in the memory that its clients lend.

Objects pass through buffers of this back end's own. Bytes can land in those after a transfer has failed, and whoever
reaches the client's ports can read and write them, so the host tier itself is never registered.
"""

import logging
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import accumulate
from typing import Any

import numpy as np

from baton.core.kv_cache.tier_calls import Fault
from baton.storage.backend import Bytes, StoreError, cut
from baton.storage.options import MooncakeOptions
from baton.utils.errors import StartupError
from baton.utils.mooncake import explain_import_error, import_mooncake
from baton.utils.net import advertised_host, is_loopback

logger = logging.getLogger(__name__)

RETRY_INTERVAL_S = 2.0  # calls fail at once for so long after the master has failed to answer
_SETUP_INTERVAL_S = 60.0  # after a failed set-up, which holds the GIL
_PROBE_TIMEOUT_S = 1.0
_DEFAULT_SETTINGS = {
    "MC_YLT_LOG_LEVEL": "critical",
    "MC_RPC_TIMEOUT_MS": "3000",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
}
_MIN_BUFFER_BYTES = 8 << 20
_MIN_SEGMENT_BYTES = 16 << 20
# Mooncake's error codes.
_NO_SPACE, _BAD_SIZE, _NOT_READY, _NOT_FOUND, _EXISTS, _LEASE_EXPIRED = -200, -600, -703, -704, -705, -707
_TRANSFER_FAILED, _RPC_FAILED, _RPC_TIMED_OUT = -800, -900, -901
_FAULTS = {
    _NO_SPACE: (Fault.FULL, "has no room"),
    _LEASE_EXPIRED: (Fault.SLOW, "took longer than its lease"),
    _TRANSFER_FAILED: (Fault.UNREACHABLE, "has a client that does not answer"),
    _RPC_FAILED: (Fault.UNREACHABLE, "does not answer"),
    _RPC_TIMED_OUT: (Fault.SLOW, "does not answer in time"),
}


class MooncakeBackend:
    """A client of Mooncake Store. It is set up once the master answers, and from then on reconnects by itself."""

    def __init__(self, options: MooncakeOptions, host: str, rank: int, ranks: int) -> None:
        for name, value in _DEFAULT_SETTINGS.items():
            os.environ.setdefault(name, value)
        try:
            self._library = import_mooncake("store")
        except ImportError as error:
            raise StartupError(f"The mooncake store cannot start. {explain_import_error(error)}.") from None
        self._options = options
        self._host = options.local_host or advertised_host(host)
        self._segment_bytes = options.segment_bytes // ranks
        if options.segment_bytes and self._segment_bytes < _MIN_SEGMENT_BYTES:
            raise StartupError("The store's global_segment_size must be 0, or at least 16Mi for each rank.")
        self._devices = options.devices if isinstance(options.devices, str) else options.devices.get(rank, "")
        master_host, port = options.master
        self._master = f"[{master_host}]:{port}" if ":" in master_host else f"{master_host}:{port}"
        self._prefix = f"baton-kv/{sha256(options.tag.encode(errors='surrogatepass')).hexdigest()[:16]}/"
        self._lock = threading.Lock()
        self._client: Any = None
        self._calls = 0
        self._is_closed = False
        self._outage: tuple[float, Fault, str] = (0.0, Fault.UNREACHABLE, "")  # until when, and why
        self._buffers: dict[int, list[Bytes]] = defaultdict(list)  # the idle ones, by size
        if self._segment_bytes and is_loopback(self._host) and not is_loopback(master_host):
            logger.warning("Other hosts cannot read the pages that this worker holds for the store: set --host")

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        with self._connected() as client:
            return [code == 1 for code in self._checked(client.batch_is_exist(self._names(keys)))]

    def read(self, buffers: Mapping[bytes, Bytes]) -> dict[bytes, Bytes]:
        names, rooms = self._names(buffers), [len(buffer) for buffer in buffers.values()]
        with self._connected() as client, self._staged(client, rooms) as (places, addresses):
            sizes = client.batch_get_into(names, addresses, rooms)
            for n, size in enumerate(sizes):
                if size == _BAD_SIZE:  # it is longer than its buffer
                    ranges = [addresses[n]], [[names[n]]], [[[0]]], [[[0]]], [[[rooms[n]]]]
                    sizes[n] = client.get_into_ranges(*ranges)[0][0][0]
            self._checked(sizes, _NOT_FOUND, _NOT_READY)
            found = {}
            for key, place, size in zip(buffers, places, sizes, strict=True):
                if size >= 0:
                    found[key] = buffers[key][:size]
                    found[key][:] = place[:size]
            return found

    def write(self, objects: Mapping[bytes, Bytes]) -> None:
        sizes = [len(stored) for stored in objects.values()]
        with self._connected() as client, self._staged(client, sizes) as (places, addresses):
            for place, stored in zip(places, objects.values(), strict=True):
                place[:] = stored
            self._checked(client.batch_put_from(self._names(objects), addresses, sizes), _EXISTS)

    def remove(self, keys: Sequence[bytes]) -> None:
        # Each look leases an object for some seconds. A reader whose object is removed all the same fails its checksum.
        with self._connected() as client:
            self._checked(client.batch_remove(self._names(keys), force=True), _NOT_FOUND, _NOT_READY)

    def clear(self) -> None:
        with self._connected() as client:
            self._checked([client.remove_by_regex(f"^{self._prefix}[0-9a-f]{{64}}$", force=True)])

    def close(self) -> None:
        """Takes back the memory that it has lent, as soon as no call is using the client."""
        with self._lock:
            self._is_closed = True
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._is_closed and not self._calls and self._client is not None:
            self._client.close()
            self._client = None

    def _names(self, keys: Iterable[bytes]) -> list[str]:
        return [self._prefix + key.hex() for key in keys]

    def _checked(self, codes: list[int], *harmless: int) -> list[int]:
        for code in codes:
            if code < 0 and code not in harmless:
                fault, what = _FAULTS.get(code, (Fault.UNREACHABLE, "has failed"))
                failed = self._pause if code in (_RPC_FAILED, _RPC_TIMED_OUT) else StoreError
                raise failed(fault, f"the Mooncake store at {self._master} {what} (code {code})")
        return codes

    def _pause(self, fault: Fault, detail: str, pause_s: float = RETRY_INTERVAL_S) -> StoreError:
        self._outage = time.monotonic() + pause_s, fault, detail
        return StoreError(fault, detail)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        with self._lock:
            until, fault, detail = self._outage
            if self._is_closed:
                raise StoreError(Fault.UNREACHABLE, "the store is closed")
            if time.monotonic() < until:
                raise StoreError(fault, detail)
            if self._client is None:
                self._client = self._set_up()
            self._calls += 1
        try:
            yield self._client
        finally:
            with self._lock:
                self._calls -= 1
                self._close_if_idle()

    def _set_up(self) -> Any:
        options = self._options
        # Mooncake's set-up holds the GIL while it waits. A live master hangs up in turn; a frozen one only accepts.
        try:
            with socket.create_connection(options.master, _PROBE_TIMEOUT_S) as probe:
                probe.shutdown(socket.SHUT_WR)
                with suppress(ConnectionResetError):
                    probe.recv(1)
        except OSError as error:
            raise self._pause(Fault.UNREACHABLE, f"the Mooncake master at {self._master}: {error}") from error
        client = self._library.MooncakeDistributedStore()
        code = client.setup(
            *(self._host, options.metadata_server, self._segment_bytes, 0, options.protocol, self._devices),
            self._master,
            tenant_id=options.tenant,
        )
        if code:
            detail = f"cannot join the Mooncake store at {self._master} (code {code}); MC_LOG_LEVEL=INFO shows why"
            raise self._pause(Fault.UNREACHABLE, detail, _SETUP_INTERVAL_S)
        logger.info("The Mooncake store's client uses %s and listens on every interface", options.protocol)
        return client

    @contextmanager
    def _staged(self, client: Any, sizes: Sequence[int]) -> Iterator[tuple[list[Bytes], list[int]]]:
        """Registered memory for objects of these sizes, and its addresses. None is ever freed, since bytes may land."""
        size_bytes = max(_MIN_BUFFER_BYTES, 1 << (sum(sizes) - 1).bit_length())
        try:
            buffer = self._buffers[size_bytes].pop()
        except IndexError:
            buffer = np.empty(size_bytes, np.uint8)
            self._checked([client.register_buffer(buffer.ctypes.data, size_bytes)])
        try:
            yield cut(buffer, sizes), list(accumulate(sizes, initial=buffer.ctypes.data))[:-1]
        finally:
            self._buffers[size_bytes].append(buffer)
