"""What every request for the model has, whichever route it came by, and how it becomes jobs."""

import asyncio
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar, cast

from msgspec.structs import replace
from pydantic import AfterValidator, AliasChoices, Field, model_validator

from baton.core.messages import Bootstrap, Grammar, SamplingParams
from baton.parsers.reasoning import Thinking
from baton.server.api.constraints import raw_thinking
from baton.server.api.parsing import MAX_OBJECTS, Items, Json, Schema, parse, per_prompt
from baton.server.api.sampling import SamplingFields, WholeNumbers
from baton.server.api.unsupported import Feature, refuse_adapter, refuse_unsupported
from baton.server.checks import MAX_NAME_CHARACTERS, prompt_at
from baton.server.frontend import Frontend
from baton.server.types import TRACEPARENT, Job, ModelCard
from baton.utils.errors import RequestError
from baton.utils.peers import peer_host
from baton.utils.tasks import paced

ROOMS = 2**63
NO_TRANSFER_HOST = "2.2.2.2"  # what SGLang's warm-ups and benchmarks send; it is never to be dialled

T = TypeVar("T")
Host = Annotated[str, Field(max_length=255), AfterValidator(peer_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
Room = Annotated[int, Field(ge=0, lt=ROOMS)]


class BootstrapFields(Schema):
    bootstrap_host: Host | Items[Host | None] | None = None
    bootstrap_port: Port | Items[Port | None] | None = None
    bootstrap_room: Room | Items[Room | None] | None = None

    def bootstraps(self, prompts: int, n: int, default_port: int) -> list[Bootstrap | None]:
        """One for each prompt: its `n` samples share a hand-off."""
        hosts = _spread(self.bootstrap_host, prompts, n, "bootstrap_host")
        ports = _spread(self.bootstrap_port, prompts, n, "bootstrap_port")
        rooms = _spread(self.bootstrap_room, prompts, n, "bootstrap_room")
        if isinstance(self.bootstrap_room, int):
            rooms = [(self.bootstrap_room + i) % ROOMS for i in range(prompts)]
        return [_bootstrap(h, p or default_port, r) for h, p, r in zip(hosts, ports, rooms, strict=True)]


def _spread(value: T | list[T | None] | None, prompts: int, n: int, name: str) -> list[T | None]:
    if isinstance(value, list) and len(value) == prompts * n:  # routers send one for each sample of a chat
        return value[::n]
    return per_prompt(value, prompts, name)


def _bootstrap(host: str | None, port: int, room: int | None) -> Bootstrap | None:
    if host == NO_TRANSFER_HOST or (host is None and room is None):
        return None
    if host is None or room is None:
        missing = "bootstrap_host" if host is None else "bootstrap_room"
        raise RequestError(f"{missing} is missing: send both bootstrap_host and bootstrap_room.", param=missing)
    return Bootstrap(host, port, room)


_INLINE_OBJECTS = 256  # validating more on the event loop would hold up every stream
_TOKENS_AT_ONCE = 256  # of a reply that is not streamed; its sample keeps them in less memory than its writer

Prompt = str | list[int]
Prompts = str | list[int] | list[str] | list[list[int]]
Salt = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


@dataclass(frozen=True)
class PromptSpec:
    """One prompt of a request, with what its route has to say about it."""

    prompt: list[int]
    sampling: SamplingFields
    top_logprobs: int | None
    default_limit: int | None = None  # on new tokens, if the client set none
    grammar: Grammar | None = None
    markers: tuple[str, ...] = ()  # as in `Job`
    thinking: Thinking | None = None  # None if only the prompt's tokens can tell
    score_from: int | None = None  # this and the next as in `SamplingParams`
    chosen_logprobs: tuple[int, ...] = ()

    def params(self, card: ModelCard, given: SamplingParams) -> SamplingParams:
        params = replace(
            given,
            top_logprobs=self.top_logprobs,
            grammar=self.grammar,
            score_from=self.score_from,
            chosen_logprobs=self.chosen_logprobs,
        )
        room = max(1, card.context_length - len(self.prompt))
        if card.truncates and params.max_new_tokens > room:
            return replace(params, max_new_tokens=room, min_new_tokens=min(room, params.min_new_tokens))
        return params


class _Settled(NamedTuple):
    """What comes of sampling fields, once for all the prompts that share them."""

    fields: SamplingFields
    params: SamplingParams
    stop: tuple[str, ...]

    @classmethod
    def of(cls, spec: PromptSpec, card: ModelCard) -> "_Settled":
        fields = spec.sampling.with_preferred(card)
        return cls(fields, fields.params(card, spec.default_limit), fields.stop_strings())


class ModelRequest(WholeNumbers):
    """Unknown fields are ignored: routers add their own, and `model` may name anything but an adapter."""

    is_embedding: ClassVar[bool] = False
    foreign_fields: ClassVar[Mapping[str, Feature]] = {}  # other routes', which a client would expect to work here

    rid: str | Items[str] = ""
    cache_salt: Salt | Items[Salt] = ""
    extra_key: Salt | Items[Salt] = ""
    priority: int = 0
    routed_dp_rank: int | None = Field(None, validation_alias=AliasChoices("routed_dp_rank", "data_parallel_rank"))
    disagg_prefill_dp_rank: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse_unsupported(fields, cls.model_fields, cls.foreign_fields)
        return fields

    @classmethod
    async def read(cls, frontend: Frontend, body: Json) -> Self:
        """A request of the kind that this server does not serve is told so, whatever else is wrong with it."""
        if cls.is_embedding and not frontend.card.is_embedding:
            raise RequestError("This server generates text; embeddings need a worker started with --is-embedding.")
        if frontend.card.is_embedding and not cls.is_embedding:
            raise RequestError("This server runs with --is-embedding, and generates no text; use /v1/embeddings.")
        refuse_adapter(body.get("model"), frontend.card)
        frontend.check_room()
        lists = (value for value in body.values() if isinstance(value, list) and value)
        objects = sum(len(value) for value in lists if isinstance(value[0], dict))
        return await asyncio.to_thread(parse, cls, body) if objects > _INLINE_OBJECTS else parse(cls, body)

    def field_names(self) -> dict[str, str]:
        """What this request calls the things that the front end's checks name otherwise."""
        return {}

    @contextmanager
    def in_own_words(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if error.param is None or (name := self.field_names().get(error.param)) is None:
                raise
            subject, _, rest = error.message.partition(" ")
            message = f"{name} {rest}" if subject == error.param else error.message
            raise RequestError(message, status=error.status, param=name, code=error.code) from None

    def request_id(self, prefix: str = "") -> str:
        """The client's id for the request, or a new one."""
        given = self.rid[0] if self.rid and isinstance(self.rid, list) else self.rid
        return given if given and isinstance(given, str) else prefix + uuid.uuid4().hex

    def _rids(self, request_id: str, count: int) -> list[str]:
        if isinstance(self.rid, list):
            return per_prompt(self.rid, count, "rid")
        return [request_id] if count == 1 else [f"{request_id}_{i}" for i in range(count)]

    def _batch_rid(self, request_id: str) -> str | None:
        return None if isinstance(self.rid, list) else request_id

    def _salts(self, count: int) -> list[str]:
        salts = per_prompt(self.cache_salt, count, "cache_salt")
        keys = per_prompt(self.extra_key, count, "extra_key")
        return list(map(cache(_joined_salt), salts, keys))


def _joined_salt(salt: str, key: str) -> str:
    """No two pairs give the same."""
    return f"{len(salt)}\0{salt}{key}" if key or "\0" in salt else salt


class GenerationRequest(ModelRequest, BootstrapFields):
    is_cumulative: ClassVar[bool] = False  # as in `Job`, unless the server streams increments

    stream: bool = False
    return_prompt_token_ids: bool = False

    async def jobs(self, frontend: Frontend, request_id: str, specs: Sequence[PromptSpec]) -> list[Job]:
        """They have passed every check."""
        count = len(specs)
        bootstraps = self.bootstraps(count, specs[0].sampling.n, frontend.default_bootstrap_port)
        distinct = {id(spec.sampling): spec for spec in specs}
        settled = {key: _Settled.of(spec, frontend.card) async for key, spec in paced(distinct.items())}
        shared = [settled[id(spec.sampling)] for spec in specs]
        columns = zip(specs, shared, self._rids(request_id, count), self._salts(count), bootstraps, strict=True)
        jobs = [self._job(frontend, request_id, *column) async for column in paced(columns)]
        await frontend.admit(jobs)
        return jobs

    def _job(
        self,
        frontend: Frontend,
        request_id: str,
        spec: PromptSpec,
        settled: _Settled,
        rid: str,
        salt: str,
        bootstrap: Bootstrap | None,
    ) -> Job:
        card, sampling = frontend.card, settled.fields
        params = spec.params(card, settled.params)
        return Job(
            rid=rid,
            batch_rid=self._batch_rid(request_id),
            prompt=truncated(card, spec.prompt, min(1, params.max_new_tokens)),
            params=params,
            n=sampling.n,
            stop=settled.stop,
            ignore_eos=sampling.ignore_eos,
            no_stop_trim=sampling.no_stop_trim,
            skip_special_tokens=sampling.skip_special_tokens,
            markers=spec.markers,
            thinking=spec.thinking or raw_thinking(frontend, spec.prompt, Thinking.UNDECIDED),
            cache_salt=salt,
            bootstrap=bootstrap,
            streamed=self.stream,
            stream_interval=(sampling.stream_interval or card.stream_interval) if self.stream else _TOKENS_AT_ONCE,
            is_cumulative=self.is_cumulative and not card.streams_increments,
            dp_rank=self.routed_dp_rank,
            prefill_dp_rank=self.disagg_prefill_dp_rank,
            priority=self.priority,
            traceparent=TRACEPARENT.get(),
        )


def truncated(card: ModelCard, prompt: list[int], new_tokens: int) -> list[int]:
    return prompt[: card.longest_prompt(new_tokens)] if card.truncates else prompt


def is_batch(prompts: Prompts) -> bool:
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def as_batch(prompts: Prompts, limit: int = MAX_OBJECTS) -> list[Prompt]:
    batch = cast(list[Prompt], prompts if is_batch(prompts) else [prompts])
    if len(batch) > limit:  # refused before any of them is tokenized
        raise RequestError(f"The request has {len(batch)} prompts; the limit is {limit}.")
    return batch


async def token_ids(frontend: Frontend, prompts: Sequence[Prompt]) -> list[list[int]]:
    rows = []
    async for index, prompt in paced(enumerate(prompts)):
        with prompt_at(index, len(prompts)):
            rows.append(await frontend.encode(prompt) if isinstance(prompt, str) else prompt)
    return rows
