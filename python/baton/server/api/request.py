"""The fields that every request for the model has, whichever route it came by, and how they reach its jobs."""

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from msgspec.structs import replace
from pydantic import AfterValidator, AliasChoices, Field, model_validator

from baton.core.messages import Bootstrap
from baton.core.tokens import TokenIds
from baton.server.api.errors import renaming
from baton.server.api.headers import TRACEPARENT, routed_rank
from baton.server.api.parsing import MAX_OBJECTS, Items, Json, Schema, offload_if_large, parse, per_prompt
from baton.server.api.sampling import WholeNumbers
from baton.server.api.unsupported import Feature, refuse_adapter, refuse_unsupported
from baton.server.checks import MAX_NAME_CHARACTERS, prompt_at
from baton.server.frontend import Frontend
from baton.server.observe.request_id import REQUEST_ID, RequestId
from baton.server.types import Job, ModelCard
from baton.utils.errors import RequestError
from baton.utils.peers import peer_host
from baton.utils.tasks import paced

ROOMS = 2**63
NO_TRANSFER_HOST = "2.2.2.2"  # what SGLang's warm-ups and benchmarks send; it is never to be dialled
_TOKENS_AT_ONCE = 256  # of a whole reply: its `Sample` keeps tokens in less memory than its output processor

T = TypeVar("T")
Host = Annotated[str, Field(max_length=255), AfterValidator(peer_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
Room = Annotated[int, Field(ge=0, lt=ROOMS)]
Prompt = str | list[int]
Prompts = str | list[int] | list[str] | list[list[int]]
Salt = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]


class BootstrapFields(Schema):
    """The fields by which a router pairs a prefill worker with a decode worker."""

    bootstrap_host: Host | Items[Host | None] | None = None
    bootstrap_port: Port | Items[Port | None] | None = None
    bootstrap_room: Room | Items[Room | None] | None = None

    def bootstraps(self, prompts: int, n: int, default_port: int) -> list[Bootstrap | None]:
        """The bootstrap host, port and room of each prompt, which its `n` samples share."""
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


class ModelRequest(WholeNumbers):
    """A request for generation or embeddings.

    Unknown fields are ignored, since routers add their own.
    """

    is_embedding: ClassVar[bool] = False
    is_bounded: ClassVar[bool] = True  # in its number of prompts and samples, as what comes over HTTP must be
    foreign_fields: ClassVar[Mapping[str, Feature]] = {}  # other routes', which a client would expect to work here

    model: Any = None  # it has chosen the front end before this is parsed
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
        """Parses a body. A request of a kind that this server does not serve is told so, whatever else is wrong."""
        if cls.is_embedding and not frontend.card.is_embedding:
            raise RequestError("This server generates text; embeddings need a worker started with --is-embedding.")
        if frontend.card.is_embedding and not cls.is_embedding:
            raise RequestError("This server runs with --is-embedding, and generates no text; use /v1/embeddings.")
        refuse_adapter(body.get("model"), frontend.card)
        frontend.check_room()
        return await offload_if_large(body, lambda: parse(cls, body))

    def batch(self, prompts: Prompts, limit: int = MAX_OBJECTS) -> list[Prompt]:
        return as_batch(prompts, limit if self.is_bounded else sys.maxsize)

    def field_names(self) -> dict[str, str]:
        """This route's names for the `param` of errors, by the names that the front end's checks use."""
        return {}

    def renaming_params(self) -> AbstractContextManager[None]:
        """Makes errors name a field as this route does."""
        return renaming(lambda param: self.field_names().get(param, param))

    def request_id(self, prefix: str = "") -> str:
        """The client's id for the request, from its body or its header, or a new one."""
        given = self.rid[0] if self.rid and isinstance(self.rid, list) else self.rid
        return (REQUEST_ID.get() or RequestId()).choose_rid(given if isinstance(given, str) else "", prefix)

    async def admit(self, frontend: Frontend, request_id: str, jobs: Sequence[Job]) -> None:
        """Gives the jobs the fields of the request as a whole, and has the front end check them."""
        card, count, traceparent = frontend.card, len(jobs), TRACEPARENT.get()
        dp_rank = routed_rank(self.routed_dp_rank)
        batch_rid = None if isinstance(self.rid, list) else request_id
        async for job, rid, salt in paced(zip(jobs, self._rids(request_id, count), self._salts(count), strict=True)):
            job.rid, job.batch_rid, job.cache_salt = rid, batch_rid, salt
            job.dp_rank, job.prefill_dp_rank = dp_rank, self.disagg_prefill_dp_rank
            job.priority, job.traceparent = self.priority, traceparent
            if card.truncates:
                _truncate(job, card)
        await frontend.admit(jobs, self.is_bounded)

    def _rids(self, request_id: str, count: int) -> list[str]:
        if isinstance(self.rid, list):
            return per_prompt(self.rid, count, "rid")
        return [request_id] if count == 1 else [f"{request_id}_{i}" for i in range(count)]

    def _salts(self, count: int) -> list[str]:
        salts = per_prompt(self.cache_salt, count, "cache_salt")
        keys = per_prompt(self.extra_key, count, "extra_key")
        return list(map(cache(_joined_salt), salts, keys))


def shorten_reply(job: Job, card: ModelCard) -> None:
    """Lowers the limit on new tokens to what the context has room for, and at most to one."""
    room = max(1, card.context_length - len(job.prompt))
    if job.params.max_new_tokens > room:
        job.params = replace(job.params, max_new_tokens=room, min_new_tokens=min(room, job.params.min_new_tokens))


def _truncate(job: Job, card: ModelCard) -> None:
    """Shortens the reply to fit the context, and the prompt too if it leaves no room for one token."""
    shorten_reply(job, card)
    job.prompt = job.prompt[: card.longest_prompt(min(1, job.params.max_new_tokens))]


def _joined_salt(salt: str, key: str) -> str:
    """One cache salt for a salt and an extra key. No two pairs give the same."""
    return f"{len(salt)}\0{salt}{key}" if key or "\0" in salt else salt


class GenerationRequest(ModelRequest, BootstrapFields):
    """A request for generated tokens, which may be streamed or handed off."""

    is_cumulative: ClassVar[bool] = False  # as in `Job`, unless the server streams increments

    stream: bool = False
    return_prompt_token_ids: bool = False

    async def admit(self, frontend: Frontend, request_id: str, jobs: Sequence[Job]) -> None:
        bootstraps = self.bootstraps(len(jobs), jobs[0].n, frontend.default_bootstrap_port)
        is_cumulative = self.is_cumulative and not frontend.card.streams_increments
        for job, bootstrap in zip(jobs, bootstraps, strict=True):
            job.bootstrap, job.streamed, job.is_cumulative = bootstrap, self.stream, is_cumulative
            if not self.stream:
                job.stream_interval = _TOKENS_AT_ONCE
        await super().admit(frontend, request_id, jobs)


def is_batch(prompts: Prompts) -> bool:
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def as_batch(prompts: Prompts, limit: int = MAX_OBJECTS) -> list[Prompt]:
    batch = cast(list[Prompt], prompts if is_batch(prompts) else [prompts])
    if len(batch) > limit:  # refused before any of them is tokenized
        raise RequestError(f"The request has {len(batch)} prompts; the limit is {limit}.")
    return batch


async def token_ids(prompts: Sequence[Prompt], encode: Callable[[Prompt], Awaitable[TokenIds]]) -> list[TokenIds]:
    rows = []
    async for index, prompt in paced(enumerate(prompts)):
        with prompt_at(index, len(prompts)):
            rows.append(await encode(prompt))
    return rows
