"""What must hold of a worker between two turns of its loop, and when all is over."""

from itertools import chain, compress

from msgspec.structs import replace

from baton.core.handoff.protocol import Phase
from baton.core.kv_cache.hashes import short_hash
from baton.core.kv_cache.layout import FIRST_BLOCK, HOLE
from baton.core.messages import Load, Source
from baton.core.plan import MAX_SPLIT_BLOCK, DpMetadata, SpanKind
from baton.core.queues import RequestQueue
from baton.core.request import Status
from simulation.scenario import NEVER, SHARED_ROOMS

_MEASURED = ("timed_tokens", "timed_s", "ended_replies", "reply_tokens", "cost_per_s", "prefill_busy_s")
_MEASURED += ("decode_busy_s", "least_gap_s")
_LASTING = "free_rows", "totals", "_by_status", "_revoked", "sources"


def check_references(rank):
    scheduler, pool = rank.core.scheduler, rank.core.scheduler.cache.pool
    asked = {*rank.core.peers._asked.values(), *rank.core.peers.reads.values()}
    holders = list(_held_by_tables([holder.table for holder in (*scheduler.queues.admitted(), *asked)]))
    holders += [plan.pins for plan in rank.plans]
    holders += [lent.entries for lent in rank.core.lender.leases.values()]
    for read in (read for id, read in rank.reads.items() if id not in rank.core.peers.reads):
        holders += [e.blocks[:: group.width] for group, e in zip(rank.layout.groups, read.targets, strict=True)]
    pins = scheduler.cache.host.pins
    assert len(pins) <= len(rank.tier_calls), "a call that has ended still holds entries"
    _check_pool(pool, holders + [each.on_device for each in pins])
    _check_pool(scheduler.cache.radix.host_pool, [each.on_host for each in pins])
    assert rank.core.receiver.quarantined_blocks == len(_quarantined_blocks(rank)), "the quarantine is miscounted"
    rows = sorted(
        [*scheduler.free_rows, *scheduler.withheld_rows, *(request.row for request in scheduler.queues.running)]
    )
    assert rows == list(range(rank.config.max_running)), "rows are not conserved"
    prefilling = {request for request in scheduler.queues.running if request.computed < request.prompt_end}
    context = sum(request.length for request in scheduler.queues.running if not request.is_for_peer)
    assert (set(scheduler.queues.prefilling), scheduler.queues.context_tokens) == (prefilling, context), (
        "a running total has drifted"
    )


def _check_pool(pool, holders):
    expected = [0] * (FIRST_BLOCK + pool.capacity - pool._never_used)
    for block in chain.from_iterable(holders):
        expected[block] += 1
    expected[HOLE] = 0
    assert pool._references == expected, "reference counts differ from what tables, plans and reads hold"
    held = [block for entry, count in enumerate(expected) if count for block in pool.blocks_of(entry)]
    evictable = [block for entry in pool._evictable for block in pool.blocks_of(entry)]
    assert pool.evictable == len(evictable), "evictable blocks are miscounted"
    everything = list(range(FIRST_BLOCK, len(expected)))
    assert sorted([*pool._free, *evictable, *held]) == everything, "a block that nobody holds cannot be had"


def check_events(rank):
    radix = rank.core.scheduler.cache.radix
    for tier, pool, name in ((Source.DEVICE, radix.pool, "entries"), (Source.HOST, radix.host_pool, "host_entries")):
        nodes = (node for entry, node in pool._cached.items() if getattr(node, name)[0] == entry)
        told = [node for node in nodes if node.namespace.untrusted_peer is None]
        pages = {short_hash(node.hash) for node in told}, {short_hash(node.public_hash) for node in told}
        mirrored = rank.mirror.pages[tier], rank.public_mirror.pages[tier]
        assert mirrored == pages, "the events do not tell what the cache holds"


def _held_by_tables(tables):
    """Every table's entries, but those of a forked prefix only once."""
    prefixes = {}
    for table in tables:
        pages = table.prefix.pages if table.prefix else 0
        yield from ([table.state], table.borrowed.values(), *(entries[pages:] for entries in table.entries))
        if table.prefix:
            prefixes.setdefault(table.prefix, []).append([entries[:pages] for entries in table.entries])
    for prefix, copies in prefixes.items():
        assert copies == [copies[0]] * prefix.tables, "the tables of a forked prefix are miscounted, or differ in it"
        yield from copies[0]


def _quarantined_blocks(rank):
    abandoned = (id for id, (owner, _) in rank.core.receiver._reads.items() if owner.phase is Phase.CLOSED)
    return {block for id in abandoned for extent in rank.reads[id].targets for block in extent.blocks}


def check_windows(rank):
    for request in rank.core.scheduler.queues.running:
        for group, entries in zip(rank.layout.groups, request.table.entries, strict=True):
            if request.input_length and not group.recurrent:
                assert HOLE not in entries[entries.count(HOLE) :], "a request holds a block behind its window"


def check_at_rest(controller):
    """The loop sleeps once `plan` gives None, so asking again must change nothing."""
    for group in (group for group in controller._groups.values() if not group.is_stepping):
        loads = [core.load() for core in group.ranks]
        is_at_rest = group.plan() is None and group.proposal is None and [core.load() for core in group.ranks] == loads
        assert is_at_rest, "the worker slept with work to do"


def check_placement(controller, submit):
    (taker,) = (core.dp_rank for core in controller.ranks if submit.id in core._samples)
    assert submit.dp_rank in (None, taker), "a request did not go to the rank that it named"


def check_step(node, step):
    """Real ranks would hang, or mix up their tokens, in collectives that do not match."""
    step, first = dict(sorted(step.items())), min(step) - min(step) % node.in_lockstep
    assert list(step) == list(range(first, first + node.in_lockstep)), "ranks in lockstep do not all take a step"
    assert len({plan.proposes for plan in step.values()}) == 1, "ranks in lockstep make different numbers of drafts"
    lengths = [[span.length for span in plan.spans] for plan in step.values()]
    assert any(lengths), "a step has nothing to do"
    proposing = tuple(sum(span.proposes for span in plan.spans) for plan in step.values())
    short_block = node.config.block_tokens if node.config.block_tokens <= MAX_SPLIT_BLOCK else 0
    spans = [span for plan in step.values() for span in plan.spans]
    is_decode = all(span.length == (short_block if span.kind is SpanKind.BLOCK else span.drafts + 1) for span in spans)
    truth = DpMetadata(tuple(map(sum, lengths)), is_decode, proposing) if len(step) > 1 else None
    assert all(plan.dp_metadata == truth for plan in step.values()), "a rank is misled about the others' plans"


def check_plan(rank, plan):
    config, lengths = rank.config, [span.length for span in plan.spans]
    assert len(rank.plans) <= config.depth, "too many plans are in flight"
    is_chunk = [span.kind is SpanKind.PREFILL for span in plan.spans]
    assert is_chunk == sorted(is_chunk), "decode spans must come first"
    assert sum(compress(lengths, is_chunk)) <= max(config.chunk_tokens, config.block_tokens), "too long a chunk"
    assert config.max_step_tokens is None or sum(lengths) <= config.max_step_tokens, "too many tokens in a step"


def check_no_decode_starves(rank, plan):
    """A decoding request that can run is in the next plan, or with a pipeline in one of the next few.

    There newcomers go first, and each plan takes its share of those that are left, which may be ever fewer.
    """
    if not plan.spans:
        return
    rows, stages = {span.row for span in plan.spans}, rank.config.stages
    counts = stages == 1 or not plan.new_requests
    block = rank.config.block_tokens
    left_out = (
        r for r in rank.core.scheduler.queues.running if r.row not in rows and r.chunk_end == r.scheduled + block
    )
    if block > 1:
        runnable = (r for r in left_out if r.scheduled >= r.prompt_end and r.passes < (2 if stages == 1 else 1))
    else:
        runnable = (r for r in left_out if stages == 1 or r.scheduled < r.length)
    rank.passed_over = {request: rank.passed_over.get(request, 0) + counts for request in runnable}
    assert max(rank.passed_over.values(), default=0) <= 4 * (stages - 1), "a decoding request starves"


def check_computed_once(node, rank):
    """Without faults, a prompt moves to another rank only if its optimistic prefill, or its sample, was given up."""
    for outgoing in rank.core.sender._outgoing.values():
        if outgoing.room >= SHARED_ROOMS and outgoing.room not in node.rooms_of_lone_aborts:
            other, earlier = node.computed_rooms.get(outgoing.room, (rank, outgoing))
            was_given_up = earlier.lease is None and earlier.request.status is Status.DONE
            assert other is rank or was_given_up, "a prompt is computed on two ranks"
            node.computed_rooms[outgoing.room] = rank, outgoing


def check_drained(node, now):
    for scheduler in node.schedulers:
        assert scheduler.core.flush_cache(), "the cache cannot be emptied"
        scheduler.core.tick(now + NEVER)  # for the tombstones
    _check_coordinator(node.coordinator, now)
    open_links = {name for name, end in node.ends.items() if end.is_open}
    dialled = set().union(*(rank.links for rank in node.ranks))
    for rank in node.ranks:
        _check_empty(rank)
        core = rank.core
        links = core._incoming_links, set(core.links.by_name)
        assert links == (open_links - dialled, open_links & rank.links), "a link that is down is remembered"
        assert set(core.sender._revoked) <= open_links, "a link that is down is remembered"
        assert list(core.links.by_address.values()) == list(core.links.by_name.values())


def _check_coordinator(coordinator, now):
    coordinator.tick(now + NEVER)
    left = coordinator.requests, coordinator._rooms, coordinator._proposals, *coordinator._leases.values()
    assert not any(left), "the coordinator remembers what has ended"
    standings = coordinator._placer._standings if coordinator._placer else ()
    assert not any(standing.on_their_way for standing in standings), "a request is still counted as on its way"


def holds_no_prefix(core):
    return not core.scheduler.cache.radix._root.children


def _check_empty(rank):
    core, cache = rank.core, rank.core.scheduler.cache
    check_references(rank)
    assert not cache.pool.held, "blocks are still held"
    assert holds_no_prefix(core) and not cache.pool._cached, "the cache cannot be emptied"
    assert not cache.radix.host_pool._cached and not cache.radix.host_pool.held, "the cache cannot be emptied"
    assert replace(core.load(), **dict.fromkeys(_MEASURED, 0)) == Load(
        dp_ranks=1,
        max_streams=rank.config.max_running,
        total_tokens=cache.layout.tokens_in(cache.pool.capacity),
        host_total_tokens=cache.layout.tokens_in(rank.config.host_blocks),
        max_running=rank.config.max_running,
    )
    prefetcher = core.scheduler.prefetcher
    assert not (prefetcher.reserved_blocks or cache.host.is_offloading), "a prefetch or a copy has left something"
    peers = core.links.by_name.values()
    handoffs = core.sender, core.receiver, core.lender, core.peers, *peers
    for machine in (core, core.scheduler, core.scheduler.queues, prefetcher, *handoffs):
        for name, value in vars(machine).items():
            if isinstance(value, dict | list | RequestQueue) and name not in _LASTING:
                assert not value, f"{type(machine).__name__}.{name} is not empty"
    assert not core.scheduler._shared_rows._holders, "a request that has left its row is remembered"
    assert not any(map(any, core.scheduler.queues.totals.values())), "the totals of the queues have drifted"
