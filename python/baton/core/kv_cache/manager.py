"""The KV cache manager: block tables, and every way in which they gain and lose entries."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, zip_longest

from baton.core.arithmetic import cdiv
from baton.core.config import SchedulerConfig, WritePolicy
from baton.core.kv_cache.host_tier import HostTier
from baton.core.kv_cache.layout import HOLE, Extent, KVCacheGroup, KVCacheLayout
from baton.core.kv_cache.radix_cache import Cursor, Namespace, RadixCache
from baton.core.kv_cache.tier_calls import TierCalls
from baton.core.tokens import Tokens


@dataclass(eq=False)
class ForkedPrefix:
    """The first pages of a prompt that has forked, in which no table changes any more.

    One reference to each of their entries serves all the tables, so a fork does not walk its prompt.
    """

    pages: int
    tables: int = 1


@dataclass(slots=True)
class BlockTable:
    """One request's references to the KV cache: for each group, an entry or a hole for each page.

    A recurrent group's entries are checkpoints: copies of the state after a page's last token, which never change.
    """

    entries: list["array[int]"]  # packed, since each fork copies them
    # For each group, the first token that was ever written. A hand-off may begin in the middle of a page.
    written_from: list[int]
    state: int = HOLE  # the recurrent state that steps change in place; it is never shared
    # By group, an entry that must be copied into this request's own before it runs: a state, or the start of a page.
    borrowed: dict[int, int] = field(default_factory=dict)
    changed: list[tuple[int, range]] = field(default_factory=list)  # groups' pages that the executor does not know
    allocated_length: int = 0  # it has every entry that it needs to run up to this position
    trimmed: int = 0  # it holds nothing that is needed only to go on from an earlier position
    checkpoints: tuple[int, ...] = ()  # the positions at which its state is worth keeping
    likely_hits: tuple[int, ...] = ()  # the positions at which later prompts are likely to part from it
    undrafted: range = range(0)  # covers the tokens for which the first group lacks a draft's cache
    generation: int = 0  # the cache's when it was begun
    hit_pages: int = 0  # those that it found in the cache
    published: Cursor | None = None
    is_fork: bool = False
    prefix: ForkedPrefix | None = None

    @classmethod
    def of(cls, entries: list[list[int]], generation: int) -> "BlockTable":
        return cls([array("i", group) for group in entries], [0] * len(entries), generation=generation)

    def lack_drafts(self, start: int, end: int) -> None:
        if start < end:
            old = self.undrafted or range(start, end)
            self.undrafted = range(min(old.start, start), max(old.stop, end))

    def __iter__(self) -> Iterator[int]:
        """Yields the entries that it has references to, last page first, so that a prefix is evicted from its end."""
        first = self.prefix.pages if self.prefix and self.prefix.tables > 1 else 0
        pages = list(zip_longest(*(entries[first:] for entries in self.entries), fillvalue=HOLE))
        return chain((self.state,), self.borrowed.values(), *reversed(pages))


class KVCacheManager:
    """Allocates, shares and frees requests' KV cache, over the block pool and the radix cache."""

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig, calls: TierCalls) -> None:
        self.layout = layout
        self.radix = RadixCache(layout, config)
        self.pool = self.radix.pool
        self.host = HostTier(self.radix, config, calls)
        self.blocks_for = cache(layout.blocks_for)
        self.has_windows = any(group.window is not None for group in layout.groups)
        self.shared_blocks = 0  # how many have ever been published, or taken up again while they were evictable
        self._reuse_prefixes = config.reuse_prefixes
        self._write_policy = config.write_policy if config.host_blocks else None
        self._paged = [(index, group) for index, group in enumerate(layout.groups) if not group.recurrent]
        self._windows = [(index, group) for index, group in self._paged if group.window is not None]
        # If one window is kept in so many pages, the windows take as much of the prefix cache as the full pages do.
        held = sum(group.width * (group.max_pages(layout.page_size) or 0) for _, group in self._windows)
        full = sum(group.width for _, group in self._paged if group.window is None)
        self._window_stride = cdiv(held, full) if held and full else 1
        self._recurrent = next((index for index, group in enumerate(layout.groups) if group.recurrent), None)

    def empty_table(self) -> BlockTable:
        return BlockTable.of([[] for _ in self.layout.groups], self.radix.generation)

    def flush(self) -> None:
        """Forgets every prefix. The tables in use keep their entries, but never publish any again."""
        self.radix.flush()

    def blocks(self, group: int, entries: Iterable[int]) -> tuple[int, ...]:
        if (width := self.layout.groups[group].width) == 1:
            return tuple(entries)
        holes = (HOLE,) * width
        return tuple(chain.from_iterable(holes if entry == HOLE else self.pool.blocks_of(entry) for entry in entries))

    def lookup(
        self, namespace: Namespace, tokens: Tokens, *, goal: int | None, max_tokens: int | None = None
    ) -> tuple[BlockTable, int]:
        """Takes references to the longest cached prefix of all tokens but the last, and gives its length.

        A request that fetches the rest goes on from its `goal`, so it needs no window or state before that.
        """
        size, limit = self.layout.page_size, len(tokens) - 1
        most = min(bound for bound in (limit, goal, max_tokens) if bound is not None)
        entries, branch, undrafted = self.radix.match(namespace, tokens, most, goal)
        table, cached = BlockTable.of(entries, self.radix.generation), len(entries[0]) * size
        table.undrafted, table.hit_pages = undrafted, len(entries[0])
        table.likely_hits = cached, branch, limit - limit % size
        if self._recurrent is not None and goal in (None, cached):
            table.borrowed[self._recurrent] = entries[self._recurrent][-1] if cached else HOLE
            if self._reuse_prefixes:
                table.checkpoints = tuple(at for at in table.likely_hits if at > cached)
        self.pool.retain(table)
        self.trim(table, cached if goal is None else goal)
        return table, cached

    def extend(self, table: BlockTable, position: int, end: int, spare_blocks: int = 0) -> bool:
        """Adds what is needed to go on from `position` up to `end`, if that leaves some blocks to spare.

        A window group gets only as much as it needs at a time; `stretch` gives it more.
        """
        if self.blocks_to_extend(table, position, end) + spare_blocks > self.pool.available:
            return False
        if self._recurrent is not None:
            if table.state == HOLE:
                table.state = self.pool.allocate(self.layout.state_blocks)
            entries = table.entries[self._recurrent]
            entries.extend([HOLE] * (self.layout.pages(0, end).stop - len(entries)))
        self._add(table, self._missing(table, position, end))
        return True

    def blocks_to_extend(self, table: BlockTable, position: int, end: int) -> int:
        paged = sum(len(pages) * self.layout.groups[i].width for i, pages in self._missing(table, position, end))
        return paged + (self.layout.state_blocks if table.state == HOLE else 0)

    def _missing(self, table: BlockTable, position: int, end: int) -> list[tuple[int, range]]:
        size, last = self.layout.page_size, self.layout.pages(0, end).stop
        missing = []
        for index, group in self._paged:
            first = group.first_needed(position) // size
            stop = min(last, group.first_needed(position - position % size) // size + (group.max_pages(size) or last))
            missing.append((index, range(max(first, len(table.entries[index])), stop)))
        return missing

    def stretch(self, table: BlockTable, end: int, spare_blocks: int) -> None:
        """Takes the window groups of an extended table towards `end`, as far as the pool allows."""
        affordable = (self.pool.available - spare_blocks) // sum(group.width for _, group in self._windows)
        stop = min(self.layout.pages(0, end).stop, table.allocated_length // self.layout.page_size + affordable)
        self._add(table, [(index, range(len(table.entries[index]), stop)) for index, _ in self._windows])

    def _add(self, table: BlockTable, wanted: list[tuple[int, range]]) -> None:
        for index, pages in wanted:
            entries, width = table.entries[index], self.layout.groups[index].width
            entries.extend([HOLE] * (pages.start - len(entries)))
            entries.extend([self.pool.allocate(width) for _ in pages])
            if pages:
                table.changed.append((index, pages))
                if self.layout.groups[index].window is not None:
                    self.pool.demote(entries[pages.start :])
        table.allocated_length = min(len(table.entries[index]) for index, _ in self._paged) * self.layout.page_size

    def add_pages(self, table: BlockTable, pages: Sequence[range]) -> bool:
        """Gives a table entries for these pages of each group, checkpoints too, unless the pool is short of them."""
        if (
            sum(len(own) * group.width for own, group in zip(pages, self.layout.groups, strict=True))
            > self.pool.available
        ):
            return False
        self._add(table, list(enumerate(pages)))
        return True

    def checkpoint(self, table: BlockTable, position: int, spare_blocks: int) -> int | None:
        """Adds an entry for the state at a page boundary, if the pool can spare it."""
        if self._recurrent is None or self.layout.state_blocks + spare_blocks > self.pool.available:
            return None
        entry = self.pool.allocate(self.layout.state_blocks)
        table.entries[self._recurrent][position // self.layout.page_size - 1] = entry
        return entry

    def trim(self, table: BlockTable, committed: int) -> None:
        """Releases what no group needs to go on from the last page boundary, where a later prefix hit would resume."""
        before, table.trimmed = table.trimmed, committed - committed % self.layout.page_size
        for index, (group, entries) in enumerate(zip(self.layout.groups, table.entries, strict=True)):
            stop = min(len(entries), self._first_kept(group, table.trimmed))
            for page in reversed(range(self._first_kept(group, before), stop)):
                if entries[page] != HOLE:
                    if self._serves_likely_hit(table, group, page):
                        self.pool.promote([entries[page]])
                        if self._write_policy is WritePolicy.THROUGH and (node := self.pool.node_of(entries[page])):
                            self.host.offload([node])
                    self.pool.release([entries[page]])
                    entries[page] = HOLE
                    if not group.recurrent:
                        table.changed.append((index, range(page, page + 1)))

    def _serves_likely_hit(self, table: BlockTable, group: KVCacheGroup, page: int) -> bool:
        """Whether a window's page is worth as much as a full one. All of them would crowd the full ones out."""
        size, stride = self.layout.page_size, self._window_stride
        if page * size + size > group.first_needed((page // stride + 1) * stride * size):
            return True
        # A chat's next turn may change the last few tokens of this one's prompt.
        return any(group.first_needed(at - size) // size <= page < at // size for at in table.likely_hits)

    def _first_kept(self, group: KVCacheGroup, boundary: int) -> int:
        """The first page that `trim` keeps. A request has no use for its own checkpoints."""
        return (boundary if group.recurrent else group.first_needed(boundary)) // self.layout.page_size

    def lend_state(self, table: BlockTable) -> bool:
        """Freezes a table's state so that forks can copy it. If that was its own, it must be extended again."""
        if self._recurrent is None or self._recurrent in table.borrowed:
            return False
        table.borrowed[self._recurrent], table.state, table.allocated_length = table.state, HOLE, 0
        return True

    def fork(self, table: BlockTable, position: int) -> BlockTable:
        """Returns a table that shares the first `position` tokens. Call `lend_state` first."""
        pages, rest = divmod(position, self.layout.page_size)
        partial = {i: table.entries[i][pages] for i, _ in self._paged if rest and i not in table.borrowed}
        if table.prefix is None:
            trimmed = (group for group in self.layout.groups if group.recurrent or group.window is not None)
            table.prefix = ForkedPrefix(min((pages, *(self._first_kept(group, table.trimmed) for group in trimmed))))
        table.prefix.tables += 1
        forked = replace(
            table,
            entries=[entries[:pages] for entries in table.entries],
            written_from=list(table.written_from),
            state=HOLE,
            borrowed=table.borrowed | partial,
            changed=[],
            allocated_length=0,
            checkpoints=(),
            published=table.published and table.published.back_to(pages),
            is_fork=True,
        )
        self.pool.retain(forked)
        return forked

    def publish(self, namespace: Namespace, tokens: Tokens, table: BlockTable, committed: int) -> None:
        """Adds a table's full pages to the prefix cache, from where it stopped the last time."""
        if not self._reuse_prefixes or table.generation != self.radix.generation:
            return
        whole_from = [cdiv(token, self.layout.page_size) for token in table.written_from]
        is_new, before = table.published is None, table.published.pages if table.published else table.hit_pages
        table.published = self.radix.insert(
            namespace, tokens, committed, table.entries, whole_from, table.undrafted, table.published
        )
        self.shared_blocks += max(0, table.published.pages - before) * self.layout.page_blocks
        if self._write_policy is WritePolicy.THROUGH:
            self.host.offload(table.published.nodes_from(before))
        elif self._write_policy is WritePolicy.SELECTIVE and is_new:
            self.host.offload(table.published.back_to(table.hit_pages).nodes_from(0))

    def release(
        self, namespace: Namespace, tokens: Tokens, table: BlockTable, committed: int, is_preempted: bool = False
    ) -> None:
        """Frees a table. Whatever the write policy, the host tier takes the pages of one that is to come back.

        It first publishes from the start, since the duplicates that kept its pages out may be gone.
        """
        if is_preempted and self._recurrent is not None and 0 < committed == table.allocated_length:
            entries, page = table.entries[self._recurrent], committed // self.layout.page_size - 1
            if entries[page] == HOLE:  # its state becomes a checkpoint, without a copy
                entries[page], table.state = table.state, HOLE
        if not table.is_fork or table.generation != self.radix.generation:
            table.published = None
        self.publish(namespace, tokens, table, committed)
        for index, group in self._windows:
            self.pool.promote(table.entries[index][self._first_kept(group, table.trimmed) :])
        if self._write_policy is not None and table.published is not None:
            is_shared = table.prefix is not None and table.prefix.tables > 1
            nodes = table.published.nodes_from(table.prefix.pages if table.prefix and is_shared else 0)
            self.host.touch(nodes)
            if is_preempted or self._write_policy is WritePolicy.THROUGH:
                self.host.offload(nodes)
        self.pool.release(table)
        if table.prefix is not None:
            table.prefix.tables -= 1

    def disown(self, table: BlockTable) -> None:
        """Takes what a table has added out of the prefix cache, and lets it add no more."""
        table.generation = -1
        added = [entry for entries in table.entries for entry in entries[table.hit_pages :]]
        self.host.disown(list(dict.fromkeys(filter(None, map(self.pool.node_of, added)))))
        for entry in added:
            self.pool.forget(entry)

    def entries(self, table: BlockTable, group: int, start: int, end: int) -> Sequence[int]:
        """The entries that hold the tokens from `start` up to `end`. A recurrent group has only its latest."""
        if group == self._recurrent:
            return [table.borrowed.get(group, table.state)] if start < end else []
        pages = self.layout.pages(start, end)
        return table.entries[group][pages.start : pages.stop]

    def extent(self, table: BlockTable, group: int, start: int, end: int) -> Extent:
        return Extent(start, end, self.blocks(group, self.entries(table, group, start, end)))
