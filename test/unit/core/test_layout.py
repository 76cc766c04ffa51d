"""`intersect` against a model that names every byte."""

from itertools import islice, product
from random import Random

import pytest

from baton.core.kv_cache.copies import intersect
from baton.core.kv_cache.layout import FIRST_BLOCK, CacheField, Extent, KVCacheGroup, KVCacheLayout

GROUPS, STATE = 3, 2


def draw_range(rng):
    start = rng.randrange(3)
    return tuple(range(start, rng.randint(start + 1, 4)))


def draw_layout(rng, shapes):
    """Either side may lack a field, as when only one has a draft."""
    groups = []
    for group in range(GROUPS):
        names = rng.sample(list(shapes), rng.randint(1, len(shapes)))
        fields = tuple(CacheField(name, draw_range(rng), draw_range(rng), *shapes[name]) for name in names)
        groups.append(KVCacheGroup(str(group), fields, recurrent=group == STATE, width=rng.randint(1, 3)))
    return KVCacheLayout(rng.choice([1, 2, 4, 6, 16]), tuple(groups))


def draw_extents(rng, layout, ranges):
    blocks = iter(rng.sample(range(FIRST_BLOCK, 300), 200))
    counts = [group.width * len(layout.pages(*tokens)) for group, tokens in zip(layout.groups, ranges, strict=True)]
    return [Extent(*tokens, tuple(islice(blocks, count))) for tokens, count in zip(ranges, counts, strict=True)]


def bytes_of_entry(layout, group):
    """For each block of an entry, what its bytes are: (slot, field, head, layer, part, byte), or None for a gap."""
    slots = range(1 if group.recurrent else layout.page_size)
    runs = [[] for _ in range(1 if group.recurrent else group.width)]
    for field in group.fields:
        each = -(-len(field.layers) // len(runs))
        for number, run in enumerate(runs):
            layers = (*field.layers, *[None] * each * len(runs))[number * each : (number + 1) * each]
            axes = product(field.heads, layers, range(field.parts), slots, range(field.token_bytes))
            run += [None if n is None else (slot, field.name, head, n, part, b) for head, n, part, slot, b in axes]
    size = layout.block_bytes
    return [runs[0][n * size : (n + 1) * size] for n in range(group.width)] if group.recurrent else runs


def addresses(layout, extents):
    """The offset of each byte of the extents' entries, by (token, group, field, head, layer, part, byte)."""
    found = {}
    for group, extent in zip(layout.groups, extents, strict=True):
        size, contents = 1 if group.recurrent else layout.page_size, bytes_of_entry(layout, group)
        for number, block in enumerate(extent.blocks):
            first_token = (extent.start // size + number // group.width) * size
            for offset, name in enumerate(contents[number % group.width], block * layout.block_bytes):
                if name is not None:
                    found[first_token + name[0], int(group.name), *name[1:]] = offset
    return found


@pytest.mark.parametrize("seed", range(200))
def test_the_copies_move_each_shared_byte_once_and_nothing_else(seed):
    rng = Random(seed)
    shapes = {name: (rng.randint(1, 2), rng.randint(1, 3)) for name in ("kv", "draft")}
    source, target = draw_layout(rng, shapes), draw_layout(rng, shapes)
    ranges = [sorted((rng.randrange(30), rng.randrange(30))) for _ in range(GROUPS)]
    ranges[STATE][0] = max(0, ranges[STATE][1] - 1)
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
    source, target = (
        KVCacheLayout(16, (KVCacheGroup("full", (CacheField("kv", (0, 1), h, 2, 8),)),)) for h in ((0, 1, 2, 3), heads)
    )
    copies = intersect(source, [Extent(0, 40, (9, 5, 2))], target, [Extent(0, 40, (3, 7, 4))])
    assert copies[:, 2].tolist() == [target.block_bytes] * 3
