"""The scheduler: admission, preemption, planning a step, and processing its result.

There are no prefill and decode phases. A request has *known* tokens, its prompt and what has been sampled, and
*computed* tokens, whose KV cache exists. Each step moves the second count towards the first. A request that is far
behind gets a chunk, and one that is a token behind decodes. Recomputing a preempted request is therefore no special
case, and neither is a hand-off, which only moves the count forward without a step.

A request goes through these statuses. It holds blocks from FETCHING or READY on, and a row only while it is RUNNING.

             PREFETCHING                                                       (its prefix is on its way)
                 │ ▲
                 ▼ │
    NEW ──────► QUEUED ────────────────► READY ──► RUNNING ──► DONE
                 │ ▲                       ▲          │  └───► HELD ──► DONE   (kept for another worker)
                 │ └───────────────────────│──────────┘ preempted
                 └────► FETCHING ──────────┘                                   (filled by a hand-off)

`move` is the one place where a status changes. It keeps the `RequestQueues` and their running totals up to date, so a
turn of the step loop costs what has changed, and not what waits.

`plan` makes room in three steps, and then builds the plan:

- `_preempt_for_rows` gives the ready requests rows, if need be those of requests with a lower priority.
- `_grow` gives each running request blocks for its next token. If they are short, it preempts the least urgent.
- `Admission` reserves blocks for waiting requests, all of a prompt's or none, and leaves headroom for those that run.
  The `Prefetcher` may first hold a request back, so that it finds more of its prefix in the cache.

Plans overlap: the next is built while the last is in flight, so `scheduled` runs ahead of `computed`. A request cannot
be preempted while it has a step in flight. The three steps then return False, and nothing is planned until
`process_result` has taken that step's result. A plan pins the blocks that it writes, so an abort never has to wait.

The scheduler knows nothing of the hand-off protocol. It lists in `moved` the requests that have a peer and have changed
status or made progress, and `KVSender` and `KVReceiver` act on those.
"""

from collections import deque
from itertools import count, zip_longest
from operator import attrgetter

from msgspec.structs import replace

from baton.core.admission import Admission
from baton.core.config import SchedulerConfig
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
from baton.core.queues import RequestQueues, Totals
from baton.core.request import ADMITTED_WITHOUT_ROW, NOT_ADMITTED, Request, Role, Status
from baton.core.sources.prefetcher import Prefetcher
from baton.core.tokens import Tokens

NON_FINITE = "The model's output is not finite (NaN or infinity); if it overflows in float16, use --dtype bfloat16."
_BEFORE_ALL = -(1 << 62)  # a stream that is moving has had its wait, and its client sees every moment of another
_COMPUTED_ON_ARRIVAL = Role.LOCAL, Role.SEND, Role.OPTIMISTIC
_NO_ANSWER = (), b"", None, None, None


class Scheduler:
    """One DP rank's requests, and the blocks and rows that they hold."""

    def __init__(self, layout: KVCacheLayout, config: SchedulerConfig, calls: TierCalls) -> None:
        self.config, self._dp_rank = config, calls.dp_rank
        self.cache = KVCacheManager(layout, config, calls)
        self.prefetcher = Prefetcher(config, self.cache, calls, self._requeue)
        self.counters = Counters()
        self.now_s = 0.0
        self.fetch_budget = config.fetch_tokens_in_a_turn  # what is left of it in this turn
        self.outputs: list[Output] = []
        self.moved: deque[Request] = deque()
        self.queues = RequestQueues(self._part_of)
        self.tpots_s: dict[Request, float] = {}  # of the streams that decode, and have a target
        self.in_flight: deque[tuple[Plan, list[Request]]] = deque()
        self.free_rows = list(reversed(range(config.max_running)))
        self.max_streams = config.max_running
        self.withheld_rows: list[int] = []  # free, but beyond that limit
        self._shared_rows = SharedRows()
        self._arrivals = count()
        self._steps = 0  # with the idle ones, so that ranks in lockstep count alike
        self._admission = Admission(self)

    @property
    def weights(self) -> Weights:
        return self.cache.radix.weights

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

    def enqueue(self, request: Request, status: Status = Status.QUEUED, is_preempted: bool = False) -> None:
        """Puts a request that has no step in flight in the queue, after taking back whatever it holds."""
        assert not request.has_step_in_flight
        self.release(request, is_preempted)
        request.forget_scores()
        if request.status is Status.NEW and request.role in _COMPUTED_ON_ARRIVAL and not request.resumed_tokens:
            request.expected_hit = self._expected_hit(request)
        self.move(request, status)
        # A long queue would read more than the host tier can keep until its turn.
        if self.config.has_store and self.queues.totals[Status.QUEUED].blocks <= self.config.host_blocks // 4:
            self.prefetcher.begin_early(request)

    def _expected_hit(self, request: Request) -> int:
        """A queue of next turns is far less work than its tokens suggest."""
        pages = len(self.cache.radix.path(request.namespace, request.tokens, request.hit_limit))
        elsewhere = (min(holder.tokens, request.hit_limit) for holder in request.holders)
        return max((pages * self.cache.layout.page_size, *elsewhere))

    def _requeue(self, request: Request) -> None:
        request.account(Activity.PREFETCH, self.now_s)
        self.move(request, Status.QUEUED)

    def change_role(self, request: Request, role: Role, priority: int) -> None:
        if self.prefetcher.waits_for_request(request):  # so that it passes its new precedence on
            self._requeue(request)
        self.queues.remove(request)
        request.role, request.priority = role, priority
        self._enter(request)

    def fetched(self, request: Request) -> None:
        """Makes a request ready once a hand-off has brought its prefix."""
        request.scheduled = request.fetched_length
        self.move(request, Status.READY, Role.LOCAL)
        self.fetch_budget -= request.length  # publishing it is as much work as reserving it
        self.advance(request, request.scheduled)

    def finish(self, request: Request, reason: FinishReason, message: str = "") -> None:
        """Ends a request, whatever its status."""
        if request.status is not Status.DONE:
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
        if request.status is not Status.RUNNING or request.scheduled < request.prompt_end or request.pending_forks:
            self.finish(request, FinishReason.MOVED)
        elif request.room is None:
            request.room, request.steady_end = room, 0
            request.end = min(request.end, max(request.scheduled + 1, request.schedulable_length))

    def plan(self, cost_budget: float | None, proposes: int) -> Plan | None:
        """Builds the next step, or returns None if none can start."""
        has_room = len(self.in_flight) < self.config.depth
        if not (has_room or self.queues.has_waiting) or not self._make_room() or not has_room:
            return None
        steady = [request for request in self.queues.running if request.scheduled < request.steady_end]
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
        return [request for request in self.queues.running if request.scheduled >= request.steady_end]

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
        put, decode, queues = self.outputs.append, SpanKind.DECODE, self.queues
        for span, request in zip(plan.spans, requests, strict=True):
            tokens, logprobs, embedding, drafts, error = next(answers) if span.samples else _NO_ANSWER
            is_steady = span.kind is decode and (computed := request.computed + 1) < request.steady_end and not error
            if is_steady and tokens[0] not in request.params.stop_token_ids:  # all that is below would only add it
                request.tokens.reply.append(tokens[0])
                request.computed, request.length = computed, computed + 1
                queues.context_tokens += 1
                put(Output(request.id, request.sample, tokens, logprobs))
                continue
            if request.status is Status.DONE:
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
            if not (self.queues.ready and self.free_rows):
                return True
        return False

    def _preempt_for_rows(self) -> bool:
        self.assign_rows()
        while self.queues.ready and (victim := self.row_for(self.queues.ready[0])):
            if not self.preempt(victim):
                return False
            self.assign_rows()
        return True

    def row_for(self, request: Request) -> Request | None:
        """The running request that this one may preempt for its row."""
        last = next((r for r in reversed(self.queues.running) if r.is_preemptible), None)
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
            while (
                request.status is Status.RUNNING and request.table.allocated_length <= request.scheduled < request.end
            ):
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
            victim = self.queues.next_victim()
            return None if victim and self.config.host_blocks and victim.decodes_towards_checkpoint else victim
        if needy.has_step_in_flight:
            return None  # its window will move on
        running = self.queues.running
        # Hand-offs that leave a tail can bring several such prompts at once, each of which holds what another lacks.
        if len(running) > 1 and all(r.table.allocated_length <= r.computed < r.prompt_end for r in running):
            return self.queues.next_victim()
        waits_for_its_row = self.queues.ready[-1] if self.queues.ready and len(running) == 1 else None
        return self._last_optimistic() or waits_for_its_row

    def _last_optimistic(self) -> Request | None:
        last = self.queues.next_victim()
        return last if last is not None and last.role is Role.OPTIMISTIC else None

    def stretch(self, request: Request) -> None:
        """Gives a running request the blocks that it could do without: for a whole chunk, or for its drafts."""
        if request.status is not Status.RUNNING:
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
            if request.status is Status.RUNNING:  # and not suspended since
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
            self.queues.prefilling.pop(request, None)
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
            self.move(fork, Status.READY)
            size, forked = size + fork.setup_tokens, fork
            if len(self.queues.ready) >= self.config.max_running:
                break
        if forked is not None:
            parent.pass_forks_to(forked)

    def _fail(self, request: Request) -> None:
        """Ends a request whose output is not finite. Its pending forks have the same prompt, and would fail alike."""
        if request.status is not Status.DONE:
            self.counters.non_finite_requests += 1
            self.cache.disown(request.table)
            while fork := request.next_fork():
                self.finish(fork, FinishReason.NON_FINITE, NON_FINITE)
            self.finish(request, FinishReason.NON_FINITE, NON_FINITE)

    def _end_without_sampling(self, request: Request) -> None:
        if request.is_for_peer:
            self._free_row(request)
            self.move(request, Status.HELD)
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
            self.queues.context_tokens += 1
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
            self.move(request, Status.HELD, Role.SEND)
        else:
            self._end(request)
        return replace(self._finish_of(request, FinishReason.MOVED), is_held=is_held)

    def _finish_of(self, request: Request, reason: FinishReason, token: int | None = None, message: str = "") -> Finish:
        return Finish(reason, token, message, request.retractions, self.weights.version, dp_rank=self._dp_rank)

    # Bookkeeping

    def headroom_blocks(self) -> int:
        return self.waiting_headroom_blocks + sum(map(self.headroom_of, self.queues.running))

    @property
    def waiting_headroom_blocks(self) -> int:
        return self.prefetcher.reserved_blocks + sum(
            self.queues.totals[status].headroom_blocks for status in ADMITTED_WITHOUT_ROW
        )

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

    def limit_streams(self, max_streams: int) -> None:
        """Withholds the free rows that would let more streams run."""
        self.max_streams = min(max_streams, self.config.max_running)
        if self.withheld_rows or self.max_streams < self.config.max_running:
            rows, free = self.withheld_rows + self.free_rows, max(0, self.max_streams - len(self.queues.running))
            kept = max(0, len(rows) - free)
            self.withheld_rows, self.free_rows = rows[:kept], rows[kept:]

    def assign_rows(self) -> None:
        while self.queues.ready and self.free_rows:
            request = self.queues.ready[0]
            request.row = self.free_rows.pop()
            self.move(request, Status.RUNNING)

    def _free_row(self, request: Request) -> None:
        # Plans run in order, so the row may be given away while a plan in flight still names it.
        if request.row >= 0:
            self.free_rows.append(request.row)
            self._shared_rows.leave(request)
            self.tpots_s.pop(request, None)
        request.row, request.input_length = -1, 0

    def release(self, request: Request, is_preempted: bool = False) -> None:
        """The one path by which a request gives up its blocks and its row."""
        if request.status in NOT_ADMITTED:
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
        self.move(request, Status.DONE)
        if successor := request.next_fork():
            request.pass_forks_to(successor)
            self.start(successor)

    def move(self, request: Request, status: Status, role: Role | None = None) -> None:
        if request.status is Status.PREFETCHING:
            self.prefetcher.stop_waiting(request)
        self.queues.remove(request)
        request.status, request.role = status, role or request.role
        self._enter(request)

    def _enter(self, request: Request) -> None:
        self.queues.add(request)
        if request.role not in (Role.LOCAL, Role.FALLBACK):
            self.moved.append(request)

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
