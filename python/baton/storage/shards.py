"""Shards, the parts into which a writer's ranks cut an entry, and the copies between a shard and a rank's blocks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import product
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from baton.core.kv_cache.copies import coalesce
from baton.core.kv_cache.layout import CacheField, KVCacheGroup, KVCacheLayout


class StoredField(Struct, frozen=True, array_like=True, order=True):
    """Some heads and layers of a cache field. Keys are made of its JSON, so it must not change with CacheField."""

    name: str
    dtype: str
    heads: tuple[int, ...]
    layers: tuple[int, ...]
    parts: int
    slab_bytes: int  # of one head, layer and part

    @property
    def size_bytes(self) -> int:
        return len(self.heads) * len(self.layers) * self.parts * self.slab_bytes


class Shard(Struct, frozen=True, array_like=True):
    """The fields of a group that the same ranks hold. An object holds one shard of one entry."""

    kind: str  # of the group
    fields: tuple[StoredField, ...]

    @property
    def size_bytes(self) -> int:
        return sum(field.size_bytes for field in self.fields)

    def cells(self) -> set[tuple[object, ...]]:
        """Each head of each layer that it holds, with all that must be equal for another's bytes to stand in."""
        return {
            (self.kind, field.name, field.dtype, field.parts, field.slab_bytes, head, layer)
            for field in self.fields
            for head, layer in product(field.heads, field.layers)
        }


Sharding = tuple[Shard, ...]  # all the shards of one topology


class Source(NamedTuple):
    """A stored shard, and what a rank takes from it or gives to it."""

    id: bytes
    size_bytes: int
    copies: list[list[int]]  # rows of (offset in the payload, block of the entry, offset in that block, size)

    def key(self, page_hash: bytes) -> bytes:
        return sha256(self.id + page_hash).digest()


def model_id(model: str, page_size: int) -> bytes:
    return sha256(f"baton store 1\n{page_size}\n{model}".encode(errors="surrogatepass")).digest()


def shards_of(layouts: Sequence[KVCacheLayout], number: int) -> dict[Shard, tuple[int, ...]]:
    """The shards of one group, each with the ranks that hold it."""
    holders: dict[StoredField, list[int]] = defaultdict(list)
    for rank, layout in enumerate(layouts):
        for field in layout.groups[number].fields:
            if field.heads and field.layers and not field.is_draft:
                holders[_stored(field, layout.groups[number].entry_tokens(layout.page_size))].append(rank)
    fields: dict[tuple[int, ...], list[StoredField]] = defaultdict(list)
    for stored, ranks in holders.items():
        fields[tuple(ranks)].append(stored)
    kind = _kind(layouts[0].groups[number])
    return {Shard(kind, tuple(sorted(fields[ranks]))): ranks for ranks in sorted(fields)}


def _stored(field: CacheField, tokens: int) -> StoredField:
    heads, layers = tuple(sorted(field.heads)), tuple(sorted(field.layers))
    return StoredField(field.name, field.dtype, heads, layers, field.parts, field.slots(tokens) * field.token_bytes)


def _kind(group: KVCacheGroup) -> str:
    return "recurrent" if group.recurrent else "full" if group.window is None else f"window {group.window}"


def cover(model: bytes, layout: KVCacheLayout, number: int, own: Shard, sharding: Iterable[Shard]) -> list[Source]:
    """The shards of a sharding from which a rank fills one of its own. It is empty if they do not hold all of that."""
    wanted = own.cells()
    shared = {shard: cells for shard in sharding if (cells := wanted & shard.cells())}
    if set().union(*shared.values()) != wanted:
        return []
    return [
        Source(
            sha256(model + msgspec.json.encode(shard)).digest(), shard.size_bytes, _copies(shard, layout, number, own)
        )
        for shard in shared
    ]


def _copies(shard: Shard, layout: KVCacheLayout, number: int, own: Shard) -> list[list[int]]:
    group, start, pieces = layout.groups[number], 0, []
    tokens = group.entry_tokens(layout.page_size)
    held = [field for field in group.fields if _stored(field, tokens) in own.fields]
    for stored in shard.fields:
        shape = len(stored.heads), len(stored.layers), stored.parts
        dense = np.arange(start, start := start + stored.size_bytes, stored.slab_bytes).reshape(shape)
        for field in held:
            if field.name == stored.name:
                _, *heads = np.intersect1d(stored.heads, field.heads, return_indices=True)
                _, *layers = np.intersect1d(stored.layers, field.layers, return_indices=True)
                sources = dense[np.ix_(heads[0], layers[0])].ravel()
                targets = layout.offsets(group, field)[np.ix_(heads[1], layers[1])].ravel()
                pieces.append(np.stack([sources, targets, np.full_like(sources, stored.slab_bytes)], axis=1))
    rows = []
    for source, target, size in coalesce(np.concatenate(pieces)).tolist():
        while size:  # a state is cut wherever a block ends
            block, offset = divmod(target, layout.block_bytes)
            step = min(size, layout.block_bytes - offset)
            rows.append([source, block, offset, step])
            source, target, size = source + step, target + step, size - step
    return rows
