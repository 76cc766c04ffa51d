"""The scheduler: where each request stands, what runs next, and what a finished step means."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice, zip_longest

from baton.core.balance import cost, cost_of_prompts
from baton.core.builder import PlanBuilder
from baton.core.cache import Cache
from baton.core.config import CoreConfig
from baton.core.layout import Layout
from baton.core.messages import Activity, Counters, Finish, FinishReason, Output, Submit, Weights
from baton.core.plan import Plan, StepResult
from baton.core.queues import RequestQueue, Totals, WaitingQueue
from baton.core.radix import Tokens
from baton.core.request import PRECEDENCE, Request, Role, Stage
from baton.core.shares import share_tokens

WAITING_HOLDERS = Stage.FETCHING, Stage.READY, Stage.HELD  # they hold blocks, and no row
NON_FINITE = "The model's output is not finite (NaN or infinity); if it overflows in float16, use --dtype bfloat16."
_NO_ANSWER = (), b"", None, None, None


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
        self.queued = WaitingQueue()
        self.queued_imports: dict[str, WaitingQueue] = {}  # by peer: they need no row yet, and have limits of their own
        self.fetching, self.ready, self.running, self.held = (RequestQueue() for _ in range(4))
        self.holding_queues = self.running, self.ready, self.fetching, self.held
        self.totals = dict.fromkeys((Stage.NEW, Stage.QUEUED, *WAITING_HOLDERS), Totals())
        self.fetching_from: dict[str, Totals] = {}  # by peer
        self.in_flight: deque[tuple[Plan, list[Request]]] = deque()
        self.free_rows = list(reversed(range(config.max_running)))
        self._queues = {
            Stage.FETCHING: self.fetching,
            Stage.READY: self.ready,
            Stage.RUNNING: self.running,
            Stage.HELD: self.held,
        }
        self._counted: dict[Request, Totals] = {}  # each one's part of the totals
        self._arrivals = count()

    @property
    def backlog(self) -> float:
        """The cost of the prompt tokens that it has yet to plan."""
        queued = self.totals[Stage.QUEUED]
        begun = sum(cost(r.scheduled, r.horizon, self.config) for r in self.running if r.scheduled < r.length - 1)
        return begun + cost_of_prompts(queued.computed_tokens, queued.squared_tokens, self.config)

    @property
    def fallback_tokens(self) -> int:
        """Of the failed hand-offs that it has yet to plan."""
        begun = sum(max(0, r.prefix_length + 1 - r.scheduled) for r in self.running if r.role is Role.FALLBACK)
        return begun + self.totals[Stage.QUEUED].fallback_tokens

    # Events

    def create(self, submit: Submit, sample: int, role: Role = Role.LOCAL) -> Request:
        request = Request(
            id=submit.id,
            sample=sample,
            tokens=Tokens(submit.prompt, submit.replies.get(sample, ())),
            params=submit.params,
            salt=submit.cache_salt,
            table=self.cache.empty_table(),
            role=role,
            arrival=next(self._arrivals),
            arrived_s=self.now_s,
            priority=submit.priority,
            unscored=submit.params.score_from if submit.scores_prompt else None,
            source=None if submit.scores_prompt else submit.source,
        )
        self._enter(request)
        return request

    def start(self, request: Request) -> None:
        """For a sample that no other brings its prompt. The importer takes up one that has a source."""
        if request.source is None:
            self.enqueue(request)
        else:
            self.change_role(request, Role.IMPORT, request.priority)

    def enqueue(self, request: Request, stage: Stage = Stage.QUEUED) -> None:
        """Lets a request that has no step in flight wait, after taking back whatever it holds."""
        assert not request.has_step_in_flight
        self.release(request)
        request.forget_scores()
        self.move(request, stage)

    def change_role(self, request: Request, role: Role, priority: int) -> None:
        self._leave(request)
        request.role, request.priority = role, priority
        self._enter(request)

    def fetched(self, request: Request) -> None:
        """The cache of all but the last token of an import's prompt has arrived."""
        self._leave(request)
        request.role, request.stage, request.scheduled = Role.LOCAL, Stage.READY, request.prefix_length
        self._enter(request)
        self.advance(request, request.scheduled)

    def finish(self, request: Request, reason: FinishReason, message: str = "") -> None:
        """Ends a request at any stage."""
        if request.stage is not Stage.DONE:
            self._end(request)
            request.failure = message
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
            if share.request.followers and share.request.computed >= share.request.prefix_length:
                self._fork(share.request)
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
        for index in result.non_finite:
            self._fail(requests[index])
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
        self.cache.publish(request.namespace, request.tokens, request.table, computed)
        if request.is_for_peer:
            self.moved.append(request)
        if request.followers and computed >= request.prefix_length:
            self._fork(request)
        self.cache.trim(request.table, computed)
        if computed == request.end and not request.params.max_new_tokens:
            self._end_without_sampling(request)

    def _fork(self, leader: Request) -> None:
        """As many followers as may join in one step. The last of them leads the rest, and forks when it joins."""
        size, forked = 0, None
        while size < self.config.join_size and (follower := leader.next_follower()):
            if leader.resumed_tokens or follower.resumed_tokens:
                self.start(follower)  # their replies differ, and it finds the prompt in the prefix cache
                continue
            follower.share_past(leader)
            if not follower.params.max_new_tokens:
                self.finish(follower, FinishReason.LENGTH)
                continue
            if self.cache.lend_state(leader.table):
                leader.input_length = 0  # it joins again, with a copy of its state
            follower.computed = follower.scheduled = leader.prefix_length
            follower.table = self.cache.fork(leader.table, follower.computed)
            self.move(follower, Stage.READY)
            size, forked = size + follower.join_size, follower
        if forked is not None:
            leader.bequeath(forked)

    def _fail(self, request: Request) -> None:
        """Its followers have the same prompt, and would fail alike."""
        if request.stage is not Stage.DONE:
            self.counters.non_finite_requests += 1
            self.cache.disown(request.table)
            while follower := request.next_follower():
                self.finish(follower, FinishReason.NON_FINITE, NON_FINITE)
            self.finish(request, FinishReason.NON_FINITE, NON_FINITE)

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

    def _commit(self, request: Request, tokens: tuple[int, ...], logprobs: bytes) -> None:
        generated = request.length - request.prompt_length
        finish = report = None
        if generated == request.resumed_tokens:
            request.account(Activity.FIRST_TOKEN, self.now_s)
            report = request.take_report(self.weights.version)
        for kept, token in enumerate(tokens, 1):
            request.tokens.reply.append(token)
            request.length += 1
            may_stop = generated + kept > request.params.min_new_tokens or request.params.grammar is not None
            if token in request.params.stop_token_ids and may_stop:
                finish = self._finish_of(request, FinishReason.STOP, token)
            elif generated + kept == request.params.max_new_tokens:
                finish = self._finish_of(request, FinishReason.LENGTH)
            if finish:
                tokens, logprobs = tokens[:kept], logprobs[: len(logprobs) // len(tokens) * kept]
                self._end(request)
                break
        self.outputs.append(Output(request.id, request.sample, tokens, logprobs, finish, report))

    def _finish_of(self, request: Request, reason: FinishReason, token: int | None = None, message: str = "") -> Finish:
        return Finish(reason, token, message, request.retractions, self.weights.version)

    # Bookkeeping

    def headroom_blocks(self) -> int:
        return self.waiting_headroom_blocks + sum(map(self.headroom_of, self.running))

    @property
    def waiting_headroom_blocks(self) -> int:
        return sum(self.totals[stage].headroom_blocks for stage in WAITING_HOLDERS)

    def blocks_of(self, request: Request) -> int:
        """With its headroom, as if it shared none."""
        return self.cache.blocks_for(max(request.table.reach, request.length)) + self.headroom_of(request)

    def headroom_of(self, request: Request) -> int:
        blocks_for, now = self.cache.blocks_for, max(request.table.reach, request.length)
        return blocks_for(max(now, min(request.end, now + self.config.headroom_tokens))) - blocks_for(now)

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
        return chain.from_iterable(self.holding_queues)

    def last_holder(self) -> Request | None:
        """The one to displace first. Of those that are held only head starts can be, and they come last."""
        lasts = (reversed(self.running), reversed(self.ready), islice(reversed(self.held), 1))
        candidates = (next((r for r in last if r.may_be_displaced), None) for last in lasts)
        return max(filter(None, candidates), key=PRECEDENCE, default=None)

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
        self.cache.release(request.namespace, request.tokens, request.table, request.computed)
        request.table = self.cache.empty_table()
        request.computed = request.scheduled = request.drafts = request.unverified = 0
        self._unseat(request)

    def _end(self, request: Request) -> None:
        if request.followers and request.table.is_fork:
            self._fork(request)
        self.release(request)
        self.move(request, Stage.DONE)
        if heir := request.next_follower():
            request.bequeath(heir)
            self.start(heir)

    def move(self, request: Request, stage: Stage) -> None:
        self._leave(request)
        request.stage = stage
        self._enter(request)

    def _enter(self, request: Request) -> None:
        stage = request.stage
        if stage is Stage.QUEUED and request.role is Role.IMPORT:
            self.queued_imports.setdefault(request.peer, WaitingQueue()).add(request)
        elif stage is Stage.QUEUED:
            self.queued.add(request)
        elif stage in self._queues:
            self._queues[stage].add(request)
        if stage in self.totals:
            self._counted[request] = part = self._part_of(request)
            self.totals[stage] = self.totals[stage].plus(part)
            if stage is Stage.FETCHING:
                self.fetching_from[request.peer] = self.fetching_from.get(request.peer, Totals()).plus(part)
        if request.role not in (Role.LOCAL, Role.FALLBACK):
            self.moved.append(request)

    def _leave(self, request: Request) -> None:
        stage = request.stage
        if stage is Stage.QUEUED and request.role is Role.IMPORT:
            self.queued_imports[request.peer].remove(request)
            if not self.queued_imports[request.peer]:
                del self.queued_imports[request.peer]
        elif stage is Stage.QUEUED:
            self.queued.remove(request)
        elif stage in self._queues:
            self._queues[stage].remove(request)
        if (part := self._counted.pop(request, None)) is not None:
            self.totals[stage] = self.totals[stage].minus(part)
            if stage is Stage.FETCHING:
                self.fetching_from[request.peer] = self.fetching_from[request.peer].minus(part)
                if not self.fetching_from[request.peer].requests:
                    del self.fetching_from[request.peer]

    def _part_of(self, request: Request) -> Totals:
        length, is_reply, is_computed = request.length, not request.is_for_peer, request.role is not Role.IMPORT
        return Totals(
            requests=1,
            replies=is_reply and is_computed,
            retracted=request.retractions > 0,
            tokens=length,
            reply_tokens=length * is_reply,
            fallback_tokens=length * (request.role is Role.FALLBACK),
            computed_tokens=length * is_computed,
            squared_tokens=length * length * is_computed,
            blocks=self.cache.blocks_for(length),
            headroom_blocks=self.headroom_of(request),
            overtaking_blocks=self.blocks_of(request) if request.has_overtaken else 0,
        )
