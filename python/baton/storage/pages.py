"""A rank's access to a store: it finds, gets, puts and removes its part of pages, whatever topology wrote them."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.tier_calls import Fault, StoreAction, StoreEntry, TierResult, UseStore
from baton.storage import objects
from baton.storage.backend import Backend, Bytes, StoreError, cut
from baton.storage.file import FileBackend
from baton.storage.mooncake import MooncakeBackend
from baton.storage.options import FileOptions, StoreOptions
from baton.storage.registry import Registry
from baton.storage.shards import Shard, Sharding, Source, cover, model_id, shards_of

logger = logging.getLogger(__name__)

REGISTRY_INTERVAL_S = 1.0  # how long a reader may take to learn of a new topology
_BATCH_BYTES = 4 << 20
_BATCH_OBJECTS = 128


class _Need(NamedTuple):
    """One of this rank's shards of one entry."""

    entry: StoreEntry
    covers: list[list[Source]]  # any of which will do; the first is the shard itself
    is_its_turn: bool  # to write it, of the ranks that hold it alike


class _Scratch(threading.local):
    """A thread's memory for the objects of a batch. Fresh memory would cost more in page faults than the copy does."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, sizes: dict[bytes, int]) -> dict[bytes, Bytes]:
        if len(self._memory) < (size_bytes := sum(sizes.values())):
            self._memory = np.empty(size_bytes, np.uint8)
        return dict(zip(sizes, cut(self._memory, sizes.values()), strict=True))


# Says whether each object that a need asks for has served.
_Fetch = Callable[[list[tuple[StoreEntry, Source]]], list[bool]]


class PageStore:
    """One rank's part of the pages in a store. Its methods block, are thread-safe, and report trouble as a fault.

    `layouts` are those of all ranks of a DP rank, and `memory` is this rank's host tier, as [blocks, block bytes].
    """

    def __init__(
        self, options: StoreOptions, model: str, layouts: Sequence[KVCacheLayout], index: int, memory: Bytes, host: str
    ) -> None:
        self._layout = layout = layouts[index]
        self._index, self._memory = index, memory
        self._model = model_id(model, layout.page_size)
        groups = [shards_of(layouts, number) for number in range(len(layout.groups))]
        self._held = [[(shard, ranks) for shard, ranks in shards.items() if index in ranks] for shards in groups]
        self._is_full = [group.window is None and not group.recurrent for group in layout.groups]
        self._backend: Backend = (
            FileBackend(options)
            if isinstance(options, FileOptions)
            else MooncakeBackend(options, host, index, len(layouts))
        )
        self._registry = Registry(self._backend, self._model, tuple(shard for shards in groups for shard in shards))
        self._next_registry_read = 0.0
        self._scratch = _Scratch()
        self._planned: tuple[tuple[Sharding, ...], list[list[list[list[Source]]]]] = ((), [])
        if (result := _guarded(self._registry.announce)).fault:
            logger.warning("The store is %s, so its pages are misses for now: %s", result.fault, result.detail)

    def use(self, command: UseStore) -> TierResult:
        """Carries out a command. After a fault, the entries that were found or read before it still count."""
        if command.action is StoreAction.PUT:
            return _guarded(partial(self._put, command.entries))
        if command.action is StoreAction.REMOVE:
            return _guarded(partial(self._remove, command.entries))
        flags, damage = bytearray(len(command.entries)), list[str]()
        reads = command.action is StoreAction.GET
        fetch = partial(self._read, damage) if reads else self._touch
        result = _guarded(partial(self._look_up, command.entries, fetch, reads, flags))
        if damage:
            return TierResult(bytes(flags), Fault.DAMAGED, damage[0])
        return TierResult(bytes(flags), result.fault, result.detail)

    def clear(self) -> TierResult:
        """Removes all of Baton's objects from the store, also those of other models."""
        return _guarded(self._backend.clear)

    def close(self) -> None:
        _guarded(self._backend.close)

    def _look_up(self, entries: list[StoreEntry], fetch: _Fetch, reads: bool, flags: bytearray) -> None:
        """Goes through the pages in batches that begin with one and grow, so that an early miss costs little."""
        if (now := time.monotonic()) >= self._next_registry_read:
            self._next_registry_read = now + REGISTRY_INTERVAL_S
            self._registry.read()
        needs_of = self._planner()
        pages = ([(entry, needs_of(entry)) for entry in page] for _, page in groupby(entries, lambda entry: entry.hash))
        done, count = 0, 1
        while batch := list(islice(pages, count)):
            needs = [need for page in batch for _, needs in page for need in needs]
            met = iter(_meet(needs, fetch))
            for page in batch:
                ends = False
                for entry, own in page:
                    flags[done] = whole = all(list(islice(met, len(own))))
                    ends |= self._is_full[entry.group] and not whole
                    done += 1
                if ends:
                    return
            size_bytes = sum(need.covers[0][0].size_bytes for need in needs) if reads else 0
            count = max(1, min(4 * count, _BATCH_OBJECTS, count * _BATCH_BYTES // max(1, size_bytes)))

    def _touch(self, wanted: list[tuple[StoreEntry, Source]]) -> list[bool]:
        return self._backend.touch([source.key(entry.hash) for entry, source in wanted])

    def _read(self, damage: list[str], wanted: list[tuple[StoreEntry, Source]]) -> list[bool]:
        served = []
        for batch in _batches(wanted):
            keys = [source.key(entry.hash) for entry, source in batch]
            # Two needs may want one object. A byte more than its size shows one that is too long.
            limits = {key: objects.HEADER_BYTES + s.size_bytes + 1 for key, (_, s) in zip(keys, batch, strict=True)}
            found = self._backend.read(self._scratch.take(limits))
            for (entry, source), key in zip(batch, keys, strict=True):
                try:
                    stored = found.get(key)
                    served.append(stored is not None and self._scatter(stored, key, source, entry.blocks))
                except objects.DamagedError as error:
                    served.append(False)
                    damage.append(f"the object {key.hex()} is damaged: {error}")
                    with suppress(StoreError):
                        self._backend.remove([key])
        return served

    def _scatter(self, stored: Bytes, key: bytes, source: Source, blocks: Sequence[int]) -> bool:
        if (payload := objects.payload_of(stored, key)) is None:
            return False
        if len(payload) != source.size_bytes:
            raise objects.DamagedError("its size is wrong")
        for start, block, offset, size in source.copies:
            self._memory[blocks[block], offset : offset + size] = payload[start : start + size]
        return True

    def _gather(self, stored: Bytes, key: bytes, source: Source, blocks: Sequence[int]) -> Bytes:
        payload = stored[objects.HEADER_BYTES :]
        for start, block, offset, size in source.copies:
            payload[start : start + size] = self._memory[blocks[block], offset : offset + size]
        return objects.seal(stored, key)

    def _put(self, entries: list[StoreEntry]) -> None:
        self._registry.announce()
        needs_of = self._planner()
        needs = [need for entry in entries for need in needs_of(entry) if need.is_its_turn]
        absent = [need for need, is_met in zip(needs, _meet(needs, self._touch), strict=True) if not is_met]
        for batch in _batches([(need.entry, need.covers[0][0]) for need in absent]):
            keyed = {source.key(entry.hash): (source, entry.blocks) for entry, source in batch}
            blank = self._scratch.take({key: objects.HEADER_BYTES + s.size_bytes for key, (s, _) in keyed.items()})
            self._backend.write({key: self._gather(blank[key], key, *place) for key, place in keyed.items()})

    def _remove(self, entries: list[StoreEntry]) -> None:
        self._registry.read()
        needs_of = self._planner()
        needs = (need for entry in entries for need in needs_of(entry))
        self._backend.remove([s.key(need.entry.hash) for need in needs for sources in need.covers for s in sources])

    def _planner(self) -> Callable[[StoreEntry], list[_Need]]:
        """A function that gives an entry's needs, under the shardings that are known now."""
        planned, covers = self._planned
        if planned is not (shardings := self._registry.shardings):
            covers = [
                [self._covers(number, shard, shardings) for shard, _ in held] for number, held in enumerate(self._held)
            ]
            self._planned = shardings, covers

        def needs_of(entry: StoreEntry) -> list[_Need]:
            turn = int.from_bytes(entry.hash[:4], "little")
            held = zip(self._held[entry.group], covers[entry.group], strict=True)
            return [_Need(entry, ways, ranks[turn % len(ranks)] == self._index) for (_, ranks), ways in held]

        return needs_of

    def _covers(self, number: int, own: Shard, shardings: Sequence[Sharding]) -> list[list[Source]]:
        covers = (cover(self._model, self._layout, number, own, sharding) for sharding in ((own,), *shardings[1:]))
        return list({tuple(source.id for source in sources): sources for sources in covers if sources}.values())


def _meet(needs: Sequence[_Need], fetch: _Fetch) -> list[bool]:
    """Says which needs are met. It tries each one's first cover, then the second of those that are left, and so on."""
    met = [False] * len(needs)
    for attempt in range(max((len(need.covers) for need in needs), default=0)):
        left = {n: need.covers[attempt] for n, need in enumerate(needs) if not met[n] and attempt < len(need.covers)}
        if not left:
            break
        served = iter(fetch([(needs[n].entry, source) for n, sources in left.items() for source in sources]))
        for n, sources in left.items():
            met[n] = all(list(islice(served, len(sources))))
    return met


def _batches(wanted: list[tuple[StoreEntry, Source]]) -> Iterator[list[tuple[StoreEntry, Source]]]:
    """Cuts the objects into batches, which bounds the memory that they pass through."""
    start = size_bytes = 0
    for end, (_, source) in enumerate(wanted, 1):
        size_bytes += source.size_bytes
        if size_bytes >= _BATCH_BYTES or end - start == _BATCH_OBJECTS or end == len(wanted):
            yield wanted[start:end]
            start, size_bytes = end, 0


def _guarded(action: Callable[[], None]) -> TierResult:
    try:
        action()
    except StoreError as error:
        return TierResult(fault=error.fault, detail=str(error))
    except Exception as error:
        logger.exception("A call to the store has failed unexpectedly")
        return TierResult(fault=Fault.UNREACHABLE, detail=repr(error))
    return TierResult()
