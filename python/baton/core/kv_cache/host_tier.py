"""The host tier: copies of cached pages in host memory, and the writes from there to a store.

It has a block pool of its own, with the device's layout, and a node of the radix cache may have an entry in either.
Copies run beside the steps. Each holds its entries at both ends until it is done, and what it has brought is published
only if its source is still in the cache then, so a flush reaches the copies in flight too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from baton.core.config import SchedulerConfig, WritePolicy
from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE
from baton.core.kv_cache.radix_cache import RadixCache, TreeNode
from baton.core.kv_cache.tier_calls import (
    CopyBlocks,
    Fault,
    SourceReport,
    StoreAction,
    StoreEntry,
    TierCalls,
    TierResult,
    UseStore,
)
from baton.core.messages import Source

_STORE_SHARE = 0.5  # the most of the tier that writes to a slow store may hold
_REWRITE_S = 60.0  # a page in use is offered to the store again, or the store would evict the hottest pages first
_KEPT_FREE = 1 / 16  # of the device's pool under write-back, for running requests to grow into


class _Copy(NamedTuple):
    """One entry on its way from one tier to the other."""

    node: TreeNode
    group: int
    on_device: int
    on_host: int
    is_drafted: bool


@dataclass(eq=False)
class Pins:
    """The entries that a call holds until it is answered."""

    on_device: list[int]
    on_host: list[int]
    above: TreeNode | None = None  # the page before them, which must not be evicted ahead of them


class HostTier:
    """Moves the radix cache's entries between the device and the host. Without host blocks it does nothing."""

    def __init__(self, radix: RadixCache, config: SchedulerConfig, calls: TierCalls) -> None:
        self.now_s = 0.0
        self.pins: dict[Pins, None] = {}  # of the calls in flight
        self._radix, self._layout, self._calls = radix, radix.layout, calls
        self._device, self._host = radix.pool, radix.host_pool
        self._writes_back = bool(config.host_blocks) and config.write_policy is WritePolicy.BACK
        self._copies_drafts = config.drafting.is_final
        self._offloading: set[int] = set()  # entries on the device
        self._leaving_blocks = 0  # of those, the ones to be evicted afterwards
        self._has_store = config.has_store
        self._storing_blocks = 0
        self._stored_s = [0.0] * (FIRST_BLOCK + config.host_blocks) * config.has_store  # by entry on the host

    @property
    def is_offloading(self) -> bool:
        """Whether copies hold blocks that may be free in a moment, so that nothing need be preempted yet."""
        return bool(self._offloading)

    @property
    def is_copying(self) -> bool:
        return any(pins.on_device for pins in self.pins)

    def touch(self, path: Sequence[TreeNode]) -> None:
        """Notes a use of a prefix, which is then evicted late, and from its end."""
        self._host.touch(entry for node in reversed(path) for entry in node.host_entries)
        if self._has_store:
            held = ((node, group, entry) for node in path for group, entry in enumerate(node.host_entries) if entry)
            self._store([each for each in held if self._stored_s[each[2]] + _REWRITE_S <= self.now_s])

    def offload(self, nodes: Iterable[TreeNode]) -> None:
        """Copies to the host the nodes' entries that it lacks, but not windows that no hit is likely to need."""
        entries = ((node, group) for node in nodes for group, entry in enumerate(node.entries) if entry != HOLE)
        self._offload([copy for node, group in entries if (copy := self._plan_offload(node, group))], evicts=False)

    def write_back(self, blocks: int = 0, wanted_path: Callable[[], Sequence[TreeNode]] = tuple) -> bool:
        """Under write-back, frees device blocks by moving the oldest cache to the host.

        Returns whether `blocks` can be taken without waiting for that. The prefix that they are for stays on the host.
        """
        if not self._writes_back:
            return True
        device, copies, leaving = self._device, [], self._leaving_blocks
        wanted = max(blocks, int(_KEPT_FREE * device.capacity))
        if device.free + leaving < wanted:
            self._host.touch(entry for node in reversed(wanted_path()) for entry in node.host_entries)
        while device.free + leaving < wanted and (node := device.node_of(entry := device.next_victim)):
            if copy := self._plan_offload(node, node.entries.index(entry)):
                copies.append(copy)
                leaving += len(device.blocks_of(entry))
            else:
                self._host.touch(node.host_entries)  # or it would go long before the pages after it
                device.evictions += device.evict(entry)
        self._leaving_blocks = leaving
        self._offload(copies[::-1], evicts=True)
        return device.free >= blocks or not leaving

    def load(
        self, path: Sequence[TreeNode], pages: Sequence[range], spare_blocks: int, on_done: Callable[[], None]
    ) -> bool:
        """Brings these pages of each group to the device, unless its pool cannot spare the blocks.

        Those that are there already are held meanwhile. `on_done` is called while all of them still are.
        """
        device, groups = self._device, self._layout.groups
        wanted = [(path[page], g) for page, g in sorted((page, g) for g, own in enumerate(pages) for page in own)]
        needed = sum(groups[g].width for node, g in wanted if not device.references(node.entries[g]))
        if needed + spare_blocks > device.available:
            return False
        device.retain(node.entries[group] for node, group in wanted)
        pins, copies = Pins([], []), []
        for node, group in wanted:
            if (entry := node.entries[group]) == HOLE:
                entry = device.allocate(groups[group].width)
                copies.append(_Copy(node, group, entry, node.host_entries[group], node.is_drafted_on_host))
                pins.on_host.append(node.host_entries[group])
            pins.on_device.append(entry)
        self._host.retain(pins.on_host)
        self._copy(copies, False, pins, partial(self._publish_loaded, copies, on_done))
        return True

    def disown(self, nodes: Sequence[TreeNode]) -> None:
        """Takes pages that may be corrupt out of the host tier and the store."""
        groups = range(len(self._layout.groups))
        shared = [node for node in nodes if node.namespace.untrusted_peer is None]
        if self._has_store and (entries := [StoreEntry(node.hash, group) for node in shared for group in groups]):
            self._calls.call(UseStore(StoreAction.REMOVE, entries), self._report_write)
        for entry in [entry for node in nodes for entry in node.host_entries if entry != HOLE]:
            self._host.evict(entry) if self._host.is_evictable(entry) else self._host.forget(entry)

    def note_read_from_store(self, entries: Iterable[int]) -> None:
        for entry in entries:
            self._stored_s[entry] = self.now_s

    def hold(self, pins: Pins, command: CopyBlocks | UseStore, on_done: Callable[[TierResult], None]) -> None:
        """Makes a call, and releases the references that it was given once its result has been taken."""

        def finish(result: TierResult) -> None:
            on_done(result)
            del self.pins[pins]
            self._device.release(reversed(pins.on_device))
            self._host.release(reversed(pins.on_host))
            node = pins.above
            while node is not None and node.entries and self._device.is_evictable(node.entries[0]):
                self._device.touch(node.entries[:1])
                node = node.parent

        self.pins[pins] = None
        self._calls.call(command, finish)

    def _plan_offload(self, node: TreeNode, group: int) -> _Copy | None:
        entry, width = node.entries[group], self._layout.groups[group].width
        is_needless = node.host_entries[group] != HOLE or entry in self._offloading or self._device.is_demoted(entry)
        if is_needless or width > self._host.available:
            return None
        self._offloading.add(entry)
        self._device.retain([entry])
        return _Copy(node, group, entry, self._host.allocate(width), node.is_drafted and self._copies_drafts)

    def _offload(self, copies: list[_Copy], evicts: bool) -> None:
        if copies:
            above = None if evicts else copies[0].node.parent
            pins = Pins([copy.on_device for copy in copies], [copy.on_host for copy in copies], above)
            self._copy(copies, True, pins, partial(self._publish_offloaded, copies, evicts))

    def _copy(self, copies: Sequence[_Copy], to_host: bool, pins: Pins, on_done: Callable[[], None]) -> None:
        on_device = [block for copy in copies for block in self._device.blocks_of(copy.on_device)]
        on_host = [block for copy in copies for block in self._host.blocks_of(copy.on_host)]
        self.hold(pins, CopyBlocks(to_host, on_device, on_host), lambda _: on_done())

    def _publish_offloaded(self, copies: Sequence[_Copy], evicts: bool) -> None:
        device, new, leaving = self._device, [], []
        for node, group, on_device, on_host, is_drafted in copies:
            self._offloading.remove(on_device)
            self._leaving_blocks -= evicts * len(device.blocks_of(on_device))
            if device.node_of(on_device) is node and node.host_entries[group] == HOLE:
                self._radix.adopt_on_host(node, group, on_host, is_drafted)
                new.append((node, group, on_host))
                if evicts and device.references(on_device) == 1:  # unless it has been hit meanwhile
                    leaving.append(on_device)
        for entry in reversed(leaving):  # routers expect a prefix to go from its end
            device.forget(entry)
            device.evictions += len(device.blocks_of(entry))
        if self._has_store:
            self._store(new)

    def _publish_loaded(self, copies: Sequence[_Copy], on_done: Callable[[], None]) -> None:
        for node, group, on_device, on_host, is_drafted in copies:
            if self._host.node_of(on_host) is node and node.entries[group] == HOLE:
                self._radix.adopt(node, group, on_device)
                node.is_drafted = is_drafted if group == 0 else node.is_drafted
        on_done()

    def _store(self, held: Sequence[tuple[TreeNode, int, int]]) -> None:
        """Writes entries of the host tier to the store. If it is far behind, they wait for their next use."""
        held = [each for each in held if each[0].namespace.untrusted_peer is None]
        if not held:
            return
        is_behind = self._storing_blocks > _STORE_SHARE * self._host.capacity
        for *_, entry in held:
            self._stored_s[entry] = -_REWRITE_S if is_behind else self.now_s
        if is_behind:
            self._report_write(TierResult(fault=Fault.SLOW, detail="it is too far behind to take more pages"))
            return
        entries = [StoreEntry(node.hash, group, self._host.blocks_of(entry)) for node, group, entry in held]
        pins, blocks = Pins([], [entry for *_, entry in held]), sum(len(entry.blocks) for entry in entries)

        def finish(result: TierResult) -> None:
            self._storing_blocks -= blocks
            self._report_write(result)

        self._storing_blocks += blocks
        self._host.retain(pins.on_host)
        self.hold(pins, UseStore(StoreAction.PUT, entries), finish)

    def _report_write(self, result: TierResult) -> None:
        if result.fault is not None:
            self._calls.reports.append(SourceReport(Source.STORAGE, fault=result.fault, detail=result.detail))
