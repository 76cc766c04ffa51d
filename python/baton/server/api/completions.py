"""OpenAI's `/v1/completions`."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

from baton.server.api.constraints import raw_grammars, raw_thinking
from baton.server.api.openai_base import OpenAIReply, OpenAIRequest
from baton.server.api.parsing import Items, Json
from baton.server.api.reply import Reply, Sample
from baton.server.api.request import Prompt, as_batch
from baton.server.frontend import Frontend
from baton.server.text.tokenizer import Tokenizer
from baton.server.types import Delta, Job
from baton.utils.tasks import paced

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(OpenAIRequest):
    """The body of `/v1/completions`."""

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    echo: bool = False
    logprobs: int | None = None

    def field_names(self) -> dict[str, str]:
        return super().field_names() | {"top_logprobs": "logprobs"}

    async def jobs(self, frontend: Frontend) -> list[Job]:
        new_tokens = self.with_preferred(frontend.card).max_new_tokens
        prompts = await self.token_ids(
            frontend, as_batch(self.prompt), DEFAULT_MAX_TOKENS if new_tokens is None else new_tokens
        )
        grammars = await raw_grammars(frontend, prompts, [self] * len(prompts))
        template = self.job_template(frontend.card, DEFAULT_MAX_TOKENS)
        scoring = {"top_logprobs": self.logprobs, "score_from": 0 if self.echo and self.logprobs is not None else None}
        return [
            template.with_prompt(prompt, raw_thinking(frontend, prompt), grammar=grammar, **scoring)
            async for prompt, grammar in paced(zip(prompts, grammars, strict=True))
        ]

    async def echoes(self, frontend: Frontend, jobs: Sequence[Job], lengths: Sequence[int]) -> list[str]:
        """What each prompt's choices begin with: the text as it was sent, unless it was truncated."""

        def echo(given: Prompt, job: Job, length: int) -> str:
            limit = self.truncate_prompt_tokens
            is_whole = len(job.prompt) == length and (limit is None or len(job.prompt) < limit)
            if isinstance(given, str) and is_whole:
                return given
            return frontend.tokenizer.decode(job.prompt, skip_special_tokens=job.skip_special_tokens)

        if not self.echo:
            return [""] * len(jobs)
        return [echo(*column) async for column in paced(zip(as_batch(self.prompt), jobs, lengths, strict=True))]


class TextOffsets:
    """The offset of each token of a sample in its text. Tokens that share a character share its offset."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def align(self, tokens: Sequence[int], echo: str) -> Iterator[int]:
        """Yields the prompt's offsets. Its text may lack a first space or a special token that the tokenizer added."""
        for token in tokens:
            yield self._length
            piece = self._decoder.decode(self._tokenizer.token_bytes(token))
            if not echo.startswith(piece, self._length):
                piece = "" if self._tokenizer.is_special(token) else piece.removeprefix(" ")
            self._length = min(len(echo), self._length + len(piece))
        self._decoder.reset()
        self._length = len(echo)

    def advance(self, token: int) -> int:
        offset = self._length
        if not (self._skip_special_tokens and self._tokenizer.is_special(token)):
            self._length += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return offset


class CompletionReply(OpenAIReply):
    """A text completion or its chunks."""

    body_object = event_object = "text_completion"

    def __init__(
        self, frontend: Frontend, request: CompletionRequest, request_id: str, jobs: Sequence[Job], echoes: list[str]
    ) -> None:
        super().__init__(frontend, request, request_id, jobs)
        self._echoes = echoes
        self._offsets: dict[int, TextOffsets] = {}
        self._token_text = cache(frontend.tokenizer.token_text)

    def whole_content(self, sample: Sample) -> Json:
        return {"text": self._echoes[sample.job_index] + sample.text} | self.token_ids(sample)

    def added_content(self, sample: Sample, delta: Delta, is_first: bool) -> Json | None:
        ids = self.token_ids(delta)
        if not (delta.text or delta.logprobs or delta.finish or ids):
            return None
        return {"text": self._echoes[sample.job_index] + delta.text if is_first else delta.text} | ids

    def format_logprobs(self, sample: Sample, part: Sample | Delta, is_first: bool) -> Json:
        tokenizer = self.frontend.tokenizer
        echoed, new = sample.scored_prompt(is_first), sample.scored(part)
        starts: Iterable[int] = ()
        if is_first:
            self._offsets[sample.index] = TextOffsets(tokenizer, sample.job.skip_special_tokens)
            starts = self._offsets[sample.index].align(echoed.tokens, self._echoes[sample.job_index])
        columns = {
            "tokens": map(tokenizer.token_text, chain(echoed.tokens, new.tokens)),
            "token_logprobs": chain(echoed.own(), new.own()),
            "top_logprobs": map(self._alternatives, chain(echoed.top(), new.top())),
            "text_offset": chain(starts, map(self._offsets[sample.index].advance, new.tokens)),
        }
        return {name: new.array(column, more=len(echoed.tokens)) for name, column in columns.items()}

    def _alternatives(self, top: Iterable[tuple[int, float]] | None) -> dict[str, float] | None:
        if top is None:
            return None
        by_text: dict[str, float] = {}
        for token, value in top:  # of two tokens that read the same, the likelier stays
            by_text.setdefault(self._token_text(token), value)
        return by_text


async def prepare(frontend: Frontend, body: Json) -> Reply:
    request = await CompletionRequest.read(frontend, body)
    request_id = request.request_id("cmpl-")
    with request.renaming_params():
        jobs = await request.jobs(frontend)
        lengths = [len(job.prompt) for job in jobs]  # before --allow-auto-truncate cuts them
        await request.admit(frontend, request_id, jobs)
    return CompletionReply(frontend, request, request_id, jobs, await request.echoes(frontend, jobs, lengths))
