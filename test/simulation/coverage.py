"""Counts the paths that a run takes, so that a test can tell when the seeds stop reaching one."""

from baton.core.handoff.protocol import Cancel, Confirmed, Want
from baton.core.layout import HOLE
from baton.core.request import Stage


def note_tick(seen, worker, now):
    if (deadline := worker.deadline_s) is not None and deadline <= now:
        seen["head start expired"] += 1


def note_state(seen, worker):
    if worker.importer.quarantined_blocks:
        seen["quarantine"] += 1
    running = worker.scheduler.running
    for request in running:
        if request.lacks_prompt_blocks and request.table.reach <= request.computed and len(running) > 1:
            seen[f"parked: {request.role.name.lower()}"] += 1


def note_abort(seen, worker, abort):
    requests = [r for n, r in worker._samples.get(abort.id, {}).items() if abort.sample in (None, n)]
    if (export := worker.exporter._callers.get(abort.id)) is not None:
        requests.append(export.request)
    for request in requests:
        if (current := worker.importer._imports.get(request)) is not None and request.stage is Stage.FETCHING:
            stage = "reading" if current.open_reads else current.phase.name.lower()
        else:
            stage = "in flight" if request.has_step_in_flight else request.stage.name.lower()
        seen[f"abort: {request.role.name.lower()}, {stage}"] += 1
        if request.table.borrowed:
            seen["abort: with a borrowed page"] += 1
        if request.followers and abort.sample is not None:
            seen["abort: of a leader alone"] += 1


def note_plan(seen, plan, layout):
    if any(source != HOLE for source, _ in plan.copies):
        seen["state restored" if layout.state_blocks else "fork with a borrowed page"] += 1
    if plan.checkpoints:
        seen["checkpoint"] += 1
    if plan.spans[0].length == 1 < plan.spans[-1].length:
        seen["mixed step"] += 1
    if any(block == HOLE for *_, block in plan.entries):
        seen["window trimmed"] += 1


def note_message(seen, message):
    if isinstance(message, Confirmed):
        seen["hand-offs"] += 1
    elif isinstance(message, Cancel):
        seen[f"cancel: {'the prompt is too long' if 'at most' in message.reason else message.reason}"] += 1
    elif isinstance(message, Want) and min(message.have):
        seen["hand-off of a suffix"] += 1


def note_failure(seen, failure, on_decode):
    if not on_decode:
        seen[f"export failed: {failure.cause}"] += 1
    else:
        seen[f"fallback: {failure.cause}" if failure.fell_back else "fallback denied"] += 1


def note_counters(seen, worker):
    counters = worker.counters()
    for name in ("steps", "retractions", "yields", "cached_tokens", "evicted_tokens"):
        seen[name] += getattr(counters, name)
