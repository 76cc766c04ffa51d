"""The host tier's memory on a rank, and the copies between it and the KV pool."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from baton.config.server_args import ServerArgs
from baton.core.kv_cache.copies import coalesce
from baton.core.kv_cache.layout import FIRST_BLOCK
from baton.core.kv_cache.tier_calls import CopyBlocks
from baton.device.host_memory import check_host_room
from baton.device.platforms import Platform, platform_of
from baton.executor.kv_pool import KVPool
from baton.parallel.groups import GroupCoordinator
from baton.utils.errors import StartupError


class HostBlocks:
    """Pinned blocks with the KV pool's layout. Each direction is for one thread's use, and has a stream of its own."""

    def __init__(self, args: ServerArgs, kv_pool: KVPool, platform: Platform, world: GroupCoordinator) -> None:
        """Every rank must make it together: all get the same number of blocks, and none before all have checked."""
        self._kv_pool, block_bytes = kv_pool, kv_pool.layout.block_bytes
        by_ratio = args.hicache_ratio * (len(kv_pool.blocks) - FIRST_BLOCK)
        wanted = int(min(args.hicache_size * 1e9 / block_bytes or by_ratio, 2**31 - 1 - FIRST_BLOCK))
        self.capacity = world.all_reduce_min(wanted, platform.device)
        if self.capacity < kv_pool.layout.blocks_for(1):
            raise StartupError("The host tier would not hold one page; raise --hicache-size or --hicache-ratio.")
        size_bytes = (FIRST_BLOCK + self.capacity) * block_bytes
        check_host_room(len(args.local_ranks) * size_bytes, "The host tier (--hicache-size or --hicache-ratio)")
        world.all_reduce_min(0, platform.device)
        self.blocks = platform.host_buffer(size_bytes).view(-1, block_bytes)
        # HiSparse's pool is in host memory, whatever the rank's device.
        self._streams = [platform_of(kv_pool.blocks.device).side_stream() for _ in range(2)]

    @torch.inference_mode()
    def copy(self, command: CopyBlocks) -> None:
        """Returns once the bytes have landed. Copy engines move them, so the steps keep all of the GPU's SMs."""
        pairs = np.array([command.device_blocks, command.host_blocks, [1] * len(command.host_blocks)], np.int64).T
        with self._streams[command.to_host]():
            for on_device, on_host, count in coalesce(pairs[np.argsort(pairs[:, 0])]).tolist():
                ends = self._kv_pool.blocks[on_device : on_device + count], self.blocks[on_host : on_host + count]
                _move(*(ends if command.to_host else ends[::-1]))
        if not command.to_host:
            self._kv_pool.mark_filled(command.device_blocks)


def _move(source: Tensor, target: Tensor) -> None:
    if source.is_cpu and target.is_cpu:
        # Torch would start a second team of threads beside the steps', and NumPy would keep the pool from being freed.
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.copy_(source, non_blocking=True)
