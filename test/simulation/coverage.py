"""Counts the paths that a run takes, so that a test can tell when the seeds stop reaching one."""

from baton.core.handoff.events import Received
from baton.core.handoff.protocol import Cancel, Confirmed, Want
from baton.core.kv_cache.layout import HOLE
from baton.core.messages import Prefill, Submit, total
from baton.core.plan import SpanKind
from baton.core.request import Role, Status
from baton.core.sources.prefetcher import Prefetch


def note_tick(seen, core, now):
    for rank in core.ranks:
        seen["optimistic prefill expired"] += (deadline := rank.sender.deadline_s) is not None and deadline <= now
        seen["fallbacks over several turns"] += rank.receiver.needs_tick
        seen["reservations over several turns"] += (
            rank.scheduler.fetch_budget <= 0 < len(rank.scheduler.queues.queued_receives)
        )


def note_state(seen, core):
    if core.receiver._reads and not seen["quarantine"] and core.receiver.quarantined_blocks:
        seen["quarantine"] += 1
    for waiter, arrival in core.scheduler.prefetcher._waiting.items():
        what = "read" if isinstance(arrival, Prefetch) else "hand-off" if waiter.role is Role.RECEIVE else "prefill"
        seen[f"shared: {what}"] += arrival.request is not waiter
    seen["a peer is served from the host tier"] += any(not lent.entries for lent in core.lender.leases.values())
    running = core.scheduler.queues.running
    seen["a request has overtaken"] += any(request.has_overtaken for request in running)
    seen["a fork leads others"] += any(request.pending_forks for request in core.scheduler.queues.ready)
    for request in running if len(running) > 1 else ():
        if request.table.allocated_length <= request.computed and request.lacks_prompt_blocks:
            seen[f"waits for window blocks: {request.role.name.lower()}"] += 1


def note_abort(seen, core, abort):
    requests = [r for n, r in core._samples.get(abort.id, {}).items() if abort.sample in (None, n)]
    if (outgoing := core.sender._callers.get(abort.id)) is not None:
        requests.append(outgoing.request)
    for request in requests:
        if (current := core.receiver._incoming.get(request)) is not None and request.status is Status.FETCHING:
            status = "reading" if current.open_reads else current.phase.name.lower()
        else:
            status = "in flight" if request.has_step_in_flight else request.status.name.lower()
        seen[f"abort: {request.role.name.lower()}, {status}"] += 1
        if request.has_step_in_flight and core.scheduler.config.stages > 1:
            seen["abort: in a pipeline"] += 1
        if request.table.borrowed:
            seen["abort: with a borrowed page"] += 1
        if request.pending_forks and abort.sample is not None:
            seen["abort: of a leader alone"] += 1


def note_placement(seen, cores, event):
    """Before a worker with several DP ranks handles the event."""
    message = event.message if isinstance(event, Received) else event
    if isinstance(message, Submit | Prefill | Want):
        seen[f"placed: {type(message).__name__}, {'unnamed' if message.dp_rank is None else 'named'}"] += 1
    if isinstance(message, Prefill | Want | Cancel):
        for core in (core for core in cores if core.dp_rank):
            if core.sender.has_room(message.room) or core.sender.has_tombstone(message.room):
                seen[f"room on a later rank: {type(message).__name__}"] += 1
                seen[f"room on a later scheduler: {type(message).__name__}"] += cores[0].dp_rank > 0


def note_plan(seen, rank, plan):
    if not plan.spans:
        seen["lockstep: a rank stands by"] += 1
        return
    if plan.dp_metadata and min(plan.dp_metadata.tokens):
        seen[f"lockstep: all ranks {'decode' if plan.dp_metadata.is_decode else 'work'}"] += 1
    if sum(span.length for span in plan.spans) == rank.config.max_step_tokens and plan.spans[-1].length > 1:
        seen["a step of max_step_tokens"] += 1
    if rank.config.stages > 1:
        _note_pipeline(seen, rank, plan)
    if any(source != HOLE for source, _ in plan.copies):
        seen["state restored" if rank.layout.state_blocks else "fork with a borrowed page"] += 1
    for span in plan.spans:
        if span.kind is SpanKind.BLOCK:
            seen[
                f"block: {'refined' if span.samples else 'committed'}{' in a pipeline' * (rank.config.stages > 1)}"
            ] += 1
            seen["block: beside a prompt"] += plan.spans[-1].kind is SpanKind.PREFILL
        seen["span after drafts in flight"] += span.follows
        seen["block draft"] += span.proposes and rank.config.drafting.block_tokens > 0
        seen["draft catches up"] += span.redraft is not None
        seen["draft has a gap"] += span.proposes and span.draft_from > 0
    seen["prompt taken from another row"] += any(new.prompt_row is not None for new in plan.new_requests)
    if any(new.omitted_pages[0] and new.prompt_row is not None for new in plan.new_requests):
        has_window = any(group.window for group in rank.layout.groups)
        seen[f"blocks taken from another row, {'with' if has_window else 'without'} a window"] += 1
    for ratio in {field.ratio for field in rank.layout.groups[0].fields} - {1}:
        seen["a span goes on inside a pooled group"] += any(span.start % ratio for span in plan.spans)
        seen["drafts finish a pooled group"] += any(span.end % ratio < span.drafts for span in plan.spans)
    if plan.checkpoints:
        seen["checkpoint"] += 1
    if plan.spans[0].length == 1 < plan.spans[-1].length:
        seen["mixed step"] += 1
        seen["mixed step within a target"] += bool(rank.core.scheduler.tpots_s)
    if any(block == HOLE for *_, block in plan.entries):
        seen["window trimmed"] += 1


def _note_pipeline(seen, rank, plan):
    if plan.tokens:
        seen["pipeline: a token goes back"] += 1
    if rank.passed_over:
        seen["pipeline: a request waits for the next plan"] += 1
    if len(rank.plans) > rank.config.stages:
        seen["pipeline: full, with overlap"] += 1
    if not any(span.samples for span in plan.spans):
        seen["pipeline: a plan with no output"] += 1


def note_message(seen, message):
    if isinstance(message, Confirmed):
        seen["hand-offs"] += 1
    elif isinstance(message, Cancel):
        reasons = {"at most": "the prompt is too long", "DP ranks": "no such rank", "weights are": "other weights"}
        seen[
            f"cancel: {next((short for sign, short in reasons.items() if sign in message.reason), message.reason)}"
        ] += 1
    elif isinstance(message, Want):
        seen["hand-off of a suffix"] += min(message.have) > 0
        seen["hand-off without a tail"] += message.tail > 0


def note_failure(seen, failure, on_decode):
    if not on_decode:
        seen[f"export failed: {failure.cause}"] += 1
    else:
        seen[f"fallback: {failure.cause}" if failure.fell_back else "fallback denied"] += 1


def note_prefetch(seen, report):
    if report.seconds is not None:
        seen[f"prefetch from {report.source}: {report.fault or ('hit' if report.tokens else 'miss')}"] += 1


def kind_of(groups):
    return "state" if groups[-1].recurrent else groups[0].name if len(groups) != 2 else "full and window"


def note_hits(seen, groups, hits):
    for hit in hits:
        seen[f"hit: {hit.source}, {kind_of(groups)}"] += 1


def note_counters(seen, node):
    counters = total([rank.core.counters() for rank in node.ranks])
    if node.config.stages > 1:
        seen["pipeline: retractions"] += counters.retractions
    for name in (
        "steps",
        "retractions",
        "optimistic_drops",
        "cached_tokens",
        "evicted_tokens",
        "verifications",
        "accepted_drafts",
    ):
        seen[name] += getattr(counters, name)
