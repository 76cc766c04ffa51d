"""Reads through NIXL over UCX, which picks the path: RDMA, CUDA IPC, a copy between processes, or TCP.

Nothing cancels a transfer: its bytes land after its handle is released and its peer forgotten. So a read from a peer
that is frozen, on a path that needs the peer, stays open until the peer answers or dies.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import secrets
import sys
import threading
from collections import Counter
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import Channel, Copies, Memory, TransportError, TransportOptions, split
from baton.disaggregation.transports.channel import PeerOffset, PipelinedReader, ThreadedTransport, poll_while
from baton.utils.net import is_loopback

# The progress thread sleeps until a peer wakes it, and no longer than this, since UCX can miss a wake-up.
_PROGRESS_TIMEOUT_US = 50_000
# A copy between processes runs inside the call that starts it, under a lock that other peers need.
_TRANSFER_PIECES = 1024
_TRANSFER_BYTES = 16 << 20
_WINDOW_TRANSFERS = 8


def _builds() -> list[str]:
    """Returns NIXL's builds, first the one for torch's CUDA version. The package `nixl` installs both."""
    cuda = sys.modules["torch"].version.cuda if "torch" in sys.modules else None
    return ["nixl_cu12", "nixl_cu13"] if cuda and cuda.startswith("12.") else ["nixl_cu13", "nixl_cu12"]


def load_bindings() -> Any:
    # The wheel has its own libnl. Loaded later, by UCX, the host's would bind to that one and crash at exit.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libibverbs.so.1")
    for build in _builds():
        name = f"{build}._bindings"
        if name in sys.modules:
            return sys.modules[name]
        package = importlib.util.find_spec(build)
        spec = package and importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        if spec and spec.loader:
            try:
                bindings = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(bindings)
            except ImportError as error:
                raise TransportError(f"NIXL does not load: {error}") from error
            sys.modules[name] = bindings
            return bindings
    raise TransportError("NIXL is not installed: install baton-llm[nixl] (CUDA 13) or baton-llm[nixl-cuda12]")


def _ucx_parameters(options: TransportOptions) -> dict[str, str]:
    """Returns the UCX back end's parameters. UCX's own environment variables override `engine_config`."""
    # A blocking connect to a host that has vanished would hold the agent's lock, and so every other peer.
    parameters = {"engine_config": "TCP_CONN_NB=y"}
    if options.ib_devices:
        parameters["device_list"] = ", ".join(options.ib_devices)
    elif is_loopback(options.bind_host):
        parameters["engine_config"] += ",NET_DEVICES=lo"
    return parameters


class NixlAgent:
    """The NIXL agent, shared by all peers so that the memory is registered once. It stops with its last reference."""

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        self.bindings = bindings = load_bindings()
        config = bindings.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_TIMEOUT_US
        config.syncMode = bindings.NIXL_THREAD_SYNC_RW
        # Set first, so that it stops before what it uses is freed. A new name each start makes a restart a new peer.
        self.native = bindings.nixlAgent(f"baton-{secrets.token_hex(8)}", config)
        self._memory = memory
        self.address, self.cuda_device = memory.address, memory.cuda_device
        self._lock = threading.Lock()
        self._reader_counts: Counter[bytes] = Counter()
        region = (memory.address, memory.size_bytes, memory.cuda_device or 0, "")
        try:
            backend = self.native.createBackend("UCX", _ucx_parameters(options))
            self.native.registerMem(bindings.nixlRegDList(self._segment(memory.cuda_device), [region]), [backend])
            self.metadata: bytes = self.native.getLocalMD()
        except Exception as error:  # NIXL's errors have no other base in common
            raise TransportError(f"NIXL cannot start ({error}): NIXL_LOG_LEVEL=DEBUG shows why") from error

    def add_peer(self, metadata: bytes) -> bytes:
        with self._lock:
            name: bytes = self.native.loadRemoteMD(metadata)
            self._reader_counts[name] += 1
        return name

    def remove_peer(self, name: bytes) -> None:
        """Forgets a peer with its last reader. Doing so earlier would hide its transfers without ending them."""
        with self._lock:
            self._reader_counts[name] -= 1
            if self._reader_counts[name] == 0:
                del self._reader_counts[name]
                # NIXL has already forgotten one that disconnected.
                with contextlib.suppress(self.bindings.nixlNotFoundError):
                    self.native.invalidateRemoteMD(name)

    def pieces(self, cuda_device: int | None, addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> Any:
        table = np.column_stack([addresses, sizes, np.full_like(sizes, cuda_device or 0)])
        return self.bindings.nixlXferDList(self._segment(cuda_device), table.astype(np.uint64, order="C"))

    def _segment(self, cuda_device: int | None) -> Any:
        return self.bindings.DRAM_SEG if cuda_device is None else self.bindings.VRAM_SEG


class NixlDescription(msgspec.Struct, frozen=True):
    """What a peer needs to read this memory through NIXL."""

    metadata: bytes
    cuda_device: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)] | None
    address: PeerOffset
    size_bytes: PeerOffset


class NixlTransport(ThreadedTransport):
    """KV transfer through NIXL over UCX."""

    name = "nixl"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        super().__init__(memory, options)
        agent = NixlAgent(memory, options)
        self._agent: NixlAgent | None = agent
        self._description = NixlDescription(agent.metadata, memory.cuda_device, memory.address, memory.size_bytes)

    @staticmethod
    def probe() -> None:
        load_bindings()

    def connect(self, host: str, description: bytes) -> Channel:
        peer = self._decode(description, NixlDescription)
        if (agent := self._agent) is None:
            raise TransportError("the transport is closed")
        reader = _NixlReader(agent, peer)
        return self._open_after_trial(f"{host} over nixl", reader, peer.size_bytes)

    def close(self) -> None:
        super().close()
        self._agent = None


class _NixlReader(PipelinedReader):
    """Reads from one peer through the shared agent."""

    def __init__(self, agent: NixlAgent, peer: NixlDescription) -> None:
        self._agent = agent
        self._peer = peer
        self._peer_name: bytes | None = None

    def try_peer(self, offset: int) -> None:
        self._peer_name = self._agent.add_peer(self._peer.metadata)
        trial = self._start(np.array([[self._peer.address, self._agent.address + offset, 1]]))
        if (cause := self._wait(trial)) is not None:
            raise TransportError(f"a trial read failed: {cause}")

    def read(self, copies: Copies) -> None:
        bases = (self._peer.address, self._agent.address, 0)
        batches = split(copies + bases, _TRANSFER_PIECES, _TRANSFER_BYTES)
        self._pipeline(map(self._start, batches), self._wait, _WINDOW_TRANSFERS)

    def release(self) -> None:
        if self._peer_name is not None:
            self._agent.remove_peer(self._peer_name)
        # Lets the agent stop even while the caller keeps the closed channel.
        del self._agent

    def _start(self, batch: Copies) -> Any:
        agent = self._agent
        sources = agent.pieces(self._peer.cuda_device, batch[:, 0], batch[:, 2])
        destinations = agent.pieces(agent.cuda_device, batch[:, 1], batch[:, 2])
        transfer = agent.native.createXferReq(agent.bindings.NIXL_READ, destinations, sources, self._peer_name, "", [])
        try:
            agent.native.postXferReq(transfer, "")
        except Exception:
            agent.native.releaseXferReq(transfer)
            raise
        return transfer

    def _wait(self, transfer: Any) -> str | None:
        native, pending = self._agent.native, self._agent.bindings.NIXL_IN_PROG
        try:
            poll_while(lambda: native.getXferStatus(transfer) == pending)
        except Exception as error:
            return str(error)
        finally:
            native.releaseXferReq(transfer)
        return None
