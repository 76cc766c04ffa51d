"""Loads NIXL and wraps its agent, over the UCX back end.

This uses the bindings under NIXL's Python API. That API imports torch, reconfigures `logging`, and starts a progress
thread that spins a core.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import ipaddress
import secrets
import sys
import threading
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.disaggregation.transports.base import Memory, TransportError, TransportOptions

# The progress thread sleeps until a peer wakes it, and no longer than this, since UCX can miss a wake-up.
_PROGRESS_TIMEOUT_US = 50_000


def _builds() -> list[str]:
    """`nixl` installs both. The one that fits is for the CUDA that torch, and so the cache, uses."""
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _ucx_parameters(options: TransportOptions) -> dict[str, str]:
    """UCX's own environment variables go before the settings in `engine_config`."""
    # A blocking connect to a host that has vanished would hold the agent's lock, and so every other peer.
    parameters = {"engine_config": "TCP_CONN_NB=y"}
    if options.ib_devices:
        parameters["device_list"] = ", ".join(options.ib_devices)
    elif _is_loopback(options.bind_host):
        parameters["engine_config"] += ",NET_DEVICES=lo"
    return parameters


class Agent:
    """One for all peers, so that the memory is registered once. It stops with its last reference."""

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        self.bindings = bindings = load_bindings()
        config = bindings.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = _PROGRESS_TIMEOUT_US
        config.syncMode = bindings.NIXL_THREAD_SYNC_RW
        # Set first, so that it stops before what it uses is freed. A new name each start makes a restart a new peer.
        self.native = bindings.nixlAgent(f"baton-{secrets.token_hex(8)}", config)
        self.memory = memory
        self._lock = threading.Lock()
        self._links: Counter[bytes] = Counter()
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
            self._links[name] += 1
        return name

    def remove_peer(self, name: bytes) -> None:
        """Forgetting a peer hides the state of its transfers without ending them, so that waits for its last link."""
        with self._lock:
            self._links[name] -= 1
            if self._links[name] == 0:
                del self._links[name]
                # NIXL has already forgotten one that disconnected.
                with contextlib.suppress(self.bindings.nixlNotFoundError):
                    self.native.invalidateRemoteMD(name)

    def pieces(self, cuda_device: int | None, addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> Any:
        table = np.column_stack([addresses, sizes, np.full_like(sizes, cuda_device or 0)])
        return self.bindings.nixlXferDList(self._segment(cuda_device), table.astype(np.uint64, order="C"))

    def _segment(self, cuda_device: int | None) -> Any:
        return self.bindings.DRAM_SEG if cuda_device is None else self.bindings.VRAM_SEG
