"""The KV pool: the device memory behind the scheduler's blocks, and typed views of it."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE, CacheField, KVCacheGroup, KVCacheLayout
from baton.device.tensors import upload
from baton.models.mixers import StateView
from baton_kernel import Kernels
from baton_kernel.swap_in.reference import HotBuffer


class KVPool:
    """One tensor of bytes, with a row for each block. Every kind of KV cache and recurrent state lives in it.

    The hooks do nothing here. HiSparse's pool keeps its copies on the device in step through them.
    """

    def __init__(
        self,
        layout: KVCacheLayout,
        capacity_blocks: int,
        device: torch.device,
        kernels: Kernels,
        is_poisoned: bool = False,
    ) -> None:
        # All ones are NaN, which shows up any read of what was never written.
        self._filler = 0xFF if is_poisoned or os.environ.get("BATON_POISON_KV_POOL") == "1" else 0
        self.layout = layout
        self.copy_pieces = kernels.copy_pieces
        self.blocks, self._mapped = self._allocate(FIRST_BLOCK + capacity_blocks, device)
        self.wipe()

    def _allocate(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Allocates the blocks. Returns them for transports and cache tiers, and the same memory for kernels."""
        blocks = torch.empty((count, self.layout.block_bytes), dtype=torch.uint8, device=device)
        return blocks, blocks

    @property
    def device_tensors(self) -> list[Tensor]:
        """The pool's tensors in device memory, which the memory saver releases."""
        return [self.blocks]

    def wipe(self) -> None:
        self.blocks.fill_(self._filler)  # which also commits the memory
        self.blocks[HOLE] = 0

    def mark_filled(self, blocks: Sequence[int]) -> None:
        """A hook for blocks that a read has filled beside the steps. It is called on any thread but the main one."""

    def copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        self._copy_within(self._mapped, pairs)

    def add_requests(self, rows: Sequence[int]) -> None:
        """A hook for rows that have new requests."""

    def write_back(self, table: Tensor, is_draft: bool, rows: Tensor, positions: Tensor) -> None:
        """A hook after a forward pass over these tokens, given the first group's table. A graph can hold it."""

    def end_step(self) -> Callable[[], None]:
        """A hook after a step's launches. Its result is called once the device has run the step."""
        return lambda: None

    def hot_buffer(self, field: CacheField, layer: int) -> HotBuffer | None:
        return None

    def page_views(self, group: KVCacheGroup, field: CacheField) -> dict[int, tuple[int, tuple[Tensor, ...]]]:
        """For each layer, its block within an entry, and the field's parts as [blocks, heads, page_size, dim]."""
        page_size, views = self.layout.page_size, []
        for block, offset_bytes, layers in group.runs(page_size, field):
            region = self._region(field, offset_bytes, layers * field.layer_bytes(page_size))
            shape = len(field.heads), layers, field.parts, field.slots(page_size), -1
            shaped = torch.unflatten(region.view(getattr(torch, field.dtype)), 1, shape)
            views += [(block, layer.unbind(2)) for layer in shaped.unbind(2)]
        return dict(zip(field.layers, views, strict=True))

    def state_views(self, group: KVCacheGroup, table: Tensor) -> dict[int, dict[str, StateView]]:
        """For each layer of a recurrent group, its view of each field."""
        views: dict[int, dict[str, StateView]] = defaultdict(dict)
        for each in group.fields:
            pool, offsets = self._mapped.view(getattr(torch, each.dtype)), self.layout.offsets(group, each)
            for number, layer in enumerate(each.layers):
                views[layer][each.name] = StateView(pool, table, offsets[:, number] // pool.itemsize)
        return views

    def _region(self, field: CacheField, offset_bytes: int, size_bytes: int) -> Tensor:
        return self._mapped.narrow(1, offset_bytes, size_bytes)

    def _copy_within(self, blocks: Tensor, pairs: tuple[tuple[int, int], ...]) -> None:
        size_bytes, memory = blocks.shape[1], blocks.view(-1)
        pieces = np.array([(source, target, 1) for source, target in pairs]) * size_bytes
        (copies,) = upload(blocks.device, pieces.ravel())
        self.copy_pieces(memory, memory, copies.view(-1, 3), size_bytes)
