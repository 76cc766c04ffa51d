"""The cache binder, which gives each layer its views of the KV pool, its block table and its attention back end."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from baton.core.kv_cache.layout import CacheField, KVCacheGroup
from baton.device.tensors import Indices
from baton.executor.kv_pool import KVPool
from baton.executor.request_table import RequestTable
from baton.layers.attention.base import AttentionBackend
from baton.layers.attention.blocks import BlockAttention
from baton.layers.forward_batch import Pages, RecurrentMetadata
from baton.models.architecture import LayerKind
from baton.models.context import BuildContext
from baton.models.mixers import CacheTypes, attention_shape, recurrent_mixer
from baton.selection.attention import AttentionOperations
from baton_kernel.paged_field import PagedField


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


class _FieldView(NamedTuple):
    """One layer's part of a paged cache field."""

    field: CacheField
    group: int
    block: int  # within an entry of the group
    parts: tuple[Tensor, ...]


@dataclass(frozen=True)
class CacheBinder:
    """Makes the `LayerCaches` of the target and of its draft, over one KV pool and request table."""

    kv_pool: KVPool
    table: RequestTable
    types: CacheTypes
    attention: AttentionOperations

    def bind_target(self, context: BuildContext, max_drafts: int) -> LayerCaches:
        caches = self._new_caches(is_draft=False, max_drafts=max_drafts if context.config.has_recurrent_layers else 0)
        for number, group in enumerate(self.kv_pool.layout.groups):
            if group.recurrent:
                self._bind_states(caches, context, group, self.table.blocks[number][:, :, 0].T)
        self._bind_pages(caches, context, is_draft=False)
        return caches

    def bind_draft(self, context: BuildContext, first_layer: int) -> LayerCaches:
        """A draft model's fields are in the first group, under layer numbers that follow the target's."""
        caches = self._new_caches(is_draft=True)
        self._bind_pages(caches, context, is_draft=True, first_layer=first_layer)
        return caches

    def _new_caches(self, is_draft: bool, max_drafts: int = 0) -> LayerCaches:
        write_back = partial(self.kv_pool.write_back, self.table.blocks[0][0], is_draft)
        return LayerCaches(write_back, has_gaps=is_draft, max_drafts=max_drafts)

    def _bind_states(self, caches: LayerCaches, context: BuildContext, group: KVCacheGroup, table: Tensor) -> None:
        config = context.config
        mixer, slots = recurrent_mixer(config), len(table) * (1 + caches.max_drafts) if caches.max_drafts else 0
        shape = slots, mixer.draft_elements(config, context.shard)
        for layer, views in self.kv_pool.state_views(group, table).items():
            caches.states[layer] = mixer.bind(config, views, table.new_zeros(shape, dtype=self.types.activations))

    def _bind_pages(self, caches: LayerCaches, context: BuildContext, is_draft: bool, first_layer: int = 0) -> None:
        config, layout = context.config, self.kv_pool.layout
        opened: dict[tuple[int, int, int | None, bool], int] = {}  # the number of each back end, which layers share
        for layer, fields in self._paged_fields(is_draft).items():
            first = next(iter(fields.values()))  # a back end finds all of a layer's fields in one block
            kind = config.layer_kinds[layer - first_layer]
            own = config.sliding_window if kind is LayerKind.WINDOW else None
            window = min(filter(None, (own, layout.groups[first.group].window)), default=None)
            sees_block = config.blocks is not None and kind not in config.blocks.causal_kinds
            shape = attention_shape(config, context.rank_info, self.types, None if sees_block else window)
            key = first.group, first.block, window, sees_block
            if shape and key not in opened:
                opened[key] = len(caches.tables)
                caches.tables.append(table := self._block_table(first))
                backend = self.attention.open(shape, table, layout.page_size, is_draft=is_draft)
                caches.backends.append(BlockAttention(backend, shape.block, window) if sees_block else backend)
            paged = {
                name: PagedField(each.parts[0][:, 0], self._block_table(each), layout.page_size, each.field.ratio)
                for name, each in fields.items()
            }
            views = {name: each.parts for name, each in fields.items()}
            hot = {name: self.kv_pool.hot_buffer(each.field, layer) for name, each in fields.items()}
            caches.pages[layer - first_layer] = Pages(opened.get(key, -1), views, paged, hot)

    def _block_table(self, view: _FieldView) -> Tensor:
        return self.table.blocks[view.group][view.block]

    def _paged_fields(self, is_draft: bool) -> dict[int, dict[str, _FieldView]]:
        """The target's or the draft's paged fields, by layer and by the name that the layer's mixer has declared."""
        found: dict[int, dict[str, _FieldView]] = defaultdict(dict)
        for number, group in enumerate(self.kv_pool.layout.groups):
            for each in () if group.recurrent else group.fields:
                if each.is_draft == is_draft:
                    for layer, (block, parts) in self.kv_pool.page_views(group, each).items():
                        found[layer][each.declared_name] = _FieldView(each, number, block, parts)
        return found
