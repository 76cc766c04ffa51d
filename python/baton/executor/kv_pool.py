"""The KV pool: the device memory behind the scheduler's blocks, and each layer's views of it."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.core.kv_cache.layout import DRAFT_PREFIX, FIRST_BLOCK, HOLE, CacheField, KVCacheGroup, KVCacheLayout
from baton.device.tensors import Indices, upload
from baton.executor.request_table import RequestTable
from baton.layers.attention.base import AttentionBackend
from baton.layers.attention.blocks import BlockAttention
from baton.layers.forward_batch import Pages, RecurrentMetadata
from baton.models.architecture import LayerKind
from baton.models.context import BuildContext
from baton.models.mixers import CacheTypes, StateView, attention_shape, recurrent_mixer
from baton.selection.attention import AttentionOperations
from baton_kernel import Kernels
from baton_kernel.paged_field import PagedField
from baton_kernel.swap_in.reference import HotBuffer


class KVPool:
    """One tensor of bytes, with a row for each block. Every kind of KV cache and recurrent state lives in it."""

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
        """The blocks, as transports and cache tiers take them and as kernels do."""
        blocks = torch.empty((count, self.layout.block_bytes), dtype=torch.uint8, device=device)
        return blocks, blocks

    @property
    def device_tensors(self) -> list[Tensor]:
        """All that it holds of the device's memory."""
        return [self.blocks]

    def wipe(self) -> None:
        self.blocks.fill_(self._filler)  # which also commits the memory
        self.blocks[HOLE] = 0

    def mark_filled(self, blocks: Sequence[int]) -> None:
        """Takes note of blocks that a read has filled beside the steps. It is called on any thread but the main one."""

    def copy_blocks(self, pairs: tuple[tuple[int, int], ...]) -> None:
        self._copy_within(self._mapped, pairs)

    def add_requests(self, rows: Sequence[int]) -> None:
        """Takes note of rows that have new requests."""

    def write_back(self, table: Tensor, is_draft: bool, rows: Tensor, positions: Tensor) -> None:
        """Ends a model's forward pass over these tokens, given the first group's table. A graph can hold it."""

    def end_step(self) -> Callable[[], None]:
        """Returns what is to be called once the device has run the step."""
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


@dataclass
class LayerCaches:
    """One model's views of the KV pool, with the block tables and attention back ends that read them."""

    write_back: Callable[[Tensor, Tensor], None]  # takes the rows and positions of a forward pass that has ended
    has_gaps: bool = False  # its entries may be valid only from some position on
    max_drafts: int = 0  # the steps of recurrent layers that may have to be rolled back
    pages: dict[int, Pages] = field(default_factory=dict)
    states: dict[int, Any] = field(default_factory=dict)
    # One of each for every block of an entry that holds a layer, and every window in it.
    tables: list[Tensor] = field(default_factory=list)
    backends: list[AttentionBackend] = field(default_factory=list)

    @property
    def reads_host_lengths(self) -> bool:
        return any(backend.reads_host_lengths for backend in self.backends)

    def draft_slots(self, rows: Indices, depths: Indices) -> Indices:
        """Where recurrent layers save each token's inputs, until it is known whether it is accepted."""
        return rows * (1 + self.max_drafts) + depths

    def single_tokens(self, rows: Tensor, draft_slots: Tensor) -> RecurrentMetadata:
        if not self.max_drafts:
            return RecurrentMetadata(slice(len(rows)), rows)
        return RecurrentMetadata(slice(len(rows)), rows, longest=1 + self.max_drafts, draft_slots=draft_slots)


@dataclass(frozen=True)
class CacheBinder:
    """Gives each layer of a model its views of the KV pool, its block table and its attention back end."""

    kv_pool: KVPool
    table: RequestTable
    types: CacheTypes
    attention: AttentionOperations

    def bind_target(self, context: BuildContext, max_drafts: int) -> LayerCaches:
        caches = self._new_caches(is_draft=False, max_drafts=max_drafts if context.config.has_recurrent_layers else 0)
        for number, group in enumerate(self.kv_pool.layout.groups):
            if group.recurrent:
                self._bind_states(caches, context, group, self.table.blocks[number][:, :, 0].T)
        self._bind_pages(caches, context, first_layer=0)
        return caches

    def bind_draft(self, context: BuildContext, first_layer: int) -> LayerCaches:
        """A draft model's fields are in the first group, under layer numbers that follow the target's."""
        self._bind_pages(caches := self._new_caches(is_draft=True), context, first_layer)
        return caches

    def _new_caches(self, is_draft: bool, max_drafts: int = 0) -> LayerCaches:
        return LayerCaches(partial(self.kv_pool.write_back, self.table.blocks[0][0], is_draft), is_draft, max_drafts)

    def _bind_states(self, caches: LayerCaches, context: BuildContext, group: KVCacheGroup, table: Tensor) -> None:
        config = context.config
        mixer, slots = recurrent_mixer(config), len(table) * (1 + caches.max_drafts) if caches.max_drafts else 0
        shape = slots, mixer.draft_elements(config, context.shard)
        for layer, views in self.kv_pool.state_views(group, table).items():
            caches.states[layer] = mixer.bind(config, views, table.new_zeros(shape, dtype=self.types.activations))

    def _bind_pages(self, caches: LayerCaches, context: BuildContext, first_layer: int) -> None:
        config, layout, opened = context.config, self.kv_pool.layout, dict[tuple[int, int, int | None, bool], int]()
        for layer, fields in self._paged_fields(is_draft=caches.has_gaps).items():
            number, block, _, _ = next(iter(fields.values()))  # a back end finds all of a layer's fields in one block
            kind = config.layer_kinds[layer - first_layer]
            own = config.sliding_window if kind is LayerKind.WINDOW else None
            window = min(filter(None, (own, layout.groups[number].window)), default=None)
            sees_block = config.blocks is not None and kind not in config.blocks.causal_kinds
            shape = attention_shape(config, context.rank_info, self.types, None if sees_block else window)
            key = number, block, window, sees_block
            if shape and opened.setdefault(key, len(caches.tables)) == len(caches.tables):
                caches.tables.append(table := self.table.blocks[number][block])
                backend = self.attention.open(shape, table, layout.page_size, is_draft=caches.has_gaps)
                caches.backends.append(BlockAttention(backend, shape.block, window) if sees_block else backend)
            paged = {
                name: PagedField(parts[0][:, 0], self.table.blocks[group][block], layout.page_size, each.ratio)
                for name, (group, block, each, parts) in fields.items()
            }
            views = {name: parts for name, (*_, parts) in fields.items()}
            hot = {name: self.kv_pool.hot_buffer(each, layer) for name, (_, _, each, _) in fields.items()}
            caches.pages[layer - first_layer] = Pages(opened.get(key, -1), views, paged, hot)

    def _paged_fields(self, is_draft: bool) -> dict[int, dict[str, tuple[int, int, CacheField, tuple[Tensor, ...]]]]:
        """By layer and name, each field's group, its block within an entry, the field itself and its parts."""
        found: dict[int, dict[str, tuple[int, int, CacheField, tuple[Tensor, ...]]]] = defaultdict(dict)
        for number, group in enumerate(self.kv_pool.layout.groups):
            for each in () if group.recurrent else group.fields:
                if each.name.startswith(DRAFT_PREFIX) == is_draft:
                    for layer, (block, parts) in self.kv_pool.page_views(group, each).items():
                        found[layer][each.name.split()[-1]] = number, block, each, parts
        return found
