"""What every request for the model has, whichever route it came by, and how it becomes jobs."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

from pydantic import AliasChoices, Field, model_validator

from baton.core.messages import Grammar
from baton.errors import RequestError
from baton.server.api.bootstrap import BootstrapFields
from baton.server.api.sampling import SamplingFields
from baton.server.api.schema import MAX_OBJECTS, Items, Json, Schema, parse, per_prompt
from baton.server.api.unsupported import refuse_unsupported
from baton.server.frontend import Frontend
from baton.server.job import Job

Prompt = str | list[int]
Prompts = str | list[int] | list[str] | list[list[int]]


@dataclass(frozen=True)
class Order:
    """One prompt of a request, with what its route has to say about it."""

    prompt: list[int]
    sampling: SamplingFields
    top_logprobs: int | None
    default_limit: int | None = None  # on new tokens, if the client set none
    grammar: Grammar | None = None
    markers: tuple[str, ...] = ()  # as in `Job`


class ModelRequest(Schema):
    """Unknown fields are ignored: routers add their own, and `model` may name anything."""

    is_embedding: ClassVar[bool] = False

    rid: str | Items[str] = ""
    cache_salt: str | Items[str] = ""
    extra_key: str | Items[str] = ""
    routed_dp_rank: int | None = Field(None, validation_alias=AliasChoices("routed_dp_rank", "data_parallel_rank"))
    disagg_prefill_dp_rank: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            refuse_unsupported(fields, cls.model_fields)
        return fields

    @classmethod
    def read(cls, frontend: Frontend, body: Json) -> Self:
        """A request of the kind that this server does not serve is told so, whatever else is wrong with it."""
        if cls.is_embedding and not frontend.card.is_embedding:
            raise RequestError("This server generates text; embeddings need a worker started with --is-embedding.")
        if frontend.card.is_embedding and not cls.is_embedding:
            raise RequestError("This server runs with --is-embedding, and generates no text; use /v1/embeddings.")
        return parse(cls, body)

    def request_id(self, prefix: str = "") -> str:
        """The client's id for the request, or a new one."""
        given = self.rid[0] if self.rid and isinstance(self.rid, list) else self.rid
        return given if given and isinstance(given, str) else prefix + uuid.uuid4().hex

    def _rids(self, request_id: str, count: int) -> list[str]:
        if isinstance(self.rid, list):
            return per_prompt(self.rid, count, "rid")
        # Aborts match by prefix, so the request's id reaches every prompt of a batch.
        return [request_id] if count == 1 else [f"{request_id}_{i}" for i in range(count)]

    def _salts(self, count: int) -> list[str]:
        salts = per_prompt(self.cache_salt, count, "cache_salt")
        keys = per_prompt(self.extra_key, count, "extra_key")
        return [f"{salt}\0{key}" if key else salt for salt, key in zip(salts, keys, strict=True)]


class GenerationRequest(ModelRequest, BootstrapFields):
    stream: bool = False

    def jobs(self, frontend: Frontend, request_id: str, orders: Sequence[Order]) -> list[Job]:
        count = len(orders)
        bootstraps = self.bootstraps(count, orders[0].sampling.n, frontend.default_bootstrap_port)
        columns = zip(orders, self._rids(request_id, count), self._salts(count), bootstraps, strict=True)
        return [
            Job(
                rid=rid,
                prompt=order.prompt,
                params=order.sampling.params(
                    frontend.card,
                    top_logprobs=order.top_logprobs,
                    default_limit=order.default_limit,
                    grammar=order.grammar,
                ),
                n=order.sampling.n,
                stop=order.sampling.stop_strings(),
                ignore_eos=order.sampling.ignore_eos,
                no_stop_trim=order.sampling.no_stop_trim,
                skip_special_tokens=order.sampling.skip_special_tokens,
                markers=order.markers,
                cache_salt=salt,
                bootstrap=bootstrap,
                streamed=self.stream,
                dp_rank=self.routed_dp_rank,
                prefill_dp_rank=self.disagg_prefill_dp_rank,
            )
            for order, rid, salt, bootstrap in columns
        ]


def is_batch(prompts: Prompts) -> bool:
    return isinstance(prompts, list) and bool(prompts) and not isinstance(prompts[0], int)


def as_batch(prompts: Prompts, limit: int = MAX_OBJECTS) -> list[Prompt]:
    batch = cast(list[Prompt], prompts if is_batch(prompts) else [prompts])
    if len(batch) > limit:  # refused before any of them is tokenized
        raise RequestError(f"The request has {len(batch)} prompts; the limit is {limit}.")
    return batch


async def token_ids(frontend: Frontend, prompt: Prompt) -> list[int]:
    return await frontend.encode(prompt) if isinstance(prompt, str) else prompt
