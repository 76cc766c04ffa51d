"""Reads through Mooncake's transfer engine: RDMA on the given devices, otherwise its TCP protocol.

Its batch calls spin a core while they wait, and report a failure while other pieces are still landing. So each piece
is a transfer of its own, whose status is final, and a read ends once every piece that it started has ended.
"""

import logging
import os
import secrets
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from baton.disaggregation.transports.base import Channel, Copies, Memory, TransportError, TransportOptions, cut
from baton.disaggregation.transports.channel import PeerOffset, PipelinedReader, ThreadedTransport, poll_while
from baton.utils.mooncake import explain_import_error, import_mooncake

logger = logging.getLogger(__name__)

KERNEL_MODULES_FOLDER = Path("/sys/module")

_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem")
# Pieces in flight to one peer. Those queued for a frozen TCP peer time out four at a time, so they are few.
_WINDOW_PIECES = {"tcp": 16, "rdma": 256}
_MAX_PIECE_BYTES = 4 << 20  # bounds what is still to land after an interruption
_TRIAL_PIECES = 8
_COMPLETED, _FAILED = 1, -1


def import_library() -> Any:
    try:
        return import_mooncake("engine")
    except ImportError as error:
        raise TransportError(explain_import_error(error)) from error


def addresses_gpus(library: Any) -> bool:
    return bool(library.SUPPORT_CUDA or library.SUPPORT_HIP)


def _load(memory: Memory, options: TransportOptions) -> Any:
    # Unless it is told to use DMA-BUF, it registers GPU memory in a way that needs one of these.
    if not any((KERNEL_MODULES_FOLDER / module).exists() for module in _PEER_MEMORY_MODULES):
        os.environ.setdefault("WITH_NVIDIA_PEERMEM", "0")
    if ":" in options.advertised_host:
        os.environ.setdefault("MC_USE_IPV6", "1")
    # The protocol argument does not choose the protocol: only this does.
    if options.ib_devices:
        os.environ.pop("MC_FORCE_TCP", None)
    else:
        os.environ["MC_FORCE_TCP"] = "1"
    library = import_library()
    if memory.cuda_device is not None and not addresses_gpus(library):
        raise TransportError(
            "this build of Mooncake cannot address GPU memory: "
            "replace it with baton-llm[mooncake] (CUDA 13) or baton-llm[mooncake-cuda12]"
        )
    return library


def _usable_devices(library: Any, options: TransportOptions) -> tuple[str, ...]:
    """Returns the RDMA devices that Mooncake can open. Given any other, an engine would quietly use TCP."""
    if not options.ib_devices:
        return ()
    topology = library.TransferEngine().get_local_topology(",".join(options.ib_devices))
    usable = tuple(device for device in options.ib_devices if f'"{device}"' in topology)
    if unusable := ", ".join(device for device in options.ib_devices if device not in usable):
        if options.needs_every_device or not usable:
            raise TransportError(f"Mooncake cannot use {unusable}: see `ibv_devinfo` for an active port")
        logger.info("Mooncake cannot use %s", unusable)
    return usable


class MooncakeEngine:
    """One Mooncake transfer engine. Destroying it holds the GIL for up to a second, so that is left until shutdown."""

    def __init__(self, library: Any, memory: Memory, options: TransportOptions) -> None:
        self.native = library.TransferEngine()  # first, so that it stops before what it uses is freed
        self._memory = memory
        self.address = memory.address
        devices = ",".join(options.ib_devices)
        host = options.advertised_host
        if self.native.initialize(host, "P2PHANDSHAKE", "rdma" if devices else "tcp", devices) != 0:
            raise TransportError(
                f"Mooncake cannot start on {host} over {devices or 'TCP'}: MC_LOG_LEVEL=INFO shows why"
            )
        # Whoever reaches the engine's ports can read and write what it has registered, and a TCP reader needs nothing.
        if (options.serve or devices) and self.native.batch_register_memory([memory.address], [memory.size_bytes]) != 0:
            for_gpus = ", and that nvidia-peermem is loaded or the driver has DMA-BUF (WITH_NVIDIA_PEERMEM chooses)"
            raise TransportError(
                f"Mooncake cannot register {memory.size_bytes} bytes: check `ulimit -l`"
                f"{'' if memory.cuda_device is None else for_gpus}; MC_LOG_LEVEL=INFO shows why"
            )

    def reaches(self, segment: str) -> bool:
        return bool(self.native.send_probe(segment) == 0)


class EnginePool:
    """Lends engines to channels.

    An engine makes first contact with a peer under a lock that all its reads need, and waits a minute for a frozen
    one. Over TCP each channel therefore has an engine to itself. Over RDMA each engine would register the whole
    memory with every device again, so channels share one.
    """

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        self._library = _load(memory, options)
        self._memory = memory
        self._options = options = replace(options, ib_devices=_usable_devices(self._library, options))
        self._lock = threading.Lock()
        first = MooncakeEngine(self._library, memory, options)
        self.port: int = first.native.get_rpc_port()
        self._first: MooncakeEngine | None = first
        self._idle = [first]
        logger.info("Mooncake uses %s and listens on every interface", ", ".join(options.ib_devices) or "TCP")

    @property
    def first(self) -> MooncakeEngine:
        """The engine that serves."""
        if (first := self._first) is None:
            raise TransportError("the transport is closed")
        return first

    def take(self) -> MooncakeEngine:
        first = self.first
        if self._options.ib_devices:
            return first
        with self._lock:
            if self._idle:
                return self._idle.pop()
        return MooncakeEngine(self._library, self._memory, replace(self._options, serve=False))

    def put_back(self, engine: MooncakeEngine) -> None:
        with self._lock:
            if self._first is not None and not self._options.ib_devices:
                self._idle.append(engine)

    def close(self) -> None:
        """An engine stops with its last reference, so one that is still draining a read outlives this."""
        with self._lock:
            self._first = None
            self._idle.clear()


class MooncakeDescription(msgspec.Struct, frozen=True):
    """What a peer needs to read this memory through Mooncake."""

    protocol: Literal["tcp", "rdma"]
    port: Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
    incarnation: bytes
    address: PeerOffset
    size_bytes: PeerOffset


class MooncakeTransport(ThreadedTransport):
    """KV transfer through Mooncake, over RDMA or TCP."""

    name = "mooncake"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        options = replace(options, serve=options.serve and (options.must_serve or bool(options.ib_devices)))
        super().__init__(memory, options)
        self._engines = EnginePool(memory, options)
        self._protocol: Literal["tcp", "rdma"] = "rdma" if options.ib_devices else "tcp"
        port, incarnation = self._engines.port, secrets.token_bytes(8)
        self._description = MooncakeDescription(self._protocol, port, incarnation, memory.address, memory.size_bytes)
        self._incarnations: dict[tuple[str, int], list[bytes]] = {}

    @staticmethod
    def probe() -> str:
        return "" if addresses_gpus(import_library()) else "host memory only; GPUs need baton-llm[mooncake]"

    def connect(self, host: str, description: bytes) -> Channel:
        peer = self._decode(description, MooncakeDescription)
        name = f"{host}:{peer.port} over mooncake"
        if peer.protocol != self._protocol:
            raise TransportError(f"cannot connect to {name}: it uses {peer.protocol}, and this worker {self._protocol}")
        reader = _MooncakeReader(self._engines, self._segment_name(host, peer), peer)
        return self._open_after_trial(name, reader, peer.size_bytes)

    def close(self) -> None:
        super().close()
        self._engines.close()

    def _segment_name(self, host: str, peer: MooncakeDescription) -> str:
        """An engine never forgets what it learnt under a name, so a new peer on an old port gets a leading zero."""
        with self._lock:
            seen = self._incarnations.setdefault((host, peer.port), [])
            if peer.incarnation not in seen:
                seen.append(peer.incarnation)
            port = "0" * seen.index(peer.incarnation) + str(peer.port)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _MooncakeReader(PipelinedReader):
    """Reads from one peer's segment, with an engine from the pool."""

    def __init__(self, engines: EnginePool, segment: str, peer: MooncakeDescription) -> None:
        self._engines = engines
        self._segment = segment
        self._peer = peer
        self._engine: MooncakeEngine | None = None

    def try_peer(self, offset: int) -> None:
        # Unlike first contact, a probe that hangs holds no lock.
        if not self._engines.first.reaches(self._segment):
            raise TransportError("nothing answers there")
        self._engine = engine = self._engines.take()
        # Data takes another path than the probe: the RDMA fabric, or the host that the peer advertises.
        trial = (self._segment, [engine.address + offset], [self._peer.address], [1])
        # A first round may only use up the pooled connections to a dead peer that had the same data port.
        for _ in range(2):
            transfers = [engine.native.batch_transfer_async_read(*trial) for _ in range(_TRIAL_PIECES)]
            failed = [transfer for transfer in transfers if _wait(engine, transfer) is not None]
            if not failed:
                return
        raise TransportError("it answers, but a trial read failed")

    def read(self, copies: Copies) -> None:
        engine = self._engine
        assert engine is not None
        start_read = engine.native.batch_transfer_async_read
        bases = (self._peer.address, engine.address, 0)
        transfers = (
            start_read(self._segment, [destination], [source], [size_bytes])
            for source, destination, size_bytes in cut(copies + bases, _MAX_PIECE_BYTES).tolist()
        )
        self._pipeline(transfers, partial(_wait, engine), _WINDOW_PIECES[self._peer.protocol])

    def release(self) -> None:
        if self._engine is not None:
            self._engines.put_back(self._engine)
            self._engine = None


def _wait(engine: MooncakeEngine, transfer: int) -> str | None:
    """Waits for a transfer, and returns why it failed, if it did. Call it only once: a transfer is a raw pointer that
    is freed with its result, or 0 if it never started.
    """
    status = _FAILED

    def pending() -> bool:
        nonlocal status
        status = engine.native.transfer_check_status(transfer)
        return status not in (_COMPLETED, _FAILED)

    if transfer != 0:
        poll_while(pending)
    return None if status == _COMPLETED else "the peer died, stalled or refused the read"
