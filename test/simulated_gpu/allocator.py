"""Device memory: one sparse file, cut up by the rules of torch's caching allocator."""

import bisect
import ctypes
import mmap
import os
import threading
from collections import defaultdict, deque
from functools import cache, partial
from typing import NamedTuple

import torch

from simulated_gpu import streams
from simulated_gpu.host import MIB, Account
from simulated_gpu.state import gpu_at, process, thread

_SPACE_BYTES = 1 << 42  # no address is used for two segments
_MAP_NORESERVE = 0x4000
_MAX_POISONED_BYTES = 4 * MIB


class Pool(NamedTuple):
    """The key of a free list. A freed block serves only its own pool."""

    graphs: object  # None outside a capture
    stream: object
    is_small: bool


class Block(NamedTuple):
    """A range of device memory within one segment."""

    size_bytes: int
    address: int
    segment: int  # the address of what was taken from the driver


class Allocation:
    """Holds a block for as long as a storage refers to it."""

    def __init__(self, pool, block, freed):
        self.address = block.address
        self._free = partial(freed.append, (pool, block))  # a finaliser may run anywhere, so it takes no lock

    def __del__(self):
        self._free()


class Allocator:
    """A model of torch's CUDA caching allocator."""

    def __init__(self):
        self.file = os.memfd_create("simulated-gpu")
        os.ftruncate(self.file, _SPACE_BYTES)
        self._memory = mmap.mmap(self.file, _SPACE_BYTES, mmap.MAP_SHARED | _MAP_NORESERVE)
        self.base = self._top = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.segments = {}  # their sizes by address
        self.allocated_bytes = self.peak_allocated_bytes = self.reserved_bytes = process.host.absent_weight_bytes
        self.account = Account(process.host, gpu_at(process.index))
        self.account.hold(self.reserved_bytes)
        self._free = defaultdict(list)  # for each pool, by size
        self._freed = deque()
        self._lock = threading.RLock()

    def allocate(self, wanted_bytes):
        size_bytes = _round_up(max(1, wanted_bytes), 512)
        pool = Pool(thread.capture and thread.capture.pool, streams.current(), size_bytes <= MIB)
        with self._lock:
            self.collect()
            free = self._free[pool]
            best_fit = bisect.bisect_left(free, (size_bytes,))
            block = free.pop(best_fit) if best_fit < len(free) else self._new_segment(size_bytes)
            if (rest_bytes := block.size_bytes - size_bytes) >= (512 if pool.is_small else MIB + 1):
                bisect.insort(free, Block(rest_bytes, block.address + size_bytes, block.segment))
                block = Block(size_bytes, block.address, block.segment)
            self.allocated_bytes += block.size_bytes
            self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.allocated_bytes)
        return Allocation(pool, block, self._freed)

    def collect(self):
        """Takes back the blocks whose storages have ended."""
        with self._lock:
            while self._freed:
                pool, block = self._freed.popleft()
                self.allocated_bytes -= block.size_bytes
                if pool.graphs is None and process.has_values:  # in the stream's order, as its next use would be
                    pool.stream.queue.append(partial(poison, block.address, block.size_bytes))
                self._merge(self._free[pool], block)

    def empty_cache(self):
        streams.drain_all()
        with self._lock:
            self.collect()
            streams.drain_all()
            for pool, free in self._free.items():
                if pool.graphs is None or not pool.graphs.members:
                    for block in [block for block in free if block.size_bytes == self.segments[block.segment]]:
                        free.remove(block)
                        self.reserved_bytes -= self.segments.pop(block.segment)
                        self.zero(block.address, block.size_bytes)
            self.account.hold(self.reserved_bytes)

    def scratch_of(self, graphs):
        """The blocks that any graph of the pool may overwrite."""
        with self._lock:
            self.collect()
            return [block for pool, free in self._free.items() if pool.graphs is graphs for block in free]

    def zero(self, address, size_bytes):
        """Whole pages of a large range become a hole in the file, which takes none of the host's memory."""
        start, end = _round_up(address, mmap.PAGESIZE), (address + size_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if size_bytes < MIB:
            ctypes.memset(address, 0, size_bytes)
            return
        ctypes.memset(address, 0, start - address)
        self._memory.madvise(mmap.MADV_REMOVE, start - self.base, end - start)
        ctypes.memset(end, 0, address + size_bytes - end)

    def _new_segment(self, wanted_bytes):
        size_bytes = _round_up(wanted_bytes, 2 * MIB)
        if MIB < wanted_bytes < 10 * MIB:
            size_bytes = 20 * MIB
        if size_bytes > self.account.free_bytes() and not thread.capture:
            self.empty_cache()
        if size_bytes > (free_bytes := self.account.free_bytes()):
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {wanted_bytes // MIB} MiB, with {free_bytes // MIB} MiB free, "
                f"{self.allocated_bytes // MIB} MiB allocated and {self.reserved_bytes // MIB} MiB reserved."
            )
        address, self._top = self._top, self._top + size_bytes
        self.segments[address] = size_bytes
        self.reserved_bytes += size_bytes
        self.account.hold(self.reserved_bytes)
        return Block(size_bytes, address, address)

    @staticmethod
    def _merge(free, block):
        size_bytes, start, segment = block
        end = start + size_bytes
        near = [other for other in free if other.segment == segment]
        for other in [other for other in near if other.address in (start - other.size_bytes, end)]:
            free.remove(other)
            start, size_bytes = min(start, other.address), size_bytes + other.size_bytes
        bisect.insort(free, Block(size_bytes, start, segment))


@cache
def allocator():
    return Allocator()


def poison(address, size_bytes):
    """All ones are NaN, or -1."""
    ctypes.memset(address, 0xFF, min(size_bytes, _MAX_POISONED_BYTES))


def _round_up(number, multiple):
    return number + -number % multiple
