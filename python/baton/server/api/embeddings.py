"""OpenAI's `/v1/embeddings` and SGLang's `/encode`. `baton.Engine` speaks the latter, so no web framework here."""

import base64
import time
from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from baton.core.messages import SamplingParams
from baton.server.api.native import NativePrompts, meta_info
from baton.server.api.openai_base import PromptFields
from baton.server.api.parsing import Items, Json
from baton.server.api.reply import Body, Reply, Sample
from baton.server.api.request import ModelRequest, Prompts, is_batch
from baton.server.checks import prompt_at
from baton.server.frontend import Frontend
from baton.server.types import Job
from baton.utils.errors import RequestError

MAX_INPUTS = 2048  # OpenAI's limit; each is answered with thousands of numbers

_ONE_STEP = SamplingParams(max_new_tokens=1)


class EmbeddingRequest(ModelRequest, PromptFields):
    """A request for embeddings. Bootstrap fields are ignored: an embedding is computed where it is answered."""

    is_embedding: ClassVar[bool] = True
    usual_truncation_side = "right"

    dimensions: int | None = Field(default=None, ge=1)

    @abstractmethod
    def prompts(self) -> Prompts: ...

    async def admitted_jobs(self, frontend: Frontend) -> list[Job]:
        with self.renaming_params():
            size = frontend.card.embedding_size or 0
            if self.dimensions is not None and self.dimensions > size:
                raise RequestError(f"dimensions must be at most {size}, not {self.dimensions}.", param="dimensions")
            prompts = self.batch(self.prompts(), MAX_INPUTS)
            for index, prompt in enumerate(prompts):
                if not prompt:  # checked as text, since a tokenizer may add tokens of its own
                    with prompt_at(index, len(prompts)):
                        raise RequestError(f"Input {index} is empty.")
            jobs = [Job(prompt, _ONE_STEP, ignore_eos=True) for prompt in await self.token_ids(frontend, prompts, 1)]
            await self.admit(frontend, self.request_id(), jobs)
        return jobs


class OpenAIEmbeddingRequest(EmbeddingRequest):
    """The body of `/v1/embeddings`."""

    input: str | Items[int] | Items[str] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] = "float"

    def prompts(self) -> Prompts:
        return self.input

    def field_names(self) -> dict[str, str]:
        return {"prompt": "input"}


class EncodeRequest(NativePrompts, EmbeddingRequest):
    """The body of `/encode`."""


class OpenAIEmbeddingReply(Reply):
    """The reply of `/v1/embeddings`."""

    def __init__(self, frontend: Frontend, jobs: list[Job], request: OpenAIEmbeddingRequest) -> None:
        super().__init__(frontend, jobs)
        self._request = request
        self._model_name = frontend.card.served_model_name

    def body(self) -> Json:
        _check_whole(self.samples)
        tokens = sum(len(job.prompt) for job in self.jobs)
        cached = {"cached_tokens": sum(sample.report.cached_tokens for sample in self.samples)}
        return {
            "object": "list",
            "data": self.each(lambda s: {"object": "embedding", "index": s.index, "embedding": self._encoded(s)}),
            "model": self._model_name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": cached},
        }

    def _encoded(self, sample: Sample) -> str | list[float]:
        vector = _vector(sample, self._request.dimensions)
        if self._request.encoding_format == "base64":
            return base64.b64encode(vector.tobytes()).decode()
        return list(vector.tolist())


class EncodeReply(Reply):
    """The reply of `/encode`."""

    def __init__(self, frontend: Frontend, jobs: list[Job], request: EncodeRequest, started_s: float) -> None:
        super().__init__(frontend, jobs)
        self._request = request
        self._started_s = started_s

    def body(self) -> Body:
        _check_whole(self.samples)
        return self.each(self._result) if is_batch(self._request.prompts()) else self._result(self.samples[0])

    def _result(self, sample: Sample) -> Json:
        vector = _vector(sample, self._request.dimensions)
        info = meta_info(sample, self._started_s, self.weight_version(sample))
        return {"embedding": vector.tolist(), "meta_info": info}


def _check_whole(samples: list[Sample]) -> None:
    """Refuses a reply with a missing or non-finite vector, since a stand-in would end up in the client's index."""
    for sample in samples:
        if not sample.embedding:  # 400, or a router would run it again
            raise RequestError(f"Input {sample.index} was aborted.", code="aborted")
        if not np.isfinite(_vector(sample, None)).all():
            raise RequestError(f"The model's embedding of input {sample.index} is not finite.", code="non_finite")


def _vector(sample: Sample, dimensions: int | None) -> NDArray[np.float32]:
    vector: NDArray[np.float32] = np.frombuffer(sample.embedding, "<f4")
    if dimensions is None:
        return vector
    head = vector[:dimensions]
    return (head / (np.linalg.norm(head) or 1)).astype(vector.dtype)


async def prepare_openai(frontend: Frontend, body: Json) -> Reply:
    request = await OpenAIEmbeddingRequest.read(frontend, body)
    return OpenAIEmbeddingReply(frontend, await request.admitted_jobs(frontend), request)


async def prepare_native(frontend: Frontend, body: Json, kind: type[EncodeRequest] = EncodeRequest) -> Reply:
    started_s = time.monotonic()
    request = await kind.read(frontend, body)
    return EncodeReply(frontend, await request.admitted_jobs(frontend), request, started_s)
