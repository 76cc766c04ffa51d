"""The scheduler: where each request stands, what runs next, and what a finished step means."""

from bisect import insort
from collections import deque
from collections.abc import Iterator
from itertools import count, zip_longest

from baton.core.balance import cost
from baton.core.builder import PlanBuilder
from baton.core.cache import Cache
from baton.core.config import CoreConfig
from baton.core.layout import Layout
from baton.core.messages import Activity, Counters, Finish, FinishReason, Logprob, Output, Submit, Weights
from baton.core.plan import Plan, StepResult
from baton.core.request import PRECEDENCE, Request, Role, Stage
from baton.core.shares import share_tokens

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
        self.weights = Weights()
        self.now_s = 0.0
        self.outputs: list[Output] = []
        self.moved: deque[Request] = deque()
        # Each in order of precedence. Imports queue apart because they need no row yet, and have limits of their own.
        self.queued: list[Request] = []
        self.queued_imports: list[Request] = []
        self.fetching: list[Request] = []
        self.ready: list[Request] = []
        self.running: list[Request] = []
        self.held: list[Request] = []
        self.in_flight: deque[tuple[Plan, list[Request]]] = deque()
        self.free_rows = list(reversed(range(config.max_running)))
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
            priority=submit.priority,
            unscored=submit.params.score_from if submit.scores_prompt else None,
        )

    def enqueue(self, request: Request) -> None:
        """Queues a request that has no step in flight, after taking back whatever it holds."""
        assert not request.has_step_in_flight
        self.release(request)
        request.forget_scores()
        self.move(request, Stage.QUEUED)

    def change_role(self, request: Request, role: Role, priority: int) -> None:
        stage = request.stage
        self.move(request, Stage.NEW)
        request.role, request.priority = role, priority
        self.move(request, stage)

    def fetched(self, request: Request) -> None:
        """The cache of all but the last token of an import's prompt has arrived."""
        request.role = Role.LOCAL
        request.scheduled = request.prefix_length
        self.move(request, Stage.READY)
        self.advance(request, request.scheduled)

    def finish(self, request: Request, reason: FinishReason, message: str = "") -> None:
        """Ends a request at any stage."""
        if request.stage is not Stage.DONE:
            self._end(request)
            if not request.is_for_peer:
                report = request.take_report(self.weights.version) if reason is FinishReason.LENGTH else None
                finish = self._finish_of(request, reason, message=message)
                self.outputs.append(Output(request.id, request.sample, finish=finish, report=report))

    def plan(self, allowance: float | None, proposes: int) -> Plan | None:
        """The next step, if one can start. Admission must have made room for it."""
        if len(self.in_flight) >= self.config.depth:
            return None
        shares = share_tokens(self.running, self.config, allowance)
        if not shares:
            return None
        builder = PlanBuilder(self.cache, self.config, self.counters, self.headroom_blocks, proposes)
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
        for (index, _, stop), scores in zip(plan.scores, result.scores, strict=True):
            requests[index].add_scores(scores, stop)
        for span, request in zip(plan.spans, requests, strict=True):
            tokens, logprobs, embedding, drafts, error = next(answers) if span.samples else _NO_ANSWER
            if request.stage is Stage.DONE:
                continue
            if error:
                self.finish(request, FinishReason.BAD_GRAMMAR, error)
                continue
            request.draft_tokens = drafts or ()
            if span.start < request.input_length:
                if span.start < request.prefix_length <= span.end:
                    request.account(Activity.PREFILL, self.now_s)
                self.advance(request, span.end)
            else:
                self._accept(request, span.drafts, len(tokens) - 1)
            if tokens:
                self._commit(request, tokens, logprobs)
            elif embedding:
                self._end_with_embedding(request, embedding)

    # Progress

    def _accept(self, request: Request, drafts: int, accepted: int) -> None:
        request.computed += 1 + accepted
        if drafts:
            request.scheduled -= drafts - accepted
            request.unverified -= drafts
            self.counters.verifications += 1
            self.counters.accepted_drafts += accepted

    def advance(self, request: Request, computed: int) -> None:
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
            follower.share_past(leader)
            self.move(follower, Stage.READY)
            if not follower.params.max_new_tokens:
                self._end_without_sampling(follower)

    def _end_without_sampling(self, request: Request) -> None:
        if request.is_for_peer:
            self._unseat(request)
            self.move(request, Stage.HELD)
        else:
            self.finish(request, FinishReason.LENGTH)

    def _end_with_embedding(self, request: Request, embedding: bytes) -> None:
        self._end(request)
        finish, report = self._finish_of(request, FinishReason.LENGTH), request.take_report(self.weights.version)
        self.outputs.append(Output(request.id, request.sample, finish=finish, report=report, embedding=embedding))

    def _commit(self, request: Request, tokens: tuple[int, ...], logprobs: tuple[Logprob, ...]) -> None:
        generated = len(request.tokens) - request.prompt_length
        finish = report = None
        if generated == request.resumed_tokens:
            request.account(Activity.FIRST_TOKEN, self.now_s)
            report = request.take_report(self.weights.version)
        for kept, token in enumerate(tokens, 1):
            request.tokens.append(token)
            may_stop = generated + kept > request.params.min_new_tokens or request.params.grammar is not None
            if token in request.stop_token_ids and may_stop:
                finish = self._finish_of(request, FinishReason.STOP, token)
            elif generated + kept == request.params.max_new_tokens:
                finish = self._finish_of(request, FinishReason.LENGTH)
            if finish:
                tokens, logprobs = tokens[:kept], logprobs[:kept]
                self._end(request)
                break
        self.outputs.append(Output(request.id, request.sample, tokens, logprobs, finish, report))

    def _finish_of(self, request: Request, reason: FinishReason, token: int | None = None, message: str = "") -> Finish:
        return Finish(reason, token, message, request.retractions, self.weights.version)

    # Bookkeeping

    def headroom_blocks(self) -> int:
        blocks_for, most = self.cache.blocks_for, self.config.headroom_tokens
        covered = ((max(r.table.reach, len(r.tokens)), r.end) for r in self.holders())
        return sum(blocks_for(min(end, now + most)) - blocks_for(now) for now, end in covered if now < end)

    def displace(self, victim: Request) -> bool:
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

    def holders(self) -> Iterator[Request]:
        for requests in (self.running, self.ready, self.fetching, self.held):
            yield from requests

    def head_starts(self) -> list[Request]:
        return [r for r in self.holders() if r.role is Role.HEAD_START]

    def seat_ready(self) -> None:
        while self.ready and self.free_rows:
            request = self.ready[0]
            request.row = self.free_rows.pop()
            self.move(request, Stage.RUNNING)

    def _unseat(self, request: Request) -> None:
        # Plans run in order, so the row may be given away while a plan in flight still names it.
        if request.row >= 0:
            self.free_rows.append(request.row)
        request.row, request.input_length = -1, 0

    def release(self, request: Request) -> None:
        """The one path by which a request gives up its blocks and its row."""
        self.cache.publish(request.salt, request.tokens, request.table, request.computed)
        self.cache.pool.release(request.table)
        request.table = self.cache.empty_table()
        request.computed = request.scheduled = request.drafts = request.unverified = 0
        self._unseat(request)

    def _end(self, request: Request) -> None:
        self.release(request)
        self.move(request, Stage.DONE)
        heirs, request.followers = request.live_followers, []
        if heirs:
            heirs[0].followers = heirs[1:]
            self.enqueue(heirs[0])

    def move(self, request: Request, stage: Stage) -> None:
        if (requests := self._requests_beside(request)) is not None:
            requests.remove(request)
        request.stage = stage
        if (requests := self._requests_beside(request)) is not None:
            insort(requests, request, key=PRECEDENCE)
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
