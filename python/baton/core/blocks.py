"""The one pool of blocks."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from baton.core.layout import FIRST_BLOCK, HOLE


class BlockPool:
    """Counts references. A block that nobody holds is free, or evictable if the prefix cache still knows it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evictions = 0
        self._references = [0] * (FIRST_BLOCK + capacity)
        self._free = list(reversed(range(FIRST_BLOCK, FIRST_BLOCK + capacity)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._on_evict: dict[int, Callable[[], None]] = {}

    @property
    def evictable(self) -> int:
        return len(self._evictable)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.capacity - self.available

    def references(self, block: int) -> int:
        return self._references[block]

    def is_evictable(self, block: int) -> bool:
        return block in self._evictable

    def allocate(self) -> int:
        """Returns a block with one reference. It may hold anything."""
        if not self._free:
            self.evict(next(iter(self._evictable)))
            self.evictions += 1
        block = self._free.pop()
        self._references[block] = 1
        return block

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block != HOLE:
                if not self._references[block]:
                    del self._evictable[block]
                self._references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block == HOLE:
                continue
            assert self._references[block], f"block {block} was released twice"
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._on_evict:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def keep(self, block: int, on_evict: Callable[[], None]) -> None:
        """Keeps a held block's contents after its last release, until the pool needs it."""
        self._on_evict[block] = on_evict

    def evict(self, block: int) -> None:
        del self._evictable[block]
        self._on_evict.pop(block)()
        self._free.append(block)

    def evict_all(self) -> None:
        """Also forgets the blocks that are still held, as by a plan that has outlived its request."""
        for block in list(self._evictable):
            self.evict(block)
        while self._on_evict:
            self._on_evict.popitem()[1]()
