"""The calls of the CUDA driver that share memory between processes. A handle names a range of its owner's file."""

import ctypes
import mmap
import os
import struct
import threading
from enum import IntEnum
from pathlib import Path

from simulated_gpu.allocator import allocator
from simulated_gpu.state import gpu_at, process, use

_HANDLE = struct.Struct("4q")


class CUresult(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_NOT_FOUND = 500


_SUCCESS, _INVALID_VALUE, _INVALID_DEVICE, _INVALID_CONTEXT, _NOT_FOUND = CUresult
_mapped = {}  # by address


class _Contexts(threading.local):
    depth = 0


_contexts = _Contexts()


def _needs_context(call):
    return lambda *arguments: call(*arguments) if _contexts.depth else (_INVALID_CONTEXT,)


class LibCuda:
    """Stands in for `cuda.bindings.driver` of CUDA 13. A call returns its status, and then its results."""

    class CUipcMemHandle:
        def __init__(self):
            self._bytes = ctypes.create_string_buffer(64)

        def getPtr(self):
            return ctypes.addressof(self._bytes)

    def cuInit(self, flags):
        return (_SUCCESS,)

    def cuDeviceGetCount(self):
        return _SUCCESS, len(process.host.visible_gpus())

    def cuDeviceGet(self, index):
        return (_SUCCESS, index) if index < len(process.host.visible_gpus()) else (_INVALID_DEVICE, None)

    def cuDeviceGetUuid(self, device):
        return _SUCCESS, process.host.uuid_of(gpu_at(device))

    def cuDeviceCanAccessPeer(self, device, peer):
        return _SUCCESS, int(device != peer)

    def cuDevicePrimaryCtxRetain(self, device):
        use(device)
        return _SUCCESS, object()

    def cuDevicePrimaryCtxRelease(self, device):
        return (_SUCCESS,)

    def cuCtxPushCurrent(self, context):
        _contexts.depth += 1
        return (_SUCCESS,)

    @_needs_context
    def cuCtxPopCurrent(self):
        _contexts.depth -= 1
        return _SUCCESS, object()

    @_needs_context
    def cuMemGetAddressRange(self, address):
        sizes = allocator().segments | {start: len(memory) for start, memory in _mapped.items()}
        for start, size_bytes in sizes.items():
            if start <= address < start + size_bytes:
                return _SUCCESS, start, size_bytes
        return _NOT_FOUND, None, None

    @_needs_context
    def cuIpcGetMemHandle(self, base):
        own, handle = allocator(), self.CUipcMemHandle()
        _HANDLE.pack_into(handle._bytes, 0, os.getpid(), own.file, base - own.base, own.segments[base])
        return _SUCCESS, handle

    @_needs_context
    def cuIpcOpenMemHandle(self, handle, flags):
        owner, descriptor, offset, size_bytes = _HANDLE.unpack_from(handle._bytes)
        if owner == os.getpid():
            return _INVALID_CONTEXT, None
        if not any(owner in process.host.held_bytes(gpu) for gpu in range(process.host.gpus)):
            return _INVALID_VALUE, None
        with Path(f"/proc/{owner}/fd/{descriptor}").open("r+b") as file:
            memory = mmap.mmap(file.fileno(), size_bytes, offset=offset)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        _mapped[address] = memory
        return _SUCCESS, address

    @_needs_context
    def cuIpcCloseMemHandle(self, address):
        return (_INVALID_VALUE if _mapped.pop(address, None) is None else _SUCCESS,)
