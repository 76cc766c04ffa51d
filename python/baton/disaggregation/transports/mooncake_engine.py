"""Loads and starts Mooncake's transfer engine, which takes its settings from the environment."""

import contextlib
import ctypes
import importlib
import logging
import os
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.disaggregation.transports.base import Memory, TransportError, TransportOptions

logger = logging.getLogger(__name__)

KERNEL_MODULES_FOLDER = Path("/sys/module")

_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem")
_DEFAULT_SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    # Nothing cancels a read, so these decide how long a frozen peer keeps its destination out of use.
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "3",
    "MC_TCP_STATUS_TIMEOUT_SEC": "3",
}
_GLOG_LEVEL_SYMBOL = "_ZN3fLI17FLAGS_minloglevelE"
_GLOG_FATAL = 3
_EXTRAS = "baton-llm[mooncake] (CUDA 13), baton-llm[mooncake-cuda12] or baton-llm[mooncake-cpu]"
_DEBIAN_PACKAGES = {
    "libibverbs.so": "libibverbs1",
    "libmlx5.so": "ibverbs-providers",
    "libnuma.so": "libnuma1",
    "libcurl.so": "libcurl4",
}


def explain_import_error(error: ImportError) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"Mooncake is not installed: install one of {_EXTRAS}"
    cause = " ".join(str(error).split())
    for library, package in _DEBIAN_PACKAGES.items():
        if library in cause:
            return f"Mooncake needs the system library {library}: install it (on Debian or Ubuntu, {package})"
    return f"Mooncake does not load ({cause}): install the one of {_EXTRAS} that fits this host"


def import_library() -> Any:
    try:
        return importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise TransportError(explain_import_error(error)) from error


def addresses_gpus(library: Any) -> bool:
    return bool(library.SUPPORT_CUDA or library.SUPPORT_HIP)


def _silence(library: Any) -> None:
    """Even its quietest setting logs an error for each start and each failed piece, so this sets glog's own level."""
    with contextlib.suppress(ValueError):
        ctypes.c_int.in_dll(ctypes.CDLL(library.__file__), _GLOG_LEVEL_SYMBOL).value = _GLOG_FATAL


def _load(memory: Memory, options: TransportOptions) -> Any:
    for name, value in _DEFAULT_SETTINGS.items():
        os.environ.setdefault(name, value)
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
    if os.environ["MC_LOG_LEVEL"] == "ERROR":
        _silence(library)
    if memory.cuda_device is not None and not addresses_gpus(library):
        raise TransportError(
            "this build of Mooncake cannot address GPU memory: "
            "replace it with baton-llm[mooncake] (CUDA 13) or baton-llm[mooncake-cuda12]"
        )
    return library


def _usable_devices(library: Any, options: TransportOptions) -> tuple[str, ...]:
    """Given a device that it cannot open, an engine would quietly use TCP. A container may see more than it has."""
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
    """One native engine. Destroying it holds the GIL for up to a second, so that is left until shutdown."""

    def __init__(self, library: Any, memory: Memory, options: TransportOptions) -> None:
        self.native = library.TransferEngine()  # first, so that it stops before what it uses is freed
        self.memory = memory
        devices = ",".join(options.ib_devices)
        host = options.advertised_host.strip("[]")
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
