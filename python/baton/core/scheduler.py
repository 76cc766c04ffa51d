"""The scheduler: who holds blocks and rows, what runs next, and what a finished step means."""

from bisect import insort
from collections import deque
from collections.abc import Iterator
from itertools import count, zip_longest
from operator import attrgetter

from baton.core.balance import cost
from baton.core.builder import PlanBuilder
from baton.core.cache import Cache
from baton.core.config import CoreConfig
from baton.core.layout import Layout
from baton.core.messages import Counters, Finish, FinishReason, Logprob, Output, PromptReport, Submit
from baton.core.plan import Plan, StepResult
from baton.core.request import Request, Role, Stage
from baton.core.shares import share_tokens

_RANK = attrgetter("rank")
_NO_ANSWER = (), (), None, None, None


class Scheduler:
    """Computed tokens chase known tokens; there are no phases.

    It knows nothing of the hand-off protocol. It lists in `moved` the requests that have a peer and have changed
    stage or made progress, and the hand-off machines act on those.
    """

    def __init__(self, layout: Layout, config: CoreConfig) -> None:
        self.config = config
        self.cache = Cache(
            layout,
            config.capacity_blocks,
            reuse_prefixes=config.reuse_prefixes,
            lookahead=config.drafting.reads_next_token,
        )
        self.counters = Counters()
        self.now_s = 0.0
        self.outputs: list[Output] = []
        self.moved: deque[Request] = deque()
        # Each in order of rank. Imports queue apart because they need no row yet, and have limits of their own.
        self.queued: list[Request] = []
        self.queued_imports: list[Request] = []
        self.fetching: list[Request] = []
        self.ready: list[Request] = []
        self.running: list[Request] = []
        self.held: list[Request] = []
        self.in_flight: deque[tuple[Plan, list[Request]]] = deque()
        self._free_rows = list(reversed(range(config.max_running)))
        self._arrivals = count()

    @property
    def backlog(self) -> float:
        """The cost of the prompt tokens that it has yet to plan."""
        prompts = (r for r in (*self.queued, *self.running) if r.scheduled < len(r.tokens) - 1)
        return sum(cost(r.scheduled, r.horizon, self.config) for r in prompts)

    # Events

    def create(self, submit: Submit, sample: int, role: Role) -> Request:
        return Request(
            id=submit.id,
            sample=sample,
            tokens=list(submit.prompt),
            params=submit.params,
            salt=submit.cache_salt,
            table=self.cache.empty_table(),
            role=role,
            arrival=next(self._arrivals),
            arrived_s=self.now_s,
            resumed_tokens=submit.resumed_tokens,
        )

    def enqueue(self, request: Request) -> None:
        """Queues a request that has no step in flight, after taking back whatever it holds."""
        assert not request.has_step_in_flight
        self._release(request)
        self._move(request, Stage.QUEUED)

    def change_role(self, request: Request, role: Role) -> None:
        stage = request.stage
        self._move(request, Stage.NEW)
        request.role = role
        self._move(request, stage)

    def fetched(self, request: Request) -> None:
        """The cache of all but the last token of an import's prompt has arrived."""
        request.role = Role.LOCAL
        request.scheduled = request.prefix_length
        self._move(request, Stage.READY)
        self._advance(request, request.scheduled)

    def finish(self, request: Request, reason: FinishReason, message: str = "") -> None:
        """Ends a request at any stage."""
        if request.stage is not Stage.DONE:
            self._end(request)
            if not request.is_for_peer:
                finish = Finish(reason, None, message, request.retractions)
                self.outputs.append(Output(request.id, request.sample, finish=finish))

    def plan(self, allowance: float | None, proposes: int) -> Plan | None:
        """The next step, if one can start. Call it after every event: admission happens here too."""
        if not self._make_room() or len(self.in_flight) >= self.config.depth:
            return None
        shares = share_tokens(self.running, self.config, allowance)
        if not shares:
            return None
        builder = PlanBuilder(self.cache, self.config, self.counters, self._headroom_blocks, proposes)
        for share in shares:
            builder.add(share)
        plan = builder.build()
        self.counters.steps += 1
        self.in_flight.append((plan, [share.request for share in shares]))
        return plan

    def stand_by(self, proposes: int) -> Plan:
        """An empty plan, for a step that other DP ranks take."""
        self.in_flight.append((Plan(proposes=proposes), []))
        return self.in_flight[-1][0]

    def retire(self, result: StepResult) -> None:
        """Takes the result of the oldest plan in flight."""
        plan, requests = self.in_flight.popleft()
        self.cache.pool.release(plan.pins)
        answers = zip_longest(result.tokens, result.logprobs, result.embeddings, result.drafts, result.errors)
        for span, request in zip(plan.spans, requests, strict=True):
            tokens, logprobs, embedding, drafts, error = next(answers) if span.samples else _NO_ANSWER
            if request.stage is Stage.DONE:
                continue
            if error:
                self.finish(request, FinishReason.BAD_GRAMMAR, error)
                continue
            request.draft_tokens = drafts or ()
            if span.start < request.input_length:
                self._advance(request, span.end)
            else:
                self._accept(request, span.drafts, len(tokens) - 1)
            if tokens:
                self._commit(request, tokens, logprobs)
            elif embedding:
                self._end(request)
                finish = Finish(FinishReason.LENGTH, retractions=request.retractions)
                self.outputs.append(Output(request.id, request.sample, (), (), finish, request.report, embedding))

    # Progress

    def _accept(self, request: Request, drafts: int, accepted: int) -> None:
        request.computed += 1 + accepted
        if drafts:
            request.scheduled -= drafts - accepted
            request.unverified -= drafts
            self.counters.verifications += 1
            self.counters.accepted_drafts += accepted

    def _advance(self, request: Request, computed: int) -> None:
        """Records progress through a request's input, and shares it with all who wait for it."""
        request.computed = computed
        self.cache.publish(request.salt, request.tokens, request.table, computed)
        if request.is_for_peer:
            self.moved.append(request)
        if computed >= request.prefix_length:
            self._fork(request)
        self.cache.trim(request.table, computed)
        if computed == request.end and not request.params.max_new_tokens:
            self._end_without_sampling(request)

    def _fork(self, leader: Request) -> None:
        followers, leader.followers = leader.live_followers, []
        if followers and self.cache.lend_state(leader.table):
            leader.input_length = 0  # it joins again, with a copy of its state
        for follower in followers:
            follower.computed = follower.scheduled = leader.prefix_length
            follower.table = self.cache.fork(leader.table, follower.computed)
            follower.report = leader.report
            self._move(follower, Stage.READY)
            if not follower.params.max_new_tokens:
                self._end_without_sampling(follower)

    def _end_without_sampling(self, request: Request) -> None:
        if request.is_for_peer:
            self._unseat(request)
            self._move(request, Stage.HELD)
        else:
            self.finish(request, FinishReason.LENGTH)

    def _commit(self, request: Request, tokens: tuple[int, ...], logprobs: tuple[Logprob, ...]) -> None:
        generated = len(request.tokens) - request.prompt_length
        report = request.report if generated == request.resumed_tokens else None
        finish = None
        for kept, token in enumerate(tokens, 1):
            request.tokens.append(token)
            may_stop = generated + kept > request.params.min_new_tokens or request.params.grammar is not None
            if token in request.stop_token_ids and may_stop:
                finish = Finish(FinishReason.STOP, token, retractions=request.retractions)
            elif generated + kept == request.params.max_new_tokens:
                finish = Finish(FinishReason.LENGTH, retractions=request.retractions)
            if finish:
                tokens, logprobs = tokens[:kept], logprobs[:kept]
                self._end(request)
                break
        self.outputs.append(Output(request.id, request.sample, tokens, logprobs, finish, report))

    # Memory. These return False when they must wait for a step in flight; no plan is built until it is retired.

    def _make_room(self) -> bool:
        """Goes round again while a row is free for a ready request, since no event may come to seat it."""
        while self._grow() and self._admit():
            if not (self.ready and self._free_rows):
                return True
        return False

    def _grow(self) -> bool:
        """Gives each running request room for its next token, at the cost of those that rank lowest."""
        self._seat_ready()
        ahead = 2 * self.config.drafting.most
        short = [
            r for r in self.running if r.table.reach - ahead <= r.scheduled or r.table.reach - ahead < len(r.tokens)
        ]
        for request in sorted(short, key=attrgetter("lacks_prompt_blocks")):
            self.cache.trim(request.table, request.computed)
            while request.stage is Stage.RUNNING and request.table.reach <= request.scheduled < request.end:
                if self.cache.extend(request.table, request.scheduled, request.horizon):
                    break
                if (victim := self._victim_of(request)) is None:
                    break  # it parks
                if not self._displace(victim):
                    return False
            self._stretch(request)
        return True

    def _victim_of(self, needy: Request) -> Request | None:
        """A half-prefilled prompt harms no stream. It waits for them to end, while nothing new is admitted."""
        if not needy.lacks_prompt_blocks:
            # An export is never a victim: its blocks may be on offer, and it drains by itself.
            return max((r for r in self._holders() if r.role not in (Role.EXPORT, Role.IMPORT)), key=_RANK)
        if needy.has_step_in_flight:
            return None  # its window will move on
        waiting_for_its_row = self.ready if len(self.running) == 1 else []
        return max((*self._head_starts(), *waiting_for_its_row), key=_RANK, default=None)

    def _stretch(self, request: Request) -> None:
        """Adds what it can do without: room for a whole chunk, or for the drafts that it verifies and proposes."""
        if request.stage is not Stage.RUNNING:
            return
        table = request.table
        if request.lacks_prompt_blocks:
            end = min(request.horizon, request.scheduled + self.config.chunk_tokens)
            self.cache.stretch(table, end, self._headroom_blocks())
        elif self.config.drafting.most and request.horizon < request.end:
            end = min(request.horizon + request.drafts + self.config.drafting.most, self.config.context_length)
            if table.reach < end and self.cache.extend(table, request.scheduled, end) and table.reach < end:
                self.cache.stretch(table, end, 0)

    def _admit(self) -> bool:
        """Admits in order of rank, and stops at the first request for which there is no room."""
        while request := self._next_in_line():
            if (request.role is Role.IMPORT or self._has_place()) and self._reserve(request):
                continue
            head_starts = self._head_starts()
            if not head_starts or request.role is Role.HEAD_START:
                break
            if not self._displace(max(head_starts, key=_RANK)):
                return False
        return True

    def _has_place(self) -> bool:
        """Only one prompt at a time lacks blocks, so that two can never wait for each other's."""
        return bool(self._free_rows) and not self._lacking_blocks(self.running)

    def _lacking_blocks(self, running: list[Request]) -> list[Request]:
        return [r for r in running if r.lacks_prompt_blocks] if self.cache.has_windows else []

    def _next_in_line(self) -> Request | None:
        heads = []
        if self.queued and self._may_compute(self.queued[0]):
            heads.append(self.queued[0])
        if self.queued_imports and self._may_fetch(self.queued_imports[0]):
            heads.append(self.queued_imports[0])
        return min(heads, key=_RANK, default=None)

    def _may_compute(self, request: Request) -> bool:
        """Admitting no sooner than it can run lets a prompt find the prefixes of those before it."""
        rivals = self.running
        if request.role is not Role.HEAD_START:
            rivals = [r for r in rivals if r.role is not Role.HEAD_START]
        if self.ready or len(rivals) == self.config.max_running or self._lacking_blocks(rivals):
            return False
        backlog = (r.horizon - r.scheduled for r in rivals)
        return sum(tokens for tokens in backlog if tokens > 1) < self.config.chunk_tokens

    def _may_fetch(self, request: Request) -> bool:
        # Fetched requests take rows first, so a steady flow of them would starve an earlier one that waits for a row.
        if self.queued and self.queued[0].rank < request.rank and (self.ready or not self._free_rows):
            return False
        if any(r.table.reach <= r.scheduled for r in self._lacking_blocks(self.running)):
            return False
        blocks_for = self.cache.blocks_for
        reserved = sum(blocks_for(len(r.tokens)) for r in (*self.fetching, *self.ready))
        limit = self.config.fetch_share * self.cache.pool.capacity
        return not reserved or reserved + blocks_for(len(request.tokens)) <= limit

    def _reserve(self, request: Request) -> bool:
        """Takes blocks for all of a request's known tokens, or none. Only window groups get theirs as they go."""
        fetches = request.role is Role.IMPORT
        request.table, cached = self.cache.lookup(request.salt, request.tokens, fetches=fetches)
        position = request.prefix_length if fetches else cached
        if not self.cache.extend(request.table, position, request.horizon, self._headroom_blocks()):
            self._release(request)
            return False
        request.computed = request.scheduled = cached
        if request.report is None:
            request.report = PromptReport(cached, self.now_s - request.arrived_s)
            self.counters.cached_tokens += cached
        self._move(request, Stage.FETCHING if fetches else Stage.READY)
        if not fetches:
            self._seat_ready()
            self._advance(request, cached)
            self._stretch(request)
        return True

    def _headroom_blocks(self) -> int:
        blocks_for, most = self.cache.blocks_for, self.config.headroom_tokens
        covered = ((max(r.table.reach, len(r.tokens)), r.end) for r in self._holders())
        return sum(blocks_for(min(end, now + most)) - blocks_for(now) for now, end in covered if now < end)

    def _displace(self, victim: Request) -> bool:
        """Turns a request's blocks into evictable cache. A head start yields for good; any other is recomputed."""
        if victim.has_step_in_flight:
            return False
        if victim.role is Role.HEAD_START:
            self.counters.yields += 1
            self._end(victim)
        else:
            self.counters.retractions += 1
            victim.retractions += 1
            self.enqueue(victim)
        return True

    # Bookkeeping

    def _holders(self) -> Iterator[Request]:
        for requests in (self.running, self.ready, self.fetching, self.held):
            yield from requests

    def _head_starts(self) -> list[Request]:
        return [r for r in self._holders() if r.role is Role.HEAD_START]

    def _seat_ready(self) -> None:
        while self.ready and self._free_rows:
            request = self.ready[0]
            request.row = self._free_rows.pop()
            self._move(request, Stage.RUNNING)

    def _unseat(self, request: Request) -> None:
        # Plans run in order, so the row may be given away while a plan in flight still names it.
        if request.row >= 0:
            self._free_rows.append(request.row)
        request.row, request.input_length = -1, 0

    def _release(self, request: Request) -> None:
        """The one path by which a request gives up its blocks and its row."""
        self.cache.publish(request.salt, request.tokens, request.table, request.computed)
        self.cache.pool.release(request.table)
        request.table = self.cache.empty_table()
        request.computed = request.scheduled = request.drafts = request.unverified = 0
        self._unseat(request)

    def _end(self, request: Request) -> None:
        self._release(request)
        self._move(request, Stage.DONE)
        heirs, request.followers = request.live_followers, []
        if heirs:
            heirs[0].followers = heirs[1:]
            self.enqueue(heirs[0])

    def _move(self, request: Request, stage: Stage) -> None:
        if (requests := self._requests_beside(request)) is not None:
            requests.remove(request)
        request.stage = stage
        if (requests := self._requests_beside(request)) is not None:
            insort(requests, request, key=_RANK)
        if request.role not in (Role.LOCAL, Role.FALLBACK):
            self.moved.append(request)

    def _requests_beside(self, request: Request) -> list[Request] | None:
        return {
            Stage.QUEUED: self.queued_imports if request.role is Role.IMPORT else self.queued,
            Stage.FETCHING: self.fetching,
            Stage.READY: self.ready,
            Stage.RUNNING: self.running,
            Stage.HELD: self.held,
        }.get(request.stage)
