"""Ties each layer of a model to its part of the KV pool, its block table and its attention back end."""

import os
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE, CacheField, KVCacheGroup, KVCacheLayout
from baton.device.tensors import Indices, upload
from baton.executor.request_table import RequestTable
from baton.layers.attention.base import AttentionBackend
from baton.layers.forward_batch import Pages, Runs, States
from baton.models.architecture import GatedDeltaConfig, LayerKind, ModelConfig
from baton.models.cache_layout import CacheTypes, attention_shape
from baton.parallel.topology import ParallelRank
from baton.selection.attention import AttentionOperations
from baton_kernel import Kernels


class KVPool:
    def __init__(
        self,
        layout: KVCacheLayout,
        capacity_blocks: int,
        device: torch.device,
        kernels: Kernels,
        is_poisoned: bool = False,
    ) -> None:
        self._is_poisoned = is_poisoned or os.environ.get("BATON_POISON_KV_POOL") == "1"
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

    def pages(
        self, group: KVCacheGroup, field: CacheField, dtype: torch.dtype
    ) -> dict[int, tuple[int, tuple[Tensor, ...]]]:
        """For each layer: which block of an entry it is in, and its parts as [blocks, heads, page_size, dim]."""
        if not field.layers:
            return {}
        together, page_size = group.layers_together(field), self.layout.page_size
        start = int(self.layout.offsets(group, field)[0, 0, 0])
        region = self.blocks.narrow(1, start, together * field.layer_bytes(page_size)).view(dtype)
        shaped = region.view(len(region), len(field.heads), together, field.parts, page_size, -1)
        return {layer: (n // together, shaped[:, :, n % together].unbind(2)) for n, layer in enumerate(field.layers)}

    def states(
        self, group: KVCacheGroup, table: Tensor, types: CacheTypes, delta: GatedDeltaConfig, draft_slots: int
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
            inputs, gates = (self.blocks.new_zeros((draft_slots, width), dtype=types.activations) for width in widths)
            found[layer] = States(
                delta=view(types.state, matrices[:, number, 0] // types.state.itemsize),
                conv=view(types.activations, np.concatenate(channels, axis=None)),
                draft_inputs=(inputs, gates),
            )
        return found


@dataclass
class LayerCaches:
    has_gaps: bool = False  # its entries may be valid only from some position on
    max_drafts: int = 0  # the steps of recurrent layers that may have to be taken back
    pages: dict[int, Pages] = field(default_factory=dict)
    states: dict[int, States] = field(default_factory=dict)
    # One of each for every block of an entry that holds a layer, and every window in it.
    tables: list[Tensor] = field(default_factory=list)
    backends: list[AttentionBackend] = field(default_factory=list)

    @property
    def reads_host_lengths(self) -> bool:
        return any(backend.reads_host_lengths for backend in self.backends)

    def draft_slots(self, rows: Indices, depths: Indices) -> Indices:
        return rows * (1 + self.max_drafts) + depths

    def streams(self, rows: Tensor, draft_slots: Tensor) -> Runs:
        if not self.max_drafts:
            return Runs(slice(len(rows)), rows)
        return Runs(slice(len(rows)), rows, longest=1 + self.max_drafts, draft_slots=draft_slots)


@dataclass(frozen=True)
class CacheBinder:
    kv_pool: KVPool
    tables: RequestTable
    types: CacheTypes
    attention: AttentionOperations

    def target(self, config: ModelConfig, place: ParallelRank, max_drafts: int) -> LayerCaches:
        caches = LayerCaches(max_drafts=max_drafts if config.delta else 0)
        for number, group in enumerate(self.kv_pool.layout.groups):
            if not group.recurrent:
                self._bind(caches, config, place, number, group.fields[0])
                continue
            assert config.delta is not None
            table = self.tables.blocks[number][:, :, 0].T
            draft_slots = len(table) * (1 + max_drafts) if max_drafts else 0
            caches.states = self.kv_pool.states(group, table, self.types, config.delta, draft_slots)
        return caches

    def draft(self, config: ModelConfig, place: ParallelRank) -> LayerCaches:
        """Its layers are the last field of the first group, under numbers that follow the target's."""
        caches, field = LayerCaches(has_gaps=True), self.kv_pool.layout.groups[0].fields[-1]
        self._bind(caches, config, place, 0, field, first_layer=field.layers[0])
        return caches

    def _bind(
        self,
        caches: LayerCaches,
        config: ModelConfig,
        place: ParallelRank,
        number: int,
        field: CacheField,
        first_layer: int = 0,
    ) -> None:
        layout, opened = self.kv_pool.layout, dict[tuple[int, int | None], int]()
        group = layout.groups[number]
        for layer, (block, parts) in self.kv_pool.pages(group, field, self.types.pages).items():
            own = config.sliding_window if config.layer_kinds[layer - first_layer] is LayerKind.WINDOW else None
            window = min(filter(None, (own, group.window)), default=None)
            if opened.setdefault((block, window), len(caches.tables)) == len(caches.tables):
                table, shape = self.tables.blocks[number][block], attention_shape(config, place, self.types, window)
                caches.tables.append(table)
                caches.backends.append(self.attention.open(shape, table, layout.page_size, is_draft=caches.has_gaps))
            caches.pages[layer - first_layer] = Pages(opened[block, window], parts)
