"""Hand-offs between all small topologies, on the layouts of real families, against a model that names every byte."""

from functools import cache
from itertools import product
from random import Random

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from baton.core.handoff.protocol import VERSION
from baton.core.kv_cache.copies import intersect, left_to_others, overlaps
from baton.core.kv_cache.layout import FIRST_BLOCK, Extent
from baton.disaggregation.identity import Identity, PeerError, check_compatible
from baton.models.architecture import GatedDeltaConfig, LayerKind, MlaConfig, ModelConfig
from baton.models.hf_config import RopeConfig
from baton.models.mixers import CacheTypes, cache_layout
from baton.parallel.topology import Topology

FULL, WINDOW, RECURRENT = LayerKind
TOPOLOGIES = [Topology(tp, pp) for tp in (1, 2, 4) for pp in (1, 2, 3)]
PAGE_SIZES = [(4, 4), (4, 6), (8, 2), (2, 4)]
START, END = 5, 15  # neither is at the edge of a page
UNIT = 4  # bytes; every size here is a multiple
UNWRITTEN = -1


def model(*layer_kinds, kv_heads=2, **others):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "context_length"), 64)
    heads = {"num_heads": 8, "num_kv_heads": kv_heads, "head_dim": 2, "rotary_dim": 2, "attention_scale": 1}
    rest = {"rms_norm_eps": 1e-6, "rope": RopeConfig(), "tie_word_embeddings": False, "eos_token_ids": ()}
    return ModelConfig(layer_kinds=layer_kinds, **sizes, **heads, **rest, **others)


MODELS = {
    "dense": model(*[FULL] * 4, kv_heads=4),
    "window": model(WINDOW, WINDOW, FULL, WINDOW, WINDOW, FULL, WINDOW, sliding_window=7),
    "latent": model(
        *[FULL] * 4,
        kv_heads=1,
        attention_layer="baton.models.decoder.mla:MlaAttention",
        mla=MlaConfig(None, 6, 2, 2, interleaved=True),
    ),
    "hybrid": model(
        RECURRENT,
        RECURRENT,
        FULL,
        RECURRENT,
        FULL,
        recurrent_layer="baton.models.decoder.gated_delta_net:GatedDeltaNet",
        delta=GatedDeltaConfig(2, 4, 4, 6, 3),
    ),
}


@cache
def layouts(name, topology, page_size):
    types = CacheTypes(torch.bfloat16, torch.bfloat16, torch.float32)
    return tuple(cache_layout(MODELS[name], rank_info, types, page_size) for rank_info in topology.rank_infos)


@cache
def extents(layout):
    """All ranks of a worker get the same. Blocks run backwards, so that no two adjoin by luck."""
    blocks, made = iter(range(FIRST_BLOCK + 99, FIRST_BLOCK, -1)), []
    for group in layout.groups:
        start = max(START, group.first_needed(END))
        count = group.width * (1 if group.recurrent else len(layout.pages(start, END)))
        made.append(Extent(start, END, tuple(next(blocks) for _ in range(count))))
    return tuple(made)


@cache
def kv_pool(layout):
    """For each unit of a rank's memory, a number that names what it holds, and whether the extents cover that."""
    names = np.full((FIRST_BLOCK + 100) * layout.block_bytes // UNIT, UNWRITTEN)
    covered = np.zeros(len(names), bool)
    for index, (group, extent) in enumerate(zip(layout.groups, extents(layout), strict=True)):
        size, blocks = group.entry_tokens(layout.page_size), np.reshape(extent.blocks, (-1, group.width))
        for number, field in enumerate(group.fields):
            shape = len(blocks), len(field.heads), len(field.layers), field.parts, size, field.token_bytes // UNIT
            entry, head, layer, part, slot, unit = np.indices(shape).reshape(len(shape), -1)
            within = layout.offsets(group, field)[head, layer, part] + slot * field.token_bytes + unit * UNIT
            column, offset = np.divmod(within, layout.block_bytes)
            where = (blocks[entry, column] * layout.block_bytes + offset) // UNIT
            token = (extent.start // size + entry) * size + slot
            heads, layers = np.array(field.heads)[head], np.array(field.layers, int)[layer]
            names[where] = np.ravel_multi_index((index, number, heads, layers, part, token, unit), [64] * 7)
            covered[where] = (extent.start <= token) & (token < extent.end)
    return names, covered


def reads(sources, target, turn):
    """The copies that a rank makes from each rank of its peer, as its reader plans them."""
    return {
        rank: intersect(source, extents(source), target, extents(target), left_to_others(sources, rank, turn))
        for rank, source in enumerate(sources)
        if overlaps(source, target)
    }


def units(copies, side):
    assert not (copies % UNIT).any()
    starts, counts = copies[:, side] // UNIT, copies[:, 2] // UNIT
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def pairs(name, shift=0):
    """Each pair of topologies, with the page sizes in turn."""
    for number, (prefill, decode) in enumerate(product(TOPOLOGIES, repeat=2), shift):
        sizes = PAGE_SIZES[number % len(PAGE_SIZES)]
        yield layouts(name, prefill, sizes[0]), layouts(name, decode, sizes[1])


def check_each_byte_comes_once_and_from_the_right_place(sources, target, turn):
    wanted, covered = kv_pool(target)
    got, writes = np.full_like(wanted, UNWRITTEN), np.zeros_like(wanted)
    for rank, copies in reads(sources, target, turn).items():
        got[units(copies, 1)] = kv_pool(sources[rank])[0][units(copies, 0)]
        np.add.at(writes, units(copies, 1), 1)
    assert covered.any() and (writes[covered] == 1).all() and writes.max() == 1
    assert (got == wanted)[writes > 0].all() and (wanted[writes > 0] != UNWRITTEN).all()


@pytest.mark.parametrize("name", MODELS)
def test_one_rank_of_each_pair_gets_its_bytes(name):
    rng = Random(name)
    for sources, targets in pairs(name):
        check_each_byte_comes_once_and_from_the_right_place(sources, rng.choice(targets), rng.randrange(4))


@pytest.mark.stage("integration")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shift", range(len(PAGE_SIZES)))
def test_every_rank_of_each_pair_gets_its_bytes_at_all_page_sizes(name, shift):
    for sources, targets in pairs(name, shift):
        for turn, target in enumerate(targets, shift):
            check_each_byte_comes_once_and_from_the_right_place(sources, target, turn)


@pytest.mark.parametrize(("name", "twins"), [("latent", 4), ("window", 2), ("hybrid", 2), ("dense", 1)])
@pytest.mark.parametrize("pp", [1, 2])
def test_the_ranks_that_hold_a_field_alike_give_it_in_turn(name, twins, pp):
    sources, (target,) = layouts(name, Topology(4, pp), 4), layouts(name, Topology(), 4)
    given = np.array([[copies[:, 2].sum() for copies in reads(sources, target, turn).values()] for turn in range(4)])
    assert (given.sum(axis=1) == (kv_pool(target)[0] != UNWRITTEN).sum() * UNIT).all()
    for stage in np.split(given, pp, axis=1):
        assert len(set(stage.sum(axis=0))) == 1, "over the turns, each rank of a stage gives as much as another"
        assert ((stage == stage.max()).sum(axis=1) == 4 // twins).all()


@pytest.mark.parametrize("name", ["dense", "window", "latent"])
def test_a_slice_of_heads_travels_in_pieces_of_a_page_of_a_heads_layers_or_more(name):
    """Those layers, that is, which lie side by side in a block on both sides."""
    for prefill, decode in product(TOPOLOGIES, repeat=2):
        sources, targets = layouts(name, prefill, 4), layouts(name, decode, 4)
        target = targets[len(targets) // 2]
        for rank, copies in reads(sources, target, 0).items():
            least = min(run_bytes(*groups) for groups in zip(sources[rank].groups, target.groups, strict=True))
            assert (copies[:, 2] >= least).all()


def run_bytes(held, wanted):
    """Of the shortest such run of a group."""
    blocks = []
    for group in (held, wanted):
        (field,) = group.fields
        numbers = [run.block for run in group.runs(4, field) for _ in range(run.layers)]
        blocks.append(dict(zip(field.layers, numbers, strict=True)))
    runs = [(blocks[0][layer], blocks[1][layer]) for layer in blocks[0].keys() & blocks[1].keys()]
    return min(map(runs.count, runs), default=np.inf) * held.fields[0].parts * 4 * held.fields[0].token_bytes


def identity(ranks):
    return Identity(VERSION, 1, {}, tuple(ranks))


@pytest.mark.parametrize("name", MODELS)
def test_all_these_pairs_are_compatible(name):
    for sources, targets in pairs(name):
        check_compatible(identity(targets), identity(sources))


def with_group(layout, **changes):
    return replace(layout, groups=(replace(layout.groups[0], **changes), *layout.groups[1:]))


def with_field(layout, **changes):
    return with_group(layout, fields=(replace(layout.groups[0].fields[0], **changes),))


def everywhere(change, **changes):
    return lambda ranks: [change(layout, **changes) for layout in ranks]


def on_the_last(change, **changes):
    """It holds heads 2 and 3 of layers 2 and 3."""
    return lambda ranks: [*ranks[:-1], change(ranks[-1], **changes)]


SPOILED = {
    "no ranks": lambda ranks: [],
    "a rank is missing": lambda ranks: ranks[:-1],
    "a head is missing": on_the_last(with_field, heads=(2,)),
    "a layer is missing": on_the_last(with_field, layers=(3,)),
    "heads overlap": on_the_last(with_field, heads=(1, 2, 3)),
    "layers overlap": on_the_last(with_field, layers=(1, 2, 3)),
    "an overlap makes up for a gap": on_the_last(with_field, heads=(1, 2)),
    "a head comes twice": on_the_last(with_field, heads=(2, 3, 3)),
    "a stray head": on_the_last(with_field, heads=(2, 3, 4)),
    "ranks differ in page size": on_the_last(replace, page_size=2),
    "ranks differ in width": on_the_last(with_group, width=2),
    "a rank has no groups": on_the_last(replace, groups=()),
    "no groups": everywhere(replace, groups=()),
    "another window": everywhere(with_group, window=5),
    "another size of token": everywhere(with_field, token_bytes=8),
    "a negative size of token": everywhere(with_field, token_bytes=-4),
    "empty pages": everywhere(replace, page_size=0),
    "negative pages": everywhere(replace, page_size=-4),
    "vast pages": everywhere(replace, page_size=2**21, block_bytes=2**39),
    "no width": everywhere(with_group, width=0),
    "a vast width": everywhere(with_group, width=2**40),
    "blocks too small for their fields": everywhere(replace, block_bytes=16),
    "vast blocks": everywhere(replace, block_bytes=2**62),
    "vastly many slabs": everywhere(with_field, heads=tuple(range(2**12)), layers=tuple(range(2**12))),
}


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_a_layout_with_gaps_or_overlaps_or_absurd_sizes_is_refused(spoil):
    ours = identity(layouts("dense", Topology(), 4))
    # With blocks this roomy, nothing is refused only because it does not fit.
    theirs = [replace(layout, block_bytes=2**32) for layout in layouts("dense", Topology(2, 2), 4)]
    check_compatible(ours, identity(theirs))
    with pytest.raises(PeerError, match="lays its cache out"):
        check_compatible(ours, identity(spoil(theirs)))
