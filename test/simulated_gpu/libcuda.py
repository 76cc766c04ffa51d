"""The calls of the CUDA driver that share memory between processes. A handle names a range of its owner's file."""

import ctypes
import mmap
import os
import struct
import threading
from pathlib import Path

from simulated_gpu.allocator import allocator
from simulated_gpu.state import gpu_at, process, use

_HANDLE = struct.Struct("4q")
_SUCCESS, _INVALID_VALUE, _INVALID_DEVICE, _INVALID_CONTEXT, _NOT_FOUND = 0, 1, 101, 201, 500
_NAMES = {
    _INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE",
    _INVALID_DEVICE: b"CUDA_ERROR_INVALID_DEVICE",
    _INVALID_CONTEXT: b"CUDA_ERROR_INVALID_CONTEXT",
    _NOT_FOUND: b"CUDA_ERROR_NOT_FOUND",
}
_mapped = {}  # by address


class _Contexts(threading.local):
    """The depth of a thread's stack of CUDA contexts."""

    depth = 0


_contexts = _Contexts()


def _needs_context(call):
    return lambda *arguments: call(*arguments) if _contexts.depth else _INVALID_CONTEXT


def _give(reference, value):
    if reference is not None:
        reference._obj.value = value
    return _SUCCESS


class LibCuda:
    """A stand-in for libcuda, as ctypes loads it."""

    def cuInit(self, flags):
        return _SUCCESS

    def cuGetErrorName(self, error, name):
        return _give(name, _NAMES[error])

    def cuDeviceGetCount(self, count):
        return _give(count, len(process.host.visible_gpus()))

    def cuDeviceGet(self, device, index):
        return _give(device, index.value) if index.value < len(process.host.visible_gpus()) else _INVALID_DEVICE

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = process.host.uuid_of(gpu_at(device.value)).bytes
        return _SUCCESS

    def cuDeviceCanAccessPeer(self, answer, device, peer):
        return _give(answer, int(device.value != peer.value))

    def cuDevicePrimaryCtxRetain(self, context, device):
        use(device.value)
        return _SUCCESS

    def cuDevicePrimaryCtxRelease_v2(self, device):
        return _SUCCESS

    def cuCtxPushCurrent_v2(self, context):
        _contexts.depth += 1
        return _SUCCESS

    @_needs_context
    def cuCtxPopCurrent_v2(self, context):
        _contexts.depth -= 1
        return _SUCCESS

    @_needs_context
    def cuMemGetAddressRange_v2(self, base, size, address):
        sizes = allocator().segments | {start: len(memory) for start, memory in _mapped.items()}
        for start, size_bytes in sizes.items():
            if start <= address.value < start + size_bytes:
                return _give(base, start) or _give(size, size_bytes)
        return _NOT_FOUND

    @_needs_context
    def cuIpcGetMemHandle(self, handle, base):
        own = allocator()
        packed = _HANDLE.pack(os.getpid(), own.file, base.value - own.base, own.segments[base.value])
        ctypes.memmove(handle, packed, len(packed))
        return _SUCCESS

    @_needs_context
    def cuIpcOpenMemHandle_v2(self, base, handle, flags):
        owner, descriptor, offset, size_bytes = _HANDLE.unpack_from(bytes(handle))
        if owner == os.getpid():
            return _INVALID_CONTEXT
        if not any(owner in process.host.held_bytes(gpu) for gpu in range(process.host.gpus)):
            return _INVALID_VALUE
        with Path(f"/proc/{owner}/fd/{descriptor}").open("r+b") as file:
            memory = mmap.mmap(file.fileno(), size_bytes, offset=offset)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        _mapped[address] = memory
        return _give(base, address)

    @_needs_context
    def cuIpcCloseMemHandle(self, address):
        return _INVALID_VALUE if _mapped.pop(address.value, None) is None else _SUCCESS
