"""The ranks of a worker with a store, and the bytes that their entries must hold, which follow from names alone."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from hashlib import sha256, shake_128

import numpy as np

from baton.core.kv_cache.layout import DRAFT_PREFIX, CacheField, KVCacheGroup, pack, split_stages
from baton.core.kv_cache.tier_calls import StoreAction, StoreEntry, TierResult, UseStore
from baton.storage.file import FOLDER
from baton.storage.options import read_store_options
from baton.storage.pages import PageStore

FIND, GET, PUT, REMOVE = StoreAction
BLANK = 0xEE


def file_options(folder, **options):
    return read_store_options("file", json.dumps({"file_storage_path": str(folder), "min_free_space": 0} | options), {})


def files(folder):
    return sorted((folder / FOLDER).glob("*.kv"))


def hashes(count, name="page"):
    return [sha256(f"{name} {number}".encode()).digest() for number in range(count)]


def slab(page_hash, name, head, layer, part, size_bytes):
    return shake_128(page_hash + f"{name} {head} {layer} {part}".encode()).digest(size_bytes)


def plain(tp=1, page_size=4, token_bytes=8):
    """The layouts of a model that has only keys and values."""
    fields = [CacheField("kv", (0, 1), tuple(heads), 2, token_bytes) for heads in np.arange(4).reshape(tp, -1).tolist()]
    return [pack(page_size, [KVCacheGroup("full", (field,))], 16) for field in fields]


def hybrid(tp=1, stages=(range(6),), align_bytes=16):
    """The layouts of a model with every kind of group and field. The committed fixture is of this model."""

    def layout(rank):
        def heads(count):
            return tuple(range(rank * count // tp, max(rank * count // tp + 1, (rank + 1) * count // tp)))

        full = (CacheField("kv", (0, 3), heads(2), 2, 4, "bfloat16"), CacheField("index", (3,), (0,), 1, 6, ratio=2))
        window = (CacheField("kv", (1, 4), heads(4), 2, 4, "bfloat16"),)
        state = (CacheField("state", (2, 5), heads(4), 1, 36, "float32"), CacheField("tail", (2, 5), heads(2), 2, 6))
        groups = KVCacheGroup("full", full), KVCacheGroup("window", window, 6), KVCacheGroup("r", state, recurrent=True)
        return pack(4, groups, align_bytes)

    by_rank = [split_stages(layout(rank), stages, align_bytes) for rank in range(tp)]
    return [layouts[stage] for stage in range(len(stages)) for layouts in by_rank]


class Ranks:
    """All ranks of a DP rank, with room in their host tiers for some pages. Results are joined as the engine does."""

    def __init__(self, options, layouts, pages=8, model="tiny"):
        self.layouts = layouts
        self._blocks = pages * sum(group.width for group in layouts[0].groups)
        self.memories = [np.full((self._blocks, layout.block_bytes), BLANK, np.uint8) for layout in layouts]
        self.stores = [
            PageStore(options, model, layouts, index, memory, "127.0.0.1") for index, memory in enumerate(self.memories)
        ]

    def entries(self, page_hashes):
        """An entry for each group of each page. Blocks are shuffled, so that no two adjoin but by luck."""
        blocks = iter(np.random.default_rng(0).permutation(self._blocks).tolist())
        return [
            StoreEntry(page_hash, number, tuple(next(blocks) for _ in range(group.width)))
            for page_hash in page_hashes
            for number, group in enumerate(self.layouts[0].groups)
        ]

    def use(self, action, entries):
        results = [store.use(UseStore(action, entries)) for store in self.stores]
        flags = bytes(map(min, zip(*(result.succeeded for result in results), strict=True)))
        failed = next((result for result in results if result.fault), results[0])
        return TierResult(flags, failed.fault, failed.detail)

    def put(self, page_hashes):
        entries = self.entries(page_hashes)
        for memory, layout in zip(self.memories, self.layouts, strict=True):
            for entry in entries:
                memory[list(entry.blocks)] = expected(layout, entry, filler=0x11)
        return self.use(PUT, entries)

    def find(self, page_hashes):
        return self.use(FIND, [StoreEntry(entry.hash, entry.group) for entry in self.entries(page_hashes)])

    def get(self, page_hashes):
        """Reads pages, and checks every byte of the entries that have been read, padding and drafts included."""
        entries = self.entries(page_hashes)
        for memory in self.memories:
            memory.fill(BLANK)
        result = self.use(GET, entries)
        for memory, layout in zip(self.memories, self.layouts, strict=True):
            for entry, succeeded in zip(entries, result.succeeded, strict=True):
                assert not succeeded or np.array_equal(memory[list(entry.blocks)], expected(layout, entry, BLANK))
        return result

    def close(self):
        for store in self.stores:
            store.close()


def expected(layout, entry, filler):
    group = layout.groups[entry.group]
    blocks = np.full(group.width * layout.block_bytes, filler, np.uint8)
    for field in group.fields:
        size = field.slots(group.entry_tokens(layout.page_size)) * field.token_bytes
        for (head, layer, part), start in np.ndenumerate(layout.offsets(group, field)):
            if not field.name.startswith(DRAFT_PREFIX):
                name = field.name, field.heads[head], field.layers[layer], part
                blocks.data[start : start + size] = slab(entry.hash, *name, size)
    return blocks.reshape(group.width, -1)


def processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def get_and_put(options, layouts, chains):
    """A whole worker's life, for another process."""
    with closing(Ranks(options, layouts)) as ranks:
        return [(ranks.get(chain), ranks.put(chain)) for chain in chains]


def flags(*values):
    return TierResult(bytes(values))


def hits(count):
    return TierResult(b"\1" * count)
