"""Between GPUs of one host: maps the peer's memory, and copies out of it with a kernel.

The peer takes no part in a read, so one from a frozen or dead peer may succeed. A mapping keeps a dead peer's memory
allocated until the channel is closed.
"""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated

import msgspec
import torch

from baton.disaggregation.transports.base import (
    Access,
    Channel,
    Copies,
    MayRead,
    Memory,
    Transport,
    TransportError,
    TransportOptions,
    UnguardedAccess,
)
from baton.disaggregation.transports.channel import Channels, parse_description
from baton.disaggregation.transports.tensor_memory import TensorMemory

HANDLE_BYTES = 64
UUID_BYTES = 16
_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcMemHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


class CudaDevice:
    """A device by torch's index, used through its primary context, which is also torch's."""

    def __init__(self, index: int) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise TransportError(f"cuda_ipc needs the NVIDIA driver: {error}") from error
        self._call("cuInit", ctypes.c_uint(0))
        self._device = self._device_at(index)
        self.uuid = self._uuid_of(self._device)

    def export(self, address: int) -> tuple[bytes, int]:
        """A handle stands for a whole allocation, so this also gives the offset of the address inside it."""
        base, size_bytes, handle = ctypes.c_uint64(), ctypes.c_size_t(), _IpcMemHandle()
        with self._current():
            self._call(
                "cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size_bytes), ctypes.c_uint64(address)
            )
            self._call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        return bytes(handle), address - base.value

    def map(self, handle: bytes) -> tuple[int, int | None]:
        """The address of another process's allocation, and its size if the driver tells, which it does not promise."""
        base, size_bytes = ctypes.c_uint64(), ctypes.c_size_t()
        by_value = _IpcMemHandle.from_buffer_copy(handle)
        with self._current():
            self._call("cuIpcOpenMemHandle_v2", ctypes.byref(base), by_value, ctypes.c_uint(_LAZY_ENABLE_PEER_ACCESS))
            try:
                self._call("cuMemGetAddressRange_v2", None, ctypes.byref(size_bytes), base)
            except TransportError:
                return base.value, None
        return base.value, size_bytes.value

    def unmap(self, address: int) -> None:
        with self._current():
            self._call("cuIpcCloseMemHandle", ctypes.c_uint64(address))

    def may_reach(self, uuid: bytes) -> bool:
        """Of a GPU that CUDA_VISIBLE_DEVICES hides nothing can be asked; only mapping its memory tells."""
        if uuid == self.uuid:
            return True
        count, reachable = ctypes.c_int(), ctypes.c_int(1)
        self._call("cuDeviceGetCount", ctypes.byref(count))
        for device in map(self._device_at, range(count.value)):
            if self._uuid_of(device) == uuid:
                self._call("cuDeviceCanAccessPeer", ctypes.byref(reachable), self._device, device)
        return bool(reachable.value)

    def _device_at(self, index: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), ctypes.c_int(index))
        return device

    def _uuid_of(self, device: ctypes.c_int) -> bytes:
        uuid = ctypes.create_string_buffer(UUID_BYTES)
        self._call("cuDeviceGetUuid_v2", uuid, device)
        return uuid.raw

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The context is per thread, and a thread that has not used CUDA yet has none."""
        context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(context))
            self._call("cuDevicePrimaryCtxRelease_v2", self._device)

    def _call(self, function: str, *arguments: object) -> None:
        if result := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(result, ctypes.byref(name))
            raise TransportError(f"{function} gave {name.value.decode() if name.value else result}")


logger = logging.getLogger(__name__)

# Containers on one host share it, where their host names differ.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class CudaIpcDescription(msgspec.Struct, frozen=True):
    boot_id: str
    gpu_uuid: bytes
    handle: Annotated[bytes, msgspec.Meta(min_length=HANDLE_BYTES, max_length=HANDLE_BYTES)]
    offset_bytes: Annotated[int, msgspec.Meta(ge=0)]
    size_bytes: Annotated[int, msgspec.Meta(ge=0)]


class CudaIpcTransport(Transport):
    name = "cuda_ipc"

    def __init__(self, memory: Memory, options: TransportOptions) -> None:
        if memory.cuda_device is None or not isinstance(memory, TensorMemory):
            raise TransportError("cuda_ipc needs the cache on a CUDA device: use the tcp transfer backend instead")
        self._memory = memory
        self._driver = CudaDevice(memory.cuda_device)
        self._device = torch.device("cuda", memory.cuda_device)
        self._boot_id = _BOOT_ID.read_text().strip()
        self._description = self._export() if options.serve else b""
        self._channels = Channels(memory.size_bytes)

    @staticmethod
    def probe() -> str:
        CudaDevice(0)
        try:
            import_module("triton")
        except (ImportError, OSError) as error:
            raise TransportError(f"Triton does not load ({error}); it comes with baton-llm[cuda]") from error
        return ""

    def share(self, may_read: MayRead) -> Access:
        return UnguardedAccess(self._description)

    def connect(self, host: str, description: bytes) -> Channel:
        peer = parse_description(description, CudaIpcDescription)
        name = f"{host} over cuda_ipc"
        try:
            if peer.boot_id != self._boot_id:
                raise TransportError("it is another host")
            if not self._driver.may_reach(peer.gpu_uuid):
                raise TransportError("this GPU has no peer access to that one")
            link = _CudaIpcReader(self._driver, self._device, self._memory, peer)
        except (TransportError, RuntimeError, ImportError) as error:
            raise TransportError(f"cannot connect to {name}: {error}") from error
        return self._channels.open(name, link, peer.size_bytes)

    def close(self) -> None:
        self._channels.close()

    def _export(self) -> bytes:
        try:
            handle, offset_bytes = self._driver.export(self._memory.address)
        except TransportError as error:
            raise TransportError(
                f"cuda_ipc cannot share the cache ({error}): "
                "take expandable_segments and cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF"
            ) from error
        return msgspec.msgpack.encode(
            CudaIpcDescription(self._boot_id, self._driver.uuid, handle, offset_bytes, self._memory.size_bytes)
        )


def tensor_at(address: int, size_bytes: int, device: torch.device) -> torch.Tensor:
    """Bytes that torch does not own. Its public ways to wrap them would copy a peer GPU's memory to this one."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size_bytes)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size_bytes,), (1,))


class _CudaIpcReader:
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
        with self._copier.stream.run():
            self._copier.copy(self._source, self._destination, copies)

    def interrupt(self) -> None:
        """A copy waits for nobody, so it ends soon by itself."""

    def release(self) -> None:
        try:
            self._driver.unmap(self._base)
        except TransportError as error:
            logger.warning("Cannot unmap a peer's memory: %s", error)
