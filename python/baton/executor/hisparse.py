"""HiSparse: a KV pool in host memory, of which the device keeps only what a step of sparse attention needs.

The pool has the usual layout and block numbers, so the scheduler, hand-offs and cache tiers see no difference. Kernels
reach it at the same addresses as the host does. A field is read in one of three ways:

- One of which a token attends to few keys, such as the latents, is read through a hot buffer for each row and layer.
- Any other in the first group, such as the index keys, is read whole. It has a mirror on the device, which steps write,
  and from which each forward pass copies its new tokens back.
- The rest, such as a compressor's inputs, is read about once, and so in place.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.config.hisparse import HiSparseConfig
from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE, CacheField, KVCacheLayout
from baton.device.platforms import platform_of
from baton.device.tensors import download, upload
from baton.executor.kv_pool import KVPool
from baton.models.config import ModelConfig
from baton.models.mixers import CacheTypes, attention_mixer
from baton.parallel.topology import Shard
from baton.utils.errors import StartupError
from baton_kernel import Kernels
from baton_kernel.swap_in.reference import EMPTY, MAX_RUN_TOKENS, HotBuffer

logger = logging.getLogger(__name__)

_SLOT_BYTES, _COUNT_BYTES = 8, 16  # of a hot buffer, beside its keys
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class FieldPlacement:
    """The placement of a rank's cache fields: which have hot buffers on the device, and which have mirrors."""

    layout: KVCacheLayout
    buffer_size: int
    slots: dict[CacheField, int]  # of each hot buffer, for the fields that have them
    row_tokens: int  # the pool's size for each row of hot buffers, which `host_to_device_ratio` sets

    @property
    def mirrored(self) -> list[CacheField]:
        return [field for field in self.layout.groups[0].fields if field.layers and field not in self.slots]

    def mirror_bytes(self, field: CacheField) -> int:
        return len(field.layers) * field.layer_bytes(self.layout.page_size)

    @property
    def block_bytes(self) -> int:
        """The device memory that a block takes."""
        return sum(map(self.mirror_bytes, self.mirrored))

    @property
    def row_bytes(self) -> int:
        return sum(len(f.layers) * (n * (f.token_bytes + _SLOT_BYTES) + _COUNT_BYTES) for f, n in self.slots.items())

    def divide(self, budget_bytes: int, max_rows: int, block_bytes: int) -> tuple[int, int]:
        """The blocks and the rows that fit in a budget, from which each block takes `block_bytes`."""
        row_blocks = self.layout.blocks_for(self.row_tokens)
        shares = budget_bytes / (self.row_bytes + row_blocks * block_bytes)
        rows = max(1, min(max_rows, int(shares)))
        room = (budget_bytes - rows * self.row_bytes) // max(1, block_bytes)
        return min(int(shares * row_blocks), room), rows


def place_fields(
    options: HiSparseConfig, layout: KVCacheLayout, types: CacheTypes, target: ModelConfig, draft: ModelConfig | None
) -> FieldPlacement:
    if target.indexer is None or not target.indexer.layers:
        raise StartupError(f"--enable-hisparse needs sparse attention, which {target.architecture} does not have.")
    size, slots = options.buffer_size(target.indexer.top_k), {}
    specs = {
        (is_draft, spec.name): spec
        for is_draft, config in ((False, target), (True, draft))
        if config is not None
        for spec in attention_mixer(config).cache_fields(config, Shard(), types)
        if spec.is_sparse
    }
    for field in (field for group in layout.groups for field in group.fields if field.layers):
        if spec := specs.get((field.is_draft, field.declared_name)):
            slots[field] = size if spec.window is None else spec.window + MAX_RUN_TOKENS - 1
    key_tokens = max(spec.ratio for spec in specs.values())
    return FieldPlacement(layout, size, slots, int(options.host_to_device_ratio * size * key_tokens))


class HiSparsePool(KVPool):
    """A KV pool in host memory, with its mirrors and hot buffers on the device."""

    def __init__(
        self,
        placement: FieldPlacement,
        capacity_blocks: int,
        rows: int,
        device: torch.device,
        kernels: Kernels,
        log_steps: int,
        is_trial: bool = False,
    ) -> None:
        """The first `rows` get hot buffers. A trial's pool is poisoned and on the device, as pinning is for good."""
        self._is_trial, self._platform = is_trial, platform_of(device)
        self._on_side_stream = self._platform.side_stream()

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._mirrors = {
            field: zeros(FIRST_BLOCK + capacity_blocks, placement.mirror_bytes(field), dtype=torch.uint8)
            for field in placement.mirrored
        }
        self._hot = {  # with a leading dimension for the field's layers
            field: HotBuffer(
                zeros(len(field.layers), rows, slots, field.token_bytes, dtype=torch.uint8),
                zeros(len(field.layers), rows, slots, dtype=torch.int32),
                zeros(len(field.layers), rows, slots, dtype=torch.int32),
                zeros(len(field.layers), rows, 2, dtype=torch.int64),
            )
            for field, slots in placement.slots.items()
        }
        self._rows, self._log_steps, self._steps = rows, log_steps, 0
        super().__init__(placement.layout, capacity_blocks, device, kernels, is_trial)

    def _allocate(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        if self._is_trial:
            return super()._allocate(count, device)
        blocks = self._platform.host_buffer(count * self.layout.block_bytes)
        return blocks.view(count, -1), self._platform.mapped(blocks).view(count, -1)

    @property
    def device_tensors(self) -> list[Tensor]:
        return [*self._mirrors.values(), *(tensor for buffers in self._hot.values() for tensor in buffers)]

    def wipe(self) -> None:
        for tensor in (*self._mirrors.values(), *(buffers.keys for buffers in self._hot.values())):
            tensor.fill_(self._filler)
        for mirror in self._mirrors.values():
            mirror[HOLE] = 0
        for buffers in self._hot.values():
            buffers.numbers.fill_(EMPTY)
            buffers.counts.zero_()
        self._platform.synchronize()  # no stream orders the host's writes, or a side stream's
        super().wipe()

    @torch.inference_mode()
    def mark_filled(self, blocks: Sequence[int]) -> None:
        if not blocks:
            return
        with self._on_side_stream():
            numbers, memory = np.array(blocks), self._mapped.view(-1)
            for field, mirror in self._mirrors.items():
                size_bytes = mirror.shape[1]
                sources = numbers * self.layout.block_bytes + self._offset_bytes(field)
                pieces = np.stack([sources, numbers * size_bytes, np.full_like(numbers, size_bytes)], axis=1)
                (copies,) = upload(mirror.device, pieces.ravel())
                self.copy_pieces(memory, mirror.view(-1), copies.view(-1, 3), size_bytes)

    def copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        for blocks in (self._mapped, *self._mirrors.values()):
            self._copy_within(blocks, pairs)

    def add_requests(self, rows: Sequence[int]) -> None:
        (emptied,) = upload(self._mapped.device, np.array([row for row in rows if row < self._rows], np.int64))
        for buffers in self._hot.values():
            buffers.numbers.index_fill_(1, emptied, EMPTY)

    def write_back(self, table: Tensor, is_draft: bool, rows: Tensor, positions: Tensor) -> None:
        page_size = self.layout.page_size
        blocks, places = table[rows, positions // page_size].long(), positions % page_size
        for field, mirror in self._mirrors.items():
            if field.is_draft != is_draft:
                continue
            offset_bytes = self._offset_bytes(field)
            word = _WORDS[math.gcd(8, offset_bytes, field.token_bytes)]  # the bus is slow for small writes
            shape = -1, field.slots(page_size), field.token_bytes // word.itemsize
            home = self._mapped.narrow(1, offset_bytes, mirror.shape[1])
            source, target = (torch.unflatten(region.view(word), 1, shape) for region in (mirror, home))
            # A token that ends no compressed key copies a slot that is unchanged, or that nothing reads yet.
            slots = places // field.ratio
            target[blocks, :, slots] = source[blocks, :, slots]

    def hot_buffer(self, field: CacheField, layer: int) -> HotBuffer | None:
        if field not in self._hot:
            return None
        keys, *state = (tensor[field.layers.index(layer)] for tensor in self._hot[field])
        return HotBuffer(keys.view(getattr(torch, field.dtype)), *state)

    def end_step(self) -> Callable[[], None]:
        self._steps += 1
        if self._steps % self._log_steps or not logger.isEnabledFor(logging.DEBUG):
            return super().end_step()
        counts = download(self.hits_and_misses())
        return lambda: logger.debug("The hot buffers have had %d hits and %d misses", *counts.tolist())

    def hits_and_misses(self) -> Tensor:
        return torch.cat([buffers.counts for buffers in self._hot.values()]).sum((0, 1))

    def _region(self, field: CacheField, offset_bytes: int, size_bytes: int) -> Tensor:
        return self._mirrors[field] if field in self._mirrors else super()._region(field, offset_bytes, size_bytes)

    def _offset_bytes(self, field: CacheField) -> int:
        """Where a mirrored field lies in its block. A page of the first group takes only one."""
        (run,) = self.layout.groups[0].runs(self.layout.page_size, field)
        return run.offset_bytes
