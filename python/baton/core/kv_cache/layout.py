"""The KV cache layout: how each group's entries lie in blocks, and how the size of a block is chosen."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import force_setattr, replace
from numpy.typing import NDArray

from baton.core.arithmetic import cdiv

HOLE = 0  # a block of zeros that nobody writes; it stands in a table for an entry that is not held
SINK = 1  # the block that padded rows write to
FIRST_BLOCK = 2
DRAFT_PREFIX = "draft "  # begins the name of a field that a peer may lack


class CacheField(Struct, frozen=True):
    """One named kind of cached state, stored `[head][layer][part][token][bytes]`.

    A replicated field has only head 0. A compressed one has one token for each `ratio` of the sequence, which lies in
    the page of the last of those. A page thus depends on no later one, whatever its size.
    """

    name: str
    layers: tuple[int, ...]  # global numbers, so that pipeline stages can be matched up
    heads: tuple[int, ...]  # likewise global
    parts: int  # 2 for keys and values
    token_bytes: int
    dtype: str = "uint8"  # as torch spells it
    ratio: int = 1
    has_own_table: bool = False  # it need not lie in the same block as its layer's other fields

    @property
    def is_draft(self) -> bool:
        return self.name.startswith(DRAFT_PREFIX)

    @property
    def declared_name(self) -> str:
        """The name that its layer has given it, without a draft's prefix and digest."""
        return self.name.split()[-1]

    def slots(self, tokens: int) -> int:
        """The tokens that it must have room for, in a page of so many."""
        return cdiv(tokens, self.ratio)

    def layer_bytes(self, tokens: int) -> int:
        return len(self.heads) * self.parts * self.slots(tokens) * self.token_bytes


class Run(NamedTuple):
    """Consecutive layers of a field, which lie side by side under each head."""

    block: int  # within an entry
    offset_bytes: int
    layers: int


class KVCacheGroup(Struct, frozen=True):
    """Fields that share a block table, because one rule says how long they are needed.

    An entry is a page of tokens, or in a recurrent group the state after one token. It takes `width` blocks. A page
    is cut between layers, so that attention finds a layer in one block; a state is cut wherever a block ends.
    """

    name: str
    fields: tuple[CacheField, ...]
    window: int | None = None
    recurrent: bool = False
    width: int = 1

    def first_needed(self, position: int) -> int:
        """The earliest token whose entry is needed to go on from `position`."""
        if self.recurrent:
            return max(0, position - 1)
        return 0 if self.window is None else max(0, position - self.window + 1)

    def first_read(self, position: int, page_size: int) -> int:
        """The token at which the entry of `first_needed` begins. Only whole entries can be published."""
        return (first := self.first_needed(position)) - first % self.entry_tokens(page_size)

    def entry_tokens(self, page_size: int) -> int:
        return 1 if self.recurrent else page_size

    def entry_bytes(self, page_size: int) -> int:
        return sum(len(field.layers) * field.layer_bytes(self.entry_tokens(page_size)) for field in self.fields)

    def runs(self, page_size: int, field: CacheField) -> list[Run]:
        return _tightest(self, page_size)[1][self.fields.index(field)]

    def min_block_bytes(self, page_size: int) -> int:
        return cdiv(_tightest(self, page_size)[0], self.width if self.recurrent else 1)

    def max_pages(self, page_size: int) -> int | None:
        """The most pages that a request needs at a time, if a sliding window bounds that."""
        return None if self.window is None else cdiv(self.window - 1, page_size) + 1


@lru_cache(maxsize=1024)
def _tightest(group: KVCacheGroup, page_size: int) -> tuple[int, list[list[Run]]]:
    """The smallest block that holds a group's entry in its width, and each field's runs. A state counts as one."""
    tokens, blocks = group.entry_tokens(page_size), 1 if group.recurrent else group.width
    least = max((field.layer_bytes(tokens) for field in group.fields if field.layers), default=0)
    sizes = range(least, group.entry_bytes(page_size) + 1)
    size = sizes[bisect_left(sizes, True, key=lambda size: _place(group.fields, tokens, blocks, size) is not None)]
    return size, _place(group.fields, tokens, blocks, size) or []


def _place(fields: Sequence[CacheField], tokens: int, blocks: int, block_bytes: int) -> list[list[Run]] | None:
    """Cuts fields that share a table evenly, so that a layer's stay together, and the others by first fit."""
    used, placed = [0] * blocks, []
    for field in fields:
        size, left, runs = field.layer_bytes(tokens), len(field.layers), []
        for block in range(blocks):
            room = (block_bytes - used[block]) // max(1, size)
            if count := min(left, room if field.has_own_table else cdiv(len(field.layers), blocks)):
                runs.append(Run(block, used[block], count))
                used[block], left = used[block] + count * size, left - count
        if left or max(used) > block_bytes:
            return None
        placed.append(runs)
    return placed


class KVCacheLayout(Struct, frozen=True):
    """One rank's cache groups, and the sizes of its pages and blocks."""

    page_size: int
    groups: tuple[KVCacheGroup, ...]  # at most one is recurrent
    block_bytes: int = 0  # 0 asks for the least that will do

    def __post_init__(self) -> None:
        if not self.block_bytes:
            force_setattr(self, "block_bytes", max(group.min_block_bytes(self.page_size) for group in self.groups))

    @property
    def page_blocks(self) -> int:
        """The blocks that one page takes in all groups together."""
        return sum(group.width for group in self.groups if not group.recurrent)

    def tokens_in(self, blocks: int) -> int:
        """For reports, the tokens whose full pages would fill these blocks. Windows do not grow with a request."""
        full = sum(group.width for group in self.groups if not group.recurrent and group.window is None)
        return cdiv(blocks * self.page_size, full or self.page_blocks)

    @property
    def state_blocks(self) -> int:
        return sum(group.width for group in self.groups if group.recurrent)

    def pages(self, start: int, end: int) -> range:
        """The pages that hold the tokens from `start` up to `end`."""
        return range(start // self.page_size, cdiv(end, self.page_size)) if start < end else range(0)

    def resumable_pages(
        self, present: Sequence[bytes], goal: int | None = None, known: int = 0, reader_page_size: int = 0
    ) -> int:
        """The most pages of a prefix that lack no entry which is needed to go on from `goal`, or else from their end.

        `present` has a flag for each group and page. The reader needs nothing of the first `known` tokens, and can use
        only whole pages of its own size.
        """
        size, grain = self.page_size, reader_page_size or self.page_size
        pages, step = len(present[0]), math.lcm(size, grain) // size
        while (pages := pages - pages % step) * size > known:
            position = pages * size if goal is None else goal
            holes = [
                hole
                for group, flags in zip(self.groups, present, strict=True)
                if (hole := flags.find(0, max(known, group.first_read(position, grain)) // size, pages)) >= 0
            ]
            if not holes:
                return pages
            pages = min(holes)  # every prefix that has this page needs it too
        return 0

    def needed_pages(self, start: int, end: int, goal: int | None = None, reader_page_size: int = 0) -> list[range]:
        """For each group, the pages from `start` up to `end` that are needed to go on from `goal`, or from `end`."""
        position, size = end if goal is None else goal, self.page_size
        firsts = (max(start, group.first_read(position, reader_page_size or size)) for group in self.groups)
        return [range(min(first, end) // size, end // size) for first in firsts]

    def blocks_for(self, tokens: int) -> int:
        """The blocks that a request of this length holds."""
        pages = cdiv(tokens, self.page_size)
        paged = (group for group in self.groups if not group.recurrent)
        return self.state_blocks + sum(g.width * min(pages, g.max_pages(self.page_size) or pages) for g in paged)

    def longest_request(self, blocks: int, limit: int) -> int:
        """The most tokens that a pool can serve. It needs room for a second state, from which the first is copied."""
        return max(0, bisect_right(range(limit + 1), blocks - self.state_blocks, key=self.blocks_for) - 1)

    def offsets(self, group: KVCacheGroup, field: CacheField) -> NDArray[np.int64]:
        """Where each [head, layer, part] begins, with an entry's blocks laid end to end."""
        slab_bytes = field.slots(group.entry_tokens(self.page_size)) * field.token_bytes
        offsets = [np.empty((len(field.heads), 0, field.parts), np.int64)]
        for block, offset_bytes, layers in group.runs(self.page_size, field):
            slabs = np.arange(len(field.heads) * layers * field.parts).reshape(-1, layers, field.parts)
            offsets.append(block * self.block_bytes + offset_bytes + slabs * slab_bytes)
        return np.concatenate(offsets, axis=1)


class Extent(Struct, frozen=True, array_like=True):
    """The tokens from `start` up to `end` of one group, and the blocks of their entries."""

    start: int
    end: int
    blocks: tuple[int, ...]


_FAIR_PADDING = 0.05


def padding(layout: KVCacheLayout) -> float:
    """The share of a block that is lost, in the group that fits worst."""

    def used_bytes(group: KVCacheGroup) -> float:
        tokens = group.entry_tokens(layout.page_size)
        return sum(len(field.layers) * field.layer_bytes(1) * tokens / field.ratio for field in group.fields)

    return max(1 - used_bytes(group) / (group.width * layout.block_bytes) for group in layout.groups)


def pack(page_size: int, groups: Sequence[KVCacheGroup], align_bytes: int) -> KVCacheLayout:
    """Chooses the block size: a page of the first group, or a little more if another group then fits much better."""
    first = _fit(page_size, groups, groups[0].entry_bytes(page_size), align_bytes)
    if padding(first) <= _FAIR_PADDING:
        return first
    narrower = (replace(group, width=group.width - 1) for group in first.groups if group.width > 1)
    others = (_fit(page_size, groups, group.min_block_bytes(page_size), align_bytes) for group in narrower)
    return min((first, *others), key=padding)


def split_stages(layout: KVCacheLayout, stages: Sequence[range], align_bytes: int) -> list[KVCacheLayout]:
    """Each pipeline stage's layout. All share the block tables, so windows widen until they fit every stage's block."""
    parts = [_keep_layers(layout, layers, align_bytes) for layers in stages]
    if len(stages) == 1 or layout.groups[0].window is not None:
        return parts
    size, groups = layout.page_size, list(layout.groups)
    unbounded = (group.min_block_bytes(size) for part in parts for group in part.groups if group.window is None)
    # A layer's fields cannot be parted, unless they have tables of their own.
    layers = (_one_layer_bytes(group, size) for group in groups if group.window is not None)
    block_bytes = max(0, *unbounded, *layers)
    for index, group in enumerate(groups):
        while group.window is not None and any(
            replace(part.groups[index], width=groups[index].width).min_block_bytes(size) > block_bytes for part in parts
        ):
            groups[index] = replace(group, width=groups[index].width + 1)
    return [_keep_layers(KVCacheLayout(size, tuple(groups)), layers, align_bytes) for layers in stages]


def _one_layer_bytes(group: KVCacheGroup, page_size: int) -> int:
    sizes = [field.layer_bytes(page_size) for field in group.fields]
    return max(sizes) if group.fields[0].has_own_table else sum(sizes)


def _keep_layers(layout: KVCacheLayout, layers: range, align_bytes: int) -> KVCacheLayout:
    groups = tuple(
        replace(g, fields=tuple(replace(f, layers=tuple(n for n in f.layers if n in layers)) for f in g.fields))
        for g in layout.groups
    )
    return _aligned(KVCacheLayout(layout.page_size, groups), align_bytes)


def _fit(page_size: int, groups: Sequence[KVCacheGroup], block_bytes: int, align_bytes: int) -> KVCacheLayout:
    block_bytes += -block_bytes % align_bytes
    widened = []
    for group in groups:
        group = replace(group, width=cdiv(group.entry_bytes(page_size), block_bytes))
        counts = [len(field.layers) for field in group.fields]  # a page is cut no finer
        layers = sum(counts) if any(field.has_own_table for field in group.fields) else max(counts)
        while group.min_block_bytes(page_size) > block_bytes and group.width < layers:
            group = replace(group, width=group.width + 1)
        widened.append(group)
    return _aligned(KVCacheLayout(page_size, tuple(widened)), align_bytes)


def _aligned(layout: KVCacheLayout, align_bytes: int) -> KVCacheLayout:
    return replace(layout, block_bytes=layout.block_bytes + -layout.block_bytes % align_bytes)
