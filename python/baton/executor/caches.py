"""Ties each layer to its part of the arena, its block table and its attention back end."""

from collections.abc import Mapping

from torch import Tensor

from baton.core.layout import CacheGroup
from baton.executor.arena import Arena
from baton.executor.tables import RowTables
from baton.layers.attention.base import AttentionBackend, AttentionShape
from baton.layers.attention.select import open_attention
from baton.layers.batch import Pages, States
from baton.models.architecture import ModelConfig
from baton.models.cache_layout import CacheTypes


class LayerCaches:
    def __init__(
        self,
        arena: Arena,
        tables: RowTables,
        config: ModelConfig,
        types: CacheTypes,
        attention: str,
        shapes: Mapping[CacheGroup, AttentionShape],
    ) -> None:
        self.pages: dict[int, Pages] = {}
        self.states: dict[int, States] = {}
        # One of each for every block of an entry that holds a layer.
        self.tables: list[Tensor] = []
        self.backends: list[AttentionBackend] = []
        for group, blocks in zip(arena.layout.groups, tables.blocks, strict=True):
            if group.recurrent:
                assert config.delta is not None
                self.states = arena.states(group, blocks[:, :, 0].T, types, config.delta)
                continue
            first = len(self.tables)
            for layer, (block, parts) in arena.pages(group, types.pages).items():
                self.pages[layer] = Pages(first + block, parts)
                if first + block == len(self.tables):
                    self.tables.append(blocks[block])
                    self.backends.append(
                        open_attention(attention, shapes[group], blocks[block], arena.layout.page_size)
                    )
