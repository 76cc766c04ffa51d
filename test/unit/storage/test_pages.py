"""A PageStore over a folder: what each call answers, between any two topologies and with damaged objects."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from baton.core.kv_cache.layout import DRAFT_PREFIX, CacheField, KVCacheGroup, pack, split_stages
from baton.core.kv_cache.tier_calls import Fault, StoreEntry, TierResult
from baton.storage import objects, pages
from baton.storage.file import FOLDER, FileBackend
from baton.storage.shards import model_id
from support.stages import in_integration
from unit.storage.ranks import GET, PUT, REMOVE, Ranks, file_options, files, flags, hashes, hits, hybrid, plain
from unit.storage.test_format import FIXTURE, PAGES

REGISTRY_KEY = sha256(model_id("tiny", 4) + b"registry").digest()


@pytest.fixture
def options(tmp_path):
    return file_options(tmp_path)


@pytest.fixture
def registry(tmp_path):
    return tmp_path / FOLDER / f"{REGISTRY_KEY.hex()}.kv"


def new_files(folder, action):
    before = set(files(folder))
    assert action().fault is None
    return sorted(set(files(folder)) - before)


def sealed(key, payload):
    return objects.seal(np.frombuffer(bytearray(objects.HEADER_BYTES) + payload, np.uint8), key).tobytes()


def test_this_release_writes_the_fixture(tmp_path, options):
    assert Ranks(options, hybrid(2)).put(PAGES) == TierResult()
    assert {p.name: p.read_bytes() for p in files(tmp_path)} == {p.name: p.read_bytes() for p in FIXTURE.iterdir()}


def random_layouts(model_seed, rng):
    """A random model's layouts, in a random topology, order of fields and padding, with or without a draft."""
    tp, align_bytes, has_draft = rng.choice([1, 2, 3, 4]), rng.choice([1, 16, 100]), rng.random() < 0.3
    stages = [range(*ends) for ends in pairwise([0, *sorted(rng.sample(range(1, 6), rng.randrange(3))), 7])]
    order = rng.choice([1, -1])

    def layout(rank):
        model, groups = Random(model_seed), []
        for window, recurrent in [
            (None, False),
            *model.sample([(9, False), (3, False)], model.randrange(3)),
            (None, True),
        ]:
            fields, own_table = [], model.random() < 0.5
            for name in "abc"[: model.randint(1, 3)]:
                count, layers = model.choice([1, 2, 4, 6]), tuple(sorted(model.sample(range(6), model.randint(1, 6))))
                heads = tuple(range(rank * count // tp, -(-(rank + 1) * count // tp)))
                sizes = model.randint(1, 2), model.randint(1, 90 if recurrent else 9)
                ratio = 1 if recurrent else model.choice([1, 1, 3, 8])
                fields.append(CacheField(name, layers, heads, *sizes, ratio=ratio, has_own_table=own_table))
            if has_draft and not groups:
                fields.append(CacheField(f"{DRAFT_PREFIX}kv", (6,), (rank,), 2, 4))
            groups.append(KVCacheGroup("group", tuple(fields[::order]), window, recurrent))
        return pack(4, groups, align_bytes)

    by_rank = [split_stages(layout(rank), stages, align_bytes) for rank in range(tp)]
    layouts = [layouts[stage] for stage in range(len(stages)) for layouts in by_rank]
    # Ranks share their block tables, also where their shares of the heads differ.
    widths = [max(group.width for group in groups) for groups in zip(*(each.groups for each in layouts), strict=True)]
    return [
        replace(each, groups=tuple(replace(g, width=w) for g, w in zip(each.groups, widths, strict=True)))
        for each in layouts
    ]


@pytest.mark.parametrize("seed", [*range(3), *in_integration(*range(3, 40))])
def test_any_topology_reads_what_any_other_wrote(tmp_path, options, seed):
    rng = Random(seed)
    first, second = (Ranks(options, random_layouts(seed, rng), pages=5) for _ in range(2))
    chain, groups = hashes(5), len(first.layouts[0].groups)
    assert first.put(chain[:2]) == TierResult()
    assert not new_files(tmp_path, lambda: second.put(chain[:2]))
    assert second.put(chain[:4]) == TierResult()
    for ranks in (first, second, Ranks(options, random_layouts(seed, rng), pages=5)):
        assert ranks.find(chain) == ranks.get(chain) == flags(*[1] * 4 * groups, *[0] * groups)
    assert ranks.use(REMOVE, ranks.entries(chain)) == TierResult()
    assert len(files(tmp_path)) == 1


@pytest.mark.parametrize("other", [{"model": "other"}, {"layouts": plain(page_size=8, token_bytes=4)}])
def test_another_model_or_page_size_is_a_miss(options, other):
    Ranks(options, plain()).put(hashes(1))
    assert Ranks(options, **{"layouts": plain()} | other).get(hashes(1)) == flags(0)


def test_a_field_that_all_ranks_hold_is_written_once_and_by_each_in_turn(tmp_path, options):
    ranks = Ranks(options, plain() * 4, pages=32)
    stores, written = ranks.stores, []
    for store in stores:
        ranks.stores = [store]
        written.append(len(new_files(tmp_path, lambda: ranks.put(hashes(32)))))
    ranks.stores = stores
    assert sum(written) == 32 and min(written) > 0
    assert ranks.get(hashes(32)) == hits(32)


def test_only_a_missing_full_entry_ends_the_prefix(options):
    ranks, chain = Ranks(options, hybrid(2)), hashes(4)
    ranks.put(chain)
    ranks.use(REMOVE, [StoreEntry(chain[0], 1), StoreEntry(chain[1], 2), StoreEntry(chain[2], 0)])
    assert ranks.find(chain) == ranks.get(chain) == flags(1, 0, 1, 1, 1, 0, 0, 1, 1, 0, 0, 0)


def test_a_miss_asks_only_for_the_first_page(options, monkeypatch):
    ranks, asked = Ranks(options, plain(), pages=500), []
    touch = FileBackend.touch
    monkeypatch.setattr(FileBackend, "touch", lambda self, keys: asked.extend(keys) or touch(self, keys))
    assert ranks.find(hashes(500)) == flags(*[0] * 500)
    assert len(asked) == 1


def test_more_pages_than_a_batch_and_none(options):
    ranks = Ranks(options, plain(), pages=400)
    assert ranks.put(hashes(300)) == ranks.put([]) == ranks.get([]) == TierResult()
    assert ranks.find(hashes(400)) == ranks.get(hashes(400)) == flags(*[1] * 300, *[0] * 100)


def test_a_page_that_has_lost_a_shard_is_made_whole_by_another_topology(tmp_path, options):
    first, second = Ranks(options, hybrid(2)), Ranks(options, hybrid(4))
    for number in range(7):
        page = hashes(1, f"page {number}")
        new_files(tmp_path, lambda page=page: first.put(page))[number].unlink()
        assert 0 in second.find(page).succeeded
        second.put(page)
        assert second.get(page) == hits(3)


def flip(stored, offset):
    return stored[:offset] + bytes([stored[offset] ^ 4]) + stored[offset + 1 :]


DAMAGE = {
    "empty": lambda stored, other: b"",
    "torn": lambda stored, other: stored[:-1],
    "long": lambda stored, other: stored + bytes(9),
    "zeros": lambda stored, other: bytes(len(stored)),
    "another page": lambda stored, other: other,
    "another size": lambda stored, other: sealed(stored[32:64], stored[64:-8]),
    **{f"bit at {n}": lambda stored, other, n=n: flip(stored, n) for n in (0, 9, 13, 20, 40, 64, 575)},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_is_a_miss_and_is_written_anew(tmp_path, options, damage):
    ranks, chain = Ranks(options, plain()), hashes(3)
    (other,), (path,), _ = (new_files(tmp_path, lambda page=page: ranks.put([page])) for page in chain)
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    result = ranks.get(chain)
    assert (result.succeeded, result.fault) == (b"\1\0\0", Fault.DAMAGED) and path.stem in result.detail
    ranks.put(chain)
    assert ranks.get(chain) == hits(3)


def test_objects_in_a_later_format_are_misses_and_are_left_alone(tmp_path, options):
    ranks, later = Ranks(options, plain()), b"BATON-KV" + struct.pack("<II", 2, 0xFFFFFFFD) + bytes(999)
    ranks.put(hashes(1))
    for path in files(tmp_path):
        path.write_bytes(later)
    assert ranks.get(hashes(1)) == flags(0)
    assert ranks.put(hashes(1)) == TierResult()
    assert [path.read_bytes() for path in files(tmp_path)] == [later, later]


def test_a_reader_learns_of_a_later_topology_and_a_lost_registry_comes_back(options, registry, monkeypatch):
    monkeypatch.setattr(pages, "REGISTRY_INTERVAL_S", 0)
    reader = Ranks(options, plain(1))
    assert reader.get(hashes(1)) == flags(0)
    Ranks(options, plain(2)).put(hashes(1))
    assert reader.get(hashes(1)) == hits(1)
    registry.unlink()
    reader.put([])
    assert Ranks(options, plain(4)).get(hashes(1)) == hits(1)


def listing(heads=(0, 1, 2, 3), layers=(0, 1), parts=2, slab_bytes=32, copies=1):
    return json.dumps([[["full", [["kv", "uint8", heads, layers, parts, slab_bytes]]]] * copies]).encode()


BAD_REGISTRIES = {
    "not JSON": b"\xff\x00",
    "not UTF-8": b'[[["\xff",[]]]]',
    "deep": b"[" * 100_000,
    "another type": b'{"a": 1}',
    "no fields": b'[[["full",[]]],[]]',
    "huge slabs": listing(slab_bytes=1 << 60),
    "negative": listing(parts=-1),
    "many cells": listing([*range(30_000)], [*range(30_000)]),
    "other heads": listing((0, 1, 2, 3, 1 << 70)),
    "a head twice": listing((0, 1, 2, 3, 3)),
    "many shards": listing(copies=5000),
    "too long": listing() + b" " * (1 << 20) + b" ",
}


@pytest.mark.parametrize("name", BAD_REGISTRIES)
def test_a_bad_registry_is_replaced(options, registry, name):
    Ranks(options, plain(2))
    good = registry.read_bytes()
    registry.write_bytes(sealed(REGISTRY_KEY, BAD_REGISTRIES[name]))
    assert Ranks(options, plain(2)).put(hashes(1)) == TierResult()
    assert registry.read_bytes() == good


def test_a_bad_command_is_a_fault(options):
    ranks = Ranks(options, plain())
    ranks.put(hashes(1))
    assert ranks.use(PUT, [StoreEntry(b"new", 0, (99,))]).fault
    result = ranks.use(GET, [StoreEntry(hashes(1)[0], 0, (99,))])
    assert result.fault and result.succeeded == b"\0"


def test_readers_beside_a_writer_that_evicts_see_whole_pages_or_none(tmp_path):
    options = file_options(tmp_path, max_size="64Ki")
    writer, reader = Ranks(options, plain(2)), Ranks(options, plain(1))
    chains = [hashes(3, f"chain {number}") for number in range(12)]

    with ThreadPoolExecutor(3) as pool:
        puts = pool.submit(lambda: [writer.put(chain).fault for chain in chains])
        finds = pool.submit(lambda: [reader.find(chain).fault for chain in chains * 3])
        gets = [reader.get(chain).fault for chain in chains * 3]
    assert {*puts.result(), *finds.result(), *gets} == {None}
    assert reader.get(chains[-1]) == hits(3)
