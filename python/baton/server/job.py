"""A request as the front end sees it, whichever route it came by, and the pieces of its reply."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from msgspec import Struct

from baton.core.messages import Bootstrap, Finish, PromptReport, SamplingParams
from baton.parsers.reasoning import Thinking

# The header of the HTTP request that is being served.
TRACEPARENT: ContextVar[str | None] = ContextVar("traceparent", default=None)


@dataclass(frozen=True)
class Job:
    """One prompt, to be sampled `n` times."""

    rid: str
    prompt: list[int]
    params: SamplingParams
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    markers: tuple[str, ...] = ()  # a parser needs these, so they are not skipped even if they are special tokens
    thinking: Thinking = Thinking.OVER  # where the reply begins
    cache_salt: str = ""
    bootstrap: Bootstrap | None = None
    streamed: bool = False
    stream_interval: int = 1  # the fewest tokens in a delta, but for the first and the last
    is_cumulative: bool = False  # each event of its stream repeats all that came before
    dp_rank: int | None = None  # on the worker that got the request
    prefill_dp_rank: int | None = None  # on the prefill worker of its hand-off
    priority: int = 0  # as the client gave it
    traceparent: str | None = None  # the W3C header, unchecked
    batch_rid: str | None = None  # of its whole request, unless each prompt was given its own


class Refusal(Finish, frozen=True):
    """The error with which a worker turns the gateway's request away, before any of its samples has begun."""

    code: str | None = None


class Delta(Struct, frozen=True, gc=False):
    """What is new in one sample. Text may lag behind tokens while a character or a stop string is unfinished."""

    index: int  # counts the samples of all jobs of a request, job by job
    text: str
    tokens: Sequence[int]
    logprobs: bytes  # as in `Output`
    finish: Finish | None  # exactly one delta of each sample has it, the last
    report: PromptReport | None  # on the first delta that has a token, or the embedding
    embedding: bytes = b""  # as in `Output`
    reasoning_tokens: int = 0  # of the whole sample so far
