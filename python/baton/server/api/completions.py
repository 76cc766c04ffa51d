"""OpenAI's `/v1/completions`."""

import codecs
from collections.abc import Sequence

from baton.core.messages import Logprob
from baton.server.api.constraints import raw_grammars
from baton.server.api.openai_base import OpenAIReply, OpenAIRequest
from baton.server.api.reply import Reply, Sample, finite
from baton.server.api.request import Order, Prompt, as_batch, token_ids
from baton.server.api.schema import Items, Json
from baton.server.frontend import Frontend
from baton.server.job import Delta
from baton.server.text.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool = False
    logprobs: int | None = None


class TextOffsets:
    """Where each token of a sample starts in its text. Tokens that share a character share its offset."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def advance(self, token: int) -> int:
        offset = self._length
        if not (self._skip_special_tokens and self._tokenizer.is_special(token)):
            self._length += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return offset


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl-"
    body_object = event_object = "text_completion"

    def __init__(self, frontend: Frontend, request: CompletionRequest, orders: Sequence[Order]) -> None:
        super().__init__(frontend, request, orders)
        self._echoes = [self._echo(request, prompt) for prompt in as_batch(request.prompt)]
        self._offsets = {
            sample.index: TextOffsets(frontend.tokenizer, request.skip_special_tokens)
            for sample in self.samples
            if sample.wants_logprobs
        }

    def _echo(self, request: CompletionRequest, prompt: Prompt) -> str:
        if not request.echo:
            return ""
        if isinstance(prompt, str):
            return prompt
        return self.frontend.tokenizer.decode(prompt, skip_special_tokens=request.skip_special_tokens)

    def whole_content(self, sample: Sample) -> Json:
        return {"text": self._echoes[sample.job_index] + sample.text}

    def added_content(self, sample: Sample, delta: Delta, is_first: bool) -> Json | None:
        if not (delta.text or delta.logprobs or delta.finish):
            return None
        return {"text": self._echoes[sample.job_index] + delta.text if is_first else delta.text}

    def format_logprobs(self, sample: Sample, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self.frontend.tokenizer.token_text(token) for token in tokens],
            "token_logprobs": [finite(logprob.value) for logprob in logprobs],
            "top_logprobs": [self._alternatives(logprob) for logprob in logprobs],
            "text_offset": [self._offsets[sample.index].advance(token) for token in tokens],
        }

    def _alternatives(self, logprob: Logprob) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token, value in logprob.top:  # of two tokens that read the same, the likelier stays
            by_text.setdefault(self.frontend.tokenizer.token_text(token), finite(value))
        return by_text


async def prepare(frontend: Frontend, body: Json) -> Reply:
    request = CompletionRequest.read(frontend, body)
    prompts = [await token_ids(frontend, prompt) for prompt in as_batch(request.prompt)]
    grammars = await raw_grammars(frontend, prompts, [request] * len(prompts))
    orders = [
        Order(prompt, request, request.logprobs, DEFAULT_MAX_TOKENS, grammar)
        for prompt, grammar in zip(prompts, grammars, strict=True)
    ]
    return CompletionReply(frontend, request, orders)
