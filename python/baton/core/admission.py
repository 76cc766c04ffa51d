"""Who gets blocks and a row, and who gives them up when memory is short."""

from operator import attrgetter

from baton.core.messages import Activity, PromptReport
from baton.core.request import PRECEDENCE, Request, Role, Stage
from baton.core.scheduler import Scheduler


class Admission:
    """Its steps return False when they must wait for a plan in flight; none may be built until that is retired."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._config = scheduler.config

    def make_room(self) -> bool:
        """Goes round again while a row is free for a ready request, since no event may come to seat it."""
        while self._grow() and self._admit():
            if not (self._scheduler.ready and self._scheduler.free_rows):
                return True
        return False

    def _grow(self) -> bool:
        """Gives each running request room for its next token, at the cost of those that come last."""
        self._scheduler.seat_ready()
        ahead = 2 * self._config.drafting.most
        short = [
            r
            for r in self._scheduler.running
            if r.table.reach - ahead <= r.scheduled or r.table.reach - ahead < len(r.tokens)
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
        if not needy.lacks_prompt_blocks:
            # An export is never a victim: its blocks may be on offer, and it drains by itself.
            return max(
                (r for r in self._scheduler.holders() if r.role not in (Role.EXPORT, Role.IMPORT)), key=PRECEDENCE
            )
        if needy.has_step_in_flight:
            return None  # its window will move on
        waiting_for_its_row = self._scheduler.ready if len(self._scheduler.running) == 1 else []
        return max((*self._scheduler.head_starts(), *waiting_for_its_row), key=PRECEDENCE, default=None)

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

    def _admit(self) -> bool:
        """Admits in order of precedence, and stops at the first request for which there is no room."""
        while request := self._next_in_line():
            if (request.role is Role.IMPORT or self._has_place()) and self._reserve(request):
                continue
            head_starts = self._scheduler.head_starts()
            if not head_starts or request.role is Role.HEAD_START:
                break
            if not self._scheduler.displace(max(head_starts, key=PRECEDENCE)):
                return False
        return True

    def _has_place(self) -> bool:
        """Only one prompt at a time lacks blocks, so that two can never wait for each other's."""
        return bool(self._scheduler.free_rows) and not self._lacking_blocks(self._scheduler.running)

    def _lacking_blocks(self, running: list[Request]) -> list[Request]:
        return [r for r in running if r.lacks_prompt_blocks] if self._cache.has_windows else []

    def _next_in_line(self) -> Request | None:
        heads = []
        if self._scheduler.queued and self._may_compute(self._scheduler.queued[0]):
            heads.append(self._scheduler.queued[0])
        if self._scheduler.queued_imports and self._may_fetch(self._scheduler.queued_imports[0]):
            heads.append(self._scheduler.queued_imports[0])
        return min(heads, key=PRECEDENCE, default=None)

    def _may_compute(self, request: Request) -> bool:
        """Admitting no sooner than it can run lets a prompt find the prefixes of those before it."""
        rivals = self._scheduler.running
        if request.role is not Role.HEAD_START:
            rivals = [r for r in rivals if r.role is not Role.HEAD_START]
        if self._scheduler.ready or len(rivals) == self._config.max_running or self._lacking_blocks(rivals):
            return False
        backlog = (r.horizon - r.scheduled for r in rivals if r.priority >= request.priority)
        return sum(tokens for tokens in backlog if tokens > 1) < self._config.chunk_tokens

    def _may_fetch(self, request: Request) -> bool:
        # Fetched requests take rows first, so a steady flow of them would starve an earlier one that waits for a row.
        if (
            self._scheduler.queued
            and self._scheduler.queued[0].precedence < request.precedence
            and (self._scheduler.ready or not self._scheduler.free_rows)
        ):
            return False
        if any(r.table.reach <= r.scheduled for r in self._lacking_blocks(self._scheduler.running)):
            return False
        blocks_for = self._cache.blocks_for
        reserved = sum(blocks_for(len(r.tokens)) for r in (*self._scheduler.fetching, *self._scheduler.ready))
        limit = self._config.fetch_share * self._cache.pool.capacity
        return not reserved or reserved + blocks_for(len(request.tokens)) <= limit

    def _reserve(self, request: Request) -> bool:
        """Takes blocks for all of a request's known tokens, or none. Only window groups get theirs as they go."""
        scheduler, fetches = self._scheduler, request.role is Role.IMPORT
        request.table, cached = self._cache.lookup(request.salt, request.tokens, fetches=fetches, most=request.unscored)
        position = request.prefix_length if fetches else cached
        if not self._cache.extend(request.table, position, request.horizon, scheduler.headroom_blocks()):
            scheduler.release(request)
            return False
        request.computed = request.scheduled = cached
        request.account(Activity.WAIT_FOR_BLOCKS if fetches else Activity.QUEUE, scheduler.now_s)
        if request.report is None:
            request.report = PromptReport(cached, scheduler.now_s - request.arrived_s)
            scheduler.counters.cached_tokens += cached
        scheduler.move(request, Stage.FETCHING if fetches else Stage.READY)
        if not fetches:
            scheduler.seat_ready()
            scheduler.advance(request, cached)
            self._stretch(request)
        return True
