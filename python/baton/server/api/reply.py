"""Runs a request's jobs and keeps its samples. A route adds only the shape of its body and of its events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from baton.core.messages import Finish, FinishReason, Logprob, PromptReport
from baton.errors import RequestError
from baton.server.api.schema import Json
from baton.server.frontend import Frontend
from baton.server.job import Delta, Job

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot carry
_INLINE_NUMBERS = 2000  # formatting more on the event loop would hold up every stream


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
    report: PromptReport = field(default_factory=PromptReport)
    _pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]  # cumulative streams ask after every token
        return self._pieces[0]

    @property
    def wants_logprobs(self) -> bool:
        return self.job.params.top_logprobs is not None

    @property
    def numbers(self) -> int:
        """How many a reply has to format."""
        return len(self.logprobs) * (1 + (self.job.params.top_logprobs or 0)) + len(self.embedding) // 4

    def add(self, delta: Delta) -> None:
        self._pieces.append(delta.text)
        self.tokens += delta.tokens
        self.logprobs += delta.logprobs
        self.embedding = delta.embedding
        self.finish = delta.finish
        if delta.report is not None:
            self.report = delta.report


class Reply(ABC):
    """The answer to a request that has passed every check. No work starts until `whole` or `events` is awaited."""

    def __init__(self, frontend: Frontend, jobs: Sequence[Job]) -> None:
        frontend.check(jobs)
        self.frontend = frontend
        self.jobs = jobs
        owners = [job_index for job_index, job in enumerate(jobs) for _ in range(job.n)]
        self.samples = [Sample(index, jobs[owner], owner) for index, owner in enumerate(owners)]

    @property
    def streamed(self) -> bool:
        return self.jobs[0].streamed

    async def whole(self) -> Json | list[Json]:
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                self._record(delta)
        numbers = sum(sample.numbers for sample in self.samples)
        return await asyncio.to_thread(self.body) if numbers > _INLINE_NUMBERS else self.body()

    async def events(self) -> AsyncGenerator[Json, None]:
        async with aclosing(self.frontend.generate(self.jobs)) as deltas:
            async for delta in deltas:
                if event := self.event(self._record(delta), delta):
                    yield event
        if event := self.last_event():
            yield event

    def _record(self, delta: Delta) -> Sample:
        if delta.finish is not None and delta.finish.reason is FinishReason.ERROR:
            raise RequestError(delta.finish.message, status=503)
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
