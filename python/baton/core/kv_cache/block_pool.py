"""The block pool: reference counts, the free list, and LRU eviction for every kind of KV cache."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE

_Node = TypeVar("_Node")


class BlockPool(Generic[_Node]):
    """Hands out entries of one or more blocks. An entry goes by its first block, which counts the references.

    An entry that nobody holds is free, or evictable if the prefix cache still knows it. All totals are in blocks.
    """

    def __init__(self, capacity: int, on_forget: Callable[[_Node, int], None]) -> None:
        """`on_forget` is told of each entry that leaves the prefix cache, with the node that it was kept for."""
        self._on_forget = on_forget
        self.capacity = capacity
        self.evictable = 0
        self.evictions = 0
        # Both lists know only the blocks that have been used, since a start-up builds many pools of millions.
        self._references = [0] * FIRST_BLOCK
        self._free: list[int] = []
        self._never_used = capacity
        self._wide: dict[int, tuple[int, ...]] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._cached: dict[int, _Node] = {}
        self._demoted: set[int] = set()  # they are evicted before any others

    @property
    def available(self) -> int:
        return len(self._free) + self._never_used + self.evictable

    @property
    def held(self) -> int:
        return self.capacity - self.available

    @property
    def free(self) -> int:
        return len(self._free) + self._never_used

    @property
    def next_victim(self) -> int:
        """The entry that would be evicted first, or a hole."""
        return next(iter(self._evictable), HOLE)

    def node_of(self, entry: int) -> _Node | None:
        return self._cached.get(entry)

    def is_demoted(self, entry: int) -> bool:
        return entry in self._demoted

    def references(self, entry: int) -> int:
        return self._references[entry]

    def is_evictable(self, entry: int) -> bool:
        return entry in self._evictable

    def blocks_of(self, entry: int) -> tuple[int, ...]:
        return self._wide.get(entry) or (entry,)

    def allocate(self, width: int = 1) -> int:
        """Returns an entry with one reference. It may hold anything."""
        while len(self._free) < width:
            if self._never_used:
                self._never_used -= 1
                self._free.insert(0, len(self._references))
                self._references.append(0)
            else:
                self.evictions += self.evict(next(iter(self._evictable)))
        entry = self._free.pop()
        if width > 1:
            self._wide[entry] = (entry, *(self._free.pop() for _ in range(width - 1)))
        self._references[entry] = 1
        self._demoted.discard(entry)
        return entry

    def demote(self, entries: Iterable[int]) -> None:
        self._demoted.update(entries)

    def promote(self, entries: Iterable[int]) -> None:
        self._demoted.difference_update(entries)

    def retain(self, entries: Iterable[int]) -> None:
        for entry in entries:
            if entry != HOLE:
                if not self._references[entry]:
                    del self._evictable[entry]
                    self.evictable -= len(self.blocks_of(entry))
                self._references[entry] += 1

    def release(self, entries: Iterable[int]) -> None:
        for entry in entries:
            if entry == HOLE:
                continue
            assert self._references[entry], f"block {entry} was released twice"
            self._references[entry] -= 1
            if self._references[entry]:
                continue
            if entry in self._cached:
                self._evictable[entry] = None
                if entry in self._demoted:
                    self._evictable.move_to_end(entry, last=False)
                self.evictable += len(self.blocks_of(entry))
            else:
                self._free += reversed(self._wide.pop(entry, (entry,)))

    def touch(self, entries: Iterable[int]) -> None:
        """Makes entries the most recently used, the last of them most of all."""
        for entry in filter(self._evictable.__contains__, entries):
            self._evictable.move_to_end(entry)

    def keep(self, entry: int, node: _Node) -> None:
        """Keeps a held entry's contents after its last release, until the pool needs it."""
        self._cached[entry] = node

    def evict(self, entry: int) -> int:
        """Frees an entry that only the prefix cache has, and returns its number of blocks."""
        del self._evictable[entry]
        self._on_forget(self._cached.pop(entry), entry)
        blocks = self._wide.pop(entry, (entry,))
        self._free += blocks[::-1]
        self.evictable -= len(blocks)
        return len(blocks)

    def forget(self, entry: int) -> None:
        """Takes a held entry out of the prefix cache, if it is there."""
        if (node := self._cached.pop(entry, None)) is not None:
            self._on_forget(node, entry)

    def evict_all(self) -> None:
        """Empties the prefix cache, also of entries that are still held. It does not call `on_forget` for any."""
        self._free += [block for entry in self._evictable for block in self._wide.pop(entry, (entry,))[::-1]]
        self.evictable = 0
        self._evictable.clear()
        self._cached.clear()
