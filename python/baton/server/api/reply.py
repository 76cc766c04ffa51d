"""The base of every reply: it runs a request's jobs and keeps their samples. A route adds its body and its events."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, ClassVar

import msgspec
from msgspec.structs import asdict

from baton.core.logprobs import Logprobs
from baton.core.messages import Finish, FinishReason, PromptReport, SamplingParams, Source, tokens_by_source
from baton.core.tokens import TokenIds, packed
from baton.server.api.errors import openai_error
from baton.server.api.parsing import Json
from baton.server.checks import count_logprobs, prompt_at
from baton.server.frontend import Frontend
from baton.server.types import Delta, Job, Refusal
from baton.utils.errors import RequestError

NUMBERS_AT_ONCE = 2000  # formatting more on the event loop would hold up every stream
_GAP = b"\0"  # which JSON never holds
_NUMBERS_IN_A_SAMPLE = 10  # what the rest of its result costs
_TOKENS_IN_A_NUMBER = 8  # as ids or as text, they cost that much less than logprobs
_NO_REPORT = PromptReport()
_FAILURES = {
    FinishReason.ERROR: (503, None),
    FinishReason.BAD_GRAMMAR: (400, "invalid_grammar"),
    FinishReason.NON_FINITE: (400, "non_finite"),  # a router would retry a 5xx, and count it against the worker
}


class LazyArray:
    """A JSON array that is formatted in slices, so that it does not hold up the event loop. It can be read once."""

    def __init__(self, items: Iterable[Any], at_once: int) -> None:
        self._items = iter(items)
        self._at_once = at_once

    def slices(self) -> Iterator[list[Any]]:
        return iter(lambda: list(islice(self._items, self._at_once)), [])


def array_of(items: Iterable[Any], count: int, numbers_each: int = 1) -> list[Any] | LazyArray:
    if count * numbers_each <= NUMBERS_AT_ONCE:
        return list(items)
    return LazyArray(items, max(1, NUMBERS_AT_ONCE // numbers_each))


def encode(value: Any) -> bytes | Iterator[bytes]:
    """Encodes a value as JSON: at once, or in parts if it has lazy arrays."""
    arrays: list[LazyArray] = []

    def leave_gap(array: LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    data = msgspec.json.encode(value, enc_hook=leave_gap)
    return _filled(data.split(_GAP), arrays) if arrays else data


def _filled(texts: list[bytes], arrays: list[LazyArray]) -> Iterator[bytes]:
    for text, lazy in zip(texts, arrays, strict=False):
        yield text + b"["
        for number, items in enumerate(lazy.slices()):
            encoded = encode(items)
            parts = iter((encoded,)) if isinstance(encoded, bytes) else encoded
            held = b"," * (number > 0) + next(parts)[1:]  # without the slice's own brackets
            for part in parts:
                yield held
                held = part
            yield held[:-1]
        yield b"]"
    yield texts[-1]


def expanded(value: Any) -> Any:
    """The value with lists in place of its lazy arrays."""

    def expand(part: LazyArray | msgspec.Raw) -> Any:
        if isinstance(part, msgspec.Raw):
            return msgspec.json.decode(part)
        return [item for items in part.slices() for item in items]

    return msgspec.to_builtins(value, enc_hook=expand)


Body = Json | list[Json] | LazyArray


class ScoredTokens:
    """A run of tokens with their logprobs. Where scoring begins in a prompt, the first token has None."""

    def __init__(self, params: SamplingParams, tokens: Sequence[int], data: bytes, unscored: int = 0) -> None:
        self.params = params
        self.tokens = tokens
        self._unscored = (None,) * unscored
        self._logprobs = Logprobs(data, len(tokens) - unscored, len(params.chosen_logprobs))

    def own(self) -> Iterator[float | None]:
        return chain(self._unscored, self._logprobs.own())

    def top(self) -> Iterator[Iterator[tuple[int, float]] | None]:
        return chain(self._unscored, self._logprobs.top())

    def chosen(self) -> Iterator[list[float] | None]:
        return chain(self._unscored, self._logprobs.chosen())

    def array(self, items: Iterable[Any], more: int = 0) -> list[Any] | LazyArray:
        """An array that has an item for each position, and `more` besides."""
        return array_of(items, len(self.tokens) + more, count_logprobs(self.params, 0, 1))


@dataclass(slots=True)
class Sample:
    """The text, tokens and logprobs that one sample has produced so far."""

    index: int
    job: Job
    job_index: int
    tokens: TokenIds = field(default_factory=packed)
    logprobs: bytearray = field(default_factory=bytearray)
    embedding: bytes = b""
    finish: Finish | None = None
    report: PromptReport = _NO_REPORT
    reasoning_tokens: int = 0
    _pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]  # cumulative streams ask after every token
        return self._pieces[0]

    @property
    def wants_logprobs(self) -> bool:
        return self.job.params.top_logprobs is not None

    def scored_prompt(self, is_wanted: bool = True) -> ScoredTokens:
        """The prompt's tokens from where scoring begins. Empty where the prompt was not computed."""
        params, start = self.job.params, self.job.params.score_from
        if not is_wanted or start is None or self.report is _NO_REPORT or not (tokens := self.job.prompt[start:]):
            return ScoredTokens(params, (), b"")
        return ScoredTokens(params, tokens, self.report.logprobs, unscored=1)

    def scored(self, part: "Sample | Delta") -> ScoredTokens:
        """A snapshot of the tokens and logprobs of `part`, which later deltas leave alone."""
        return ScoredTokens(self.job.params, part.tokens[:], bytes(part.logprobs))

    @property
    def numbers(self) -> int:
        """The most that formatting the sample costs, in units of one logprob."""
        prompt, reply = len(self.job.prompt), len(self.tokens)
        logprobs = count_logprobs(self.job.params, prompt, reply)
        return _NUMBERS_IN_A_SAMPLE + logprobs + len(self.embedding) // 4 + (prompt + reply) // _TOKENS_IN_A_NUMBER

    def timeline(self) -> list[Json]:
        """The periods up to the first token. Only a gateway knows their workers' URLs."""
        periods = (asdict(period) | {"activity": period.activity.value} for period in self.report.timeline)
        return [{name: value for name, value in period.items() if value != ""} for period in periods]

    def add(self, delta: Delta) -> None:
        self._pieces.append(delta.text)
        self.tokens.extend(delta.tokens)
        self.logprobs += delta.logprobs
        self.embedding = delta.embedding
        self.finish = delta.finish
        self.reasoning_tokens = delta.reasoning_tokens
        if delta.report is not None:
            self.report = delta.report


def cached_by_source(samples: Sequence[Sample]) -> Json:
    counts = [tokens_by_source(sample.report.hits) for sample in samples]
    return {source.value: sum(each[source] for each in counts) for source in Source}


class Reply(ABC):
    """The answer to a request that has passed every check. No work starts until `whole` or `events` is awaited."""

    names_events: ClassVar[bool] = False  # each has its `type` as its name, and no `[DONE]` follows the last

    def __init__(self, frontend: Frontend, jobs: Sequence[Job]) -> None:
        self.frontend = frontend
        self.jobs = jobs
        self._backend = frontend.backend
        self._owners = [job_index for job_index, job in enumerate(jobs) for _ in range(job.n)]
        self.samples = [Sample(index, jobs[owner], owner) for index, owner in enumerate(self._owners)]

    @property
    def streamed(self) -> bool:
        return self.jobs[0].streamed

    def weight_version(self, sample: Sample) -> str:
        ended_under = sample.finish.weight_version if sample.finish else ""
        return ended_under or sample.report.weight_version or self._backend.weight_version

    def each(self, result: Callable[[Sample], Json]) -> list[Json] | LazyArray:
        if len(self.samples) == 1:
            return [result(self.samples[0])]
        return array_of(map(result, self.samples), len(self.samples), max(sample.numbers for sample in self.samples))

    async def whole(self, on_finish: Callable[[], object] = lambda: None) -> Body:
        """Runs the jobs to their end, and returns the body, which may hold lazy arrays."""
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                if self.record(delta).finish is not None:
                    on_finish()
        await self.prepare_body()
        return self.body()

    async def events(self) -> AsyncGenerator[Json, None]:
        """Runs the jobs, and yields the events. An event's lazy arrays must be read before the next is asked for."""
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                if event := self.event(self.record(delta), delta):
                    yield event
        if event := self.last_event():
            yield event

    def record(self, delta: Delta) -> Sample:
        if (finish := delta.finish) is not None and finish.reason in _FAILURES:
            status, code = _FAILURES[finish.reason]
            code = finish.code if isinstance(finish, Refusal) else code
            with prompt_at(self._owners[delta.index], len(self.jobs)):
                raise RequestError(finish.message, status=status, code=code)
        sample = self.samples[delta.index]
        sample.add(delta)
        return sample

    async def prepare_body(self) -> None:  # noqa: B027
        """A hook for work that is too slow for `body`, which runs on the event loop."""

    @abstractmethod
    def body(self) -> Body:
        """The reply without streaming, once every sample has finished."""

    def event(self, sample: Sample, delta: Delta) -> Json | None:
        """The stream's event for `delta`, which `sample` already includes."""
        return None

    def last_event(self) -> Json | None:
        return None

    def error_body(self, error: RequestError) -> Json:
        """The body for an error that comes after the status line has been sent."""
        return openai_error(error)

    def error_events(self, error: RequestError) -> list[Json]:
        """The events with which a failed stream ends."""
        return [self.error_body(error)]


Prepare = Callable[[Frontend, Json], Awaitable[Reply]]  # reads and checks a request's body
