"""Text in, text out, over any back end."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from baton.core.messages import Abort, Finish, FinishReason, Output, Prefill, Sink, Submit
from baton.errors import RequestError
from baton.server.backend import Backend
from baton.server.card import ModelCard
from baton.server.checks import MAX_DP_RANKS, check_dp_rank, check_jobs, check_submit, refuse_dp_ranks, too_long
from baton.server.grammars.checker import COMPILE_LIMIT_S, GrammarChecker
from baton.server.grammars.compiler import Setup
from baton.server.job import Delta, Job
from baton.server.observer import Observer, Origin
from baton.server.text.files import TextFiles
from baton.server.text.stream import TextStream
from baton.server.text.template import ChatTemplate
from baton.server.text.tokenizer import Tokenizer

_INLINE_CHARACTERS = 1024  # shorter texts are tokenized in less time than a thread takes to wake
_SLICE_CHARACTERS = 1 << 16
_TOKENS_PER_CUT = 32  # more than cutting a text can add to its count


@dataclass(frozen=True)
class FrontendOptions:
    mode: str = "null"  # only a prefill or a decode worker heeds a request's bootstrap fields
    default_bootstrap_port: int = 8998
    allowed_peers: tuple[str, ...] = ()
    random_seed: int | None = None
    is_gateway: bool = False


class Frontend:
    def __init__(
        self, backend: Backend, card: ModelCard, text: TextFiles, observer: Observer, options: FrontendOptions
    ) -> None:
        self.backend = backend
        self.card = card
        self.text_files = text
        self.tokenizer = Tokenizer(text)
        self.template = ChatTemplate(text)
        self.metrics = observer.metrics
        self._observer = observer
        self.mode = options.mode
        self.default_bootstrap_port = options.default_bootstrap_port
        self._allowed_peers = options.allowed_peers
        self._is_gateway = options.is_gateway
        self._seeds = random.Random(options.random_seed)
        self._eos_token_ids = self.tokenizer.end_tokens(card.eos_token_ids, card.vocab_size)
        self.grammars = GrammarChecker(
            Setup(text.tokenizer_json, card.vocab_size, self._eos_token_ids, COMPILE_LIMIT_S)
        )
        self._ids = count()
        self._rids: dict[int, str] = {}
        self._is_draining = False

    @property
    def refusal(self) -> str | None:
        return "The server is shutting down." if self._is_draining else self.backend.refusal

    @property
    def is_healthy(self) -> bool:
        return self.refusal is None and self.backend.is_healthy

    @property
    def dp_ranks(self) -> int:
        return len(self.backend.loads)

    async def drain(self) -> None:
        """Refuses new requests, and returns when the streams and hand-offs in progress have ended."""
        self._is_draining = True
        self.backend.drain()
        while True:
            await asyncio.sleep(0.05)  # first, so that what was checked a moment ago can still begin
            if not self.backend.is_busy:
                return

    def close(self) -> None:
        self.grammars.close()
        self._observer.close()

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if len(text) > max(_SLICE_CHARACTERS, self.card.context_length):
            await self._refuse_if_far_too_long(text)
        return await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens=add_special_tokens)

    async def _refuse_if_far_too_long(self, text: str) -> None:
        """Counts slice by slice: tokenizing takes over a hundred bytes a character, and cannot be interrupted."""
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[start : start + _SLICE_CHARACTERS]
            tokens += len(await asyncio.to_thread(self.tokenizer.encode, piece)) - _TOKENS_PER_CUT
            if tokens > self.card.context_length:
                raise too_long(self.card, f"over {tokens} for its prompt")

    def check(self, jobs: Sequence[Job]) -> None:
        check_jobs(jobs)
        for job in jobs:
            if self._is_gateway:
                refuse_dp_ranks(job)
            prefill_ranks = self.dp_ranks if self._is_head_start(job) else MAX_DP_RANKS
            check_dp_rank(job.prefill_dp_rank, prefill_ranks, "disagg_prefill_dp_rank")
            self.check_tokens(self._submit(job))

    def check_tokens(self, submit: Submit) -> None:
        check_submit(submit, self.card, self._allowed_peers, self.dp_ranks)
        if refusal := self.refusal:
            raise RequestError(refusal, status=503)

    def only_prefills(self, jobs: Sequence[Job]) -> bool:
        return all(map(self._is_head_start, jobs))

    def open(self, request: Submit | Prefill, sink: Sink, origin: Origin | None = None) -> int:
        """Starts a checked request, under a new id."""
        request = replace(request, id=next(self._ids))
        self.backend.open(request, self._observer.watch(request, origin or Origin(), sink))
        return request.id

    def abort_requests(self, rid_prefix: str) -> None:
        for id in [id for id, rid in self._rids.items() if rid.startswith(rid_prefix)]:
            self.backend.abort(Abort(id))

    async def generate(self, jobs: Sequence[Job]) -> AsyncGenerator[Delta, None]:
        """Closing it aborts whatever has not finished."""
        deltas: asyncio.Queue[Delta] = asyncio.Queue()
        ids, unfinished = [], 0
        try:
            for job in jobs:
                ids.append(id := self._start(job, unfinished, deltas.put_nowait))
                self._rids[id] = job.rid
                unfinished += job.n
            while unfinished:
                delta = await deltas.get()
                unfinished -= delta.finish is not None
                yield delta
        finally:
            for id in ids:
                del self._rids[id]
                if unfinished:
                    self.backend.abort(Abort(id))

    def _start(self, job: Job, first_index: int, emit: Callable[[Delta], None]) -> int:
        origin = Origin(job.rid, job.streamed, job.traceparent)
        if job.bootstrap is not None and self._is_head_start(job):

            def end_every_sample(output: Output) -> None:
                for sample in range(job.n):
                    emit(Delta(first_index + sample, "", (), (), output.finish, None))

            head_start = Prefill(0, job.prompt, job.bootstrap.room, job.cache_salt, self._dp_rank(job))
            return self.open(head_start, end_every_sample, origin)

        writers = [_Writer(self.tokenizer, job, first_index + sample) for sample in range(job.n)]

        def write(output: Output) -> None:
            if (delta := writers[output.sample].write(output)) is None:
                return
            emit(delta)
            if delta.finish is not None and output.finish is None:
                self.backend.abort(Abort(output.id, output.sample, FinishReason.STOP))

        submit = self._submit(job)
        if submit.params.seed is None:
            submit = replace(submit, params=replace(submit.params, seed=self._seeds.getrandbits(63)))
        return self.open(submit, write, origin)

    def _submit(self, job: Job) -> Submit:
        params = job.params
        if not job.ignore_eos or params.grammar is not None:
            params = replace(params, stop_token_ids=(*params.stop_token_ids, *self._eos_token_ids))
        if self._is_head_start(job):
            params = replace(params, max_new_tokens=0, min_new_tokens=0)  # the reply takes no room here
        source = None
        if job.bootstrap is not None and self.mode == "decode":
            source = replace(job.bootstrap, dp_rank=job.prefill_dp_rank)
        return Submit(0, job.prompt, params, job.n, job.cache_salt, source, dp_rank=self._dp_rank(job))

    def _is_head_start(self, job: Job) -> bool:
        return job.bootstrap is not None and self.mode == "prefill"

    def _dp_rank(self, job: Job) -> int | None:
        """A router may send one body to both workers. If that names prefill's rank, the other is decode's."""
        return job.prefill_dp_rank if self._is_head_start(job) and job.prefill_dp_rank is not None else job.dp_rank


class _Writer:
    """Turns one sample's outputs into text, and ends it at a stop string, of which the engine learns late."""

    def __init__(self, tokenizer: Tokenizer, job: Job, index: int) -> None:
        self._job = job
        self._index = index
        self._text = TextStream(
            tokenizer,
            job.prompt,
            stop=job.stop,
            keep_stop=job.no_stop_trim,
            skip_special_tokens=job.skip_special_tokens,
            markers=job.markers,
        )
        self._written = 0
        self._is_done = False

    def write(self, output: Output) -> Delta | None:
        if self._is_done:
            return None
        finish, text, kept = output.finish, "", 0
        ends_on_stop_token = finish is not None and finish.matched is not None
        for kept, token in enumerate(output.tokens, 1):
            self._written += 1
            if ends_on_stop_token and kept == len(output.tokens) and not self._job.no_stop_trim:
                break
            text += self._text.push(token, may_stop=self._written >= self._job.params.min_new_tokens)
            if self._text.matched is not None:
                break
        if finish is not None:
            text += self._text.flush()
        if self._text.matched is not None:
            finish = Finish(FinishReason.STOP, self._text.matched, retractions=finish.retractions if finish else 0)
        self._is_done = finish is not None
        tokens, logprobs = output.tokens[:kept], output.logprobs[:kept]
        return Delta(self._index, text, tokens, logprobs, finish, output.report, output.embedding)
