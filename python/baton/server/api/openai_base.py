"""The fields and the reply format that `/v1/completions` and `/v1/chat/completions` have in common."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

import msgspec
from pydantic import AliasChoices, Field, model_validator

from baton.core.messages import Finish
from baton.core.tokens import TokenIds
from baton.server.api.constraints import ResponseFormat
from baton.server.api.parsing import Json, Schema
from baton.server.api.reply import LazyArray, Reply, Sample, cached_by_source
from baton.server.api.request import GenerationRequest, Prompt, token_ids
from baton.server.api.sampling import SamplingFields
from baton.server.api.unsupported import FOREIGN_TO_OPENAI
from baton.server.checks import need_tokenizer, packed_prompt
from baton.server.frontend import Frontend
from baton.server.text.encode import encode_text, needed_part
from baton.server.types import Delta, Job
from baton.utils.errors import RequestError

Side = Literal["left", "right"]


class PromptFields(Schema):
    """vLLM's fields for how a prompt is tokenized and truncated."""

    usual_truncation_side: ClassVar[Side] = "left"

    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 is as many as fit
    truncation_side: Side | None = None

    async def token_ids(self, frontend: Frontend, prompts: Sequence[Prompt], new_tokens: int) -> list[TokenIds]:
        special = self.add_special_tokens
        return await token_ids(prompts, lambda prompt: self.encode(frontend, prompt, new_tokens, special))

    async def encode(self, frontend: Frontend, prompt: Prompt, new_tokens: int, special: bool) -> TokenIds:
        """Tokenizes and truncates a prompt. The special tokens that are added survive, and count towards the limit."""
        if (limit := self.truncate_prompt_tokens) is None:
            return await frontend.encode(prompt, add_special_tokens=special)
        if limit == 0:
            raise RequestError("truncate_prompt_tokens must be -1 or at least 1.", param="truncate_prompt_tokens")
        card, side = frontend.card, self.truncation_side or self.usual_truncation_side
        # One token over the context is refused like any more would be.
        limit = max(1, card.longest_prompt(new_tokens)) if limit == -1 else min(limit, card.context_length + 1)
        if not isinstance(prompt, str):
            return packed_prompt(_cut(prompt, limit, side), card)
        need_tokenizer(card, "A prompt in text", "prompt")
        tokenizer = frontend.tokenizer
        before, after = tokenizer.added_around if special else ([], [])
        tokens = await encode_text(tokenizer, await needed_part(tokenizer, prompt, limit, side == "left"), False)
        tokens = [*before, *_cut(tokens, max(0, limit - len(before) - len(after)), side), *after]
        return packed_prompt(_cut(tokens, limit, side), card)


def _cut(tokens: list[int], limit: int, side: Side) -> list[int]:
    return tokens[max(0, len(tokens) - limit) :] if side == "left" else tokens[:limit]


class StreamOptions(Schema):
    """OpenAI's `stream_options`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(GenerationRequest, SamplingFields, PromptFields):
    """The fields of both completion routes, under OpenAI's names."""

    foreign_fields = FOREIGN_TO_OPENAI

    max_completion_tokens: int | None = None  # only to tell which of its names the next one came by
    max_new_tokens: int | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    min_new_tokens: int | None = Field(None, validation_alias="min_tokens")
    seed: int | None = Field(None, validation_alias=AliasChoices("seed", "sampling_seed"))
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    return_cached_tokens_details: bool = False

    @model_validator(mode="after")
    def _keep_stop(self) -> Self:
        """Sets `no_stop_trim`. No alias would do, since a router fills in that field beside this one."""
        if self.include_stop_str_in_output:
            self.no_stop_trim = True
        return self

    @classmethod
    async def read(cls, frontend: Frontend, body: Json) -> Self:
        need_tokenizer(frontend.card, "Unlike /generate, this route")
        return await super().read(frontend, body)

    def field_names(self) -> dict[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {"max_new_tokens": limit, "min_new_tokens": "min_tokens"}

    def constraint_fields(self) -> dict[str, str | Json]:
        schema = self.response_format.required_schema
        return super().constraint_fields() | ({} if schema is None else {"response_format": schema})


class OpenAIReply(Reply):
    """The envelope of both completion routes: choices, usage and metadata."""

    body_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, frontend: Frontend, request: OpenAIRequest, request_id: str, jobs: Sequence[Job]) -> None:
        super().__init__(frontend, jobs)
        self._returns_prompt = request.return_prompt_token_ids or request.return_token_ids
        self._returns_tokens = request.return_token_ids
        self._returns_cache_details = request.return_cached_tokens_details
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
    def format_logprobs(self, sample: Sample, part: Sample | Delta, is_first: bool) -> Json:
        """The logprobs of a choice. The calls for one sample cover each of its tokens once, in order."""

    def finish_reason(self, sample: Sample, finish: Finish) -> str:
        """The choice's `finish_reason`, which is asked for after the sample's last content has been made."""
        return finish.reason.value

    def token_ids(self, part: Sample | Delta) -> Json:
        """The fields of a choice for `return_token_ids`."""
        return {"token_ids": list(part.tokens)} if self._returns_tokens else {}

    def body(self) -> Json:
        return self._totals(self.each(lambda sample: self._choice(sample, self.whole_content(sample), sample, True)))

    def event(self, sample: Sample, delta: Delta) -> Json | None:
        is_first = sample.index not in self._opened
        if (content := self.added_content(sample, delta, is_first)) is None:
            return None
        self._opened.add(sample.index)
        usage = _usage([sample]) if self._options.continuous_usage_stats else None
        event = {**self._header, "choices": [self._choice(sample, content, delta, is_first)], "usage": usage}
        if delta.finish is not None:
            event |= {"metadata": self._metadata(sample), **self._extensions([sample])}
        return event

    def last_event(self) -> Json | None:
        return self._totals([]) if self._options.include_usage else None

    def _totals(self, choices: list[Json] | LazyArray) -> Json:
        metadata = self._metadata(self.samples[0])
        totals = {"usage": _usage(self.samples), "metadata": metadata, **self._extensions(self.samples)}
        return {**self._header, "choices": choices, **totals}

    def _extensions(self, samples: Sequence[Sample]) -> Json:
        """SGLang's `sglext`, which splits the cached tokens by source."""
        if not self._returns_cache_details:
            return {}
        return {"sglext": {"cached_tokens_details": cached_by_source(_first_samples(samples))}}

    def _metadata(self, sample: Sample) -> Json:
        """The weight version and the timeline, as strings, since OpenAI's clients take nothing else here."""
        timeline = msgspec.json.encode(sample.timeline()).decode()
        return {"weight_version": self.weight_version(sample), "timeline": timeline}

    def _choice(self, sample: Sample, content: Json, part: Sample | Delta, is_first: bool) -> Json:
        logprobs = self.format_logprobs(sample, part, is_first) if sample.wants_logprobs else None
        choice = {
            "index": sample.index,
            **content,
            "logprobs": logprobs,
            "finish_reason": self.finish_reason(sample, part.finish) if part.finish else None,
            "matched_stop": part.finish.matched if part.finish else None,
        }
        if is_first and self._returns_prompt:
            choice["prompt_token_ids"] = sample.job.prompt.tolist()
        return choice


def _first_samples(samples: Sequence[Sample]) -> list[Sample]:
    """The first sample of each prompt, since a prompt counts once in the usage."""
    return list({sample.job_index: sample for sample in reversed(samples)}.values())


def _usage(samples: Sequence[Sample]) -> Json:
    first_samples = _first_samples(samples)
    prompt_tokens = sum(len(sample.job.prompt) for sample in first_samples)
    completion_tokens = sum(len(sample.tokens) for sample in samples)
    reasoning_tokens = sum(sample.reasoning_tokens for sample in samples)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(sample.report.cached_tokens for sample in first_samples)},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "reasoning_tokens": reasoning_tokens,  # where SGLang has it
    }
