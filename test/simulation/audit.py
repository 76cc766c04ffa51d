"""What must hold of a worker between two turns of its loop, and when all is over."""

from itertools import chain

from baton.core.layout import FIRST_BLOCK, HOLE
from baton.core.messages import Load
from simulation.scenario import NEVER


def check_references(node):
    scheduler, pool = node.worker.scheduler, node.worker.scheduler.cache.pool
    holders = [request.table for request in scheduler._holders()]
    holders += [plan.pins for plan in node.plans]
    for read in node.reads.values():
        holders += [e.blocks[:: group.width] for group, e in zip(node.layout.groups, read.targets, strict=True)]
    expected = [0] * (FIRST_BLOCK + pool.capacity)
    for block in chain.from_iterable(holders):
        expected[block] += 1
    expected[HOLE] = 0
    assert pool._references == expected, "reference counts differ from what tables, plans and reads hold"
    held = [block for entry, count in enumerate(expected) if count for block in pool.blocks_of(entry)]
    evictable = [block for entry in pool._evictable for block in pool.blocks_of(entry)]
    assert pool.evictable == len(evictable), "evictable blocks are miscounted"
    everything = list(range(FIRST_BLOCK, len(expected)))
    assert sorted([*pool._free, *evictable, *held]) == everything, "a block that nobody holds cannot be had"
    rows = sorted([*scheduler._free_rows, *(request.row for request in scheduler.running)])
    assert rows == list(range(node.config.max_running)), "rows are not conserved"


def check_windows(node):
    for request in node.worker.scheduler.running:
        for group, entries in zip(node.layout.groups, request.table.entries, strict=True):
            if request.input_length and not group.recurrent:
                assert HOLE not in entries[entries.count(HOLE) :], "a request holds a block behind its window"


def check_at_rest(node):
    """The loop sleeps once `plan` gives None, so asking again must change nothing."""
    if not node.plans:
        load = node.worker.load()
        assert node.worker.plan() is None and node.worker.load() == load, "the worker slept with work to do"


def check_plan(node, plan):
    assert len(node.plans) <= node.config.depth, "too many plans are in flight"
    is_chunk = [span.length > 1 for span in plan.spans]
    assert is_chunk == sorted(is_chunk), "spans of one token must come first"
    assert sum(span.length for span in plan.spans if span.length > 1) <= node.config.chunk_tokens, "too long a chunk"


def check_drained(node, now):
    worker, cache = node.worker, node.worker.scheduler.cache
    check_references(node)
    assert not cache.pool.held, "blocks are still held"
    assert worker.flush_cache() and cache.radix.is_empty and not cache.pool._on_evict, "the cache cannot be emptied"
    assert worker.load() == Load(total_tokens=cache.tokens_in(cache.pool.capacity), max_running=node.config.max_running)
    worker.tick(now + NEVER)  # for the tombstones
    open_links = {name for name, end in node.ends.items() if end.is_open}
    importer = worker.importer
    assert worker._decode_links | set(importer._links) == open_links, "a link that is down is remembered"
    assert list(importer._peers.values()) == list(importer._links.values())
    for machine in (worker, worker.scheduler, worker.exporter, importer, *importer._peers.values()):
        for name, value in vars(machine).items():
            if isinstance(value, dict | list) and name not in ("_free_rows", "_links", "_peers"):
                assert not value, f"{type(machine).__name__}.{name} is not empty"
