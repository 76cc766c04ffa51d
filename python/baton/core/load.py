"""Estimates of a scheduler's load, for placement and for the gateway. None of them walks the waiting requests."""

from baton.core.config import SHEDDING_TOKENS
from baton.core.cost_model import cost_of_prompts, prefill_cost
from baton.core.request import Role, Status
from baton.core.scheduler import Scheduler


def backlog(scheduler: Scheduler) -> float:
    """The estimated cost of the prompt tokens that have yet to be planned."""
    unplanned = (r for r in scheduler.queues.prefilling if r.scheduled < r.prompt_end)
    begun = sum(prefill_cost(r.scheduled, r.schedulable_length, scheduler.config) for r in unplanned)
    return begun + _waiting_cost(scheduler, Status.QUEUED)


def cost_in_flight(scheduler: Scheduler) -> float:
    """The estimated cost of the prompt tokens that are planned and not yet computed."""
    prompts = (r for r in scheduler.queues.prefilling if r.computed < r.prefix_length)
    return sum(prefill_cost(r.computed, r.scheduled, scheduler.config) for r in prompts)


def uncomputed_cost(scheduler: Scheduler) -> float:
    """The `backlog`, with the prompts that are in flight or wait for their prefix."""
    begun = sum(prefill_cost(r.computed, r.length, scheduler.config) for r in scheduler.queues.prefilling)
    return begun + (_waiting_cost(scheduler, Status.QUEUED) + _waiting_cost(scheduler, Status.PREFETCHING))


def room_wait_s(scheduler: Scheduler) -> float:
    """How long the next request in line has waited for a row, or for blocks that streams hold."""
    queues = scheduler.queues
    if queues.ready:
        return scheduler.now_s - queues.ready[0].arrived_s - queues.ready[0].accounted_s
    if not queues.queued_receives or 2 * queues.totals[Status.FETCHING].blocks > scheduler.cache.pool.held:
        return 0.0  # a slow peer holds up only its own
    return scheduler.now_s - min(queue[0].arrived_s for queue in queues.queued_receives.values())


def short_blocks(scheduler: Scheduler) -> int:
    """The blocks that the running requests will lack soon, if none of them ends early."""
    running, layout, available = scheduler.queues.running, scheduler.cache.layout, scheduler.cache.pool.available
    if available >= len(running) * layout.page_blocks * (SHEDDING_TOKENS // layout.page_size + 1):
        return 0
    return max(0, sum(scheduler.headroom_of(request, SHEDDING_TOKENS) for request in running) - available)


def fallback_tokens(scheduler: Scheduler) -> int:
    """The prompt tokens of failed hand-offs that have yet to be planned."""
    queues = scheduler.queues
    begun = sum(max(0, r.prefix_length + 1 - r.scheduled) for r in queues.running if r.role is Role.FALLBACK)
    return begun + queues.totals[Status.QUEUED].fallback_tokens


def _waiting_cost(scheduler: Scheduler, status: Status) -> float:
    totals = scheduler.queues.totals[status]
    return cost_of_prompts(totals.computed_tokens, totals.squared_tokens, scheduler.config)
