"""The few calls of the CUDA driver API that share memory between processes."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from baton.disaggregation.transports.base import TransportError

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
