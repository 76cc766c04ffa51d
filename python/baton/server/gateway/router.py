"""The gateway's back end. It holds every sample's tokens, so it can go on elsewhere when a decode worker is lost."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NoReturn

from msgspec.structs import replace

from baton.core.messages import Abort, Bootstrap, Finish, FinishReason, Load, NoPeer, Output, Prefill, Sink, Submit
from baton.server.gateway.registry import WorkerRegistry, cheapest
from baton.server.gateway.remote import RemoteWorker, further_hashes, prefix_hashes
from baton.server.relay import HEARTBEAT_S, TextFormat
from baton.server.types import Refusal
from baton.utils.errors import RequestError, differences
from baton.utils.modes import Mode
from baton.utils.tasks import paced

logger = logging.getLogger(__name__)

# Failures in a row, with no token between them. A request that itself kills workers must not get to try them all.
MAX_FAILURES = 3
_REPLY_TOKENS_IN_A_MESSAGE = 1 << 20
_NO_WORKER = Finish(FinishReason.ERROR, message="No decode worker is available.")


@dataclass(eq=False)
class _Attempt:
    """One trip of some of a request's samples through a pair of workers."""

    id: int
    decode: RemoteWorker
    prefill: RemoteWorker | None
    samples: set[int]
    refusers: Sequence[RemoteWorker]  # those that have turned it away before
    has_begun: bool = False

    def leave_prefill(self) -> None:
        if self.prefill is not None:
            self.prefill.awaited_attempts.discard(self.id)
            self.prefill.abort(Abort(self.id))


@dataclass(eq=False)
class _RoutedSample:
    tokens: list[int] = field(default_factory=list)
    attempt: _Attempt | None = None  # None while it waits for its next
    failed: tuple[_Attempt, ...] = ()


@dataclass(eq=False)
class _RoutedRequest:
    submit: Submit
    sink: Sink
    text_format: TextFormat | None  # in which it was rendered, and is parsed
    streams: dict[int, _RoutedSample]  # the unfinished samples
    hashes: list[int]  # of its prompt
    attempts: set[_Attempt] = field(default_factory=set)
    last_decode: RemoteWorker | None = None
    last_error: Finish = _NO_WORKER


class Router:
    def __init__(self, registry: WorkerRegistry, local_prefill_tokens: int) -> None:
        self.on_resume: Callable[[int], None] = lambda streams: None
        self._registry = registry
        self._local_prefill_tokens = local_prefill_tokens
        self._text_format: TextFormat | None = None
        self._orders: dict[int, _RoutedRequest] = {}
        self._broken: OrderedDict[_RoutedRequest, None] = OrderedDict()  # those that have a stream without a leg
        self._has_broken = asyncio.Event()
        self._draining = asyncio.Event()
        self._attempt_ids = count()

    def speaking(self, text_format: TextFormat) -> "Router":
        """The same fleet, for a front end that renders and parses as some of its workers do."""
        view = copy(self)
        view._text_format = text_format
        return view

    @property
    def loads(self) -> list[Load]:
        return [self._registry.load()]

    @property
    def refusal(self) -> str | None:
        return None if self.is_healthy else _NO_WORKER.message

    @property
    def is_healthy(self) -> bool:
        return bool(self._registry.usable(Mode.DECODE))

    @property
    def is_busy(self) -> bool:
        return bool(self._orders)

    @property
    def is_paused(self) -> bool:
        """Whether its streams all stand still; or, if it has none, whether a new one would."""
        workers = self._registry.busy(Mode.DECODE) or self._registry.usable(Mode.DECODE)
        return all(worker.is_paused for worker in workers)

    @property
    def weight_version(self) -> str:
        return next((worker.weights.version for worker in self._registry.usable(Mode.DECODE)), "")

    def check_room(self) -> None:
        if all(worker.is_full for worker in self._registry.usable(Mode.DECODE)):
            message = "The queue of every decode worker is full; see their --max-queued-requests."
            raise RequestError(message, status=503, code="queue_full")

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        assert isinstance(request, Submit), "the gateway ignores a client's bootstrap fields"
        streams = {sample: _RoutedSample() for sample in request.samples}
        hashes = prefix_hashes(request.cache_salt, request.prompt)
        order = self._orders[request.id] = _RoutedRequest(request, sink, self._text_format, streams, hashes)
        self._dispatch(order, request.samples)

    def abort(self, abort: Abort) -> None:
        if (order := self._orders.get(abort.id)) is None:
            return
        if abort.sample is None:
            for attempt in order.attempts:
                attempt.decode.abort(replace(abort, id=attempt.id))
        elif (stream := order.streams.get(abort.sample)) is not None and stream.attempt is not None:
            stream.attempt.decode.abort(replace(abort, id=stream.attempt.id))
        for sample in list(order.streams) if abort.sample is None else order.streams.keys() & {abort.sample}:
            self._end(order, Output(abort.id, sample, finish=Finish(abort.reason)))

    def drain(self) -> None:
        """The workers outlive the gateway, which from now on waits for no paused prefill worker."""
        self._draining.set()

    async def flush_cache(self) -> bool:
        workers = (*self._registry.usable(Mode.PREFILL), *self._registry.usable(Mode.DECODE))
        return all(await asyncio.gather(*map(self._registry.flush_cache, workers)))

    async def run(self) -> None:
        await asyncio.gather(self._resume_broken(), self._leave_paused_workers())

    def close(self) -> None:
        """Once the workers are gone, so the streams that they have left end with errors."""
        while self._broken:
            self._resume(self._broken.popitem()[0])

    # Choosing workers

    def _dispatch(self, order: _RoutedRequest, samples: Sequence[int], refusers: Sequence[RemoteWorker] = ()) -> None:
        """The samples have all begun, or none has; and they have failed on the same workers."""
        first, submit = order.streams[samples[0]], order.submit
        usable = [worker for worker in self._decodes_for(order, bool(first.tokens)) if worker not in refusers]
        if not usable or len(first.failed) >= MAX_FAILURES:
            for sample in samples:
                self._end(order, Output(submit.id, sample, finish=order.last_error))
            return
        if is_retry := order.last_decode is not None:
            submit = replace(submit, n=len(samples), replies={n: order.streams[n].tokens[:] for n in samples})
        if first.tokens:  # the prompt's logprobs came with the first
            submit = replace(submit, params=replace(submit.params, score_from=None))
        prompt = submit.prompt + first.tokens if first.tokens else submit.prompt
        hashes = order.hashes + further_hashes(submit.cache_salt, order.hashes, submit.prompt, first.tokens)
        full = [worker for worker in usable if worker.is_full and not first.tokens]
        foreign = [worker for worker in usable if worker.text_format != order.text_format]
        decode = order.last_decode = cheapest(
            usable, hashes, [*full, *foreign, *(attempt.decode for attempt in first.failed)]
        )
        attempt = _Attempt(next(self._attempt_ids), decode, None, set(samples), refusers)
        order.attempts.add(attempt)
        missing_tokens = len(prompt) - (0 if is_retry else decode.affinity.cached_tokens(hashes))  # sent is not cached
        source = None
        is_local = decode.is_embedding or submit.scores_prompt or missing_tokens <= self._local_prefill_tokens
        if self._registry.has_had_prefill and not is_local:
            source = self._send_optimistic_prefill(attempt, replace(submit, prompt=prompt), hashes, first.failed)
        for sample in samples:
            order.streams[sample].attempt = attempt
        decode.affinity.record(hashes, decode.load.total_tokens)
        decode.open(replace(submit, id=attempt.id, source=source), partial(self._on_output, order), len(prompt))

    def _decodes_for(self, order: _RoutedRequest, has_begun: bool) -> Iterator[RemoteWorker]:
        """One reply never comes from two models. If need be, it goes on under another template of the same model."""
        last = order.last_decode
        for worker in self._registry.usable(Mode.DECODE):
            is_same_model = last is not None and worker.weights == last.weights
            suits = is_same_model or (worker.text_format == order.text_format and not has_begun)
            if suits and worker.fits(len(order.submit.prompt), order.submit.params.max_new_tokens):
                yield worker

    def _send_optimistic_prefill(
        self, attempt: _Attempt, submit: Submit, hashes: Sequence[int], failed: Sequence[_Attempt]
    ) -> Bootstrap | NoPeer:
        """Nothing waits for the prefill worker's answer, so nothing that happens to it can hold a client up."""
        obstacles = {
            w: self._obstacle(w, attempt.decode, len(submit.prompt)) for w in self._registry.usable(Mode.PREFILL)
        }
        if not (usable := [worker for worker, obstacle in obstacles.items() if obstacle is None]):
            return NoPeer("; ".join(f"{w.url} {why}" for w, why in obstacles.items()) or "no prefill worker is up")
        attempt.prefill = prefill = cheapest(usable, hashes, avoided=[earlier.prefill for earlier in failed])
        room, cost_tokens = secrets.randbits(63), len(submit.prompt) - prefill.affinity.cached_tokens(hashes)
        prefill.affinity.record(hashes, prefill.load.total_tokens)
        head_start = Prefill(attempt.id, submit.prompt, room, submit.cache_salt, priority=submit.priority)
        prefill.awaited_attempts.add(attempt.id)
        prefill.open(head_start, lambda output: None, cost_tokens)
        return Bootstrap(prefill.host, prefill.bootstrap_port, room)

    def _obstacle(self, prefill: RemoteWorker, decode: RemoteWorker, tokens: int) -> str | None:
        assert prefill.greeting is not None and decode.greeting is not None
        if prefill.greeting.fingerprint != decode.greeting.fingerprint:
            return f"runs another model: {differences(decode.greeting.fingerprint, prefill.greeting.fingerprint)}"
        if prefill.weights != decode.weights:
            return f"has other weights: {prefill.weights}"
        if prefill.is_paused and self._draining.is_set():
            return "is paused"
        limit = prefill.greeting.card.context_length
        return None if prefill.fits(tokens) else f"takes {limit} at most, not {tokens} tokens"

    # Outputs

    def _on_output(self, order: _RoutedRequest, output: Output) -> None:
        stream = order.streams.get(output.sample)
        if stream is None or (attempt := stream.attempt) is None or attempt.id != output.id:
            return
        if isinstance(output.finish, Refusal):
            order.last_error = output.finish
            self._move(order, attempt, [*attempt.refusers, attempt.decode])
            return
        if output.finish is not None and output.finish.reason is FinishReason.ERROR:
            order.last_error, stream.failed = output.finish, (*stream.failed, attempt)
            self._leave_attempt(order, output.sample)
            self._broken[order] = None
            self._has_broken.set()
            return
        output = replace(output, id=order.submit.id, report=None if stream.tokens else output.report)
        stream.tokens += output.tokens
        stream.failed = ()
        if not attempt.has_begun:
            attempt.has_begun = True
            attempt.leave_prefill()
        if output.finish is None:
            order.sink(output)
            return
        # The next turn of a conversation will begin with this reply.
        hashes = further_hashes(order.submit.cache_salt, order.hashes, order.submit.prompt, stream.tokens)
        attempt.decode.affinity.record(
            hashes if len(attempt.samples) > 1 else order.hashes + hashes, attempt.decode.load.total_tokens
        )
        self._end(order, output)

    def _end(self, order: _RoutedRequest, output: Output) -> None:
        self._leave_attempt(order, output.sample)
        del order.streams[output.sample]
        if not order.streams:
            del self._orders[output.id]
        order.sink(output)

    def _leave_attempt(self, order: _RoutedRequest, sample: int) -> None:
        stream = order.streams[sample]
        attempt, stream.attempt = stream.attempt, None
        if attempt is not None:
            attempt.samples.remove(sample)
            if not attempt.samples:
                order.attempts.remove(attempt)
                attempt.leave_prefill()

    # Going elsewhere

    def _move(self, order: _RoutedRequest, attempt: _Attempt, refusers: Sequence[RemoteWorker]) -> None:
        """Nothing has come of the leg, so its samples stay together, and no stream counts as lost."""
        samples = sorted(attempt.samples)
        for sample in samples:
            self._leave_attempt(order, sample)
        self._dispatch(order, samples, refusers)

    async def _resume_broken(self) -> NoReturn:
        """A lost worker may leave thousands of them, and the others' streams must go on meanwhile."""
        while True:
            await self._has_broken.wait()
            self._has_broken.clear()
            async for _ in paced(iter(lambda: bool(self._broken), False)):
                self._resume(self._broken.popitem(last=False)[0])

    def _resume(self, order: _RoutedRequest) -> None:
        """Noise is keyed by seed, sample and position, so the other worker draws what this one would have.

        The samples share one copy of the prompt. One whose reply is longer than that gets a hand-off of its own.
        """
        groups: dict[object, list[int]] = {}
        tokens = 0
        for sample, stream in order.streams.items():
            if stream.attempt is None:
                tokens += len(stream.tokens)
                alike = bool(stream.tokens), stream.failed, tokens // _REPLY_TOKENS_IN_A_MESSAGE
                groups.setdefault(sample if len(stream.tokens) > len(order.submit.prompt) else alike, []).append(sample)
        for samples in groups.values():
            stream = order.streams[samples[0]]
            url, why = stream.failed[-1].decode.url, order.last_error.message
            more = f", and {len(samples) - 1} more of its request" if len(samples) > 1 else ""
            logger.warning("A stream on %s broke off after %d tokens%s: %r", url, len(stream.tokens), more, why)
            order.last_decode = stream.failed[-1].decode
            self._dispatch(order, samples)
            if stream.attempt is not None:
                self.on_resume(len(samples))

    async def _leave_paused_workers(self) -> NoReturn:
        """A trainer pauses and continues all workers at about the same time, so it waits for the reports to settle."""
        paused: list[RemoteWorker] = []
        while True:
            await asyncio.sleep(2 * HEARTBEAT_S)
            before, paused = paused, [w for role in (Mode.PREFILL, Mode.DECODE) for w in self._registry.paused(role)]
            if paused and paused == before:
                async for order in paced(list(self._orders.values())):
                    for attempt in [
                        attempt
                        for attempt in order.attempts
                        if not attempt.has_begun and self._can_do_better(order, attempt)
                    ]:
                        attempt.decode.abort(Abort(attempt.id))
                        self._move(order, attempt, attempt.refusers)

    def _can_do_better(self, order: _RoutedRequest, attempt: _Attempt) -> bool:
        tokens = order.streams[next(iter(attempt.samples))].tokens
        if attempt.decode.is_paused:
            others = (worker for worker in self._decodes_for(order, bool(tokens)) if worker not in attempt.refusers)
            return any(not (worker.is_paused or worker.is_full) for worker in others)
        if (
            attempt.prefill is None
            or not attempt.prefill.is_paused
            or attempt.decode not in self._decodes_for(order, bool(tokens))
        ):
            return False
        if self._draining.is_set() or attempt.prefill.id not in self._registry.workers:
            return True
        length = len(order.submit.prompt) + len(tokens)
        others = (worker for worker in self._registry.usable(Mode.PREFILL) if not worker.is_paused)
        return any(self._obstacle(worker, attempt.decode, length) is None for worker in others)
