"""What OpenAI's two completion routes have in common."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pydantic import AliasChoices, Field

from baton.core.messages import Finish, Logprob
from baton.server.api.constraints import ResponseFormat
from baton.server.api.reply import Reply, Sample
from baton.server.api.request import GenerationRequest, Order
from baton.server.api.sampling import SamplingFields
from baton.server.api.schema import Json, Schema
from baton.server.frontend import Frontend
from baton.server.job import Delta


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(GenerationRequest, SamplingFields):
    max_new_tokens: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    min_new_tokens: int | None = Field(None, validation_alias="min_tokens")
    seed: int | None = Field(None, validation_alias=AliasChoices("seed", "sampling_seed"))
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)

    def constraints(self) -> dict[str, str | Json]:
        schema = self.response_format.required_schema()
        return super().constraints() | ({} if schema is None else {"response_format": schema})


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, frontend: Frontend, request: OpenAIRequest, orders: Sequence[Order]) -> None:
        request_id = request.request_id(self.id_prefix)
        super().__init__(frontend, request.jobs(frontend, request_id, orders))
        self._options = request.stream_options
        self._opened: set[int] = set()
        self._header = {
            "id": request_id,
            "object": self.event_object if request.stream else self.body_object,
            "created": int(time.time()),
            "model": frontend.card.served_model_name,
        }

    @abstractmethod
    def whole_content(self, sample: Sample) -> Json:
        """The fields of a choice that hold all of its text."""

    @abstractmethod
    def added_content(self, sample: Sample, delta: Delta, is_first: bool) -> Json | None:
        """The fields of a streamed choice that hold its new text; None if there is no text, logprob or end to tell."""

    @abstractmethod
    def format_logprobs(self, sample: Sample, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Json:
        """Called once for each token of a sample, in order."""

    def finish_reason(self, sample: Sample, finish: Finish) -> str:
        """Called after the sample's last content has been made."""
        return finish.reason.value

    def body(self) -> Json:
        choices = [self._choice(sample, self.whole_content(sample), sample) for sample in self.samples]
        return {**self._header, "choices": choices, "usage": _usage(self.samples)}

    def event(self, sample: Sample, delta: Delta) -> Json | None:
        if (content := self.added_content(sample, delta, sample.index not in self._opened)) is None:
            return None
        self._opened.add(sample.index)
        usage = _usage([sample]) if self._options.continuous_usage_stats else None
        return {**self._header, "choices": [self._choice(sample, content, delta)], "usage": usage}

    def last_event(self) -> Json | None:
        if not self._options.include_usage:
            return None
        return {**self._header, "choices": [], "usage": _usage(self.samples)}

    def _choice(self, sample: Sample, content: Json, part: Sample | Delta) -> Json:
        return {
            "index": sample.index,
            **content,
            "logprobs": self.format_logprobs(sample, part.tokens, part.logprobs) if sample.wants_logprobs else None,
            "finish_reason": self.finish_reason(sample, part.finish) if part.finish else None,
            "matched_stop": part.finish.matched if part.finish else None,
        }


def _usage(samples: Sequence[Sample]) -> Json:
    """A prompt counts once, however many samples it has."""
    first_samples = {sample.job_index: sample for sample in reversed(samples)}.values()
    prompt_tokens = sum(len(sample.job.prompt) for sample in first_samples)
    completion_tokens = sum(len(sample.tokens) for sample in samples)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(sample.report.cached_tokens for sample in first_samples)},
    }
