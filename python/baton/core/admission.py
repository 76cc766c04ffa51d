"""Who gets blocks and a row, and who gives them up when memory is short."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from baton.core.cache import BlockTable
from baton.core.messages import Activity, PromptReport
from baton.core.queues import Totals, WaitingQueue
from baton.core.request import PRECEDENCE, Request, Role, Stage
from baton.core.scheduler import WAITING_HOLDERS, Scheduler


@dataclass
class _Rivals:
    """The running requests that one of some urgency competes with."""

    urgency: tuple[bool, int]
    rows: int = 0
    lack_blocks: bool = False
    backlog: int = 0  # in prompt tokens
    join_size: int = 0

    def add(self, request: Request, has_windows: bool) -> None:
        is_head_start, rank = self.urgency
        if request.role is Role.HEAD_START and not is_head_start:
            return
        self.rows += 1
        self.lack_blocks |= has_windows and request.lacks_prompt_blocks
        if -request.priority <= rank:
            self.backlog += tokens if (tokens := request.horizon - request.scheduled) > 1 else 0
            self.join_size += 0 if request.input_length else request.join_size


class Admission:
    """Its steps return False when they must wait for a plan in flight; none may be built until that is retired.

    Requests wait in one queue if they are computed here, and in one for each peer if they are fetched. Only the first
    and the shortest of a queue are ever looked at, and one that did not fit is not looked up again until it might.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._config = scheduler.config
        # Sums over the running requests. They are kept while a turn admits, which would otherwise be quadratic.
        self._rivals: _Rivals | None = None
        self._running_headroom: int | None = None

    def make_room(self) -> bool:
        """Goes round again while a row is free for a ready request, since no event may come to seat it."""
        while self._seat() and self._grow() and self._admit():
            if not (self._scheduler.ready and self._scheduler.free_rows):
                return True
        return False

    # Running requests

    def _seat(self) -> bool:
        scheduler = self._scheduler
        scheduler.seat_ready()
        while scheduler.ready and (victim := self._row_for(scheduler.ready[0])):
            if not scheduler.displace(victim):
                return False
            scheduler.seat_ready()
        return True

    def _row_for(self, request: Request) -> Request | None:
        """The running request that it may preempt."""
        last = next((r for r in reversed(self._scheduler.running) if r.may_be_displaced), None)
        return last if last is not None and self._outranks(request, last) else None

    def _outranks(self, request: Request, other: Request) -> bool:
        return request.role is not Role.HEAD_START and request.priority - other.priority > self._config.preempts_above

    def _grow(self) -> bool:
        """Gives each running request room for its next token, at the cost of those that come last."""
        ahead = 2 * self._config.drafting.most
        short = [
            r
            for r in self._scheduler.running
            if r.table.reach - ahead <= r.scheduled or r.table.reach - ahead < r.length
        ]
        for request in sorted(short, key=attrgetter("lacks_prompt_blocks")):
            self._cache.trim(request.table, request.computed)
            while request.stage is Stage.RUNNING and request.table.reach <= request.scheduled < request.end:
                if self._cache.extend(request.table, request.scheduled, request.horizon):
                    break
                if (victim := self._victim_of(request)) is None:
                    break  # it parks
                if not self._scheduler.displace(victim):
                    return False
            self._stretch(request)
        return True

    def _victim_of(self, needy: Request) -> Request | None:
        """A half-prefilled prompt harms no stream. It waits for them to end, while nothing new is admitted."""
        scheduler = self._scheduler
        if not needy.lacks_prompt_blocks:
            return scheduler.last_holder()
        if needy.has_step_in_flight:
            return None  # its window will move on
        waits_for_its_row = scheduler.ready[-1] if scheduler.ready and len(scheduler.running) == 1 else None
        return self._last_head_start() or waits_for_its_row

    def _last_head_start(self) -> Request | None:
        last = self._scheduler.last_holder()
        return last if last is not None and last.role is Role.HEAD_START else None

    def _stretch(self, request: Request) -> None:
        """Adds what it can do without: room for a whole chunk, or for the drafts that it verifies and proposes."""
        if request.stage is not Stage.RUNNING:
            return
        table = request.table
        if request.lacks_prompt_blocks:
            end = min(request.horizon, request.scheduled + self._config.chunk_tokens)
            self._cache.stretch(table, end, self._scheduler.headroom_blocks())
        elif self._config.drafting.most and request.horizon < request.end:
            end = min(request.horizon + request.drafts + self._config.drafting.most, self._config.context_length)
            if table.reach < end and self._cache.extend(table, request.scheduled, end) and table.reach < end:
                self._cache.stretch(table, end, 0)

    # Waiting requests

    def _admit(self) -> bool:
        """Admits in order of precedence. Only short requests pass one for which there is no room."""
        scheduler, self._rivals, self._running_headroom = self._scheduler, None, None
        while queues := self._open_queues():
            first = min((queue[0] for queue in queues), key=PRECEDENCE)
            if self._reserve(first):
                continue
            if victim := self._gives_way_to(first):
                self._rivals = self._running_headroom = None
                if not scheduler.displace(victim):
                    return False
            elif not (self._may_be_passed(first) and any(self._pass(queue.shortest, first) for queue in queues)):
                break
        return True

    def _open_queues(self) -> list[WaitingQueue]:
        """Those whose first request waits for nothing but room."""
        scheduler = self._scheduler
        imports = [queue for queue in scheduler.queued_imports.values() if not queue.is_closed]
        if imports and scheduler.ready:  # rows are short, so no peer is behind the others
            imports = [min(imports, key=lambda queue: queue[0].precedence)]
        queues = [queue for queue in imports if self._may_fetch(queue[0])]
        if scheduler.queued and self._may_compute(scheduler.queued[0]):
            queues.append(scheduler.queued)
        return queues

    def _may_compute(self, request: Request) -> bool:
        """Admitting no sooner than it can run lets a prompt find the prefixes of those before it."""
        scheduler = self._scheduler
        if scheduler.ready and not self._outranks(request, scheduler.ready[0]):
            return False
        if (rivals := self._rivals) is None or rivals.urgency != request.urgency:
            rivals = self._rivals = _Rivals(request.urgency)
            for other in scheduler.running:
                rivals.add(other, self._cache.has_windows)
        if rivals.lack_blocks or (rivals.rows == self._config.max_running and not self._row_for(request)):
            return False
        return rivals.backlog < self._config.chunk_tokens and rivals.join_size < self._config.join_size

    def _may_fetch(self, request: Request) -> bool:
        scheduler = self._scheduler
        # Fetched requests take rows first, so a steady flow of them would starve an earlier one that waits for a row.
        if (
            scheduler.queued
            and scheduler.queued[0].precedence < request.precedence
            and (scheduler.ready or not scheduler.free_rows)
        ):
            return False
        if any(r.table.reach <= r.scheduled for r in self._lacking_blocks(scheduler.running)):
            return False
        if all(self._outranks(request, queue[0]) for queue in (scheduler.fetching, scheduler.ready) if queue):
            return True
        own = scheduler.fetching_from.get(request.peer, Totals())
        if own.requests >= self._config.max_fetches:
            return False
        blocks, limit = self._cache.blocks_for(request.length), self._config.fetch_share * self._cache.pool.capacity
        if scheduler.totals[Stage.FETCHING].blocks + scheduler.totals[Stage.READY].blocks + blocks <= limit:
            return True
        # A slow peer may hold the whole budget. Each of the others still gets its even part of it, or one prompt.
        return not scheduler.ready and (not own.requests or own.blocks + blocks <= limit / len(scheduler.fetching_from))

    def _has_place(self, request: Request) -> bool:
        """Only one prompt at a time lacks blocks, so that two can never wait for each other's."""
        if request.role is Role.IMPORT:
            return True
        return bool(self._scheduler.free_rows) and not self._lacking_blocks(self._scheduler.running)

    def _lacking_blocks(self, running: Iterable[Request]) -> list[Request]:
        return [r for r in running if r.lacks_prompt_blocks] if self._cache.has_windows else []

    def _spare_blocks(self) -> int:
        return self._cache.pool.available - self._headroom_blocks()

    def _headroom_blocks(self) -> int:
        scheduler = self._scheduler
        if self._running_headroom is None:
            self._running_headroom = sum(map(scheduler.headroom_of, scheduler.running))
        return self._running_headroom + scheduler.waiting_headroom_blocks

    def _gives_way_to(self, request: Request) -> Request | None:
        """Requests of a lower priority are preempted only if together they hold what it lacks."""
        scheduler = self._scheduler
        if request.role is Role.HEAD_START or (last := scheduler.last_holder()) is None:
            return None
        if last.role is Role.HEAD_START:
            return last
        if not self._outranks(request, last):
            return None
        held = sum(scheduler.blocks_of(r) for r in scheduler.running if self._outranks(request, r))
        if scheduler.ready and self._outranks(request, scheduler.ready[0]):
            held += scheduler.totals[Stage.READY].blocks + scheduler.totals[Stage.READY].headroom_blocks
        if not request.needs_blocks:  # it has lacked a row so far
            self._give_up(request, *self._look_up(request))
        if self._spare_blocks() + held < request.needs_blocks:
            return None
        return last if self._has_place(request) else self._row_for(request)

    def _may_be_passed(self, blocked: Request) -> bool:
        """Only while it waits for requests that were there before it, so those that pass cannot starve it."""
        scheduler, holders = self._scheduler, self._scheduler.holding_queues
        if not self._has_place(blocked) or all(r.has_overtaken for queue in holders for r in islice(queue, 1)):
            return False
        overtaking = sum(scheduler.blocks_of(r) for r in scheduler.running if r.has_overtaken)
        overtaking += sum(scheduler.totals[stage].overtaking_blocks for stage in WAITING_HOLDERS)
        return self._spare_blocks() + overtaking < blocked.needs_blocks

    def _pass(self, request: Request, blocked: Request) -> bool:
        if request is blocked or request.urgency != blocked.urgency:
            return False
        return (request.role is not Role.IMPORT or self._may_fetch(request)) and self._reserve(request, overtakes=True)

    def _reserve(self, request: Request, overtakes: bool = False) -> bool:
        """Takes blocks for all of a request's known tokens, or none. Only window groups get theirs as they go."""
        scheduler, cache, fetches = self._scheduler, self._cache, request.role is Role.IMPORT
        if not self._has_place(request):
            return False
        # It needs fewer blocks than last time only by those that it can now share with others.
        if self._spare_blocks() + cache.shared_blocks - request.shared_blocks < request.needs_blocks:
            return False
        table, cached, revived = self._look_up(request)
        position = request.prefix_length if fetches else cached
        if not cache.extend(table, position, request.horizon, self._headroom_blocks()):
            self._give_up(request, table, cached, revived)
            return False
        cache.shared_blocks += revived
        request.table, request.computed, request.scheduled = table, cached, cached
        request.needs_blocks, request.has_overtaken = 0, overtakes
        request.account(Activity.WAIT_FOR_BLOCKS if fetches else Activity.QUEUE, scheduler.now_s)
        if request.report is None:
            request.report = PromptReport(cached, scheduler.now_s - request.arrived_s)
            scheduler.counters.cached_tokens += cached
        scheduler.move(request, Stage.FETCHING if fetches else Stage.READY)
        if not fetches:
            self._start(request)
        return True

    def _look_up(self, request: Request) -> tuple[BlockTable, int, int]:
        """Its cached prefix, the length of that, and how many of its blocks were evictable."""
        available, fetches = self._cache.pool.available, request.role is Role.IMPORT
        table, cached = self._cache.lookup(request.namespace, request.tokens, fetches=fetches, most=request.unscored)
        return table, cached, available - self._cache.pool.available

    def _give_up(self, request: Request, table: BlockTable, cached: int, revived: int) -> None:
        """Remembers what it would have taken."""
        position = request.prefix_length if request.role is Role.IMPORT else cached
        request.needs_blocks = revived + self._cache.blocks_to_extend(table, position, request.horizon)
        request.shared_blocks = self._cache.shared_blocks
        self._cache.pool.release(table)

    def _start(self, request: Request) -> None:
        scheduler = self._scheduler
        is_alone = len(scheduler.ready) == 1
        scheduler.seat_ready()
        scheduler.advance(request, request.computed)
        self._stretch(request)
        if not is_alone:
            self._rivals = self._running_headroom = None
        elif request.stage is Stage.RUNNING:
            self._running_headroom = (self._running_headroom or 0) + scheduler.headroom_of(request)
            if self._rivals is not None:
                self._rivals.add(request, self._cache.has_windows)
