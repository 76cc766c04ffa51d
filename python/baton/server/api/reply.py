"""Runs a request's jobs and keeps its samples. A route adds only the shape of its body and of its events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from msgspec.structs import asdict

from baton.core.messages import Finish, FinishReason, Logprob, PromptReport
from baton.errors import RequestError
from baton.server.api.schema import Json
from baton.server.frontend import Frontend
from baton.server.job import Delta, Job, Refusal

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry
_INLINE_NUMBERS = 2000  # formatting more on the event loop would hold up every stream
_NUMBERS_IN_A_SAMPLE = 10  # what the rest of its result costs
_NO_REPORT = PromptReport()


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB  # NaN fails the comparison too


@dataclass(slots=True)
class Sample:
    """All that one sample has produced so far."""

    index: int
    job: Job
    job_index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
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

    @property
    def scored_prompt(self) -> tuple[Sequence[int], Sequence[Logprob | None]]:
        """The tokens from where scoring begins, and their logprobs. Empty where the prompt was not computed."""
        start = self.job.params.score_from
        if start is None or self.report is _NO_REPORT or not (tokens := self.job.prompt[start:]):
            return (), ()
        return tokens, (None, *self.report.logprobs)

    def numbers(self, part: "Sample | Delta") -> int:
        """How many a reply has to format."""
        positions = len(part.logprobs) + (len(part.report.logprobs) if part.report else 0)
        params = self.job.params
        return positions * (1 + (params.top_logprobs or 0) + len(params.chosen_logprobs)) + len(part.embedding) // 4

    def timeline(self) -> list[Json]:
        return [asdict(period) | {"activity": period.activity.value} for period in self.report.timeline]

    def add(self, delta: Delta) -> None:
        self._pieces.append(delta.text)
        self.tokens += delta.tokens
        self.logprobs += delta.logprobs
        self.embedding = delta.embedding
        self.finish = delta.finish
        self.reasoning_tokens = delta.reasoning_tokens
        if delta.report is not None:
            self.report = delta.report


class Reply(ABC):
    """The answer to a request that has passed every check. No work starts until `whole` or `events` is awaited."""

    def __init__(self, frontend: Frontend, jobs: Sequence[Job]) -> None:
        self.frontend = frontend
        self.jobs = jobs
        owners = [job_index for job_index, job in enumerate(jobs) for _ in range(job.n)]
        self.samples = [Sample(index, jobs[owner], owner) for index, owner in enumerate(owners)]

    @property
    def streamed(self) -> bool:
        return self.jobs[0].streamed

    def weight_version(self, sample: Sample) -> str:
        ended_under = sample.finish.weight_version if sample.finish else ""
        return ended_under or sample.report.weight_version or self.frontend.backend.weight_version

    async def whole(self) -> Json | list[Json]:
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                self._record(delta)
        numbers = sum(sample.numbers(sample) + _NUMBERS_IN_A_SAMPLE for sample in self.samples)
        numbers += sum(len(sample.tokens) for sample in self.samples if sample.job.markers)  # a parser reads these
        return await asyncio.to_thread(self.body) if numbers > _INLINE_NUMBERS else self.body()

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                sample = self._record(delta)
                if (delta.logprobs or delta.report) and sample.numbers(delta) > _INLINE_NUMBERS:
                    event = await asyncio.to_thread(self.event, sample, delta)
                else:
                    event = self.event(sample, delta)
                if event:
                    yield event
        if event := self.last_event():
            yield event

    def _record(self, delta: Delta) -> Sample:
        if delta.finish is not None and delta.finish.reason is FinishReason.ERROR:
            code = delta.finish.code if isinstance(delta.finish, Refusal) else None
            raise RequestError(delta.finish.message, status=503, code=code)
        if delta.finish is not None and delta.finish.reason is FinishReason.BAD_GRAMMAR:
            raise RequestError(delta.finish.message, code="invalid_grammar")
        sample = self.samples[delta.index]
        sample.add(delta)
        return sample

    @abstractmethod
    def body(self) -> Json | list[Json]:
        """The reply without streaming, once every sample has finished."""

    def event(self, sample: Sample, delta: Delta) -> Json | None:
        """What a stream says about `delta`, which `sample` already includes."""
        return None

    def last_event(self) -> Json | None:
        return None
