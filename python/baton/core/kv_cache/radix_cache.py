"""The prefix cache: a radix tree with a node for each page of tokens, whose entries are on the device or the host."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from baton.core.config import PublicHash, SchedulerConfig
from baton.core.kv_cache.block_pool import BlockPool
from baton.core.kv_cache.events import Journal
from baton.core.kv_cache.hashes import in_pairs, next_hash, page_hashes, public_root_hash, root_hash
from baton.core.kv_cache.layout import HOLE, KVCacheLayout
from baton.core.messages import Source, Weights
from baton.core.tokens import Tokens, packed, page_keys


class Namespace(NamedTuple):
    """A part of the prefix cache. No page serves a request of another."""

    salt: str = ""
    untrusted_peer: tuple[str, int] | None = None  # where its pages are from; they never leave this worker


class TreeNode:
    """One page of one prefix, with its entry in each cache group and tier."""

    __slots__ = (
        "children",
        "entries",
        "hash",
        "host_entries",
        "is_drafted",
        "is_drafted_on_host",
        "key",
        "namespace",
        "parent",
        "public_hash",
    )

    def __init__(
        self, parent: "TreeNode | None", key: Hashable, namespace: Namespace, hash: bytes, groups: int
    ) -> None:
        self.parent = parent  # None once it is out of the tree
        self.key = key  # its tokens' bytes, or for the node above the first pages their namespace
        self.namespace = namespace
        self.hash = hash
        self.public_hash = b""  # computed only if KV events are published
        self.entries = [HOLE] * groups
        self.host_entries = [HOLE] * groups
        self.is_drafted = self.is_drafted_on_host = False  # whether the first group's entry also holds a draft's cache
        self.children: dict[Hashable, TreeNode] = {}

    def prune(self) -> None:
        node = self
        while node.parent is not None and not (node.children or any(node.entries) or any(node.host_entries)):
            parent, node.parent = node.parent, None
            del parent.children[node.key]
            node = parent


class Cursor(NamedTuple):
    """The place at which an insertion has ended, and the next of the same tokens can go on."""

    node: TreeNode
    pages: int

    def back_to(self, pages: int) -> "Cursor":
        node, at = self
        while at > pages and node.parent is not None:
            node, at = node.parent, at - 1
        return Cursor(node, at)

    def nodes_from(self, page: int) -> list[TreeNode]:
        """The nodes from a page up to here."""
        nodes, (node, at) = [], self
        while at > page and node.parent is not None:
            nodes.append(node)
            node, at = node.parent, at - 1
        return nodes[::-1]


class PrefixMatch(NamedTuple):
    """The longest prefix of some tokens that can be used as it lies on the device."""

    entries: list[list[int]]  # for each group and page
    branch: int  # the position at which the tokens part from other cached ones, or 0
    undrafted: range  # covers the tokens that lack a draft's cache


class RadixCache:
    """Finds cached prefixes.

    The two pools evict in their own orders and leave holes, at which a match stops if it needs them.
    """

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig) -> None:
        self.layout = layout
        self.pool = BlockPool(config.capacity_blocks, self._forget)
        self.host_pool = BlockPool(config.host_blocks, self._forget_on_host)
        self.journal = Journal(has_tokens=False)  # a gateway must not learn the prompts of other gateways' clients
        self.public_journal = Journal(has_tokens=True)  # for outside routers
        self.weights = Weights()
        self.generation = 0  # counts the flushes; what was begun before one is never published after it
        # An entry depends on its own tokens and those before, and on so many more.
        self.lookahead = int(config.drafting.reads_next_token)
        self._public_hash = config.public_hash
        assert self.lookahead or self._public_hash is not PublicHash.PAIRS
        self._page_bytes = layout.page_size * packed().itemsize
        self._root = TreeNode(None, None, Namespace(), b"", 0)  # its children are the namespaces
        self._flushed: list[TreeNode] = []

    def flush(self) -> None:
        """Drops the whole tree. Taking it apart would hold up a turn for seconds, so new nodes do that, one for one."""
        self.generation += 1
        self._flushed += self._root.children.values()
        self._root.children.clear()
        self.pool.evict_all()
        self.host_pool.evict_all()
        self.journal.cleared()
        if self._public_hash:
            self.public_journal.cleared()

    def path(self, namespace: Namespace, tokens: Tokens, limit: int) -> list[TreeNode]:
        """The nodes that there are for the first `limit` tokens, whatever entries they have."""
        path: list[TreeNode] = []
        node = self._root.children.get(namespace)
        for key in self._keys(tokens, 0, limit):
            if node is None or (node := node.children.get(key)) is None:
                break
            path.append(node)
        return path

    def present(self, path: Sequence[TreeNode], on_host_too: bool) -> list[bytes]:
        """For each group and page, whether there is an entry."""
        groups = range(len(self.layout.groups))
        if on_host_too:
            return [bytes([n.entries[g] != HOLE or n.host_entries[g] != HOLE for n in path]) for g in groups]
        return [bytes([node.entries[group] != HOLE for node in path]) for group in groups]

    def reach(self, path: Sequence[TreeNode], goal: int | None = None) -> int:
        """The tokens of the longest prefix that could be used, once the host tier's part of it is loaded."""
        return self.layout.resumable_pages(self.present(path, on_host_too=True), goal) * self.layout.page_size

    def match(self, namespace: Namespace, tokens: Tokens, limit: int, goal: int | None) -> PrefixMatch:
        """Each group's entries for the longest prefix, up to `limit` tokens, that lacks none which is needed.

        They are needed to go on from `goal`, or else from the prefix's own end.
        """
        path = self.path(namespace, tokens, limit)
        usable = path[: self.layout.resumable_pages(self.present(path, on_host_too=False), goal)]
        size, lacking = self.layout.page_size, [page for page, node in enumerate(usable) if not node.is_drafted]
        return PrefixMatch(
            [[node.entries[group] for node in usable] for group in range(len(self.layout.groups))],
            len(path) * size if path and path[-1].children else 0,
            range(lacking[0] * size, (lacking[-1] + 1) * size) if lacking else range(0),
        )

    def hashes(self, namespace: Namespace, tokens: Tokens, path: Sequence[TreeNode], limit: int) -> list[bytes]:
        """The hash of each page among the first `limit` tokens, also of those that the path lacks."""
        before, size = path[-1].hash if path else root_hash(self.weights, namespace.salt), self.layout.page_size
        return [node.hash for node in path] + page_hashes(before, tokens.between(len(path) * size, limit), size)

    def insert(
        self,
        namespace: Namespace,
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
        (node, page), lacking = after, self.layout.pages(undrafted.start, undrafted.stop)
        for key in self._keys(tokens, page, limit):
            node = self._child(node, key)
            for group, table in enumerate(entries):
                if table[page] != node.entries[group] and page >= whole_from[group]:
                    self.adopt(node, group, table[page])
            if node.entries[0] == entries[0][page] != HOLE:
                node.is_drafted = page not in lacking
            page += 1
        node.prune()
        return Cursor(node, page)

    def insert_on_host(
        self, namespace: Namespace, tokens: Tokens, limit: int, entries: Iterable[tuple[int, int, int]]
    ) -> None:
        """Publishes entries of the host tier, each given by its page and group. They hold no draft's cache."""
        node = self._child(self._root, namespace)
        path = [node := self._child(node, key) for key in self._keys(tokens, 0, limit)]
        for page, group, entry in entries:
            self.adopt_on_host(path[page], group, entry, is_drafted=False)
        node.prune()

    def adopt(self, node: TreeNode, group: int, entry: int) -> None:
        """Makes a held entry a node's, unless the node has one that is in use."""
        duplicate = node.entries[group]
        if entry == HOLE or (duplicate != HOLE and not self.pool.is_evictable(duplicate)):
            return
        node.entries[group] = entry
        self.pool.keep(entry, node)
        if duplicate != HOLE:
            # An idle duplicate would be evicted ahead of the pages below it, and cut them off.
            self.pool.evict(duplicate)
        elif group == 0:
            self._note_stored(node, Source.DEVICE)

    def adopt_on_host(self, node: TreeNode, group: int, entry: int, is_drafted: bool) -> None:
        if node.host_entries[group] == HOLE:
            node.host_entries[group] = entry
            self.host_pool.keep(entry, node)
            if group == 0:
                node.is_drafted_on_host = is_drafted
                self._note_stored(node, Source.HOST)

    def _note_stored(self, node: TreeNode, tier: Source) -> None:
        if node.namespace.untrusted_peer is None:
            assert node.parent is not None and isinstance(node.key, bytes)
            parent, page, salt = node.parent, node.key[: self._page_bytes], node.namespace.salt
            is_first = parent.parent is self._root
            self.journal.stored(tier, node.hash, None if is_first else parent.hash, page, salt)
            if self._public_hash:
                self.public_journal.stored(tier, node.public_hash, None if is_first else parent.public_hash, page, salt)

    def _forget(self, node: TreeNode, entry: int) -> None:
        if entry in node.entries:  # unless a duplicate has replaced it
            self._remove(node, node.entries, entry, Source.DEVICE)

    def _forget_on_host(self, node: TreeNode, entry: int) -> None:
        self._remove(node, node.host_entries, entry, Source.HOST)

    def _remove(self, node: TreeNode, entries: list[int], entry: int, tier: Source) -> None:
        entries[group := entries.index(entry)] = HOLE
        if group == 0 and node.namespace.untrusted_peer is None:
            self.journal.removed(tier, node.hash)
            if self._public_hash:
                self.public_journal.removed(tier, node.public_hash)
        node.prune()

    def _keys(self, tokens: Tokens, first_page: int, limit: int) -> Iterable[bytes]:
        size = self.layout.page_size
        return page_keys(tokens.between(first_page * size, limit + self.lookahead), size, self.lookahead)

    def _child(self, parent: TreeNode, key: bytes | Namespace) -> TreeNode:
        if (node := parent.children.get(key)) is None:
            if isinstance(key, bytes):
                namespace, hash = parent.namespace, next_hash(parent.hash, key[: self._page_bytes])
            else:
                namespace, hash = key, root_hash(self.weights, key.salt)
            node = parent.children[key] = TreeNode(parent, key, namespace, hash, len(self.layout.groups))
            if self._public_hash:
                node.public_hash = self._hash_publicly(parent, key)
            if self._flushed:
                old = self._flushed.pop()
                self._flushed += old.children.values()
                old.parent, old.children = None, {}
        return node

    def _hash_publicly(self, parent: TreeNode, key: bytes | Namespace) -> bytes:
        if not isinstance(key, bytes):
            return public_root_hash(key.salt)
        covered = in_pairs(key) if self._public_hash is PublicHash.PAIRS else key[: self._page_bytes]
        return next_hash(parent.public_hash, covered)
