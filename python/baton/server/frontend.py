"""The front end: it checks tokenized requests, sends them to an engine or the gateway's router, and yields text."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from baton.core.messages import (
    Abort,
    Bootstrap,
    Counters,
    Finish,
    FinishReason,
    Output,
    Prefill,
    SamplingParams,
    Sink,
    Submit,
)
from baton.core.shared_params import BulkKey, bulk_key
from baton.core.tokens import TokenIds
from baton.engine.messages import Update
from baton.server import checks
from baton.server.backlog import Backlog
from baton.server.checks import prompt_at
from baton.server.grammars.checker import COMPILE_LIMIT_S, GrammarChecker
from baton.server.grammars.compiler import CompilerSetup
from baton.server.group import FrontEndGroup
from baton.server.observe.observer import Observer
from baton.server.observe.record import Origin, clipped
from baton.server.output_processor import OutputProcessor, OutputQueue
from baton.server.text.encode import encode_text, without_excess
from baton.server.text.files import TextFiles
from baton.server.text.renderer import ChatRenderer
from baton.server.text.template import ChatTemplate
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import Backend, Delta, Job, ModelCard
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.peers import HostChecker
from baton.utils.tasks import Pacer, call_in_turns, paced

MAX_QUEUED = 65_536
DRAIN_PAUSE_LIMIT_S = 60  # a trainer's update ends sooner, and a trainer that has died never continues
_DRAIN_POLL_S = 0.05
_RECENT_STOP_TOKENS = 16  # so that the prompts of a batch go on sharing theirs


class _AbortRequests(Struct, frozen=True):
    """Tells the other front ends of a call to `/abort_request`."""

    rid: str
    by_prefix: bool


class _ModelPath(Struct, frozen=True):
    """Tells the other front ends where the weights have last been read from."""

    path: str


class Models(Protocol):
    """A gateway's front ends. It has one for each model, and for each template among that model's workers."""

    def choose(self, name: object = None) -> "Frontend": ...

    def for_each_model(self) -> list["Frontend"]: ...


# Raises RequestError unless a gateway's workers have room: for any request, or for this one.
WorkersCheck = Callable[[Submit | None], None]


@dataclass(frozen=True)
class FrontendOptions:
    """The settings of a front end."""

    mode: Mode = Mode.UNIFIED  # only a prefill or a decode worker heeds a request's bootstrap fields
    default_bootstrap_port: int = 8998
    allowed_peers: tuple[str, ...] = ()
    random_seed: int | None = None
    priority_sign: int = 0  # 1 puts high priorities first, -1 low ones, and 0 ignores them
    max_queued: int = MAX_QUEUED
    models: Models | None = None  # a gateway's
    group: FrontEndGroup = field(default_factory=FrontEndGroup)


class Frontend:
    """The tokenizer, chat renderer and request queue between the HTTP routes and a back end.

    A route calls `admit` with its jobs, and then reads their deltas from `generate`. The relay, whose requests a
    gateway has tokenized already, calls `check_tokens` and `open`.
    """

    def __init__(
        self, backend: Backend, card: ModelCard, text: TextFiles, observer: Observer, options: FrontendOptions
    ) -> None:
        self._load(card, text)
        self._attach(backend, observer, lambda submit: None)
        self.counters: Sequence[Counters] = ()  # of each DP rank; a gateway has none
        self.mode = options.mode
        self._is_own_address: Callable[[str, int], Awaitable[bool]] | None = None
        self.default_bootstrap_port = options.default_bootstrap_port
        self._allowed_peers = options.allowed_peers
        self._priority_sign = 1 if self.mode is Mode.GATEWAY else options.priority_sign  # which leaves it to workers
        self.group = group = options.group
        self._backlog = Backlog(options.max_queued, group)
        seed = options.random_seed  # two front ends must not give equal requests equal seeds
        self._seeds = random.Random(seed if seed is None or group.is_first else f"{seed} {group.number}")
        self._models = options.models
        self._ids = count(group.number, group.size)  # by which the engine knows whose an output is
        self._jobs: dict[int, Job] = {}
        self.relayed: dict[int, str] = {}  # the rid of each request that a gateway has sent
        self._hosts = HostChecker()
        self._draining = asyncio.Event()
        group.handle(_AbortRequests, self._abort_requests)
        group.handle(_ModelPath, self._set_model_path)

    def _attach(self, backend: Backend, observer: Observer, check_workers: WorkersCheck) -> None:
        self.backend, self._observer, self._check_workers = backend, observer, check_workers
        self.metrics = observer.metrics
        self.throughput = self.metrics.throughput

    def _load(self, card: ModelCard, text: TextFiles) -> None:
        self.card = card
        self.text_files = text
        self.tokenizer = Tokenizer(text)
        ChatTemplate(text)  # so that one which does not compile fails now
        self.renderer = ChatRenderer(text)
        self._eos_token_ids = ends = self.tokenizer.end_tokens(card.eos_token_ids, card.vocab_size)
        self._with_end_tokens = lru_cache(_RECENT_STOP_TOKENS)(lambda stop_token_ids: (*stop_token_ids, *ends))
        self.grammars = GrammarChecker(CompilerSetup(text.tokenizer_json, card.vocab_size, ends, COMPILE_LIMIT_S))

    def for_workers(self, backend: Backend, observer: Observer, check_workers: WorkersCheck) -> "Frontend":
        """A front end for some of a gateway's workers, which shares this one's queue, ids and drain."""
        other = copy(self)
        other._attach(backend, observer, check_workers)
        return other

    def with_text(self, card: ModelCard, text: TextFiles) -> "Frontend":
        other = copy(self)
        other._load(card, text)
        return other

    def current(self, model: object = None) -> "Frontend":
        """The front end for a new request that names this model. Only a gateway has more than one."""
        return self if self._models is None else self._models.choose(model)

    def for_each_model(self) -> list["Frontend"]:
        return [self] if self._models is None else self._models.for_each_model()

    def switch_role(self, role: Mode, is_own_address: Callable[[str, int], Awaitable[bool]]) -> None:
        """Takes on another role. From now on, it is prefill for the requests whose bootstrap fields name it.

        A router sends one body to both workers and learns of a switch late, so the role cannot tell which copy this is.
        """
        self.mode, self._is_own_address = role, is_own_address
        self.metrics.switch_role(role, self.counters)

    def set_model_path(self, path: str) -> None:
        self.group.announce(message := _ModelPath(path))
        self._set_model_path(message)

    def _set_model_path(self, message: _ModelPath) -> None:
        self.card = replace(self.card, model_path=message.path)

    @property
    def refusal(self) -> str | None:
        return "The server is shutting down." if self._draining.is_set() else self.backend.refusal

    @property
    def is_healthy(self) -> bool:
        return self.refusal is None and self.backend.is_healthy

    @property
    def is_full(self) -> bool:
        return self._backlog.is_full

    @property
    def dp_ranks(self) -> int:
        return len(self.backend.loads)

    async def drain(self) -> bool:
        """Refuses new requests, and waits for the streams and hand-offs in progress. False if a pause outlasts it."""
        self._draining.set()
        self.backend.drain()
        paused_s = 0.0
        while paused_s < DRAIN_PAUSE_LIMIT_S:
            await asyncio.sleep(_DRAIN_POLL_S)  # first, so that what was checked a moment ago can still begin
            if not self.backend.is_busy:
                return True
            paused_s = paused_s + _DRAIN_POLL_S if self.backend.is_paused else 0.0
        return False

    def close(self) -> None:
        self.close_subprocesses()
        self._observer.close()

    def close_subprocesses(self) -> None:
        self.grammars.close()
        self.renderer.close()

    def observe_engine(self, update: Update) -> None:
        self.counters = update.counters
        self._observer.observe_engine(update)

    async def encode(self, prompt: str | Sequence[int], *, add_special_tokens: bool = True) -> TokenIds:
        if isinstance(prompt, str):
            checks.need_tokenizer(self.card, "A prompt in text", "prompt")
            text = await without_excess(self.tokenizer, self.card, prompt)
            prompt = await encode_text(self.tokenizer, text, add_special_tokens)
        return checks.packed_prompt(prompt, self.card)

    def check_room(self, submit: Submit | None = None) -> None:
        """Refuses a request while the server drains or its queue is full. It is cheap enough to precede parsing."""
        if refusal := self.refusal:
            raise RequestError(refusal, status=503)
        self._backlog.check()
        self._check_workers(submit)

    async def admit(self, jobs: Sequence[Job], is_bounded: bool = True) -> None:
        """Builds and checks the `Submit` of each job, and keeps their places in the queue for `generate`."""
        checked: dict[BulkKey, SamplingParams] = {}
        async for index, job in paced(enumerate(jobs)):
            with prompt_at(index, len(jobs)):
                checks.check_job(job, self.card)
                if self.mode is Mode.GATEWAY:
                    checks.refuse_dp_ranks(job)
                job.is_prefill_copy = await self.is_prefill_of(job.bootstrap)
                prefill_ranks = self.dp_ranks if job.is_prefill_copy else checks.MAX_DP_RANKS
                checks.check_dp_rank(job.prefill_dp_rank, prefill_ranks, "disagg_prefill_dp_rank")
                job.submit = submit = self._build_submit(job)
                self._check_submit(submit)
                if (key := bulk_key(submit.params)) not in checked:
                    self.check_bulk(checked.setdefault(key, submit.params))
        if is_bounded:
            checks.check_totals(jobs)
        if self.mode.hands_off:
            try:
                await self._hosts.check(j.bootstrap.host for j in jobs if j.bootstrap and not j.is_prefill_copy)
            except ValueError as error:
                raise RequestError(f"bootstrap_host: {error}.", param="bootstrap_host") from None
        self.check_room(jobs[0].submit if jobs else None)  # the others of a batch must wait for it anyway
        self._backlog.reserve(jobs)

    def check_tokens(self, submit: Submit) -> None:
        """Checks a request that is opened at once, except for what `check_bulk` covers."""
        self._check_submit(submit)
        # A stream that has begun elsewhere has had its wait.
        if self.backend.refusal or not (submit.has_begun or submit.is_last_resort):
            self.check_room()

    def _check_submit(self, submit: Submit) -> None:
        checks.check_submit(submit, self.card, self._allowed_peers, self.dp_ranks)

    def check_bulk(self, params: SamplingParams) -> None:
        checks.check_bulk(params, self.card, len(self._eos_token_ids))

    def only_prefills(self, jobs: Sequence[Job]) -> bool:
        return all(job.is_prefill_copy for job in jobs)

    def open(self, request: Submit | Prefill, sink: Sink, origin: Origin | None = None) -> int:
        """Starts a checked request, under a new id."""
        request = replace(request, id=next(self._ids), priority=request.priority * self._priority_sign)
        if not (isinstance(request, Submit) and request.only_prefetches):  # which is no client's request
            sink = self._observer.watch(request, origin or Origin(request.rid), sink)
        self.backend.open(request, self._backlog.watch(request.samples, sink))
        return request.id

    def abort_requests(self, rid: str, *, by_prefix: bool) -> None:
        """Aborts the requests of all front ends."""
        self.group.announce(abort := _AbortRequests(rid, by_prefix))
        self._abort_requests(abort)

    def _abort_requests(self, abort: _AbortRequests) -> None:
        def is_meant(rid: str, *others: str | None) -> bool:
            return rid.startswith(abort.rid) if abort.by_prefix else abort.rid in (rid, *others)

        ids = [id for id, job in self._jobs.items() if is_meant(job.rid, job.batch_rid)]
        ids += [id for id, rid in self.relayed.items() if is_meant(rid)]
        call_in_turns(self.backend.abort, [Abort(id) for id in reversed(ids)])

    async def generate(self, jobs: Sequence[Job]) -> AsyncGenerator[Delta, None]:
        """Runs the jobs and yields their deltas. Closing the generator aborts whatever has not finished.

        A batch of `baton.Engine` may have more samples than a request can. The rest start as others finish.
        """
        queue, waiting, pacer = OutputQueue(), deque(jobs), Pacer()
        ids, started, unfinished = [], 0, 0
        try:
            while waiting or unfinished:
                while waiting and unfinished + waiting[0].n <= checks.MAX_SAMPLES:
                    await pacer.pace()
                    job = waiting.popleft()
                    self._backlog.release(jobs, job.n)
                    processors = [OutputProcessor(self.tokenizer, job, started + i, queue) for i in range(job.n)]
                    started, unfinished = started + job.n, unfinished + job.n
                    if (id := self._start(job, processors)) is not None:
                        ids.append(id)
                        self._jobs[id] = job
                delta = await queue.take()
                unfinished -= delta.finish is not None
                yield delta
        finally:
            queue.close()
            for id in ids:
                del self._jobs[id]
            if unfinished:
                # The last first: the room that an abort frees would otherwise go to a prompt that is aborted next.
                call_in_turns(self.backend.abort, map(Abort, reversed(ids)))

    def _start(self, job: Job, processors: Sequence[OutputProcessor]) -> int | None:
        """Submits a job, and returns its id; or None if there is nothing for the back end to do."""
        submit = job.submit or self._build_submit(job)  # the health probe is never admitted
        origin = Origin(job.rid, job.streamed, job.traceparent)

        def write(output: Output) -> None:
            if processors[output.sample].write(output):
                self.backend.abort(Abort(output.id, output.sample, FinishReason.STOP))

        def end_every_sample(output: Output) -> None:
            for processor in processors:
                processor.write(Output(output.id, 0, finish=output.finish))

        if job.bootstrap is None or not job.is_prefill_copy:
            if submit.params.seed is None:
                submit = replace(submit, params=replace(submit.params, seed=self._seeds.getrandbits(63)))
            return self.open(submit, write, origin)
        if submit.scores_prompt:  # decode computes it, and will not come for it
            end_every_sample(Output(0, 0, finish=Finish(FinishReason.LENGTH)))
            return None
        prefill = Prefill(0, job.prompt, job.bootstrap.room, job.cache_salt, submit.dp_rank, job.priority)
        return self.open(prefill, end_every_sample, origin)

    def _build_submit(self, job: Job) -> Submit:
        params = job.params
        if not job.ignore_eos or params.grammar is not None:
            params = replace(params, stop_token_ids=self._with_end_tokens(params.stop_token_ids))
        if job.is_prefill_copy:
            params = replace(params, max_new_tokens=0, min_new_tokens=0)  # the reply takes no room here
        source = None
        if job.bootstrap is not None and self.mode.hands_off and not job.is_prefill_copy:
            source = replace(job.bootstrap, dp_rank=job.prefill_dp_rank)
        dp_rank = self._dp_rank(job)
        rid = clipped(job.rid)  # as logs show it; MessagePack cannot carry a lone surrogate
        return Submit(
            0, job.prompt, params, job.n, job.cache_salt, source, dp_rank=dp_rank, priority=job.priority, rid=rid
        )

    async def is_prefill_of(self, bootstrap: Bootstrap | None) -> bool:
        """Whether this worker is the prefill worker of a request's hand-off."""
        if bootstrap is None or self._is_own_address is None:
            return bootstrap is not None and self.mode is Mode.PREFILL
        checks.check_source(bootstrap, self._allowed_peers)
        return await self._is_own_address(bootstrap.host, bootstrap.port)

    def _dp_rank(self, job: Job) -> int | None:
        """The DP rank on this worker. A router may send both workers one body, which names a rank of each."""
        return job.prefill_dp_rank if job.is_prefill_copy and job.prefill_dp_rank is not None else job.dp_rank
