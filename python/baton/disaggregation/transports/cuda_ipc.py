"""The `cuda_ipc` transport, between GPUs of one host: maps the peer's memory, and copies out of it with a kernel.

The peer takes no part in a read, so one from a frozen or dead peer may succeed. A mapping keeps a dead peer's memory
allocated until the channel is closed.
"""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from baton.disaggregation.transports.base import Channel, Copies, Memory, TransportError, TransportOptions
from baton.disaggregation.transports.channel import ThreadedTransport
from baton.disaggregation.transports.tensor_memory import TensorMemory

logger = logging.getLogger(__name__)

HANDLE_BYTES = 64
_LAZY_ENABLE_PEER_ACCESS = 1
# Containers on one host share it, where their host names differ.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class CudaDevice:
    """The CUDA driver's IPC calls for one GPU. They run in its primary context, which is also torch's."""

    def __init__(self, index: int) -> None:
        try:
            self._api = import_module("cuda.bindings.driver")
            self._call("cuInit", 0)
        except ImportError as error:
            raise TransportError(f"cuda-bindings does not load ({error}); it comes with baton-llm[cuda]") from error
        except RuntimeError as error:
            raise TransportError(f"cuda_ipc needs the NVIDIA driver: {error}") from error
        (self._device,) = self._call("cuDeviceGet", index)
        self.uuid = self._uuid_of(self._device)

    def export(self, address: int) -> tuple[bytes, int]:
        """Returns the IPC handle of the allocation that holds the address, and the address's offset in it."""
        with self._current():
            base, _ = self._call("cuMemGetAddressRange", address)
            (handle,) = self._call("cuIpcGetMemHandle", base)
        # Recent versions of cuda-bindings give a handle's bytes only through its pointer.
        return ctypes.string_at(handle.getPtr(), HANDLE_BYTES), address - int(base)

    def map(self, exported: bytes) -> tuple[int, int | None]:
        """Maps another process's allocation. Returns its address, and its size if the driver tells it."""
        handle = self._api.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported, HANDLE_BYTES)
        with self._current():
            (base,) = self._call("cuIpcOpenMemHandle", handle, _LAZY_ENABLE_PEER_ACCESS)
            try:
                _, size_bytes = self._call("cuMemGetAddressRange", base)
            except TransportError:
                return int(base), None
        return int(base), size_bytes

    def unmap(self, address: int) -> None:
        with self._current():
            self._call("cuIpcCloseMemHandle", address)

    def may_reach(self, uuid: bytes) -> bool:
        """Whether peer access to a GPU may work. For one that CUDA_VISIBLE_DEVICES hides, only mapping tells."""
        if uuid == self.uuid:
            return True
        (count,), reachable = self._call("cuDeviceGetCount"), True
        for index in range(count):
            (device,) = self._call("cuDeviceGet", index)
            if self._uuid_of(device) == uuid:
                (reachable,) = self._call("cuDeviceCanAccessPeer", self._device, device)
        return bool(reachable)

    def _uuid_of(self, device: object) -> bytes:
        # Only the second version tells MIG instances apart. CUDA 13 has it under the plain name.
        function = "cuDeviceGetUuid_v2" if hasattr(self._api, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        (uuid,) = self._call(function, device)
        return bytes(uuid.bytes)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes the primary context current, since a thread that has not used CUDA yet has none."""
        (context,) = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")
            self._call("cuDevicePrimaryCtxRelease", self._device)

    def _call(self, function: str, *arguments: object) -> list[Any]:
        status, *results = getattr(self._api, function)(*arguments)
        if status:
            raise TransportError(f"{function} gave {status.name}")
        return list(results)


class CudaIpcDescription(msgspec.Struct, frozen=True):
    """What a peer needs to map this memory: its host, its GPU and its IPC handle."""

    boot_id: str
    gpu_uuid: bytes
    handle: Annotated[bytes, msgspec.Meta(min_length=HANDLE_BYTES, max_length=HANDLE_BYTES)]
    offset_bytes: Annotated[int, msgspec.Meta(ge=0)]
    size_bytes: Annotated[int, msgspec.Meta(ge=0)]


class CudaIpcTransport(ThreadedTransport):
    """KV transfer through CUDA IPC."""

    name = "cuda_ipc"
    keeps_idle_channels = True  # mapping a pool is slow, and a host has few

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        super().__init__(memory, options)
        if memory.cuda_device is None or not isinstance(memory, TensorMemory):
            raise TransportError("cuda_ipc needs the cache on a CUDA device: use the tcp transfer backend instead")
        self._memory = memory
        self._driver = CudaDevice(memory.cuda_device)
        self._device = torch.device("cuda", memory.cuda_device)
        self._boot_id = _BOOT_ID.read_text().strip()
        if options.serve:
            try:
                self._description = self._export()
            except TransportError as error:
                if options.must_serve:
                    raise
                logger.info("%s", error)
                self._options = replace(options, serve=False)

    @staticmethod
    def probe() -> None:
        CudaDevice(0)
        try:
            import_module("triton")
        except (ImportError, OSError) as error:
            raise TransportError(f"Triton does not load ({error}); it comes with baton-llm[cuda]") from error

    def connect(self, host: str, description: bytes) -> Channel:
        peer = self._decode(description, CudaIpcDescription)
        name = f"{host} over cuda_ipc"
        try:
            if peer.boot_id != self._boot_id:
                raise TransportError("it is another host")
            if not self._driver.may_reach(peer.gpu_uuid):
                raise TransportError("this GPU has no peer access to that one")
            reader = _CudaIpcReader(self._driver, self._device, self._memory, peer)
        except (TransportError, RuntimeError, ImportError) as error:
            raise TransportError(f"cannot connect to {name}: {error}") from error
        return self._open(name, reader, peer.size_bytes)

    def _export(self) -> CudaIpcDescription:
        try:
            handle, offset_bytes = self._driver.export(self._memory.address)
        except TransportError as error:
            raise TransportError(
                f"cuda_ipc cannot share the cache ({error}): "
                "take expandable_segments and cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF"
            ) from error
        return CudaIpcDescription(self._boot_id, self._driver.uuid, handle, offset_bytes, self._memory.size_bytes)


def tensor_at(address: int, size_bytes: int, device: torch.device) -> torch.Tensor:
    """Wraps a raw pointer as a tensor. Torch's public ways to do so would copy a peer GPU's memory to this one."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size_bytes,), (1,))


class _CudaIpcReader:
    """Reads from one peer's mapped memory with the copy kernel."""

    def __init__(
        self, driver: CudaDevice, device: torch.device, memory: TensorMemory, peer: CudaIpcDescription
    ) -> None:
        self._driver = driver
        self._memory = memory  # the destination does not keep it alive
        self._destination = tensor_at(memory.address, memory.size_bytes, device)
        self._copier = memory.copier()
        self._base, mapped_bytes = driver.map(peer.handle)
        try:
            # A kernel that ran past the mapping would take the whole worker down.
            if mapped_bytes is not None and peer.offset_bytes + peer.size_bytes > mapped_bytes:
                raise TransportError("it describes more memory than it shares")
            self._source = tensor_at(self._base + peer.offset_bytes, peer.size_bytes, device)
        except BaseException:
            self.release()
            raise

    def read(self, copies: Copies) -> None:
        with self._copier.on_side_stream():
            self._copier.copy(self._source, self._destination, copies)

    def interrupt(self) -> None:
        """Does nothing: a copy never waits for the peer, so it ends soon by itself."""

    def release(self) -> None:
        try:
            self._driver.unmap(self._base)
        except TransportError as error:
            logger.warning("Cannot unmap a peer's memory: %s", error)
