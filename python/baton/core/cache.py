"""Block tables, and every way in which they gain and lose blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from baton.core.blocks import BlockPool
from baton.core.layout import HOLE, Extent, Layout
from baton.core.radix import RadixCache


@dataclass(slots=True)
class BlockTable:
    """One request's references: for each group, a block or a hole for each page."""

    blocks: list[list[int]]
    # For each group, the first token that was ever written. A hand-off may begin in the middle of a page.
    written_from: list[int]
    # For each group, another request's block that holds the start of the next page, to be copied before use.
    borrowed: tuple[int, ...] = ()
    # The (group, page) entries that the executor has not been told of.
    changed: set[tuple[int, int]] = field(default_factory=set)
    trimmed: int = 0  # it holds nothing that is needed only to go on from an earlier position

    @classmethod
    def of(cls, blocks: list[list[int]]) -> "BlockTable":
        return cls(blocks, [0] * len(blocks))

    @property
    def pages(self) -> int:
        return len(self.blocks[0])

    def __iter__(self) -> Iterator[int]:
        """Last page first, so that the end of a prefix is evicted before its start."""
        yield from self.borrowed
        for page in reversed(range(self.pages)):
            for blocks in self.blocks:
                yield blocks[page]


class Cache:
    def __init__(self, layout: Layout, capacity_blocks: int, *, reuse_prefixes: bool = True) -> None:
        self.layout = layout
        self.pool = BlockPool(capacity_blocks)
        self.radix = RadixCache(layout, self.pool)
        self._reuse_prefixes = reuse_prefixes

    def empty_table(self) -> BlockTable:
        return BlockTable.of([[] for _ in self.layout.groups])

    def tokens_in(self, blocks: int) -> int:
        return blocks // len(self.layout.groups) * self.layout.page_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.layout.page_size) * len(self.layout.groups)

    def lookup(self, salt: str, tokens: Sequence[int], limit: int) -> BlockTable:
        """Takes references to the longest cached prefix."""
        table = BlockTable.of(self.radix.match(salt, tokens, limit))
        self.pool.retain(table)
        self.trim(table, table.pages * self.layout.page_size)
        return table

    def shortfall(self, table: BlockTable, position: int, end: int) -> int:
        """How many blocks `extend` would take."""
        return sum(len(self._new_pages(table, group, position, end)) for group in range(len(table.blocks)))

    def extend(self, table: BlockTable, position: int, end: int) -> None:
        """Adds the blocks that are needed to go on from `position` up to `end`."""
        new_pages = [self._new_pages(table, group, position, end) for group in range(len(table.blocks))]
        for group, (blocks, pages) in enumerate(zip(table.blocks, new_pages, strict=True)):
            blocks.extend([HOLE] * (pages.start - len(blocks)))
            blocks.extend(self.pool.allocate() for _ in pages)
            table.changed.update((group, page) for page in pages)

    def _new_pages(self, table: BlockTable, group: int, position: int, end: int) -> range:
        first = self.layout.groups[group].first_needed(position) // self.layout.page_size
        return range(max(first, table.pages), self.layout.pages(0, end).stop)

    def trim(self, table: BlockTable, committed: int) -> None:
        """Releases what no group needs to go on from the last page boundary, where a later prefix hit would resume."""
        size = self.layout.page_size
        before, table.trimmed = table.trimmed, committed - committed % size
        for group, (rule, blocks) in enumerate(zip(self.layout.groups, table.blocks, strict=True)):
            for page in reversed(range(rule.first_needed(before) // size, rule.first_needed(table.trimmed) // size)):
                if blocks[page] != HOLE:
                    self.pool.release([blocks[page]])
                    blocks[page] = HOLE
                    table.changed.add((group, page))

    def fork(self, table: BlockTable, position: int) -> BlockTable:
        """A table that shares the first `position` tokens."""
        pages, rest = divmod(position, self.layout.page_size)
        borrowed = tuple(blocks[pages] for blocks in table.blocks) if rest else ()
        twin = BlockTable([blocks[:pages] for blocks in table.blocks], list(table.written_from), borrowed)
        self.pool.retain(twin)
        return twin

    def publish(self, salt: str, tokens: Sequence[int], table: BlockTable, committed: int) -> None:
        if not self._reuse_prefixes:
            return
        whole_from = [-(-token // self.layout.page_size) for token in table.written_from]
        blocks = [[HOLE] * first + held[first:] for held, first in zip(table.blocks, whole_from, strict=True)]
        self.radix.insert(salt, tokens, committed, blocks)

    def extent(self, table: BlockTable, group: int, start: int, end: int) -> Extent:
        pages = self.layout.pages(start, end)
        return Extent(start, end, tuple(table.blocks[group][pages.start : pages.stop]))
