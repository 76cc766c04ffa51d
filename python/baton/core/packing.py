"""Chooses the size of a block, and with it how many an entry of each group takes."""

from collections.abc import Sequence

from msgspec.structs import replace

from baton.core.layout import CacheGroup, Layout

_FAIR_PADDING = 0.05


def padding(layout: Layout) -> float:
    """The share of a block that is lost, in the group that fits worst."""
    return max(1 - g.entry_bytes(layout.page_size) / (g.width * layout.block_bytes) for g in layout.groups)


def pack(page_size: int, groups: Sequence[CacheGroup], align_bytes: int) -> Layout:
    """A block is a page of the first group, or a little more if another group then fits much better."""
    first = _fit(page_size, groups, groups[0].entry_bytes(page_size), align_bytes)
    if padding(first) <= _FAIR_PADDING:
        return first
    narrower = (replace(group, width=group.width - 1) for group in first.groups if group.width > 1)
    others = (_fit(page_size, groups, group.least_block_bytes(page_size), align_bytes) for group in narrower)
    return min((first, *others), key=padding)


def keep_layers(layout: Layout, layers: range, align_bytes: int) -> Layout:
    """A pipeline stage's part. The widths stay, since all stages share one set of block tables."""
    groups = tuple(
        replace(g, fields=tuple(replace(f, layers=tuple(n for n in f.layers if n in layers)) for f in g.fields))
        for g in layout.groups
    )
    return _aligned(Layout(layout.page_size, groups), align_bytes)


def _fit(page_size: int, groups: Sequence[CacheGroup], block_bytes: int, align_bytes: int) -> Layout:
    block_bytes += -block_bytes % align_bytes
    widened = []
    for group in groups:
        group = replace(group, width=-(-group.entry_bytes(page_size) // block_bytes))
        layers = max(len(field.layers) for field in group.fields)  # a page is cut no finer
        while group.least_block_bytes(page_size) > block_bytes and group.width < layers:
            group = replace(group, width=group.width + 1)
        widened.append(group)
    return _aligned(Layout(page_size, tuple(widened)), align_bytes)


def _aligned(layout: Layout, align_bytes: int) -> Layout:
    return replace(layout, block_bytes=layout.block_bytes + -layout.block_bytes % align_bytes)
