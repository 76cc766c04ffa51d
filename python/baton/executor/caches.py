"""Ties each layer of a model to its part of the arena, its block table and its attention back end."""

from dataclasses import dataclass, field

from torch import Tensor

from baton.core.layout import Field
from baton.executor.arena import Arena
from baton.executor.tables import RowTables
from baton.layers.attention.base import AttentionBackend
from baton.layers.batch import Pages, Runs, States
from baton.models.architecture import LayerKind, ModelConfig
from baton.models.cache_layout import CacheTypes, attention_shape
from baton.parallel.topology import Place
from baton.selection.attention import AttentionOperations
from baton.uploads import Indices


@dataclass
class LayerCaches:
    has_gaps: bool = False  # its entries may be valid only from some position on
    most_drafts: int = 0  # the steps of recurrent layers that may have to be taken back
    pages: dict[int, Pages] = field(default_factory=dict)
    states: dict[int, States] = field(default_factory=dict)
    # One of each for every block of an entry that holds a layer, and every window in it.
    tables: list[Tensor] = field(default_factory=list)
    backends: list[AttentionBackend] = field(default_factory=list)

    @property
    def reads_host_lengths(self) -> bool:
        return any(backend.reads_host_lengths for backend in self.backends)

    def tape_slots(self, rows: Indices, depths: Indices) -> Indices:
        return rows * (1 + self.most_drafts) + depths

    def streams(self, rows: Tensor, tape_slots: Tensor) -> Runs:
        if not self.most_drafts:
            return Runs(slice(len(rows)), rows)
        return Runs(slice(len(rows)), rows, longest=1 + self.most_drafts, tape_slots=tape_slots)


@dataclass(frozen=True)
class CacheBinder:
    arena: Arena
    tables: RowTables
    types: CacheTypes
    attention: AttentionOperations

    def target(self, config: ModelConfig, place: Place, most_drafts: int) -> LayerCaches:
        caches = LayerCaches(most_drafts=most_drafts if config.delta else 0)
        for number, group in enumerate(self.arena.layout.groups):
            if not group.recurrent:
                self._bind(caches, config, place, number, group.fields[0])
                continue
            assert config.delta is not None
            table = self.tables.blocks[number][:, :, 0].T
            tape_slots = len(table) * (1 + most_drafts) if most_drafts else 0
            caches.states = self.arena.states(group, table, self.types, config.delta, tape_slots)
        return caches

    def draft(self, config: ModelConfig, place: Place) -> LayerCaches:
        """Its layers are the last field of the first group, under numbers that follow the target's."""
        caches, field = LayerCaches(has_gaps=True), self.arena.layout.groups[0].fields[-1]
        self._bind(caches, config, place, 0, field, first_layer=field.layers[0])
        return caches

    def _bind(
        self, caches: LayerCaches, config: ModelConfig, place: Place, number: int, field: Field, first_layer: int = 0
    ) -> None:
        layout, opened = self.arena.layout, dict[tuple[int, int | None], int]()
        group = layout.groups[number]
        for layer, (block, parts) in self.arena.pages(group, field, self.types.pages).items():
            own = config.sliding_window if config.layer_kinds[layer - first_layer] is LayerKind.WINDOW else None
            window = min(filter(None, (own, group.window)), default=None)
            if opened.setdefault((block, window), len(caches.tables)) == len(caches.tables):
                table, shape = self.tables.blocks[number][block], attention_shape(config, place, self.types, window)
                caches.tables.append(table)
                caches.backends.append(self.attention.open(shape, table, layout.page_size, is_draft=caches.has_gaps))
            caches.pages[layer - first_layer] = Pages(opened[block, window], parts)
