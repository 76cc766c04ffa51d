"""SGLang's `/generate`. `baton.Engine` speaks it too, so nothing here may import the web framework."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from pydantic import ConfigDict, Field, model_validator

from baton.core.messages import FinishReason
from baton.errors import RequestError
from baton.server.api.constraints import raw_grammars
from baton.server.api.reply import Reply, Sample, finite
from baton.server.api.request import GenerationRequest, Order, Prompts, as_batch, is_batch, token_ids
from baton.server.api.sampling import SamplingFields
from baton.server.api.schema import Items, Json, Objects, Schema, per_prompt
from baton.server.api.unsupported import UNSUPPORTED, refuse_unsupported
from baton.server.frontend import Frontend
from baton.server.job import Delta, Job

LogprobEntry = list[float | int | str | None]  # logprob, token id, and the token's text if it was asked for


class NativeSampling(SamplingFields):
    """Unknown keys are refused, as `max_tokens` here is a mistake that would otherwise go unnoticed."""

    model_config = ConfigDict(extra="forbid")

    seed: int | None = Field(default=None, alias="sampling_seed")
    # Accepted and unused: neither changes the text.
    stream_interval: int | None = None
    spaces_between_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        refuse_unsupported(fields, cls.model_fields)
        return {name: value for name, value in fields.items() if name not in UNSUPPORTED}


class NativePrompts(Schema):
    text: str | Items[str] | None = None
    input_ids: Items[int] | Items[Items[int]] | None = None

    def prompts(self) -> Prompts:
        if self.text is not None and self.input_ids is None:
            return self.text
        if self.input_ids is not None and self.text is None:
            return self.input_ids
        raise RequestError("Send either text or input_ids.", param="text")


class GenerateRequest(GenerationRequest, NativePrompts):
    sampling_params: NativeSampling | Objects[NativeSampling] = Field(default_factory=NativeSampling)
    return_logprob: bool | Items[bool] = False
    top_logprobs_num: int | Items[int] = 0
    return_text_in_logprobs: bool = False

    async def orders(self, frontend: Frontend) -> list[Order]:
        prompts = [await token_ids(frontend, prompt) for prompt in as_batch(self.prompts())]
        samplings = per_prompt(self.sampling_params, len(prompts), "sampling_params")
        wanted = per_prompt(self.return_logprob, len(prompts), "return_logprob")
        tops = per_prompt(self.top_logprobs_num, len(prompts), "top_logprobs_num")
        columns = zip(prompts, samplings, wanted, tops, await raw_grammars(frontend, prompts, samplings), strict=True)
        return [
            Order(prompt, sampling, top if wants_logprobs else None, grammar=grammar)
            for prompt, sampling, wants_logprobs, top, grammar in columns
        ]


class NativeReply(Reply):
    """Each event is the whole of its sample so far, in lists of its own that later events leave alone."""

    def __init__(self, frontend: Frontend, jobs: list[Job], request: GenerateRequest, started_s: float) -> None:
        super().__init__(frontend, jobs)
        self._is_array = is_batch(request.prompts()) or len(self.samples) > 1
        self._names_tokens = request.return_text_in_logprobs
        self._started_s = started_s
        self._sampled_entries: defaultdict[int, list[LogprobEntry]] = defaultdict(list)
        self._top_entries: defaultdict[int, list[list[LogprobEntry]]] = defaultdict(list)

    def body(self) -> Json | list[Json]:
        results = [self._result(sample) for sample in self.samples]
        return results if self._is_array else results[0]

    def event(self, sample: Sample, delta: Delta) -> Json:
        result = self._result(sample)
        if self._is_array:
            result["index"] = sample.index
        return result

    def _result(self, sample: Sample) -> Json:
        info = meta_info(sample, self._started_s) | (self._logprobs(sample) if sample.wants_logprobs else {})
        return {"text": sample.text, "output_ids": sample.tokens.copy(), "meta_info": info}

    def _logprobs(self, sample: Sample) -> Json:
        sampled, tops = self._sampled_entries[sample.index], self._top_entries[sample.index]
        for position in range(len(sampled), len(sample.logprobs)):
            logprob = sample.logprobs[position]
            sampled.append(self._entry(sample.tokens[position], logprob.value))
            tops.append([self._entry(token, value) for token, value in logprob.top])
        # Routers put prefill's input logprobs in front of decode's, and need the key on both sides.
        info: Json = {
            "input_token_logprobs": [],
            "output_token_logprobs": sampled.copy(),
            "output_token_logprobs_length": len(sampled),
        }
        if sample.job.params.top_logprobs:
            info |= {"input_top_logprobs": [], "output_top_logprobs": tops.copy()}
        return info

    def _entry(self, token: int, logprob: float) -> LogprobEntry:
        return [finite(logprob), token, self.frontend.tokenizer.token_text(token) if self._names_tokens else None]


def meta_info(sample: Sample, started_s: float) -> Json:
    info: Json = {
        "id": sample.job.rid,
        "finish_reason": _finish_reason(sample),
        "prompt_tokens": len(sample.job.prompt),
        "completion_tokens": len(sample.tokens),
        "cached_tokens": sample.report.cached_tokens,
        "reasoning_tokens": 0,
        "weight_version": "default",
        "num_retractions": sample.finish.retractions if sample.finish else 0,
        "queue_time": sample.report.queue_s,
    }
    if sample.report.transfer is not None:
        info["handoff"] = msgspec.structs.asdict(sample.report.transfer)
    if sample.finish is not None:
        info["e2e_latency"] = time.monotonic() - started_s
    return info


def _finish_reason(sample: Sample) -> Json | None:
    finish = sample.finish
    if finish is None:
        return None
    if finish.reason is FinishReason.STOP:
        return {"type": "stop", "matched": finish.matched}
    if finish.reason is FinishReason.LENGTH:
        return {"type": "length", "length": len(sample.tokens)}
    return {"type": "abort", "message": finish.message or "Aborted", "status_code": None, "err_type": None}


async def prepare(frontend: Frontend, body: Json) -> Reply:
    started_s = time.monotonic()
    request = GenerateRequest.read(frontend, body)
    jobs = request.jobs(frontend, request.request_id(), await request.orders(frontend))
    return NativeReply(frontend, jobs, request, started_s)


async def generate(frontend: Frontend, body: Json) -> Json | list[Json]:
    reply = await prepare(frontend, body | {"stream": False})
    return await reply.whole()


async def generate_stream(frontend: Frontend, body: Json) -> AsyncGenerator[Json, None]:
    reply = await prepare(frontend, body | {"stream": True})
    async with aclosing(reply.events()) as events:
        async for event in events:
            yield event
