"""The prefix cache: a radix tree with a node for each page of tokens."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from baton.core.kv_cache.block_pool import BlockPool
from baton.core.kv_cache.layout import HOLE, KVCacheLayout
from baton.core.tokens import Tokens, page_keys


class _TreeNode:
    """One page of one prefix, with its entry in each cache group."""

    __slots__ = ("children", "entries", "is_drafted", "key", "parent")

    def __init__(self, parent: "_TreeNode | None", key: Hashable, groups: int) -> None:
        self.parent = parent  # None once it is out of the tree
        self.key = key
        self.entries = [HOLE] * groups
        self.is_drafted = False  # whether the first group's entry also holds a draft's cache
        self.children: dict[Hashable, _TreeNode] = {}

    def forget(self, entry: int) -> None:
        if entry in self.entries:  # unless a duplicate has replaced it
            self.entries[self.entries.index(entry)] = HOLE
            self.prune()

    def prune(self) -> None:
        node = self
        while node.parent is not None and not node.children and node.entries.count(HOLE) == len(node.entries):
            parent, node.parent = node.parent, None
            del parent.children[node.key]
            node = parent


class Cursor(NamedTuple):
    """The place at which an insertion has ended, and the next of the same tokens can go on."""

    node: _TreeNode
    pages: int

    def back_to(self, pages: int) -> "Cursor":
        node, at = self
        while at > pages and node.parent is not None:
            node, at = node.parent, at - 1
        return Cursor(node, at)


class PrefixMatch(NamedTuple):
    """The longest usable cached prefix of some tokens."""

    entries: list[list[int]]  # for each group and page
    branch: int  # the position at which the tokens part from other cached ones, or 0
    undrafted: range  # covers the tokens that lack a draft's cache


class RadixCache:
    """Finds cached prefixes.

    The pool evicts in its own order and leaves holes, at which a match stops if it needs them.
    """

    def __init__(self, layout: KVCacheLayout, pool: BlockPool, lookahead: int) -> None:
        """An entry depends on its own tokens and those before, and on `lookahead` more."""
        self._lookahead = lookahead
        self._layout = layout
        self._pool = pool
        self._root = _TreeNode(None, None, 0)  # its children are the namespaces

    def match(self, namespace: Hashable, tokens: Tokens, limit: int, goal: int | None) -> PrefixMatch:
        """Each group's entries for the longest prefix, up to `limit` tokens, that lacks none which is needed.

        They are needed to go on from `goal`, or else from the prefix's own end.
        """
        path: list[_TreeNode] = []
        node = self._root.children.get(namespace)
        for key in self._keys(tokens, 0, limit):
            if node is None or (node := node.children.get(key)) is None:
                break
            path.append(node)
        usable = path[: self._usable_pages(path, goal)]
        size, lacking = self._layout.page_size, [page for page, node in enumerate(usable) if not node.is_drafted]
        return PrefixMatch(
            [[node.entries[group] for node in usable] for group in range(len(self._layout.groups))],
            len(path) * size if path and path[-1].children else 0,
            range(lacking[0] * size, (lacking[-1] + 1) * size) if lacking else range(0),
        )

    def insert(
        self,
        namespace: Hashable,
        tokens: Tokens,
        limit: int,
        entries: Sequence[Sequence[int]],
        whole_from: Sequence[int],
        undrafted: range,
        after: Cursor | None,
    ) -> Cursor:
        """Publishes each group's entries for the full pages from `whole_from` on, among the first `limit` tokens."""
        if after is None or after.node.parent is None:
            after = Cursor(self._child(self._root, namespace), 0)
        (node, page), lacking = after, self._layout.pages(undrafted.start, undrafted.stop)
        for key in self._keys(tokens, page, limit):
            node = self._child(node, key)
            for group, table in enumerate(entries):
                if table[page] != node.entries[group] and page >= whole_from[group]:
                    self._adopt(node, group, table[page])
            if node.entries[0] == entries[0][page] != HOLE:
                node.is_drafted = page not in lacking
            page += 1
        node.prune()
        return Cursor(node, page)

    def _keys(self, tokens: Tokens, first_page: int, limit: int) -> Iterable[bytes]:
        size = self._layout.page_size
        return page_keys(tokens.between(first_page * size, limit + self._lookahead), size, self._lookahead)

    def _usable_pages(self, path: Sequence[_TreeNode], goal: int | None) -> int:
        size, groups = self._layout.page_size, self._layout.groups
        if not any(HOLE in node.entries for node in path):
            return len(path)
        unbroken_from = [0] * len(groups)
        best = 0
        for pages, node in enumerate(path, 1):
            if HOLE in node.entries:
                unbroken_from = [pages if b == HOLE else p for b, p in zip(node.entries, unbroken_from, strict=True)]
            position = pages * size if goal is None else goal
            if all(p * size <= g.first_needed(position) for g, p in zip(groups, unbroken_from, strict=True)):
                best = pages
        return best

    def _child(self, parent: _TreeNode, key: Hashable) -> _TreeNode:
        if (node := parent.children.get(key)) is None:
            node = parent.children[key] = _TreeNode(parent, key, len(self._layout.groups))
        return node

    def _adopt(self, node: _TreeNode, group: int, entry: int) -> None:
        duplicate = node.entries[group]
        if entry == HOLE or (duplicate != HOLE and not self._pool.is_evictable(duplicate)):
            return
        node.entries[group] = entry
        self._pool.keep(entry, node)
        if duplicate != HOLE:
            # An idle duplicate would be evicted ahead of the pages below it, and cut them off.
            self._pool.evict(duplicate)
