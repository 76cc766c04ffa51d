"""The front end's own types: the model card, a tokenized request, a piece of its reply, and the back end interface."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from baton.core.messages import (
    Abort,
    Bootstrap,
    Finish,
    Load,
    Prefill,
    PromptReport,
    SamplingParams,
    Sink,
    Submit,
    Weights,
)
from baton.core.tokens import TokenIds
from baton.parsers.reasoning import REASONING_PARSERS, THINK_TAGS, ReasoningFormat, Thinking
from baton.utils.errors import RequestError


class ModelCard(Struct, frozen=True):
    """What a front end needs to know about the served model. A worker sends it to its gateways."""

    served_model_name: str
    model_path: str
    tokenizer_path: str
    model_type: str
    architectures: tuple[str, ...]
    vocab_size: int  # the model's width, which may be padded beyond the tokenizer
    context_length: int  # the most tokens of prompt and reply together: the model's limit or the pool's
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]  # for chat, from generation_config.json, under SamplingParams' names
    embedding_size: int | None = None  # set if it serves embeddings, in which case it generates nothing
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    has_tokenizer: bool = True
    preferred_sampling: dict[str, Any] = {}  # as `/generate` takes them; they go before `sampling_defaults`
    template_variables: dict[str, Any] = {}  # a request's go before them
    stream_interval: int = 1
    streams_increments: bool = False  # events of `/generate` hold only what is new
    truncates: bool = False  # what exceeds the context is cut, and not refused
    load_format: str = "auto"
    is_diffusion: bool = False

    @property
    def is_embedding(self) -> bool:
        return self.embedding_size is not None

    @property
    def reasoning(self) -> ReasoningFormat:
        return REASONING_PARSERS[self.reasoning_parser] if self.reasoning_parser else THINK_TAGS

    def longest_prompt(self, new_tokens: int) -> int:
        """The most prompt tokens that fit. An embedding is asked for as one new token, but takes no room."""
        return self.context_length - (0 if self.is_embedding else new_tokens)


class Peering(Struct, frozen=True):
    """What a gateway must know of a worker to find prompts in its cache, to pair it, and to predict its work."""

    page_size: int = 16
    has_only_windows: bool = False
    manager_port: int = 0  # 0 if it takes no part in reads between workers
    can_switch: bool = False  # it has --enable-pd-role-switch
    attention_tokens: float = 8192  # as in `SchedulerConfig`
    start_weights: Weights | None = None  # before any update


class Job(Struct):
    """A tokenized request: one prompt, to be sampled `n` times, with all that the front end needs to know about it.

    A route makes it from the sampling fields and a prompt, `ModelRequest.admit` adds the fields of the request as a
    whole, and `Frontend.admit` checks it and adds the `Submit` that the engine will get.
    """

    prompt: TokenIds
    params: SamplingParams
    rid: str = ""
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    markers: tuple[str, ...] = ()  # a parser needs these, so they are not skipped even if they are special tokens
    thinking: Thinking = Thinking.OVER  # whether the reply begins inside a reasoning block
    reasoning: ReasoningFormat = THINK_TAGS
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
    is_prefill_copy: bool = False  # this worker is the prefill worker of its hand-off
    submit: Submit | None = None

    def with_prompt(self, prompt: TokenIds, thinking: Thinking, **params: Any) -> "Job":
        """A copy for one prompt. It shares this job's lists as objects, so that a batch checks and sends them once."""
        return replace(self, prompt=prompt, thinking=thinking, params=replace(self.params, **params))


class Refusal(Finish, frozen=True):
    """The error with which a worker turns the gateway's request away, before any of its samples has begun."""

    code: str | None = None


class FormatGone(RequestError):
    """A rolling update has taken away the last worker with the tokenizer and template that a request was read with."""


class Delta(Struct, frozen=True, gc=False):
    """The new text and tokens of one sample. Text may lag while a character or a stop string is unfinished."""

    index: int  # counts the samples of all jobs of a request, job by job
    text: str
    tokens: Sequence[int]
    logprobs: bytes  # as in `Output`
    finish: Finish | None  # exactly one delta of each sample has it, the last
    report: PromptReport | None  # on the first delta that has a token, or the embedding
    embedding: bytes = b""  # as in `Output`
    reasoning_tokens: int = 0  # of the whole sample so far


class Backend(Protocol):
    """Where a front end sends its requests: the client of its own engine, or the gateway's router."""

    @property
    def loads(self) -> Sequence[Load]:
        """The load of each DP rank."""

    @property
    def refusal(self) -> str | None:
        """Why no request can be taken now, or None."""

    @property
    def is_healthy(self) -> bool: ...

    @property
    def is_busy(self) -> bool: ...

    @property
    def is_paused(self) -> bool: ...

    @property
    def weight_version(self) -> str: ...

    def open(self, request: Submit | Prefill, sink: Sink) -> None:
        """Starts a request. The sink gets every output, ending with exactly one finish for each sample."""

    def abort(self, abort: Abort) -> None: ...

    def drain(self) -> None: ...

    async def flush_cache(self) -> bool: ...
