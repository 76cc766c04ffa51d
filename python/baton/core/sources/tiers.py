"""The two prefix sources that a worker's own ranks read: the host tier, and the store behind it."""

from collections.abc import Iterator, Sequence
from functools import partial

from baton.core.kv_cache.host_tier import Pins
from baton.core.kv_cache.manager import KVCacheManager
from baton.core.kv_cache.radix_cache import TreeNode
from baton.core.kv_cache.tier_calls import Fault, StoreAction, StoreEntry, TierCalls, TierResult, UseStore
from baton.core.messages import Source
from baton.core.request import Request
from baton.core.sources.prefetcher import Prefetch, Prefetcher


class HostSource:
    """Loads a prefix from the host tier to the device."""

    name, reads_to_host = Source.HOST, False
    max_tries = 3  # it is read again after the store has filled it, or if the device has lost the pages meanwhile

    def __init__(self, cache: KVCacheManager, prefetcher: Prefetcher) -> None:
        self._cache, self._prefetcher = cache, prefetcher

    def candidates(self, request: Request, path: Sequence[TreeNode], cached: int) -> Iterator[Prefetch]:
        if (
            len(path) * self._cache.layout.page_size > cached
            and (end := self._cache.radix.reach(path, request.goal)) > cached
        ):
            yield Prefetch(request, cached, end, self, self.name)

    def read(self, prefetch: Prefetch, path: Sequence[TreeNode]) -> bool:
        pages = self._cache.layout.needed_pages(0, prefetch.end, prefetch.request.goal)
        return self._cache.host.load(path, pages, 0, partial(self._prefetcher.finish, prefetch, prefetch.end))

    def give_up(self, prefetch: Prefetch) -> None:
        """Lets the copy go on, since it cannot be stopped."""


class StoreSource:
    """Reads a prefix from the store into the host tier. It first asks what there is, so a miss evicts nothing."""

    name, reads_to_host, max_tries = Source.STORAGE, True, 1

    def __init__(self, cache: KVCacheManager, prefetcher: Prefetcher, calls: TierCalls) -> None:
        self._radix, self._layout, self._host = cache.radix, cache.layout, cache.host
        self._prefetcher, self._calls = prefetcher, calls

    def candidates(self, request: Request, path: Sequence[TreeNode], cached: int) -> Iterator[Prefetch]:
        # The prefill worker of a hand-off asks the store itself.
        if request.goal is None and request.untrusted_peer is None:
            start, end = self._radix.reach(path), request.hit_limit - request.hit_limit % self._layout.page_size
            if start < end:
                yield Prefetch(request, start, end, self, self.name)

    def read(self, prefetch: Prefetch, path: Sequence[TreeNode]) -> bool:
        hashes = self._radix.hashes(prefetch.namespace, prefetch.request.tokens, path, prefetch.end)
        pages, present = range(prefetch.start // self._layout.page_size, len(hashes)), self._present(path, len(hashes))
        lacking = [(page, group) for page in pages for group, flags in enumerate(present) if not flags[page]]
        find = UseStore(StoreAction.FIND, [StoreEntry(hashes[page], group) for page, group in lacking])
        self._calls.call(find, partial(self._get, prefetch, self._radix.generation, hashes, lacking))
        return True

    def give_up(self, prefetch: Prefetch) -> None:
        """Lets the read go on. It holds nothing on the device, and what it brings serves a later request."""

    def _get(
        self, prefetch: Prefetch, generation: int, hashes: list[bytes], asked: list[tuple[int, int]], found: TierResult
    ) -> None:
        layout, pool, path = self._layout, self._radix.host_pool, self._path(prefetch)
        present, stored = (
            self._present(path, len(hashes)),
            [cell for cell, flag in zip(asked, found.succeeded, strict=False) if flag],
        )
        for page, group in stored:
            present[group][page] = 1
        end = layout.resumable_pages([bytes(flags) for flags in present], known=prefetch.start) * layout.page_size
        needed = layout.needed_pages(prefetch.start, end)
        wanted = [(page, group) for page, group in stored if page in needed[group]]
        self._host.touch(path)  # first, since it may hold pages to write them to the store again
        fits = sum(layout.groups[group].width for _, group in wanted) <= pool.available
        is_worth_it = bool(wanted) and self._prefetcher.pays(prefetch.origin, end - prefetch.start)
        if generation != self._radix.generation or not (fits and is_worth_it):
            self._prefetcher.finish(prefetch, prefetch.start, found.fault, found.detail)
            return
        entries = [(page, group, pool.allocate(layout.groups[group].width)) for page, group in wanted]
        get = UseStore(
            StoreAction.GET, [StoreEntry(hashes[page], g, pool.blocks_of(entry)) for page, g, entry in entries]
        )
        pins = Pins([], [entry for *_, entry in entries])
        self._host.hold(pins, get, partial(self._publish, prefetch, generation, get, entries))

    def _publish(
        self, prefetch: Prefetch, generation: int, get: UseStore, entries: list[tuple[int, int, int]], got: TierResult
    ) -> None:
        if got.fault is Fault.DAMAGED:  # the pages after it may be too, and a write skips what is there
            unread = [
                StoreEntry(e.hash, e.group) for e, flag in zip(get.entries, got.succeeded, strict=False) if not flag
            ]
            self._calls.call(UseStore(StoreAction.REMOVE, unread), lambda _: None)
        end = prefetch.start
        read = [each for each, flag in zip(entries, got.succeeded, strict=False) if flag]
        if read and generation == self._radix.generation:
            limit = (read[-1][0] + 1) * self._layout.page_size
            self._radix.insert_on_host(prefetch.namespace, prefetch.request.tokens, limit, read)
            self._host.note_read_from_store(entry for *_, entry in read)
            end = self._radix.reach(self._path(prefetch))
        self._prefetcher.finish(prefetch, end, got.fault, got.detail)

    def _path(self, prefetch: Prefetch) -> list[TreeNode]:
        return self._radix.path(prefetch.namespace, prefetch.request.tokens, prefetch.end)

    def _present(self, path: Sequence[TreeNode], pages: int) -> list[bytearray]:
        return [bytearray(flags.ljust(pages, b"\0")) for flags in self._radix.present(path, on_host_too=True)]
