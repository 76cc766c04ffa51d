"""The scheduler: admission, preemption, planning a step, and processing its result.

There are no prefill and decode phases. A request has *known* tokens, its prompt and what has been sampled, and
*computed* tokens, whose KV cache exists. Each step moves the second count towards the first. A request that is far
behind gets a chunk, and one that is a token behind decodes. Recomputing a preempted request is therefore no special
case, and neither is a hand-off, which only moves the count forward without a step.

A request goes through these stages. It holds blocks from FETCHING or READY on, and a row only while it is RUNNING.

             PREFETCHING                                                       (its prefix is on its way)
                 │ ▲
                 ▼ │
    NEW ──────► QUEUED ────────────────► READY ──► RUNNING ──► DONE
                 │ ▲                       ▲          │  └───► HELD ──► DONE   (kept for another worker)
                 │ └───────────────────────│──────────┘ preempted
                 └────► FETCHING ──────────┘                                   (filled by a hand-off)

`move` is the one place where a stage changes, and it keeps the queues and their running totals. So a turn of the step
loop costs what has changed, and not what waits.

`plan` makes room in three steps, and then builds the plan:

- `_preempt_for_rows` gives the ready requests rows, if need be those of requests with a lower priority.
- `_grow` gives each running request blocks for its next token. If they are short, it preempts the least urgent.
- `Admission` reserves blocks for waiting requests, all of a prompt's or none, and leaves headroom for those that run.
  The `Prefetcher` may first hold a request back, so that it finds more of its prefix in the cache.

Plans overlap: the next is built while the last is in flight, so `scheduled` runs ahead of `computed`. A request cannot
be preempted while it has a step in flight. The three steps then return False, and nothing is planned until
`process_result` has taken that step's result. A plan pins the blocks that it writes, so an abort never has to wait.

The scheduler knows nothing of the hand-off protocol. It lists in `moved` the requests that have a peer and have changed
stage or made progress, and `KVSender` and `KVReceiver` act on those.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice, zip_longest
from operator import attrgetter

from msgspec.structs import replace

from baton.core.admission import Admission
from baton.core.config import SHEDDING_TOKENS, SchedulerConfig, cost_of_prompts, prefill_cost
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.manager import KVCacheManager
from baton.core.kv_cache.tier_calls import TierCalls
from baton.core.messages import (
    Activity,
    Bootstrap,
    Counters,
    Finish,
    FinishReason,
    Output,
    Submit,
    Weights,
)
from baton.core.plan import Plan, Span, SpanKind, StepResult
from baton.core.plan_builder import PlanBuilder, SharedRows, schedule_tokens
from baton.core.queues import RequestQueue, Totals, WaitingQueue
from baton.core.request import PRECEDENCE, WAITING_HOLDERS, Request, Role, Stage
from baton.core.sources.prefetcher import Prefetcher
from baton.core.tokens import Tokens

EMPTY_HANDED = Stage.NEW, Stage.QUEUED, Stage.PREFETCHING
NON_FINITE = "The model's output is not finite (NaN or infinity); if it overflows in float16, use --dtype bfloat16."
_BEFORE_ALL = -(1 << 62)  # a stream that is moving has had its wait, and its client sees every moment of another
_COMPUTED_ON_ARRIVAL = Role.LOCAL, Role.SEND, Role.OPTIMISTIC
_NO_ANSWER = (), b"", None, None, None


class Scheduler:
    """One DP rank's requests, and the blocks and rows that they hold."""

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig, calls: TierCalls) -> None:
        self.config = config
        self.cache = KVCacheManager(layout, config, calls)
        self.prefetcher = Prefetcher(config, self.cache, calls, self._requeue)
        self.counters = Counters()
        self.now_s = 0.0
        self.fetch_budget = config.fetch_tokens_in_a_turn  # what is left of it in this turn
        self.outputs: list[Output] = []
        self.moved: deque[Request] = deque()
        self.queued = WaitingQueue()
        # By peer. These need no row yet, and have limits of their own.
        self.queued_receives: dict[str, WaitingQueue] = {}
        self.prefetching = RequestQueue()  # those that would be computed here
        self.fetching, self.ready, self.running, self.held = (RequestQueue() for _ in range(4))
        self.holding_queues = self.running, self.ready, self.fetching, self.held
        self.totals = dict.fromkeys((*EMPTY_HANDED, *WAITING_HOLDERS), Totals())
        self.fetching_from: dict[str, Totals] = {}  # by peer, also of those that prefetch first
        # Kept as they change, so that placing a request or reporting a load need not look at every stream.
        self.prefilling: dict[Request, None] = {}  # the running requests that have more than one token to compute
        self.context_tokens = 0  # those of the running requests that are replies
        self.tpots_s: dict[Request, float] = {}  # of the streams that decode, and have a target
        self.in_flight: deque[tuple[Plan, list[Request]]] = deque()
        self.free_rows = list(reversed(range(config.max_running)))
        self.max_streams = config.max_running
        self.withheld_rows: list[int] = []  # free, but beyond that limit
        self._queues = {
            Stage.PREFETCHING: self.prefetching,
            Stage.FETCHING: self.fetching,
            Stage.READY: self.ready,
            Stage.RUNNING: self.running,
            Stage.HELD: self.held,
        }
        self._counted: dict[Request, Totals] = {}  # each one's part of the totals
        self._shared_rows = SharedRows()
        self._arrivals = count()
        self._steps = 0  # with the idle ones, so that ranks in lockstep count alike
        self._admission = Admission(self)

    @property
    def weights(self) -> Weights:
        return self.cache.radix.weights

    @property
    def has_waiting(self) -> bool:
        """Whether any request waits for blocks or for a row, which it may get even while no step can be planned."""
        return bool(self.queued_receives or self.queued or self.ready)

    @property
    def backlog(self) -> float:
        """The estimated cost of the prompt tokens that have yet to be planned."""
        queued = self.totals[Stage.QUEUED]
        begun = sum(
            prefill_cost(r.scheduled, r.schedulable_length, self.config)
            for r in self.prefilling
            if r.scheduled < r.prompt_end
        )
        return begun + cost_of_prompts(queued.computed_tokens, queued.squared_tokens, self.config)

    @property
    def uncomputed_cost(self) -> float:
        """Like `backlog`, but with the prompts that are in flight or wait for their prefix."""
        begun = sum(prefill_cost(r.computed, r.length, self.config) for r in self.prefilling)
        waiting = (self.totals[stage] for stage in (Stage.QUEUED, Stage.PREFETCHING))
        return begun + sum(cost_of_prompts(each.computed_tokens, each.squared_tokens, self.config) for each in waiting)

    @property
    def room_wait_s(self) -> float:
        """How long the next request in line has waited for a row, or for blocks that streams hold."""
        if self.ready:
            return self.now_s - self.ready[0].arrived_s - self.ready[0].accounted_s
        if not self.queued_receives or 2 * self.totals[Stage.FETCHING].blocks > self.cache.pool.held:
            return 0.0  # a slow peer holds up only its own
        return self.now_s - min(queue[0].arrived_s for queue in self.queued_receives.values())

    @property
    def short_blocks(self) -> int:
        """The blocks that the running requests will lack soon, if none of them ends early."""
        ahead, available = SHEDDING_TOKENS, self.cache.pool.available
        if available >= len(self.running) * self.cache.layout.page_blocks * (ahead // self.cache.layout.page_size + 1):
            return 0
        return max(0, sum(self.headroom_of(request, ahead) for request in self.running) - available)

    @property
    def fallback_tokens(self) -> int:
        """The prompt tokens of failed hand-offs that have yet to be planned."""
        begun = sum(max(0, r.prefix_length + 1 - r.scheduled) for r in self.running if r.role is Role.FALLBACK)
        return begun + self.totals[Stage.QUEUED].fallback_tokens

    # Events

    def tick(self, now_s: float) -> None:
        self.now_s = self.cache.host.now_s = now_s
        self.fetch_budget = self.config.fetch_tokens_in_a_turn
        self.prefetcher.tick(now_s)

    def create(self, submit: Submit, sample: int, role: Role = Role.LOCAL) -> Request:
        is_moving = submit.only_prefetches or (isinstance(submit.source, Bootstrap) and submit.source.is_migration)
        request = Request(
            id=submit.id,
            sample=sample,
            tokens=Tokens(submit.prompt, submit.replies.get(sample, ())),
            params=submit.params,
            salt=submit.cache_salt,
            table=self.cache.empty_table(),
            role=Role.PRECOPY if submit.only_prefetches else role,
            arrival=next(self._arrivals) + _BEFORE_ALL * is_moving,
            arrived_s=self.now_s,
            priority=submit.priority,
            block_tokens=self.config.block_tokens,
            unscored=submit.params.score_from if submit.scores_prompt else None,
            source=None if submit.scores_prompt else submit.source,
            holders=submit.holders,
            tpot_s=submit.tpot_s,
        )
        self._enter(request)
        return request

    def start(self, request: Request) -> None:
        """Sends a sample that is no fork to get its prompt's cache: from a peer if it has a source, or else here."""
        if request.source is None:
            self.enqueue(request)
        else:
            self.change_role(request, Role.RECEIVE, request.priority)

    def enqueue(self, request: Request, stage: Stage = Stage.QUEUED, is_preempted: bool = False) -> None:
        """Puts a request that has no step in flight in the queue, after taking back whatever it holds."""
        assert not request.has_step_in_flight
        self.release(request, is_preempted)
        request.forget_scores()
        if request.stage is Stage.NEW and request.role in _COMPUTED_ON_ARRIVAL and not request.resumed_tokens:
            request.expected_hit = self._expected_hit(request)
        self.move(request, stage)
        # A long queue would read more than the host tier can keep until its turn.
        if self.config.has_store and self.totals[Stage.QUEUED].blocks <= self.config.host_blocks // 4:
            self.prefetcher.begin_early(request)

    def _expected_hit(self, request: Request) -> int:
        """A queue of next turns is far less work than its tokens suggest."""
        pages = len(self.cache.radix.path(request.namespace, request.tokens, request.hit_limit))
        elsewhere = (min(holder.tokens, request.hit_limit) for holder in request.holders)
        return max((pages * self.cache.layout.page_size, *elsewhere))

    def _requeue(self, request: Request) -> None:
        request.account(Activity.PREFETCH, self.now_s)
        self.move(request, Stage.QUEUED)

    def change_role(self, request: Request, role: Role, priority: int) -> None:
        if self.prefetcher.waits_for_request(request):  # so that it passes its new precedence on
            self._requeue(request)
        self._leave(request)
        request.role, request.priority = role, priority
        self._enter(request)

    def fetched(self, request: Request) -> None:
        """Makes a request ready once a hand-off has brought its prefix."""
        self._leave(request)
        request.role, request.stage, request.scheduled = Role.LOCAL, Stage.READY, request.fetched_length
        self._enter(request)
        self.fetch_budget -= request.length  # publishing it is as much work as reserving it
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

    def suspend(self, request: Request, room: int) -> None:
        """Lets a stream end after one more token or block, whose step leaves even a recurrent state exact.

        One that is not decoding has nothing that is worth a hand-off, and ends at once.
        """
        if request.stage is not Stage.RUNNING or request.scheduled < request.prompt_end or request.pending_forks:
            self.finish(request, FinishReason.MOVED)
        elif request.room is None:
            request.room, request.steady_end = room, 0
            request.end = min(request.end, max(request.scheduled + 1, request.schedulable_length))

    def plan(self, cost_budget: float | None, proposes: int) -> Plan | None:
        """Builds the next step, or returns None if none can start."""
        has_room = len(self.in_flight) < self.config.depth
        if not (has_room or self.has_waiting) or not self._make_room() or not has_room:
            return None
        steady = [request for request in self.running if request.scheduled < request.steady_end]
        batch = schedule_tokens(self._unsteady(), len(steady), self.config, cost_budget, self._steps)
        if not (steady or batch):
            return None
        builder = PlanBuilder(self.cache, self.config, self.counters, self._shared_rows, self.headroom_blocks, proposes)
        builder.add_steady(steady)
        for item in batch:
            if item.request.pending_forks and item.request.computed >= item.request.prefix_length:
                self._fork(item.request)
            builder.add(item)
        plan = builder.build()
        self.counters.steps += 1
        self._steps += 1
        self.in_flight.append((plan, steady + [item.request for item in batch]))
        return plan

    def _unsteady(self) -> list[Request]:
        return [request for request in self.running if request.scheduled >= request.steady_end]

    def plan_idle(self, proposes: int) -> Plan:
        """Builds an empty plan, for a step that other DP ranks take."""
        self.in_flight.append((Plan(proposes=proposes), []))
        self._steps += 1
        return self.in_flight[-1][0]

    def process_result(self, result: StepResult) -> None:
        """Applies the result of the oldest plan in flight."""
        plan, requests = self.in_flight.popleft()
        self.cache.pool.release(plan.pins)
        answers = zip_longest(result.tokens, result.logprobs, result.embeddings, result.drafts, result.errors)
        for (index, _, stop), scores in zip(plan.scores, result.scores, strict=True):
            requests[index].add_scores(scores, stop)
        for index in result.non_finite:
            self._fail(requests[index])
        put, decode = self.outputs.append, SpanKind.DECODE
        for span, request in zip(plan.spans, requests, strict=True):
            tokens, logprobs, embedding, drafts, error = next(answers) if span.samples else _NO_ANSWER
            is_steady = span.kind is decode and (computed := request.computed + 1) < request.steady_end and not error
            if is_steady and tokens[0] not in request.params.stop_token_ids:  # all that is below would only add it
                request.tokens.reply.append(tokens[0])
                request.computed, request.length = computed, computed + 1
                self.context_tokens += 1
                put(Output(request.id, request.sample, tokens, logprobs))
                continue
            if request.stage is Stage.DONE:
                continue
            if error:
                self.finish(request, FinishReason.BAD_GRAMMAR, error)
                continue
            request.draft_tokens = drafts or ()
            if span.kind is SpanKind.BLOCK:
                tokens = self._end_pass(request, span, tokens)
            elif span.kind is not SpanKind.DECODE:
                if span.start < request.prefix_length <= span.end:
                    request.account(Activity.PREFILL, self.now_s)
                self.advance(request, span.end)
            else:
                self._accept(request, span.drafts, len(tokens) - 1)
            if request.drafts and span.proposes and not request.has_step_in_flight:
                request.drafts = len(request.draft_tokens)
            if tokens:
                self._commit(request, tokens, logprobs)
            elif embedding:
                self._end_with_embedding(request, embedding)

    # Making room for the next step

    def _make_room(self) -> bool:
        """Gives out rows and blocks for the next step. Returns False if that must wait for a step in flight."""
        # Admission may make more requests ready, and no event might come to give them rows.
        while self._preempt_for_rows() and self._grow() and self._admission.admit():
            if not (self.ready and self.free_rows):
                return True
        return False

    def _preempt_for_rows(self) -> bool:
        self.assign_rows()
        while self.ready and (victim := self.row_for(self.ready[0])):
            if not self.preempt(victim):
                return False
            self.assign_rows()
        return True

    def row_for(self, request: Request) -> Request | None:
        """The running request that this one may preempt for its row."""
        last = next((r for r in reversed(self.running) if r.is_preemptible), None)
        return last if last is not None and self.outranks(request, last) else None

    def outranks(self, request: Request, other: Request) -> bool:
        return request.role is not Role.OPTIMISTIC and request.priority - other.priority > self.config.preempts_above

    def _grow(self) -> bool:
        """Gives each running request room for its next token, at the cost of those that come last."""
        ahead = 2 * self.config.drafting.reach(self.config.drafting.max_drafts)
        short = [
            r
            for r in self._unsteady()
            if r.table.allocated_length - ahead <= r.scheduled or r.table.allocated_length - ahead < r.length
        ]
        for request in short:  # all first, since one may sit the step out for lack of what a later one gives up
            self.cache.trim(request.table, request.computed)
        for request in sorted(short, key=attrgetter("lacks_prompt_blocks")):
            while request.stage is Stage.RUNNING and request.table.allocated_length <= request.scheduled < request.end:
                if self.cache.extend(request.table, request.scheduled, request.schedulable_length):
                    break
                if (victim := self._victim_of(request)) is None:
                    break  # it sits this step out
                if not self.preempt(victim):
                    return False
            self.stretch(request)
        return True

    def _victim_of(self, needy: Request) -> Request | None:
        """The request to preempt so that `needy` can grow.

        A half-prefilled prompt preempts no decoding request. It waits for them to end, while nothing new is admitted.
        """
        if self.cache.host.is_offloading:
            return None
        if not needy.lacks_prompt_blocks:
            # A state can go to the host tier only from the end of a page, and the wait for that is short.
            victim = self.last_holder()
            return None if victim and self.config.host_blocks and victim.decodes_towards_checkpoint else victim
        if needy.has_step_in_flight:
            return None  # its window will move on
        waits_for_its_row = self.ready[-1] if self.ready and len(self.running) == 1 else None
        return self._last_optimistic() or waits_for_its_row

    def _last_optimistic(self) -> Request | None:
        last = self.last_holder()
        return last if last is not None and last.role is Role.OPTIMISTIC else None

    def stretch(self, request: Request) -> None:
        """Gives a running request the blocks that it could do without: for a whole chunk, or for its drafts."""
        if request.stage is not Stage.RUNNING:
            return
        table = request.table
        if request.lacks_prompt_blocks:
            end = min(request.schedulable_length, request.scheduled + self.config.chunk_tokens)
            self.cache.stretch(table, end, self.headroom_blocks())
        drafting = self.config.drafting
        if drafting.max_drafts and request.schedulable_length < request.end and not request.lacks_prompt_blocks:
            end = request.schedulable_length + request.drafts + drafting.reach(drafting.max_drafts)
            end = min(end, self.config.context_length)
            if (
                table.allocated_length < end
                and self.cache.extend(table, request.scheduled, end)
                and table.allocated_length < end
            ):
                self.cache.stretch(table, end, 0)

    # Progress

    def _accept(self, request: Request, drafts: int, accepted: int) -> None:
        request.computed += 1 + accepted
        if drafts:
            request.scheduled -= drafts - accepted
            request.unverified -= drafts
            self.counters.verifications += 1
            self.counters.verified_drafts += drafts
            self.counters.accepted_drafts += accepted
            self.counters.decode_tokens += accepted

    def _end_pass(self, request: Request, span: Span, block: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the new tokens of a block that has become final."""
        request.passes -= span.samples
        if span.end <= request.length:  # it was final before this pass
            request.draft_tokens = ()
            if request.stage is Stage.RUNNING:  # and not suspended since
                self.advance(request, span.end)
            return ()
        if block:
            request.draft_tokens = ()
            if request.room is not None:
                request.end = span.start
            elif request.passes:  # planned in case it was not final, that one now computes its KV cache
                request.scheduled = span.end
        self.counters.decode_tokens += len(new := block[request.length - span.start :])
        return new

    def advance(self, request: Request, computed: int) -> None:
        """Records progress through a request's input, and shares it with all who wait for it."""
        request.computed = computed
        if computed >= request.prompt_end:
            self.prefilling.pop(request, None)
        self.cache.publish(request.namespace, request.tokens, request.table, computed)
        self.prefetcher.advance(request)
        if request.is_for_peer:
            self.moved.append(request)
        if request.pending_forks and computed >= request.prefix_length:
            self._fork(request)
        self.cache.trim(request.table, computed)
        if computed == request.end and not request.params.max_new_tokens:
            self._end_without_sampling(request)

    def _fork(self, parent: Request) -> None:
        """Forks as many of a parent's samples as may get rows in one step. The last takes over those that are left."""
        size, forked = 0, None
        while size < self.config.setup_tokens and (fork := parent.next_fork()):
            if parent.resumed_tokens or fork.resumed_tokens:
                self.start(fork)  # their replies differ, and it finds the prompt in the prefix cache
                continue
            fork.inherit_from(parent)
            if not fork.params.max_new_tokens:
                self.finish(fork, FinishReason.LENGTH)
                continue
            if self.cache.lend_state(parent.table):
                parent.input_length = 0  # it is sent to the executor again, with a copy of its state
            fork.computed = fork.scheduled = parent.prefix_length
            fork.table = self.cache.fork(parent.table, fork.computed)
            self.move(fork, Stage.READY)
            size, forked = size + fork.setup_tokens, fork
            if len(self.ready) >= self.config.max_running:
                break
        if forked is not None:
            parent.pass_forks_to(forked)

    def _fail(self, request: Request) -> None:
        """Ends a request whose output is not finite. Its pending forks have the same prompt, and would fail alike."""
        if request.stage is not Stage.DONE:
            self.counters.non_finite_requests += 1
            self.cache.disown(request.table)
            while fork := request.next_fork():
                self.finish(fork, FinishReason.NON_FINITE, NON_FINITE)
            self.finish(request, FinishReason.NON_FINITE, NON_FINITE)

    def _end_without_sampling(self, request: Request) -> None:
        if request.is_for_peer:
            self._free_row(request)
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
        if request.tpot_s:
            self.tpots_s[request] = request.tpot_s
        if generated == request.resumed_tokens:
            request.account(Activity.FIRST_TOKEN, self.now_s)
            report = request.take_report(self.weights.version)
        for kept, token in enumerate(tokens, 1):
            request.tokens.reply.append(token)
            request.length += 1
            self.context_tokens += 1
            may_stop = generated + kept > request.params.min_new_tokens or request.params.grammar is not None
            if token in request.params.stop_token_ids and may_stop:
                finish = self._finish_of(request, FinishReason.STOP, token)
            elif generated + kept == request.params.max_new_tokens:
                finish = self._finish_of(request, FinishReason.LENGTH)
            if finish:
                tokens, logprobs = tokens[:kept], logprobs[: len(logprobs) // len(tokens) * kept]
                self._end(request)
                break
        if finish is None and request.room is not None and request.computed == request.end:
            finish = self._hand_over(request)
        self.outputs.append(Output(request.id, request.sample, tokens, logprobs, finish, report))

    def _hand_over(self, request: Request) -> Finish:
        """Makes a suspended stream's cache a computed prompt, unless it must not leave this worker."""
        is_held = request.untrusted_peer is None and request.table.generation == self.cache.radix.generation
        if is_held:
            self._free_row(request)
            self._leave(request)
            request.role, request.stage = Role.SEND, Stage.HELD
            self._enter(request)
        else:
            self._end(request)
        return replace(self._finish_of(request, FinishReason.MOVED), is_held=is_held)

    def _finish_of(self, request: Request, reason: FinishReason, token: int | None = None, message: str = "") -> Finish:
        return Finish(reason, token, message, request.retractions, self.weights.version)

    # Bookkeeping

    def headroom_blocks(self) -> int:
        return self.waiting_headroom_blocks + sum(map(self.headroom_of, self.running))

    @property
    def waiting_headroom_blocks(self) -> int:
        return self.prefetcher.reserved_blocks + sum(self.totals[stage].headroom_blocks for stage in WAITING_HOLDERS)

    def blocks_of(self, request: Request) -> int:
        """The blocks that a request holds, with its headroom, as if it shared none."""
        return self.cache.blocks_for(max(request.table.allocated_length, request.length)) + self.headroom_of(request)

    def headroom_of(self, request: Request, tokens: int | None = None) -> int:
        ahead = self.config.headroom_tokens if tokens is None else tokens
        blocks_for, now = self.cache.blocks_for, max(request.table.allocated_length, request.length)
        return blocks_for(max(now, min(request.end, now + ahead))) - blocks_for(now)

    def preempt(self, victim: Request) -> bool:
        """Preempts a request, which SGLang calls a retraction: its blocks become evictable cache.

        An optimistic prefill ends, and any other is queued to be recomputed. Returns False if it has a step in flight.
        """
        if victim.has_step_in_flight:
            return False
        if victim.role is Role.OPTIMISTIC:
            self.counters.optimistic_drops += 1
            self._end(victim)
        elif victim.room is not None:
            self.finish(victim, FinishReason.MOVED)
        else:
            self.counters.retractions += 1
            victim.retractions, victim.tried = victim.retractions + 1, ()
            self.enqueue(victim, is_preempted=True)
        return True

    def holders(self) -> Iterator[Request]:
        return chain.from_iterable(self.holding_queues)

    def last_holder(self) -> Request | None:
        """The request to preempt first. Of those that are HELD only optimistic prefills can be, and they come last."""
        lasts = (reversed(self.running), reversed(self.ready), islice(reversed(self.held), 1))
        candidates = (next((r for r in last if r.is_preemptible), None) for last in lasts)
        return max(filter(None, candidates), key=PRECEDENCE, default=None)

    def limit_streams(self, max_streams: int) -> None:
        """Withholds the free rows that would let more streams run."""
        self.max_streams = min(max_streams, self.config.max_running)
        if self.withheld_rows or self.max_streams < self.config.max_running:
            rows, free = self.withheld_rows + self.free_rows, max(0, self.max_streams - len(self.running))
            kept = max(0, len(rows) - free)
            self.withheld_rows, self.free_rows = rows[:kept], rows[kept:]

    def assign_rows(self) -> None:
        while self.ready and self.free_rows:
            request = self.ready[0]
            request.row = self.free_rows.pop()
            self.move(request, Stage.RUNNING)

    def _free_row(self, request: Request) -> None:
        # Plans run in order, so the row may be given away while a plan in flight still names it.
        if request.row >= 0:
            self.free_rows.append(request.row)
            self._shared_rows.leave(request)
            self.tpots_s.pop(request, None)
        request.row, request.input_length = -1, 0

    def release(self, request: Request, is_preempted: bool = False) -> None:
        """The one path by which a request gives up its blocks and its row."""
        if request.stage in EMPTY_HANDED:
            return
        self.cache.release(request.namespace, request.tokens, request.table, request.computed, is_preempted)
        self.prefetcher.drop_claim(request)
        request.table = self.cache.empty_table()
        request.computed = request.scheduled = request.drafts = request.unverified = request.steady_end = 0
        request.draft_tokens = ()
        self._free_row(request)

    def _end(self, request: Request) -> None:
        if request.pending_forks and request.table.is_fork:
            self._fork(request)
        self.release(request)
        self.move(request, Stage.DONE)
        if successor := request.next_fork():
            request.pass_forks_to(successor)
            self.start(successor)

    def move(self, request: Request, stage: Stage) -> None:
        if request.stage is Stage.PREFETCHING:
            self.prefetcher.stop_waiting(request)
        self._leave(request)
        request.stage = stage
        self._enter(request)

    def _enter(self, request: Request) -> None:
        stage = request.stage
        if stage is Stage.QUEUED and request.role is Role.RECEIVE:
            self.queued_receives.setdefault(request.peer, WaitingQueue()).add(request)
        elif stage is Stage.QUEUED:
            self.queued.add(request)
        elif stage in self._queues and not _prefetches_first(request):
            self._queues[stage].add(request)
        if stage is Stage.RUNNING:
            self.context_tokens += 0 if request.is_for_peer else request.length
            if request.computed < request.prompt_end:
                self.prefilling[request] = None
        if stage in self.totals:
            self._counted[request] = part = self._part_of(request)
            self.totals[stage] = self.totals[stage].plus(part)
            if stage is Stage.FETCHING or _prefetches_first(request):
                self.fetching_from[request.peer] = self.fetching_from.get(request.peer, Totals()).plus(part)
        if request.role not in (Role.LOCAL, Role.FALLBACK):
            self.moved.append(request)

    def _leave(self, request: Request) -> None:
        stage = request.stage
        if stage is Stage.QUEUED and request.role is Role.RECEIVE:
            self.queued_receives[request.peer].remove(request)
            if not self.queued_receives[request.peer]:
                del self.queued_receives[request.peer]
        elif stage is Stage.QUEUED:
            self.queued.remove(request)
        elif stage in self._queues and not _prefetches_first(request):
            self._queues[stage].remove(request)
        if stage is Stage.RUNNING:
            self.context_tokens -= 0 if request.is_for_peer else request.length
            self.prefilling.pop(request, None)
        if (part := self._counted.pop(request, None)) is not None:
            self.totals[stage] = self.totals[stage].minus(part)
            if stage is Stage.FETCHING or _prefetches_first(request):
                self.fetching_from[request.peer] = self.fetching_from[request.peer].minus(part)
                if not self.fetching_from[request.peer].requests:
                    del self.fetching_from[request.peer]

    def _part_of(self, request: Request) -> Totals:
        length, is_reply, is_computed = request.length, not request.is_for_peer, request.goal is None
        return Totals(
            requests=1,
            replies=is_reply and is_computed,
            retracted=request.retractions > 0,
            tokens=length,
            reply_tokens=length * is_reply,
            fallback_tokens=length * (request.role is Role.FALLBACK),
            computed_tokens=(length - request.expected_hit) * is_computed,
            squared_tokens=(length**2 - request.expected_hit**2) * is_computed,
            blocks=self.cache.blocks_for(length),
            headroom_blocks=self.headroom_of(request),
            overtaking_blocks=self.blocks_of(request) if request.has_overtaken else 0,
        )


def _prefetches_first(request: Request) -> bool:
    """Whether it waits for a prefix before its hand-off. It counts towards its peer's limits, and delays no other."""
    return request.stage is Stage.PREFETCHING and request.role is Role.RECEIVE
