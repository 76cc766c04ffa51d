"""The byte copies that carry KV cache from one layout to another, whatever their page sizes and topologies."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from baton.core.kv_cache.layout import CacheField, Extent, KVCacheLayout

Copies = NDArray[np.int64]  # rows of (source offset, target offset, size), in bytes


def overlaps(source: KVCacheLayout, target: KVCacheLayout) -> bool:
    return any(
        held.name == wanted.name and {*held.heads} & {*wanted.heads} and {*held.layers} & {*wanted.layers}
        for groups in zip(source.groups, target.groups, strict=True)
        for held, wanted in product(*(group.fields for group in groups))
    )


def left_to_others(ranks: Sequence[KVCacheLayout], rank: int, turn: int) -> frozenset[CacheField]:
    """The fields that several ranks hold alike, and that it is not this one's turn to give."""
    holders = {
        field: [other for other, layout in enumerate(ranks) if field in layout.groups[number].fields]
        for number, group in enumerate(ranks[rank].groups)
        for field in group.fields
    }
    return frozenset(field for field, ranks_alike in holders.items() if ranks_alike[turn % len(ranks_alike)] != rank)


def intersect(
    source: KVCacheLayout,
    sources: Sequence[Extent],
    target: KVCacheLayout,
    targets: Sequence[Extent],
    skipped: frozenset[CacheField] = frozenset(),
) -> Copies:
    """The copies that move what both layouts hold of the extents' tokens, but for the source's `skipped` fields."""
    copies = [np.empty((0, 3), np.int64)]
    block_bytes = np.array([source.block_bytes, target.block_bytes])
    for group, extents in enumerate(zip(sources, targets, strict=True)):
        if extents[0].start == extents[0].end or skipped.issuperset(source.groups[group].fields):
            continue
        sizes = [layout.groups[group].entry_tokens(layout.page_size) for layout in (source, target)]
        cuts = _cuts(extents[0], *sizes)
        starts = cuts[:-1]
        # For each side, the blocks of the entry in which each run of tokens lies.
        blocks = [
            np.array(extent.blocks, np.int64).reshape(-1, layout.groups[group].width)[
                starts // size - extent.start // size
            ]
            for layout, extent, size in zip((source, target), extents, sizes, strict=True)
        ]
        period = 1 if sizes[0] == sizes[1] else math.lcm(*(field.ratio for field in source.groups[group].fields))
        shapes = np.stack([starts % sizes[0], starts % sizes[1], np.diff(cuts), starts % period], axis=1)
        for shape in set(map(tuple, shapes.tolist())):
            pattern = _pattern(source, target, group, skipped, *shape)
            columns, offsets = np.divmod(pattern[:, :2], block_bytes)
            runs = (shapes == shape).all(axis=1)
            ends = [blocks[side][runs][:, columns[:, side]] * block_bytes[side] + offsets[:, side] for side in (0, 1)]
            copies.append(np.stack(np.broadcast_arrays(*ends, pattern[:, 2]), axis=-1).reshape(-1, 3))
    return coalesce(np.concatenate(copies))


def _cuts(extent: Extent, *page_sizes: int) -> NDArray[np.int64]:
    """Splits an extent into runs of tokens that cross no page boundary on either side."""
    start, end = extent.start, extent.end
    if len(set(page_sizes)) == 1:
        # A whole page travels as one piece, and a part of one as a piece for every head and layer.
        start, end = start - start % page_sizes[0], end + -end % page_sizes[0]
    boundaries = [np.arange(start + -start % size, end, size) for size in page_sizes]
    return np.unique(np.concatenate([[start, end], *boundaries])).astype(np.int64)


@lru_cache(maxsize=1024)
def _pattern(
    source: KVCacheLayout,
    target: KVCacheLayout,
    group: int,
    skipped: frozenset[CacheField],
    source_token: int,
    target_token: int,
    tokens: int,
    phase: int,
) -> Copies:
    """The copies for one run of tokens, with offsets counted through its two entries. None crosses a block's end.

    Between unequal pages, `phase` is the run's position modulo every compress ratio.
    """
    wanted_fields = {field.name: field for field in target.groups[group].fields}
    pieces = [np.empty((0, 3), np.int64)]
    for held in source.groups[group].fields:
        if held not in skipped and (wanted := wanted_fields.get(held.name)) is not None:
            lead = (
                0 if source.page_size == target.page_size else -(phase + 1) % held.ratio
            )  # to the first that ends one
            sources, targets = (
                _shared_offsets(layout, group, own, other) + (token + lead) // held.ratio * held.token_bytes
                for layout, own, other, token in (
                    (source, held, wanted, source_token),
                    (target, wanted, held, target_token),
                )
            )
            size = held.slots(tokens - lead) * held.token_bytes
            pieces.append(np.stack([sources, targets, np.full_like(sources, size)], axis=1))
    copies = np.concatenate(pieces)
    copies = coalesce(copies[np.argsort(copies[:, 0])])
    return _cut_at_blocks(_cut_at_blocks(copies, 0, source.block_bytes), 1, target.block_bytes)


def _shared_offsets(layout: KVCacheLayout, group: int, field: CacheField, other: CacheField) -> NDArray[np.int64]:
    offsets = layout.offsets(layout.groups[group], field)
    return offsets[np.isin(field.heads, other.heads)][:, np.isin(field.layers, other.layers)].ravel()


def _cut_at_blocks(copies: Copies, side: int, block_bytes: int) -> Copies:
    starts, ends = copies[:, side], copies[:, side] + copies[:, 2]
    counts = (ends - 1) // block_bytes - starts // block_bytes + 1
    owner = np.repeat(np.arange(len(copies)), counts)
    block = starts[owner] // block_bytes + np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
    firsts = np.maximum(starts[owner], block * block_bytes)
    pieces = copies[owner] + (firsts - starts[owner])[:, None]
    pieces[:, 2] = np.minimum(ends[owner], (block + 1) * block_bytes) - firsts
    return np.asarray(pieces, np.int64)


def coalesce(copies: Copies) -> Copies:
    """A new batch without empty pieces, in which consecutive pieces that adjoin on both sides are one."""
    copies = copies[copies[:, 2] > 0]
    if len(copies) < 2:
        return copies
    continues = (copies[:-1, :2] + copies[:-1, 2:] == copies[1:, :2]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~continues]))
    merged = copies[firsts]
    merged[:, 2] = np.add.reduceat(copies[:, 2], firsts)
    return merged
