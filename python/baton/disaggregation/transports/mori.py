"""Reads through MORI-IO's RDMA back end, on ROCm. Written against its source and tested on a double, not on hardware.

Reads go through the engine and not through a session, since `create_session` holds the GIL while it waits for the peer.
"""

import importlib
import os
import secrets
import socket
from typing import Any

import msgspec
import numpy as np

from baton.disaggregation.transports.base import Channel, Copies, Memory, TransportError, TransportOptions, split
from baton.disaggregation.transports.channel import PipelinedReader, ThreadedTransport

# The window stays well inside a send queue, as a transfer that finds no room fails with some of its pieces in flight.
_TRANSFER_PIECES = 256
_TRANSFER_BYTES = 16 << 20
_WINDOW_TRANSFERS = 8
_CONTROL_TIMEOUT_MS = 3000


class MoriDescription(msgspec.Struct, frozen=True):
    """What a peer needs to read this memory through MORI: its packed engine and memory descriptors."""

    engine: bytes
    region: bytes


def _load(options: TransportOptions) -> Any:
    # A failure stops only its own queue pair: over several, the rest of a failed transfer would go on landing.
    if os.environ.get("MORI_IO_QP_PER_TRANSFER", "1") != "1":
        raise TransportError("MORI can end a failed read only on one queue pair: unset MORI_IO_QP_PER_TRANSFER")
    os.environ.setdefault("MORI_IO_CP_TIMEOUT_MS", str(_CONTROL_TIMEOUT_MS))
    if options.ib_devices:
        os.environ["MORI_RDMA_DEVICES"] = ",".join(options.ib_devices)
    return _import_library()


def _import_library() -> Any:
    try:
        return importlib.import_module("mori.io")
    except (ImportError, OSError) as error:
        raise TransportError(f"MORI does not load ({error}): it needs ROCm and baton-llm[mori]") from error


def _listening_address(options: TransportOptions) -> str:
    """MORI listens on the one IPv4 address that it tells its peers, and exits the process if it cannot."""
    host = options.advertised_host if options.bind_host in ("", "0.0.0.0", "::") else options.bind_host
    try:
        with socket.socket(socket.AF_INET) as trial:
            trial.bind((host, 0))
            return str(trial.getsockname()[0])
    except OSError as error:
        raise TransportError(f"MORI needs an IPv4 address of this host, which {host} is not: {error}") from error


class _MoriEngine:
    """A MORI-IO engine. It stops with its last reference, so one that still drains a read outlives the transport."""

    def __init__(self, library: Any, memory: Memory, address: str) -> None:
        # Set first, so that it stops before what it uses is freed. A new key each start makes a restart a new peer.
        self.native = library.IOEngine(f"baton-{secrets.token_hex(8)}", library.IOEngineConfig(host=address, port=0))
        self._memory = memory
        config = library.RdmaBackendConfig(qp_per_transfer=1, enable_notification=False)
        self.native.create_backend(library.BackendType.RDMA, config)
        on_host = (-1, library.MemoryLocationType.CPU)
        location = on_host if memory.cuda_device is None else (memory.cuda_device, library.MemoryLocationType.GPU)
        self.region = self.native.register_memory(memory.address, memory.size_bytes, *location)

    def add_peer(self, description: Any) -> None:
        self.native.register_remote_engine(description)


class MoriTransport(ThreadedTransport):
    """KV transfer through MORI-IO, over RDMA."""

    name = "mori"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        super().__init__(memory, options)
        self._library = _load(options)
        try:
            engine = _MoriEngine(self._library, memory, _listening_address(options))
        except RuntimeError as error:
            raise TransportError(f"MORI cannot start: {error}") from error
        self._description = MoriDescription(engine.native.get_engine_desc().pack(), engine.region.pack())
        self._engine: _MoriEngine | None = engine

    @staticmethod
    def probe() -> None:
        _import_library()

    def connect(self, host: str, description: bytes) -> Channel:
        peer = self._decode(description, MoriDescription)
        try:
            peer_engine = self._library.EngineDesc.unpack(peer.engine)
            peer_region = self._library.MemoryDesc.unpack(peer.region)
        except RuntimeError as error:
            raise TransportError(f"the peer's description is malformed: {error}") from error
        if (engine := self._engine) is None:
            raise TransportError("the transport is closed")
        reader = _MoriReader(engine, peer_engine, peer_region)
        return self._open_after_trial(f"{peer_engine.host}:{peer_engine.port} over mori", reader, peer_region.size)

    def close(self) -> None:
        super().close()
        self._engine = None


class _MoriReader(PipelinedReader):
    """Reads from one peer's registered region."""

    def __init__(self, engine: _MoriEngine, peer_engine: Any, peer_region: Any) -> None:
        self._engine = engine
        self._peer_engine = peer_engine
        self._peer_region = peer_region

    def try_peer(self, offset: int) -> None:
        self._engine.add_peer(self._peer_engine)
        if (cause := _wait(self._start(np.array([[0, offset, 1]])))) is not None:
            raise TransportError(f"a trial read failed: {cause}")

    def read(self, copies: Copies) -> None:
        batches = split(copies, _TRANSFER_PIECES, _TRANSFER_BYTES)
        self._pipeline(map(self._start, batches), _wait, _WINDOW_TRANSFERS)

    def release(self) -> None:
        """The peer stays registered: deregistering frees none of its queue pairs, and would fail its other channels."""
        del self._engine

    def _start(self, batch: Copies) -> Any:
        native, region = self._engine.native, self._engine.region
        sources, destinations, sizes = batch.T.tolist()
        (status,) = native.batch_read(
            [region], [destinations], [self._peer_region], [sources], [sizes], [native.allocate_transfer_uid()]
        )
        return status


def _wait(status: Any) -> str | None:
    status.Wait()
    return None if status.Succeeded() else str(status.Message())
