"""The gateway's router: it sends each request to a decode worker and a prefill worker, and retries it elsewhere.

A request goes out as an attempt: a `Submit` to a decode worker and, unless that has nearly all of the prompt, a
`Prefill` to a prefill worker. Each names the other workers that have more of the prompt than it does.

The router keeps every sample's tokens. So when a decode worker is lost, a new attempt carries them to another, and the
client's reply goes on. An attempt that is refused, or waits on a paused worker, is moved as a whole. A stream that
migrates gets a new attempt too, whose hand-off is from the worker that it has left.

A request goes to the workers of its model. Once a sample has a token, it stays with the version that wrote that.
"""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import count
from typing import NoReturn

from msgspec.structs import replace

from baton.core.config import Targets
from baton.core.messages import (
    Abort,
    Bootstrap,
    Finish,
    FinishReason,
    Holder,
    Load,
    NoPeer,
    Output,
    Prefill,
    Sink,
    Submit,
    total,
)
from baton.server.gateway.balancer import Balancer
from baton.server.gateway.migration import Migrator
from baton.server.gateway.placement import Prompt, cheapest, holders_for, local_tokens
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker
from baton.server.gateway.routed import NO_WORKER, Attempt, RoutedRequest, RoutedSample
from baton.server.gateway.selection import WorkerSelector
from baton.server.relay import HEARTBEAT_S, TextFormat
from baton.server.types import FormatGone, Refusal
from baton.utils.errors import RequestError
from baton.utils.modes import Mode
from baton.utils.tasks import paced

logger = logging.getLogger(__name__)

# Failures in a row, with no token between them. A request that itself kills workers must not get to try them all.
MAX_FAILURES = 3
_REPLY_TOKENS_IN_A_MESSAGE = 1 << 20


class Router:
    """The back end of a gateway's front ends, over the workers in its registry."""

    def __init__(
        self, registry: WorkerRegistry, local_prefill_tokens: int | None, targets: Targets | None = None
    ) -> None:
        """Without a limit for the tokens that decode computes itself, it takes one from the measured costs."""
        self.balancer = None if targets is None else Balancer(registry, targets)
        self._registry = registry
        self._local_prefill_tokens = local_prefill_tokens
        self._selector = WorkerSelector(registry, self.balancer, local_prefill_tokens)
        self._model: str | None = None
        self._text_format: TextFormat | None = None
        self._requests: dict[int, RoutedRequest] = {}
        self._to_resume: OrderedDict[RoutedRequest, None] = OrderedDict()  # those with a sample that has no attempt
        self._has_failures = asyncio.Event()
        self._attempt_ids = count()
        self.migrator = Migrator(registry, self._requests, self._attempt_ids, self._selector.decodes_for)

    def view(self, model: str | None, text_format: TextFormat | None) -> "Router":
        """This router for one model or for all, and for a front end that renders and parses as some workers do."""
        view = copy(self)
        view._model, view._text_format = model, text_format
        return view

    @property
    def loads(self) -> list[Load]:
        own = (worker for worker in self._registry.workers.values() if self._model in (None, worker.model))
        return [total([Load(), *(worker.load for worker in own)])]

    @property
    def refusal(self) -> str | None:
        return None if self.is_healthy else NO_WORKER.message

    @property
    def is_healthy(self) -> bool:
        return bool(self._decodes)

    @property
    def is_busy(self) -> bool:
        return bool(self._requests)

    @property
    def is_paused(self) -> bool:
        """Whether its requests all stand still; or, if it has none, whether a new one would."""
        return all(worker.is_paused for worker in self._registry.replying() or self._decodes)

    @property
    def weight_version(self) -> str:
        return next((worker.weights.version for worker in self._decodes), "")

    @property
    def _decodes(self) -> list[RemoteWorker]:
        return self._registry.usable(Mode.DECODE, self._model)

    def check_room(self, submit: Submit | None) -> None:
        """Refuses a request before its reply begins, while a client can still be told so by the status."""
        if all(worker.is_full for worker in self._decodes):
            message = "The queue of every decode worker is full; see their --max-queued-requests."
            raise RequestError(message, status=503, code="queue_full")
        if submit is None:
            return
        if all(worker.text_format != self._text_format for worker in self._decodes):
            raise FormatGone("The workers of this model have just been replaced; try again.", status=503)
        routed = self._routed(submit, lambda output: None)
        if self.balancer is not None and (placement := self._selector.balance(routed)) is not None:
            self.balancer.admit(routed.prompt, placement)

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        assert isinstance(request, Submit), "the gateway ignores a client's bootstrap fields"
        if self.balancer is not None:
            request = replace(request, tpot_s=self.balancer.targets.tpot_s)
        routed = self._requests[request.id] = self._routed(request, sink)
        routed.unfinished = {sample: RoutedSample() for sample in request.samples}
        self._dispatch(routed, request.samples)

    def _routed(self, submit: Submit, sink: Sink) -> RoutedRequest:
        return RoutedRequest(submit, sink, self._model, self._text_format, {}, Prompt(submit.prompt, submit.cache_salt))

    def abort(self, abort: Abort) -> None:
        if (routed := self._requests.get(abort.id)) is None:
            return
        if abort.sample is None:
            for attempt in routed.attempts:
                attempt.abort(abort)
        elif (state := routed.unfinished.get(abort.sample)) is not None and state.attempt is not None:
            state.attempt.abort(abort)
        for sample in list(routed.unfinished) if abort.sample is None else routed.unfinished.keys() & {abort.sample}:
            self._end(routed, Output(abort.id, sample, finish=Finish(abort.reason)))

    def drain(self) -> None:
        """Stops waiting for paused prefill workers. The workers themselves outlive the gateway."""
        self._selector.is_draining = True

    async def flush_cache(self) -> bool:
        return all(await asyncio.gather(*map(self._registry.flush_cache, self._registry.up())))

    async def run(self) -> None:
        balancing = [] if self.balancer is None else [self.balancer.run()]
        await asyncio.gather(self._resume_failed(), self._leave_paused_workers(), self.migrator.run(), *balancing)

    def close(self) -> None:
        """Ends with errors the samples that wait to be resumed. Call it once the workers are gone."""
        while self._to_resume:
            self._resume(self._to_resume.popitem()[0])

    # Attempts

    def _dispatch(self, routed: RoutedRequest, samples: Sequence[int], refusers: Sequence[RemoteWorker] = ()) -> None:
        """Starts an attempt. Its samples have all begun, or none has; and they have failed on the same workers."""
        first, submit = routed.unfinished[samples[0]], routed.submit
        usable = [worker for worker in self._selector.decodes_for(routed, first.version) if worker not in refusers]
        if (migration := first.migration) is not None and migration.target in usable:
            usable = [migration.target]
        elif not usable and (left := self._selector.last_resort(routed, first, refusers)) is not None:
            usable, submit = [left], replace(submit, is_last_resort=True)
        if not usable or len(first.failed) >= MAX_FAILURES:
            for sample in samples:
                self._end(routed, Output(submit.id, sample, finish=routed.last_error))
            return
        if routed.last_decode is not None:
            submit = replace(submit, n=len(samples), replies={n: list(routed.unfinished[n].tokens) for n in samples})
        if first.tokens:  # the prompt's logprobs came with the first
            submit = replace(submit, params=replace(submit.params, score_from=None))
        prompt = Prompt(submit.prompt + first.tokens, submit.cache_salt) if first.tokens else routed.prompt
        placement = self._selector.balance(routed) if routed.last_decode is None else None
        decode = self._selector.choose_decode(routed, first, usable, prompt) if placement is None else placement.decode
        routed.last_decode = decode
        attempt = Attempt(next(self._attempt_ids), decode, None, set(samples), refusers, self._registry.clock())
        routed.attempts.add(attempt)
        is_local = self._selector.is_local(submit, decode, prompt)
        if placement is not None:
            attempt.predicted_s, is_local = placement.first_token_s, placement.prefill is None
            self._registry.counts[decode.model].spilled_prompts += placement.is_spill
        source: Bootstrap | NoPeer | None = None
        if migration is not None and decode is migration.target and migration.is_held and migration.has_link:
            source, submit = migration.bootstrap, replace(submit, dp_rank=migration.dp_rank)
            decode.arriving.add(attempt.id)
        elif not is_local and decode is not first.last_resort and self._registry.hands_off(decode):
            source = self._plan_handoff(attempt, submit, prompt, first.failed, placement and placement.prefill)
        if first.last_resort is not None and first.version is not None:
            attempt.left, submit = first.last_resort, replace(submit, weights=first.version.weights)
            attempt.left.awaited_attempts.add(attempt.id)
            source = None if isinstance(source, NoPeer) else source  # no limit on fallbacks may end it
        for sample in samples:
            routed.unfinished[sample].attempt = attempt
        submit = replace(submit, id=attempt.id, source=source, holders=self._holders_for(decode, prompt))
        decode.open(submit, partial(self._on_output, routed), len(prompt.tokens), prompt.hashes(decode))

    def _holders_for(self, reader: RemoteWorker, prompt: Prompt) -> tuple[Holder, ...]:
        return holders_for(reader, prompt, self._registry.workers.values())

    def _plan_handoff(
        self, attempt: Attempt, submit: Submit, prompt: Prompt, failed: Sequence[Attempt], chosen: RemoteWorker | None
    ) -> Bootstrap | NoPeer | None:
        """Returns where decode can fetch the KV cache, and starts an optimistic prefill there if it is likely to.

        Nothing waits for the prefill worker's answer, so nothing that happens to it can hold a client up. Events may be
        stale, and tell nothing of windows and states, so decode itself checks whether it lacks few enough tokens.
        """
        decode, length, limit = attempt.decode, len(prompt.tokens), self._local_prefill_tokens
        cached = prompt.cached_on(decode)
        obstacles = {w: self._selector.obstacle(w, decode, length) for w in self._registry.usable(Mode.PREFILL)}
        if not (usable := [worker for worker, obstacle in obstacles.items() if obstacle is None]):
            reason = "; ".join(f"{w.url} {why}" for w, why in obstacles.items()) or "no prefill worker is up"
            return None if length - cached <= (limit or 0) or decode.role is Mode.PREFILL else NoPeer(reason)
        attempt.prefill = prefill = chosen or cheapest(usable, prompt, avoided=[earlier.prefill for earlier in failed])
        prefill.awaited_attempts.add(attempt.id)
        room, holders = secrets.randbits(63), self._holders_for(prefill, prompt)
        source = Bootstrap(prefill.host, prefill.bootstrap_port, room, holders=holders)
        if length - cached <= (limit := local_tokens(decode, prefill, cached) if limit is None else limit):
            self._registry.counts[decode.model].local_prefills += 1
            return replace(source, local_tokens=limit)
        optimistic = Prefill(
            attempt.id, prompt.tokens, room, submit.cache_salt, None, submit.priority, holders, submit.rid
        )
        cost_tokens = length - prompt.cached_on(prefill, or_coming=True)
        prefill.open(optimistic, lambda output: None, cost_tokens, prompt.hashes(prefill))
        return source

    # Outputs

    def _on_output(self, routed: RoutedRequest, output: Output) -> None:
        state = routed.unfinished.get(output.sample)
        if state is None or (attempt := state.attempt) is None or attempt.id != output.id:
            return
        if isinstance(output.finish, Refusal):
            routed.last_error = output.finish
            self._retry_elsewhere(routed, attempt, [*attempt.refusers, attempt.decode])
            return
        if output.finish is not None and output.finish.reason is FinishReason.ERROR:
            routed.last_error, state.failed = output.finish, (*state.failed, attempt)
            self._leave_attempt(routed, output.sample)
            self._to_resume[routed] = None
            self._has_failures.set()
            return
        was_read = output.report is not None and output.report.transfer is not None
        report = None if state.tokens or output.report is None else attempt.with_workers(output.report)
        output = replace(output, id=routed.submit.id, report=report)
        state.tokens.extend(output.tokens)
        state.failed, state.version = (), None
        if state.last_resort is not None:
            self.migrator.note_arrival(state, was_read=was_read)
        if attempt.begun_s is None:
            attempt.begin(now_s := self._registry.clock(), is_first=report is not None)
            if self.balancer is not None and attempt.predicted_s is not None and attempt.is_first:
                self.balancer.note_first_token(attempt.decode.model, attempt.predicted_s, now_s - attempt.sent_s)
        if output.finish is not None:
            attempt.time_reply(self._registry.clock(), len(state.tokens))
        if output.finish is None:
            routed.sink(output)
        elif output.finish.reason is FinishReason.MOVED:
            if output.tokens:
                routed.sink(replace(output, finish=None))
            if output.sample in routed.unfinished:  # unless those tokens have made the front end abort it
                self._continue_migrated(routed, output)
        else:
            self._end(routed, output)

    def _continue_migrated(self, routed: RoutedRequest, last: Output) -> None:
        """Goes on with a stream that its worker has suspended."""
        assert last.finish is not None
        state = routed.unfinished[last.sample]
        assert state.attempt is not None
        state.last_resort = routed.last_decode = state.attempt.decode
        migration = state.migration
        self._leave_attempt(routed, last.sample)
        if migration is not None:
            migration.has_left, migration.is_held, state.migration = True, last.finish.is_held, migration
            self._registry.counts[migration.source.model].migrations[migration.cause] += 1
        self._dispatch(routed, [last.sample])

    def _end(self, routed: RoutedRequest, output: Output) -> None:
        self._leave_attempt(routed, output.sample)
        del routed.unfinished[output.sample]
        if not routed.unfinished:
            del self._requests[output.id]
        routed.sink(output)

    def _leave_attempt(self, routed: RoutedRequest, sample: int) -> None:
        state = routed.unfinished[sample]
        attempt, state.attempt, state.migration = state.attempt, None, None
        if attempt is not None:
            if state.tokens:  # taken now, since a lost worker may come back as another
                state.version = state.version or attempt.decode.version
            attempt.samples.remove(sample)
            if not attempt.samples:
                routed.attempts.remove(attempt)
                attempt.leave_prefill()

    # Going elsewhere

    def _retry_elsewhere(self, routed: RoutedRequest, attempt: Attempt, refusers: Sequence[RemoteWorker]) -> None:
        """Starts an attempt anew elsewhere. Nothing has come of it, so its samples stay together and none fails."""
        samples = sorted(attempt.samples)
        for sample in samples:
            self._leave_attempt(routed, sample)
        self._dispatch(routed, samples, refusers)

    async def _resume_failed(self) -> NoReturn:
        """Resumes failed samples at a pace: a lost worker may leave thousands, and other replies must go on."""
        while True:
            await self._has_failures.wait()
            self._has_failures.clear()
            async for _ in paced(iter(lambda: bool(self._to_resume), False)):
                self._resume(self._to_resume.popitem(last=False)[0])

    def _resume(self, routed: RoutedRequest) -> None:
        """Starts new attempts for a request's failed samples.

        Noise is keyed by seed, sample and position, so the next worker samples what the lost one would have. The
        samples share one copy of the prompt. One whose reply is longer than that gets a hand-off of its own.
        """
        groups: dict[object, list[int]] = {}
        tokens = 0
        for sample, state in routed.unfinished.items():
            if state.attempt is None:
                tokens += len(state.tokens)
                alike = (
                    state.version and state.version.key,
                    state.failed,
                    state.last_resort,
                    tokens // _REPLY_TOKENS_IN_A_MESSAGE,
                )
                groups.setdefault(sample if len(state.tokens) > len(routed.submit.prompt) else alike, []).append(sample)
        for samples in groups.values():
            state = routed.unfinished[samples[0]]
            url, why = state.failed[-1].decode.url, routed.last_error.message
            more = f", and {len(samples) - 1} more of its request" if len(samples) > 1 else ""
            logger.warning("A stream on %s broke off after %d tokens%s: %r", url, len(state.tokens), more, why)
            routed.last_decode = state.failed[-1].decode
            self._dispatch(routed, samples)
            if state.attempt is not None:
                self._registry.counts[state.attempt.decode.model].resumed_streams += len(samples)

    async def _leave_paused_workers(self) -> NoReturn:
        """Moves attempts that have not begun away from paused workers.

        A trainer pauses and continues all workers at about the same time, so this waits for the reports to settle.
        """
        paused: list[RemoteWorker] = []
        while True:
            await asyncio.sleep(2 * HEARTBEAT_S)
            before, paused = paused, [w for role in (Mode.PREFILL, Mode.DECODE) for w in self._registry.paused(role)]
            if paused and paused == before:
                async for routed in paced(list(self._requests.values())):
                    for attempt in [a for a in routed.attempts if not a.has_begun and self._can_do_better(routed, a)]:
                        attempt.decode.abort(Abort(attempt.id))
                        self._retry_elsewhere(routed, attempt, attempt.refusers)

    def _can_do_better(self, routed: RoutedRequest, attempt: Attempt) -> bool:
        state = routed.unfinished[next(iter(attempt.samples))]
        decodes = self._selector.decodes_for(routed, state.version)
        if attempt.decode.is_paused:
            return any(not (worker.is_paused or worker.is_full or worker in attempt.refusers) for worker in decodes)
        if attempt.prefill is None or not attempt.prefill.is_paused or attempt.decode not in decodes:
            return False
        if self._selector.is_draining or attempt.prefill.id not in self._registry.workers:
            return True
        length = len(routed.submit.prompt) + len(state.tokens)
        others = (worker for worker in self._registry.usable(Mode.PREFILL) if not worker.is_paused)
        return any(self._selector.obstacle(worker, attempt.decode, length) is None for worker in others)
