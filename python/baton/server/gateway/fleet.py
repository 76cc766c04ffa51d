"""The gateway's back end. It holds every sample's tokens, so it can go on elsewhere when a decode worker is lost."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from msgspec.structs import replace

from baton.core.messages import Abort, Bootstrap, Finish, FinishReason, Load, NoPeer, Output, Prefill, Sink, Submit
from baton.disaggregation.identity import differences
from baton.errors import RequestError
from baton.modes import Mode
from baton.server.gateway.affinity import prefix_hashes
from baton.server.gateway.remote import RemoteWorker
from baton.server.gateway.roster import Roster, cheapest
from baton.server.job import Refusal

logger = logging.getLogger(__name__)

# Failures in a row, with no token between them. A request that itself kills workers must not get to try them all.
MAX_FAILURES = 3
_NO_WORKER = Finish(FinishReason.ERROR, message="No decode worker is available.")


@dataclass(eq=False)
class _Leg:
    """One trip of some of a request's samples through a pair of workers."""

    id: int
    decode: RemoteWorker
    prefill: RemoteWorker | None
    samples: set[int]
    submit: Submit
    refusers: Sequence[RemoteWorker]  # those that have turned it away before


@dataclass(eq=False)
class _Stream:
    tokens: list[int] = field(default_factory=list)
    leg: _Leg | None = None
    failed: list[_Leg] = field(default_factory=list)


@dataclass(eq=False)
class _Order:
    submit: Submit
    sink: Sink
    streams: dict[int, _Stream]  # the unfinished samples


class Fleet:
    def __init__(self, roster: Roster, local_prefill_tokens: int) -> None:
        self.on_resume: Callable[[], None] = lambda: None
        self._roster = roster
        self._local_prefill_tokens = local_prefill_tokens
        self._orders: dict[int, _Order] = {}
        self._leg_ids = count()

    @property
    def loads(self) -> list[Load]:
        return [self._roster.load()]

    @property
    def refusal(self) -> str | None:
        return None if self.is_healthy else _NO_WORKER.message

    @property
    def is_healthy(self) -> bool:
        return bool(self._roster.usable(Mode.DECODE))

    @property
    def is_busy(self) -> bool:
        return bool(self._orders)

    @property
    def is_paused(self) -> bool:
        """Whether its streams all stand still; or, if it has none, whether a new one would."""
        legs = (stream.leg for order in self._orders.values() for stream in order.streams.values())
        workers = {leg.decode for leg in legs if leg is not None} or self._roster.usable(Mode.DECODE)
        return all(worker.is_paused for worker in workers)

    @property
    def weight_version(self) -> str:
        return next((worker.weights.version for worker in self._roster.usable(Mode.DECODE)), "")

    def check_room(self) -> None:
        if all(worker.is_full for worker in self._roster.usable(Mode.DECODE)):
            message = "The queue of every decode worker is full; see their --max-queued-requests."
            raise RequestError(message, status=503, code="queue_full")

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        assert isinstance(request, Submit), "the gateway ignores a client's bootstrap fields"
        order = self._orders[request.id] = _Order(request, sink, {sample: _Stream() for sample in request.samples})
        self._dispatch(order, request, _NO_WORKER)

    def abort(self, abort: Abort) -> None:
        if (order := self._orders.get(abort.id)) is None:
            return
        for sample, stream in reversed(list(order.streams.items())):
            if abort.sample in (None, sample):
                if stream.leg is not None:
                    stream.leg.decode.abort(replace(abort, id=stream.leg.id, sample=sample))
                self._end(order, Output(abort.id, sample, finish=Finish(abort.reason)))

    def drain(self) -> None:
        """The workers outlive the gateway."""

    async def flush_cache(self) -> bool:
        workers = (*self._roster.usable(Mode.PREFILL), *self._roster.usable(Mode.DECODE))
        return all(await asyncio.gather(*map(self._roster.flush_cache, workers)))

    def _dispatch(
        self, order: _Order, submit: Submit, last_error: Finish, refusers: Sequence[RemoteWorker] = ()
    ) -> None:
        failed = order.streams[submit.first_sample].failed
        needed = len(order.submit.prompt), submit.params.max_new_tokens
        usable = [
            worker for worker in self._roster.usable(Mode.DECODE) if worker.fits(*needed) and worker not in refusers
        ]
        if submit.resumed_tokens:  # one reply must not come from two models
            usable = [worker for worker in usable if worker.weights == failed[-1].decode.weights]
        if not usable or len(failed) >= MAX_FAILURES:
            for sample in submit.samples:
                self._end(order, Output(submit.id, sample, finish=last_error))
            return
        hashes = prefix_hashes(submit.cache_salt, submit.prompt)
        full = [worker for worker in usable if worker.is_full and not submit.resumed_tokens]
        decode = cheapest(usable, hashes, avoided=[*full, *(leg.decode for leg in failed)])
        leg = _Leg(next(self._leg_ids), decode, None, set(submit.samples), submit, refusers)
        missing_tokens = len(submit.prompt) - decode.affinity.cached_tokens(hashes)
        source = None
        is_local = decode.is_embedding or submit.scores_prompt or missing_tokens <= self._local_prefill_tokens
        if self._roster.has_had_prefill and not is_local:
            source = self._give_head_start(leg, submit, hashes, failed)
        for sample in submit.samples:
            order.streams[sample].leg = leg
        decode.affinity.record(hashes, decode.load.total_tokens)
        decode.open(replace(submit, id=leg.id, source=source), partial(self._on_output, order), len(submit.prompt))

    def _give_head_start(
        self, leg: _Leg, submit: Submit, hashes: Sequence[int], failed: Sequence[_Leg]
    ) -> Bootstrap | NoPeer:
        """Nothing waits for the prefill worker's answer, so nothing that happens to it can hold a client up."""
        obstacles = {w: _obstacle(w, leg.decode, len(submit.prompt)) for w in self._roster.usable(Mode.PREFILL)}
        if not (usable := [worker for worker, obstacle in obstacles.items() if obstacle is None]):
            return NoPeer("; ".join(f"{w.url} {why}" for w, why in obstacles.items()) or "no prefill worker is up")
        leg.prefill = prefill = cheapest(usable, hashes, avoided=[earlier.prefill for earlier in failed])
        room, cost_tokens = secrets.randbits(63), len(submit.prompt) - prefill.affinity.cached_tokens(hashes)
        prefill.affinity.record(hashes, prefill.load.total_tokens)
        head_start = Prefill(leg.id, submit.prompt, room, submit.cache_salt, priority=submit.priority)
        prefill.open(head_start, lambda output: None, cost_tokens)
        return Bootstrap(prefill.host, prefill.bootstrap_port, room)

    def _on_output(self, order: _Order, output: Output) -> None:
        stream = order.streams.get(output.sample)
        if stream is None or stream.leg is None or stream.leg.id != output.id:
            return
        if isinstance(output.finish, Refusal):
            self._try_another(order, stream.leg, output.finish)
            return
        if output.finish is not None and output.finish.reason is FinishReason.ERROR:
            self._resume(order, output.sample, output.finish)
            return
        output = replace(output, id=order.submit.id, report=None if stream.tokens else output.report)
        stream.tokens += output.tokens
        stream.failed.clear()
        if output.finish is None:
            order.sink(output)
            return
        # The next turn of a conversation will begin with this reply.
        worker, hashes = stream.leg.decode, prefix_hashes(order.submit.cache_salt, order.submit.prompt + stream.tokens)
        worker.affinity.record(hashes, worker.load.total_tokens)
        self._end(order, output)

    def _try_another(self, order: _Order, leg: _Leg, refusal: Refusal) -> None:
        """Nothing has begun, so the samples stay together, and no stream counts as lost."""
        for sample in leg.submit.samples:
            self._leave_leg(order.streams[sample], sample)
        self._dispatch(order, leg.submit, refusal, [*leg.refusers, leg.decode])

    def _resume(self, order: _Order, sample: int, error: Finish) -> None:
        """Noise is keyed by seed, sample and position, so the other worker draws what this one would have."""
        stream = order.streams[sample]
        assert stream.leg is not None
        logger.warning(
            "A stream on %s broke off after %d tokens: %r", stream.leg.decode.url, len(stream.tokens), error.message
        )
        stream.failed.append(stream.leg)
        self._leave_leg(stream, sample)
        prompt = order.submit.prompt + stream.tokens
        rest = replace(order.submit, prompt=prompt, n=1, first_sample=sample, resumed_tokens=len(stream.tokens))
        if stream.tokens:  # the prompt's logprobs came with the first
            rest = replace(rest, params=replace(rest.params, score_from=None))
        self._dispatch(order, rest, error)
        if stream.leg is not None:
            self.on_resume()

    def _leave_leg(self, stream: _Stream, sample: int) -> None:
        leg, stream.leg = stream.leg, None
        if leg is not None:
            leg.samples.remove(sample)
            if not leg.samples and leg.prefill is not None:
                leg.prefill.abort(Abort(leg.id))

    def _end(self, order: _Order, output: Output) -> None:
        self._leave_leg(order.streams.pop(output.sample), output.sample)
        if not order.streams:
            del self._orders[output.id]
        order.sink(output)


def _obstacle(prefill: RemoteWorker, decode: RemoteWorker, tokens: int) -> str | None:
    assert prefill.greeting is not None and decode.greeting is not None
    if prefill.greeting.fingerprint != decode.greeting.fingerprint:
        return f"runs another model: {differences(decode.greeting.fingerprint, prefill.greeting.fingerprint)}"
    if prefill.weights != decode.weights:
        return f"has other weights: {prefill.weights}"
    return (
        None if prefill.fits(tokens) else f"takes {prefill.greeting.card.context_length} at most, not {tokens} tokens"
    )
