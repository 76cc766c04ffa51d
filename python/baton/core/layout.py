"""How cache entries lie in blocks, and the copies that carry them from one layout to another."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

HOLE = 0  # a block of zeros that nobody writes; it stands in a table for an entry that is not held
SINK = 1  # the block that padded rows write to
FIRST_BLOCK = 2


class Field(Struct, frozen=True):
    """One kind of state, stored `[head][layer][part][token][bytes]`. A replicated field has head 0 on every rank."""

    name: str
    layers: tuple[int, ...]  # global numbers, so that pipeline stages can be matched up
    heads: tuple[int, ...]  # likewise global
    parts: int  # 2 for keys and values
    token_bytes: int

    def size_bytes(self, page_size: int) -> int:
        return len(self.heads) * len(self.layers) * self.parts * page_size * self.token_bytes


class CacheGroup(Struct, frozen=True):
    """Fields that share a block table, because one rule says how long they are needed."""

    name: str
    fields: tuple[Field, ...]
    window: int | None = None

    def first_needed(self, position: int) -> int:
        """The earliest token whose entry is needed to go on from `position`."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def offset_bytes(self, field: Field, page_size: int) -> int:
        return sum(earlier.size_bytes(page_size) for earlier in self.fields[: self.fields.index(field)])


class Layout(Struct, frozen=True):
    page_size: int
    groups: tuple[CacheGroup, ...]

    @property
    def block_bytes(self) -> int:
        return max(sum(field.size_bytes(self.page_size) for field in group.fields) for group in self.groups)

    def pages(self, start: int, end: int) -> range:
        """The pages that hold the tokens from `start` up to `end`."""
        return range(start // self.page_size, -(-end // self.page_size)) if start < end else range(0)


class Extent(Struct, frozen=True, array_like=True):
    """The tokens from `start` up to `end` of one group, and the blocks of their pages."""

    start: int
    end: int
    blocks: tuple[int, ...]


def intersect(
    source: Layout, sources: Sequence[Extent], target: Layout, targets: Sequence[Extent]
) -> NDArray[np.int64]:
    """The (source offset, target offset, size) copies that move what both layouts hold of the extents' tokens."""
    copies = [np.empty((0, 3), np.int64)]
    for group, (held, wanted) in enumerate(zip(sources, targets, strict=True)):
        if held.start == held.end:
            continue
        cuts = _cuts(held, source.page_size, target.page_size)
        starts = cuts[:-1]
        origins = np.zeros((len(starts), 3), np.int64)
        for column, (layout, extent) in enumerate(((source, held), (target, wanted))):
            pages = starts // layout.page_size - extent.start // layout.page_size
            origins[:, column] = np.array(extent.blocks, np.int64)[pages] * layout.block_bytes
        shapes = np.stack([starts % source.page_size, starts % target.page_size, np.diff(cuts)], axis=1)
        for shape in np.unique(shapes, axis=0):
            pattern = _pattern(source, target, group, *shape.tolist())
            copies.append((origins[(shapes == shape).all(axis=1), None] + pattern).reshape(-1, 3))
    return coalesce(np.concatenate(copies))


def _cuts(extent: Extent, *page_sizes: int) -> NDArray[np.int64]:
    """Splits an extent into runs of tokens that cross no page boundary on either side."""
    start, end = extent.start, extent.end
    if len(set(page_sizes)) == 1:
        # A whole page travels as one piece, and a part of one as a piece for every head and layer.
        start, end = start - start % page_sizes[0], end + -end % page_sizes[0]
    boundaries = [np.arange(start + -start % size, end, size) for size in page_sizes]
    return np.unique(np.concatenate([[start, end], *boundaries])).astype(np.int64)


@lru_cache(maxsize=256)
def _pattern(
    source: Layout, target: Layout, group: int, source_token: int, target_token: int, tokens: int
) -> NDArray[np.int64]:
    """The copies for one run of tokens, with offsets counted from the start of its two blocks."""
    wanted_fields = {field.name: field for field in target.groups[group].fields}
    copies = [np.empty((0, 3), np.int64)]
    for held in source.groups[group].fields:
        if (wanted := wanted_fields.get(held.name)) is not None:
            sources = _offsets(source, group, held, wanted) + source_token * held.token_bytes
            targets = _offsets(target, group, wanted, held) + target_token * held.token_bytes
            copies.append(np.stack([sources, targets, np.full_like(sources, tokens * held.token_bytes)], axis=1))
    return coalesce(np.concatenate(copies))


def _offsets(layout: Layout, group: int, field: Field, other: Field) -> NDArray[np.int64]:
    """Where in a block each (head, layer, part) that `other` holds too begins."""
    heads = np.flatnonzero(np.isin(field.heads, other.heads))
    layers = np.flatnonzero(np.isin(field.layers, other.layers))
    slabs = (heads[:, None, None] * len(field.layers) + layers[:, None]) * field.parts + np.arange(field.parts)
    origin = layout.groups[group].offset_bytes(field, layout.page_size)
    return np.asarray(origin + slabs.ravel() * layout.page_size * field.token_bytes, np.int64)


def coalesce(copies: NDArray[np.int64]) -> NDArray[np.int64]:
    """A new batch without empty pieces, in which consecutive pieces that adjoin on both sides are one."""
    copies = copies[copies[:, 2] > 0]
    if len(copies) < 2:
        return copies
    continues = (copies[:-1, :2] + copies[:-1, 2:] == copies[1:, :2]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~continues]))
    merged = copies[firsts]
    merged[:, 2] = np.add.reduceat(copies[:, 2], firsts)
    return merged
