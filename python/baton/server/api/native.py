"""SGLang's `/generate`. `baton.Engine` speaks it too, so nothing here may import the web framework."""

import time
from collections.abc import Iterable
from itertools import starmap
from typing import Any

import msgspec
from pydantic import Field

from baton.core.messages import FinishReason
from baton.core.tokens import TokenIds
from baton.parsers.reasoning import Thinking
from baton.server.api.constraints import raw_grammars, raw_thinking
from baton.server.api.parsing import Items, Json, Objects, Schema, per_prompt
from baton.server.api.reply import Body, Reply, Sample, ScoredTokens, cached_by_source
from baton.server.api.request import GenerationRequest, Prompts, is_batch, token_ids
from baton.server.api.sampling import NativeSampling
from baton.server.api.unsupported import FOREIGN_TO_GENERATE
from baton.server.checks import longest_reply, need_tokenizer, prompt_at
from baton.server.frontend import Frontend
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import Delta, Job
from baton.utils.errors import RequestError
from baton.utils.tasks import paced

_FIELD_NAMES = {
    "seed": "sampling_seed",
    "logprobs": "return_logprob",
    "top_logprobs": "top_logprobs_num",
    "chosen_logprobs": "token_ids_logprob",
    "score_from": "logprob_start_len",
}

Entry = list[float | int | str | None]  # logprob, token id, and the token's text if it was asked for
Columns = dict[str, Any]  # each has one item for each position


class LogprobFormat:
    """The formatter of logprobs in `/generate`'s shape."""

    def __init__(self, tokenizer: Tokenizer, names_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._names_tokens = names_tokens

    def columns(self, side: str, positions: ScoredTokens) -> Columns:
        """The fields of `meta_info` for one `side`, which is input or output."""
        params, entry = positions.params, self._entry
        columns = {f"{side}_token_logprobs": positions.array(map(entry, positions.tokens, positions.own()))}
        if params.top_logprobs:
            columns[f"{side}_top_logprobs"] = positions.array(map(self._entries, positions.top()))
        if chosen := params.chosen_logprobs:
            entries = (None if values is None else list(map(entry, chosen, values)) for values in positions.chosen())
            columns[f"{side}_token_ids_logprobs"] = positions.array(entries)
        return columns

    def _entries(self, pairs: Iterable[tuple[int, float]] | None) -> list[Entry] | None:
        return None if pairs is None else list(starmap(self._entry, pairs))

    def _entry(self, token: int, logprob: float | None) -> Entry:
        return [logprob, token, self._tokenizer.token_text(token) if self._names_tokens else None]


class NativePrompts(Schema):
    """The prompts of `/generate` or `/encode`, as text or as token ids."""

    text: str | Items[str] | None = None
    input_ids: Items[int] | Items[Items[int]] | None = None

    def prompts(self) -> Prompts:
        if self.text is not None and self.input_ids is None:
            return self.text
        if self.input_ids is not None and self.text is None:
            return self.input_ids
        raise RequestError("Send either text or input_ids.", param="text")

    def field_names(self) -> dict[str, str]:
        return _FIELD_NAMES | {"prompt": "input_ids" if self.text is None else "text"}


class GenerateRequest(NativePrompts, GenerationRequest):
    """The body of `/generate`."""

    is_cumulative = True
    foreign_fields = FOREIGN_TO_GENERATE

    sampling_params: NativeSampling | Objects[NativeSampling] = Field(default_factory=NativeSampling)
    return_logprob: bool | Items[bool] = False
    top_logprobs_num: int | Items[int] = 0
    logprob_start_len: int | Items[int | None] | None = None
    token_ids_logprob: Items[int] | Items[Items[int] | None] = Field(default_factory=list)
    return_text_in_logprobs: bool = False
    require_reasoning: bool = False

    async def jobs(self, frontend: Frontend) -> list[Job]:
        if self.return_text_in_logprobs:
            need_tokenizer(frontend.card, "return_text_in_logprobs", "return_text_in_logprobs")
        prompts = await token_ids(self.batch(self.prompts()), frontend.encode)
        count = len(prompts)
        samplings = per_prompt(self.sampling_params, count, "sampling_params")
        columns = zip(
            prompts,
            samplings,
            await raw_grammars(frontend, prompts, samplings, self._thinking(Thinking.OVER)),
            per_prompt(self.return_logprob, count, "return_logprob"),
            per_prompt(self.top_logprobs_num, count, "top_logprobs_num"),
            per_prompt(self.logprob_start_len, count, "logprob_start_len"),
            self._chosen(count),
            strict=True,
        )
        templates: dict[tuple[int, int | None], Job] = {}  # by the identity of their sampling fields, and their limit
        jobs = []
        async for index, (prompt, sampling, grammar, wants_logprobs, top, start, chosen) in paced(enumerate(columns)):
            limit = None
            if sampling.is_unlimited:
                limit = longest_reply(frontend.card, len(prompt), sampling.n, top if wants_logprobs else None)
            if (key := (id(sampling), limit)) not in templates:
                templates[key] = sampling.job_template(frontend.card, limit)
            scoring: Json = {}
            if wants_logprobs:
                with prompt_at(index, count):
                    scoring = {"top_logprobs": top, "score_from": _score_from(start, prompt), "chosen_logprobs": chosen}
            thinking = raw_thinking(frontend, prompt, self._thinking(Thinking.UNDECIDED))
            jobs.append(templates[key].with_prompt(prompt, thinking, grammar=grammar, **scoring))
        return jobs

    def _thinking(self, usual: Thinking) -> Thinking:
        """The reasoning state in which a reply begins if its prompt does not tell."""
        return Thinking.OPEN if self.require_reasoning else usual

    def _chosen(self, prompts: int) -> list[tuple[int, ...]]:
        if shared := tuple(token for token in self.token_ids_logprob if isinstance(token, int)):
            return [shared] * prompts
        own = [tuple(tokens) if isinstance(tokens, list) else () for tokens in self.token_ids_logprob]
        return per_prompt(own or (), prompts, "token_ids_logprob")


def _score_from(start: int | None, prompt: TokenIds) -> int | None:
    if start is not None and not -1 <= start <= len(prompt):
        message = f"logprob_start_len must be from -1 to the prompt's length, {len(prompt)}, not {start}."
        raise RequestError(message, param="logprob_start_len")
    return None if start == -1 else start


class NativeReply(Reply):
    """The reply of `/generate`.

    An event holds all of its sample so far, in lists that later events leave alone; or, with
    --incremental-streaming-output, only what is new.
    """

    def __init__(self, frontend: Frontend, jobs: list[Job], request: GenerateRequest, started_s: float) -> None:
        super().__init__(frontend, jobs)
        self._is_array = is_batch(request.prompts()) or len(self.samples) > 1
        self._returns_prompt = request.return_prompt_token_ids
        self._started_s = started_s
        self._format = LogprobFormat(frontend.tokenizer, request.return_text_in_logprobs)

    def body(self) -> Body:
        return self.each(self._so_far) if self._is_array else self._so_far(self.samples[0])

    def event(self, sample: Sample, delta: Delta) -> Json:
        if self.frontend.card.streams_increments:
            result = self._result(sample, delta, with_prompt=len(sample.tokens) == len(delta.tokens))
        else:
            result = self._so_far(sample)
        if self._is_array:
            result["index"] = sample.index
        return result

    def _so_far(self, sample: Sample) -> Json:
        return self._result(sample, sample, with_prompt=True)

    def _result(self, sample: Sample, part: Sample | Delta, with_prompt: bool) -> Json:
        info = meta_info(sample, self._started_s, self.weight_version(sample))
        result = {"text": part.text, "output_ids": list(part.tokens), "meta_info": info}
        if sample.wants_logprobs:
            info["output_token_logprobs_length"] = len(sample.tokens)
            # Routers put prefill's input logprobs in front of decode's, and need the key on both sides.
            info |= self._format.columns("input", sample.scored_prompt(with_prompt))
            info |= self._format.columns("output", sample.scored(part))
        if with_prompt and self._returns_prompt:
            result["prompt_token_ids"] = sample.job.prompt.tolist()
        if not self.frontend.card.has_tokenizer:
            del result["text"]
        return result


def meta_info(sample: Sample, started_s: float, weight_version: str) -> Json:
    finish, report = sample.finish, sample.report
    info: Json = {
        "id": sample.job.rid,
        "finish_reason": _finish_reason(sample),
        "prompt_tokens": len(sample.job.prompt),
        "completion_tokens": len(sample.tokens),
        "cached_tokens": report.cached_tokens,
        "cached_tokens_details": cached_by_source([sample]) if report.hits else None,
        "reasoning_tokens": sample.reasoning_tokens,
        "weight_version": weight_version,
        "num_retractions": finish.retractions if finish else 0,
        "queue_time": report.queue_s,
    }
    if report.transfer is not None:
        info["handoff"] = msgspec.structs.asdict(report.transfer)
    if finish is not None:
        info["e2e_latency"] = time.monotonic() - started_s
        info["timeline"] = sample.timeline()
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


async def prepare(frontend: Frontend, body: Json, kind: type[GenerateRequest] = GenerateRequest) -> Reply:
    started_s = time.monotonic()
    request = await kind.read(frontend, body)
    with request.renaming_params():
        jobs = await request.jobs(frontend)
        await request.admit(frontend, request.request_id(), jobs)
    return NativeReply(frontend, jobs, request, started_s)
