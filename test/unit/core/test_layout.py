"""`intersect` against a model that names every byte."""

from itertools import islice, product
from random import Random

import pytest
from msgspec.structs import replace

from baton.core.kv_cache.copies import intersect
from baton.core.kv_cache.layout import FIRST_BLOCK, CacheField, Extent, KVCacheGroup, KVCacheLayout

GROUPS, COMPRESSED, STATE = 3, 1, 2


def draw_range(rng):
    start = rng.randrange(3)
    return tuple(range(start, rng.randint(start + 1, 4)))


def draw_layout(rng, shapes, ratios):
    """Either side may lack a field, as when only one has a draft."""
    groups = []
    for group in range(GROUPS):
        names = rng.sample(list(shapes), rng.randint(1, len(shapes)))
        fields = tuple(CacheField(name, draw_range(rng), draw_range(rng), *shapes[name]) for name in names)
        if group == COMPRESSED:
            fields = tuple(replace(field, ratio=ratios[field.name], has_own_table=True) for field in fields)
        groups.append(KVCacheGroup(str(group), fields, recurrent=group == STATE, width=rng.randint(1, 3)))
    return KVCacheLayout(rng.choice([1, 2, 4, 6, 16]), tuple(groups))


def draw_extents(rng, layout, ranges):
    blocks = iter(rng.sample(range(FIRST_BLOCK, 300), 200))
    counts = [group.width * len(layout.pages(*tokens)) for group, tokens in zip(layout.groups, ranges, strict=True)]
    return [Extent(*tokens, tuple(islice(blocks, count))) for tokens, count in zip(ranges, counts, strict=True)]


def bytes_of_entry(layout, group, first_token):
    """For each block of an entry, what its bytes are: (token, field, head, layer, part, byte), or None for a gap."""
    tokens = range(first_token, first_token + group.entry_tokens(layout.page_size))
    size = layout.block_bytes
    entry = [None] * size * group.width
    for field in group.fields:
        layers = iter(field.layers)
        slots = [-1 - first_token - n for n in range(field.slots(len(tokens)))]  # negative where none lies
        for token in tokens:
            if (token + 1) % field.ratio == 0:
                slots[(token - first_token) // field.ratio] = token
        for run in group.runs(layout.page_size, field):
            axes = product(field.heads, islice(layers, run.layers), range(field.parts), slots, range(field.token_bytes))
            names = [(token, field.name, head, layer, part, byte) for head, layer, part, token, byte in axes]
            start = run.block * size + run.offset_bytes
            assert entry[start : start + len(names)] == [None] * len(names), "fields overlap, or leave the entry"
            assert group.recurrent or run.offset_bytes + len(names) <= size, "a page is cut within a layer"
            entry[start : start + len(names)] = names
        assert next(layers, None) is None
    return [entry[n * size : (n + 1) * size] for n in range(group.width)]


def addresses(layout, extents):
    """The offset of each byte of the extents' entries, by (token, group, field, head, layer, part, byte)."""
    found = {}
    for group, extent in zip(layout.groups, extents, strict=True):
        size, blocks = group.entry_tokens(layout.page_size), iter(extent.blocks)
        for entry in range(len(extent.blocks) // group.width):
            for contents in bytes_of_entry(layout, group, (extent.start // size + entry) * size):
                for offset, name in enumerate(contents, next(blocks) * layout.block_bytes):
                    if name is not None:
                        found[name[0], int(group.name), *name[1:]] = offset
    return found


@pytest.mark.parametrize("seed", range(200))
def test_the_copies_move_each_shared_byte_once_and_nothing_else(seed):
    rng = Random(seed)
    shapes = {name: (rng.randint(1, 2), rng.randint(1, 3)) for name in ("kv", "draft")}
    ratios = {name: rng.choice([1, 2, 3, 4, 8]) for name in shapes}
    source, target = draw_layout(rng, shapes, ratios), draw_layout(rng, shapes, ratios)
    ranges = [sorted((rng.randrange(30), rng.randrange(30))) for _ in range(GROUPS)]
    ranges[STATE][0] = max(0, ranges[STATE][1] - 1)
    sources, targets = draw_extents(rng, source, ranges), draw_extents(rng, target, ranges)

    held, wanted = addresses(source, sources), addresses(target, targets)
    copies = intersect(source, sources, target, targets).tolist()
    moved = [(start + byte, end + byte) for start, end, size in copies for byte in range(size)]
    shared = held.keys() & wanted.keys()
    if source.page_size != target.page_size:  # equal pages travel whole
        shared = {name for name in shared if name[0] in range(*ranges[name[1]])}
    assert sorted(moved) == sorted((held[name], wanted[name]) for name in shared)


@pytest.mark.parametrize("heads", [(0, 1, 2, 3), (2, 3)])
def test_a_page_or_a_ranks_share_of_its_heads_travels_as_one_piece(heads):
    source, target = (
        KVCacheLayout(16, (KVCacheGroup("full", (CacheField("kv", (0, 1), h, 2, 8),)),)) for h in ((0, 1, 2, 3), heads)
    )
    copies = intersect(source, [Extent(0, 40, (9, 5, 2))], target, [Extent(0, 40, (3, 7, 4))])
    assert copies[:, 2].tolist() == [target.block_bytes] * 3
