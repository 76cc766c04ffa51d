"""Admission: which of a scheduler's waiting requests get blocks, and who gives way to them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from baton.core.kv_cache.manager import BlockTable
from baton.core.messages import Activity, FinishReason, PromptReport
from baton.core.queues import Totals, WaitingQueue
from baton.core.request import ADMITTED_WITHOUT_ROW, PRECEDENCE, Request, Role, Status

if TYPE_CHECKING:
    from baton.core.scheduler import Scheduler


@dataclass
class _RunningTotals:
    """Sums over the running requests with which a waiting request of some urgency competes."""

    urgency: tuple[bool, int]
    rows: int = 0
    lack_blocks: bool = False
    backlog: int = 0  # in prompt tokens
    setup_tokens: int = 0
    equals: list[tuple[int, int]] = field(default_factory=list)  # the arrival and backlog of the equally urgent

    def fill_a_step(self, request: Request, chunk_tokens: int) -> bool:
        """Whether a step's prompt tokens all go to those before it. Later ones may have been admitted first."""
        later = (tokens for arrival, tokens in self.equals if arrival > request.arrival)
        return self.backlog >= chunk_tokens and self.backlog - sum(later) >= chunk_tokens

    def add(self, request: Request, has_windows: bool) -> None:
        is_optimistic, rank = self.urgency
        if request.role is Role.OPTIMISTIC and not is_optimistic:
            return
        self.rows += 1
        self.lack_blocks |= has_windows and request.lacks_prompt_blocks
        if -request.priority <= rank:
            if (tokens := request.schedulable_length - request.scheduled) > request.block_tokens:
                self.backlog += tokens
                self.equals += [(request.arrival, tokens)] * (request.urgency == self.urgency)
            self.setup_tokens += 0 if request.input_length else request.setup_tokens


class Admission:
    """Reserves blocks for waiting requests, all of a prompt's or none, and leaves headroom for those that run."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler, self._queues, self._cache = scheduler, scheduler.queues, scheduler.cache
        # Sums over the running requests. They are kept while a turn admits, which would otherwise be quadratic.
        self._running: _RunningTotals | None = None
        self._running_headroom: int | None = None

    def admit(self) -> bool:
        """Admits waiting requests in order of precedence. Only short ones pass a request for which there is no room.

        Requests wait in one queue if they are computed here, and in one for each peer if they are fetched. Only the
        first and the shortest of a queue are ever looked at, and one that did not fit is not looked up again until it
        might.
        """
        self._running = self._running_headroom = None
        while queues := self._open_queues():
            first, free = min((queue[0] for queue in queues), key=PRECEDENCE), self._cache.pool.free
            if self._reserve(first):
                continue
            if victim := self._victim_for(first):
                self._running = self._running_headroom = None
                if not self._scheduler.preempt(victim):
                    return False
            elif self._may_be_overtaken(first) and any(self._overtake(queue.shortest, first) for queue in queues):
                continue
            elif self._cache.pool.free <= free:  # or else a write-back for one request has made room for another
                break
        self._cache.host.write_back()
        return True

    def _open_queues(self) -> list[WaitingQueue]:
        """The queues whose first request waits for nothing but room."""
        incoming = [queue for queue in self._queues.queued_receives.values() if not queue.is_closed]
        if incoming and self._queues.ready:  # rows are short, so no peer is behind the others
            incoming = [min(incoming, key=lambda queue: queue[0].precedence)]
        queues = [queue for queue in incoming if self._may_fetch(queue[0])]
        if self._queues.queued and self._may_compute(self._queues.queued[0]):
            queues.append(self._queues.queued)
        return queues

    def _may_compute(self, request: Request) -> bool:
        """Whether a prompt could run in the next step. Admitted no sooner, it finds the prefixes of those before it."""
        scheduler = self._scheduler
        if self._queues.ready and not scheduler.outranks(request, self._queues.ready[0]):
            return False
        if self._queues.prefetching and scheduler.fetch_budget <= 0:
            return False
        if (
            len(self._queues.prefetching) >= scheduler.config.max_prefetches
            and request.urgency >= self._queues.prefetching[-1].urgency
        ):
            return False
        if (running := self._running) is None or running.urgency != request.urgency:
            running = self._running = _RunningTotals(request.urgency)
            for other in self._queues.running:
                running.add(other, self._cache.has_windows)
        if running.lack_blocks or (running.rows == scheduler.config.max_running and not scheduler.row_for(request)):
            return False
        return (
            not running.fill_a_step(request, scheduler.config.chunk_tokens)
            and running.setup_tokens < scheduler.config.setup_tokens
        )

    def _may_fetch(self, request: Request) -> bool:
        scheduler = self._scheduler
        if scheduler.fetch_budget <= 0:
            return False
        # Fetched requests take rows first, so a steady flow of them would starve an earlier one that waits for a row.
        if (
            self._queues.queued
            and self._queues.queued[0].precedence < request.precedence
            and (self._queues.ready or not scheduler.free_rows)
        ):
            return False
        if any(r.table.allocated_length <= r.scheduled for r in self._lacking_blocks(self._queues.running)):
            return False
        if request.is_migrating or all(
            scheduler.outranks(request, q[0]) for q in (self._queues.fetching, self._queues.ready) if q
        ):
            return True
        own = self._queues.fetching_from.get(request.peer, Totals())
        if own.requests >= scheduler.config.max_fetches:
            return False
        blocks, limit = self._cache.blocks_for(request.length), scheduler.config.fetch_share * self._cache.pool.capacity
        if self._queues.totals[Status.FETCHING].blocks + self._queues.totals[Status.READY].blocks + blocks <= limit:
            return True
        # A slow peer may hold the whole budget. Each of the others still gets its even part of it, or one prompt.
        return not self._queues.ready and (
            not own.requests or own.blocks + blocks <= limit / len(self._queues.fetching_from)
        )

    def _has_row(self, request: Request) -> bool:
        """Whether a row is free. Only one prompt at a time may lack blocks, so two never wait for each other's."""
        scheduler = self._scheduler
        if request.role is Role.RECEIVE:
            return True
        return bool(scheduler.free_rows) and not self._lacking_blocks(self._queues.running)

    def _lacking_blocks(self, running: Iterable[Request]) -> list[Request]:
        return [r for r in running if r.lacks_prompt_blocks] if self._cache.has_windows else []

    def _spare_blocks(self, request: Request) -> int:
        """A stream that has left its worker would stand still, so it may take the headroom of others."""
        if request.is_migrating:
            return self._cache.pool.available - self._scheduler.prefetcher.reserved_blocks
        return self._cache.pool.available - self._turn_headroom_blocks()

    def _turn_headroom_blocks(self) -> int:
        scheduler = self._scheduler
        if self._running_headroom is None:
            self._running_headroom = sum(map(scheduler.headroom_of, self._queues.running))
        return self._running_headroom + scheduler.waiting_headroom_blocks

    def _victim_for(self, request: Request) -> Request | None:
        """The request to preempt for a waiting one. Lower priorities go only if together they hold what it lacks."""
        scheduler = self._scheduler
        if (
            request.role is Role.OPTIMISTIC
            or self._cache.host.is_offloading
            or (last := self._queues.next_victim()) is None
        ):
            return None
        if last.role is Role.OPTIMISTIC:
            return last
        if not scheduler.outranks(request, last):
            return None
        held = sum(scheduler.blocks_of(r) for r in self._queues.running if scheduler.outranks(request, r))
        if self._queues.ready and scheduler.outranks(request, self._queues.ready[0]):
            held += self._queues.totals[Status.READY].blocks + self._queues.totals[Status.READY].headroom_blocks
        if not request.needs_blocks:  # it has lacked a row so far
            self._give_up(request, *self._look_up(request)[:2])
        if self._spare_blocks(request) + held < request.needs_blocks:
            return None
        return last if self._has_row(request) else scheduler.row_for(request)

    def _may_be_overtaken(self, blocked: Request) -> bool:
        """Whether a blocked request waits for some that came before it, so that those which pass cannot starve it."""
        scheduler = self._scheduler
        firsts = (r for queue in self._queues.admitted_queues for r in islice(queue, 1))
        if not self._has_row(blocked) or all(r.has_overtaken for r in firsts):
            return False
        overtaking = sum(scheduler.blocks_of(r) for r in self._queues.running if r.has_overtaken)
        overtaking += sum(self._queues.totals[status].overtaking_blocks for status in ADMITTED_WITHOUT_ROW)
        return self._spare_blocks(blocked) + overtaking < blocked.needs_blocks

    def _overtake(self, request: Request, blocked: Request) -> bool:
        if request is blocked or request.urgency != blocked.urgency:
            return False
        return (request.role is not Role.RECEIVE or self._may_fetch(request)) and self._reserve(request, overtakes=True)

    def _reserve(self, request: Request, overtakes: bool = False) -> bool:
        """Takes blocks for all of a request's known tokens, or none. Only window groups get theirs as they go."""
        scheduler = self._scheduler
        cache, fetches = self._cache, request.role is Role.RECEIVE
        if not self._has_row(request):
            return False
        # It needs fewer blocks than last time only by those that it can now share with others.
        if self._spare_blocks(request) + cache.shared_blocks - request.shared_blocks < request.needs_blocks:
            return False
        table, cached, revived = self._look_up(request)
        position = request.goal or cached
        needed = cache.blocks_to_extend(table, position, request.schedulable_length)
        path = partial(cache.radix.path, request.namespace, request.tokens, request.hit_limit)
        if needed > self._spare_blocks(request) or not cache.host.write_back(
            needed + scheduler.prefetcher.reserved_blocks, path
        ):
            self._give_up(request, table, cached)
            return False
        request.needs_blocks = 0
        request.account(Activity.WAIT_FOR_BLOCKS if fetches else Activity.QUEUE, scheduler.now_s)
        if scheduler.prefetcher.holds_back(request, cached, needed + scheduler.headroom_of(request)):
            cache.pool.release(table)
            scheduler.fetch_budget -= request.length  # it has been looked up, and no step bounds that
            scheduler.move(request, Status.PREFETCHING)
            return True
        if request.role is Role.PRECOPY:
            cache.pool.release(table)
            scheduler.finish(request, FinishReason.MOVED)
            return True
        cache.extend(table, position, request.schedulable_length)
        cache.shared_blocks += revived
        request.table, request.computed, request.scheduled = table, cached, cached
        request.has_overtaken = overtakes
        if request.report is None:
            request.report = PromptReport(request.hits(cached), scheduler.now_s - request.arrived_s)
            scheduler.counters.count_hits(request.report.hits)
        scheduler.prefetcher.claim(request)
        scheduler.move(request, Status.FETCHING if fetches else Status.READY)
        if fetches:
            scheduler.fetch_budget -= request.length
        else:
            self._begin_prefill(request)
        return True

    def _look_up(self, request: Request) -> tuple[BlockTable, int, int]:
        """Takes a request's cached prefix. Returns its table, its length, and how many of its blocks were evictable."""
        available = self._cache.pool.available
        table, cached = self._cache.lookup(
            request.namespace, request.tokens, goal=request.goal, max_tokens=request.unscored
        )
        return table, cached, available - self._cache.pool.available

    def _give_up(self, request: Request, table: BlockTable, cached: int) -> None:
        """Releases a prefix that was looked up in vain, and remembers how many blocks the request needs."""
        cache, available = self._cache, self._cache.pool.available
        added = cache.blocks_to_extend(table, request.goal or cached, request.schedulable_length)
        cache.pool.release(table)
        # Not what the look-up took: that may include pages which a copy to the host tier holds for a moment.
        request.needs_blocks, request.shared_blocks = cache.pool.available - available + added, cache.shared_blocks

    def _begin_prefill(self, request: Request) -> None:
        scheduler = self._scheduler
        is_alone = len(self._queues.ready) == 1
        scheduler.assign_rows()
        scheduler.advance(request, request.computed)
        scheduler.stretch(request)
        if not is_alone:
            self._running = self._running_headroom = None
        elif request.status is Status.RUNNING:
            self._running_headroom = (self._running_headroom or 0) + scheduler.headroom_of(request)
            if self._running is not None:
                self._running.add(request, self._cache.has_windows)
