"""The prefix cache: a radix tree whose digits are whole pages of tokens."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from baton.core.blocks import BlockPool
from baton.core.layout import HOLE, Layout


class _Node:
    __slots__ = ("children", "entries", "key", "parent")

    def __init__(self, parent: "_Node | None", key: Hashable, groups: int) -> None:
        self.parent = parent
        self.key = key
        self.entries = [HOLE] * groups
        self.children: dict[Hashable, _Node] = {}


class RadixCache:
    """The pool evicts in its own order and leaves holes here. A match stops wherever a group needs a missing page."""

    def __init__(self, layout: Layout, pool: BlockPool) -> None:
        self._layout = layout
        self._pool = pool
        self._root = _Node(None, None, 0)  # its children are the salts

    @property
    def is_empty(self) -> bool:
        return not self._root.children

    def match(self, salt: str, tokens: Sequence[int], limit: int, goal: int | None) -> tuple[list[list[int]], int]:
        """Each group's entries for the longest prefix, up to `limit` tokens, that lacks none which is needed.

        They are needed to go on from `goal`, or else from the prefix's own end. Also gives the position at which the
        tokens part from other cached ones, or 0.
        """
        path: list[_Node] = []
        node = self._root.children.get(salt)
        for key in self._keys(tokens, limit):
            if node is None or (node := node.children.get(key)) is None:
                break
            path.append(node)
        usable = path[: self._usable_pages(path, goal)]
        branch = len(path) * self._layout.page_size if path and path[-1].children else 0
        return [[node.entries[group] for node in usable] for group in range(len(self._layout.groups))], branch

    def insert(self, salt: str, tokens: Sequence[int], limit: int, entries: Sequence[Sequence[int]]) -> None:
        """Publishes each group's entries for the full pages among the first `limit` tokens."""
        node = self._child(self._root, salt)
        for page, key in enumerate(self._keys(tokens, limit)):
            node = self._child(node, key)
            for group, table in enumerate(entries):
                self._adopt(node, group, table[page])
        self._prune(node)

    def _keys(self, tokens: Sequence[int], limit: int) -> Iterator[tuple[int, ...]]:
        size = self._layout.page_size
        return (tuple(tokens[start : start + size]) for start in range(0, limit - size + 1, size))

    def _usable_pages(self, path: Sequence[_Node], goal: int | None) -> int:
        size, groups = self._layout.page_size, self._layout.groups
        unbroken_from = [0] * len(groups)
        best = 0
        for pages, node in enumerate(path, 1):
            if HOLE in node.entries:
                unbroken_from = [pages if b == HOLE else p for b, p in zip(node.entries, unbroken_from, strict=True)]
            position = pages * size if goal is None else goal
            if all(p * size <= g.first_needed(position) for g, p in zip(groups, unbroken_from, strict=True)):
                best = pages
        return best

    def _child(self, parent: _Node, key: Hashable) -> _Node:
        if (node := parent.children.get(key)) is None:
            node = parent.children[key] = _Node(parent, key, len(self._layout.groups))
        return node

    def _adopt(self, node: _Node, group: int, entry: int) -> None:
        twin = node.entries[group]
        if entry == HOLE or (twin != HOLE and not self._pool.is_evictable(twin)):
            return
        node.entries[group] = entry
        self._pool.keep(entry, partial(self._forget, node, group, entry))
        if twin != HOLE:
            # An idle twin would be evicted ahead of the pages below it, and cut them off.
            self._pool.evict(twin)

    def _forget(self, node: _Node, group: int, entry: int) -> None:
        if node.entries[group] == entry:
            node.entries[group] = HOLE
            self._prune(node)

    def _prune(self, node: _Node) -> None:
        while node.parent is not None and not node.children and all(entry == HOLE for entry in node.entries):
            del node.parent.children[node.key]
            node = node.parent
