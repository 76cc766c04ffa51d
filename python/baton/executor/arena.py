"""The memory behind the pool of blocks, and each layer's view of it."""

import os

import numpy as np
import torch
from torch import Tensor

from baton.core.layout import FIRST_BLOCK, HOLE, CacheGroup, Field, Layout
from baton.layers.batch import States
from baton.models.architecture import DeltaConfig
from baton.models.cache_layout import CacheTypes
from baton.uploads import upload
from baton_kernel import Kernels


class Arena:
    def __init__(
        self, layout: Layout, capacity_blocks: int, device: torch.device, kernels: Kernels, is_poisoned: bool = False
    ) -> None:
        self._is_poisoned = is_poisoned or os.environ.get("BATON_POISON_ARENA") == "1"
        self.layout = layout
        self.copy_pieces = kernels.copy_pieces
        self.blocks = torch.empty((FIRST_BLOCK + capacity_blocks, layout.block_bytes), dtype=torch.uint8, device=device)
        self.wipe()

    def wipe(self) -> None:
        # Filling commits the memory now. All ones are NaN, which shows up any read of what was never written.
        self.blocks.fill_(0xFF if self._is_poisoned else 0)
        self.blocks[HOLE] = 0

    def copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        size_bytes = self.layout.block_bytes
        pieces = np.array([(source, target, 1) for source, target in pairs]) * size_bytes
        (copies,) = upload(self.blocks.device, pieces.ravel())
        memory = self.blocks.view(-1)
        self.copy_pieces(memory, memory, copies.view(-1, 3), size_bytes)

    def pages(self, group: CacheGroup, field: Field, dtype: torch.dtype) -> dict[int, tuple[int, tuple[Tensor, ...]]]:
        """For each layer: which block of an entry it is in, and its parts as [blocks, heads, page_size, dim]."""
        if not field.layers:
            return {}
        together, page_size = group.layers_together(field), self.layout.page_size
        start = int(self.layout.offsets(group, field)[0, 0, 0])
        region = self.blocks.narrow(1, start, together * field.layer_bytes(page_size)).view(dtype)
        shaped = region.view(len(region), len(field.heads), together, field.parts, page_size, -1)
        return {layer: (n // together, shaped[:, :, n % together].unbind(2)) for n, layer in enumerate(field.layers)}

    def states(
        self, group: CacheGroup, table: Tensor, types: CacheTypes, delta: DeltaConfig, tape_slots: int
    ) -> dict[int, States]:
        matrices, keys, values = (self.layout.offsets(group, field) for field in group.fields)
        tail = delta.conv_width - 1

        def view(dtype: torch.dtype, offsets: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
            return self.blocks.view(dtype), table, torch.from_numpy(offsets.astype(np.int32)).to(table.device)

        found = {}
        for number, layer in enumerate(group.fields[0].layers):
            # The convolution's channels are those of every query head, every key head, and every value head.
            segments = (keys[:, number].T, delta.key_dim), (values[:, number], delta.value_dim)
            channels = [
                heads[..., None] // types.activations.itemsize + tail * np.arange(dim) for heads, dim in segments
            ]
            widths = sum(part.size for part in channels), 2 * len(matrices)
            inputs, gates = (self.blocks.new_zeros((tape_slots, width), dtype=types.activations) for width in widths)
            found[layer] = States(
                delta=view(types.state, matrices[:, number, 0] // types.state.itemsize),
                conv=view(types.activations, np.concatenate(channels, axis=None)),
                tape=(inputs, gates),
            )
        return found
