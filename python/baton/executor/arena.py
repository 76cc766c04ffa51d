"""The memory behind the pool of blocks."""

import os

import numpy as np
import torch
from torch import Tensor

from baton.core.layout import FIRST_BLOCK, HOLE, CacheGroup, Field, Layout
from baton.layers.device import upload
from baton_kernel import Kernels


class Arena:
    def __init__(
        self, layout: Layout, capacity_blocks: int, dtype: torch.dtype, device: torch.device, kernels: Kernels
    ) -> None:
        self.layout = layout
        self._copy_pieces = kernels.copy_pieces
        # Filling commits the memory now. All ones are NaN, which shows up any read of what was never written.
        fill = 0xFF if os.environ.get("BATON_POISON_ARENA") == "1" else 0
        shape = FIRST_BLOCK + capacity_blocks, layout.block_bytes
        self.blocks = torch.full(shape, fill, dtype=torch.uint8, device=device)
        self.blocks[HOLE] = 0
        # For each group and field, each layer's parts as [blocks, heads, page_size, dim].
        self.views = [
            {field.name: self._layers(group, field, dtype) for field in group.fields} for group in layout.groups
        ]

    def copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        size_bytes = self.layout.block_bytes
        pieces = np.array([(source, target, 1) for source, target in pairs]) * size_bytes
        (copies,) = upload(self.blocks.device, pieces.ravel())
        memory = self.blocks.view(-1)
        self._copy_pieces(memory, memory, copies.view(-1, 3), size_bytes)

    def _layers(self, group: CacheGroup, field: Field, dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
        page_size = self.layout.page_size
        region = self.blocks.narrow(1, group.offset_bytes(field, page_size), field.size_bytes(page_size)).view(dtype)
        shaped = region.view(len(region), len(field.heads), len(field.layers), field.parts, page_size, -1)
        return [layer.unbind(2) for layer in shaped.unbind(2)]
