"""`intersect` against a model that names every byte."""

from itertools import product
from random import Random

import pytest

from baton.core.layout import FIRST_BLOCK, CacheGroup, Extent, Field, Layout, intersect

GROUPS = 2


def draw_range(rng):
    start = rng.randrange(3)
    return tuple(range(start, rng.randint(start + 1, 4)))


def draw_layout(rng, shapes):
    """Either side may lack a field, as when only one has a draft."""
    groups = []
    for group in range(GROUPS):
        names = rng.sample(list(shapes), rng.randint(1, len(shapes)))
        fields = tuple(Field(name, draw_range(rng), draw_range(rng), *shapes[name]) for name in names)
        groups.append(CacheGroup(str(group), fields))
    return Layout(rng.choice([1, 2, 4, 6, 16]), tuple(groups))


def draw_extents(rng, layout, ranges):
    blocks = iter(rng.sample(range(FIRST_BLOCK, 100), 80))
    return [Extent(start, end, tuple(next(blocks) for _ in layout.pages(start, end))) for start, end in ranges]


def addresses(layout, extents):
    """The offset of each byte of the extents' pages, by (token, group, field, head, layer, part, byte)."""
    size, found = layout.page_size, {}
    for group, extent in zip(layout.groups, extents, strict=True):
        for page, block in enumerate(extent.blocks, extent.start // size):
            offset = block * layout.block_bytes
            for field in group.fields:
                axes = field.heads, field.layers, range(field.parts), range(size), range(field.token_bytes)
                for head, layer, part, slot, byte in product(*axes):
                    found[page * size + slot, int(group.name), field.name, head, layer, part, byte] = offset
                    offset += 1
    return found


@pytest.mark.parametrize("seed", range(200))
def test_the_copies_move_each_shared_byte_once_and_nothing_else(seed):
    rng = Random(seed)
    shapes = {name: (rng.randint(1, 2), rng.randint(1, 3)) for name in ("kv", "draft")}
    source, target = draw_layout(rng, shapes), draw_layout(rng, shapes)
    ranges = [sorted((rng.randrange(30), rng.randrange(30))) for _ in range(GROUPS)]
    sources, targets = draw_extents(rng, source, ranges), draw_extents(rng, target, ranges)

    held, wanted = addresses(source, sources), addresses(target, targets)
    shared = held.keys() & wanted.keys()
    if source.page_size != target.page_size:  # equal pages travel whole
        shared = {name for name in shared if name[0] in range(*ranges[name[1]])}
    copies = intersect(source, sources, target, targets).tolist()
    moved = [(start + byte, end + byte) for start, end, size in copies for byte in range(size)]
    assert sorted(moved) == sorted((held[name], wanted[name]) for name in shared)


@pytest.mark.parametrize("heads", [(0, 1, 2, 3), (2, 3)])
def test_a_page_or_a_ranks_share_of_its_heads_travels_as_one_piece(heads):
    source, target = (Layout(16, (CacheGroup("full", (Field("kv", (0, 1), h, 2, 8),)),)) for h in ((0, 1, 2, 3), heads))
    copies = intersect(source, [Extent(0, 40, (9, 5, 2))], target, [Extent(0, 40, (3, 7, 4))])
    assert copies[:, 2].tolist() == [target.block_bytes] * 3
