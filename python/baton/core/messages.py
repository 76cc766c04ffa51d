"""The messages between a front end and an engine. They hold only tokens; text stays in the front end."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import astuple

from baton.core.tokens import TokenIds, bias_rows

MAX_HOLDERS = 2  # of one request

_Totals = TypeVar("_Totals", "Load", "Counters")


class Grammar(Struct, frozen=True):
    """A constraint on a reply. Once it is complete only end tokens are allowed, whatever the other parameters say."""

    source: str  # ready for llguidance's LLMatcher


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    """How a request's tokens are sampled, and when it stops."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: bytes = b""  # from `packed_bias`
    stop_token_ids: tuple[int, ...] = ()
    seed: int | None = None  # the front end draws one if the client gave none
    top_logprobs: int | None = None  # None asks for no logprobs, 0 for the sampled token's alone
    grammar: Grammar | None = None
    chosen_logprobs: tuple[int, ...] = ()  # tokens whose logprobs are reported at every position
    score_from: int | None = None  # the prompt's tokens after this position get logprobs too

    @property
    def biased_tokens(self) -> int:
        return len(bias_rows(self.logit_bias)) if self.logit_bias else 0


class Weights(Struct, frozen=True):
    """The identity of a worker's weights. KV cache passes only between workers whose identities are equal."""

    version: str = "default"  # the operator's name for them
    digest: str = ""

    def __str__(self) -> str:
        return f"version {self.version!r} with digest {self.digest}"


class Holder(Struct, frozen=True, array_like=True):
    """Another worker that has some of a prompt in its prefix cache, as far as the gateway knows."""

    host: Annotated[str, Meta(max_length=255)]
    port: Annotated[int, Meta(gt=0, lt=1 << 16)]  # of its hand-off manager
    tokens: int


Holders = Annotated[tuple[Holder, ...], Meta(max_length=MAX_HOLDERS)]


class Bootstrap(Struct, frozen=True, tag=True):
    """Names the worker that gives a hand-off, and a prompt on it by its room."""

    host: str
    port: int
    room: int
    dp_rank: int | None = None  # where the prompt should be computed, unless that has begun elsewhere
    holders: Holders = ()  # for the prefill worker
    local_tokens: int = 0  # decode computes the prompt itself if its cache lacks no more than these
    is_direct: bool = False  # the port is its hand-off manager's, and not its bootstrap server's
    is_migration: bool = False  # the room holds a suspended stream, and the worker is to compute nothing


class NoPeer(Struct, frozen=True, tag=True):
    """The gateway has no prefill worker to name. Decode treats that as a hand-off that failed at once."""

    reason: str


class Submit(Struct, frozen=True, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    """Asks for `n` samples of one prompt."""

    id: int
    prompt: TokenIds
    params: SamplingParams
    n: int = 1
    cache_salt: str = ""
    source: Bootstrap | NoPeer | None = None  # where the prompt's cache can be fetched
    replies: dict[int, list[int]] = {}  # to go on with samples that began elsewhere: each one's tokens so far
    dp_rank: int | None = None  # None leaves the choice to the engine
    priority: int = 0  # higher goes first
    holders: Holders = ()  # in case it is computed here
    weights: Weights | None = None  # of a stream that migrates: it may go on under no others
    only_prefetches: bool = False  # it copies a stream's pages ahead of its migration, and computes nothing
    is_last_resort: bool = False  # no other worker could serve it, so one that drains still does
    tpot_s: float = 0.0  # its target for the time between tokens, which prompts on its worker must respect
    rid: str = ""  # the client's or the gateway's name for it, for logs and traces
    shared: int | None = None  # only on the wire: the key of the `SharedParams` that has the bulk of its parameters

    @property
    def scores_prompt(self) -> bool:
        """Whether it wants prompt logprobs.

        Then it takes no hand-off: a cache holds none, and routers lose prefill's.
        """
        return self.params.score_from is not None and self.params.score_from < len(self.prompt) - 1

    @property
    def samples(self) -> Sequence[int]:
        return list(self.replies) or range(self.n)

    @property
    def has_begun(self) -> bool:
        return any(self.replies.values())


class Prefill(Struct, frozen=True, tag=True):
    """An optimistic prefill of a prompt that a decode worker is expected to want. Its one output has no token."""

    id: int
    prompt: TokenIds
    room: int
    cache_salt: str = ""
    dp_rank: int | None = None
    priority: int = 0
    holders: Holders = ()
    rid: str = ""

    @property
    def samples(self) -> range:
        return range(1)


class FinishReason(StrEnum):
    """Why a sample has ended."""

    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"
    ERROR = "error"
    BAD_GRAMMAR = "bad_grammar"  # the request's own fault, so no other worker would do better
    NON_FINITE = "non_finite"  # the model computed NaN or infinity, as it would on another worker
    MOVED = "moved"  # it goes on elsewhere; only a gateway sees this


class Finish(Struct, frozen=True):
    """The end of a sample."""

    reason: FinishReason
    matched: int | str | None = None  # the stop token or stop string
    message: str = ""  # why it failed
    retractions: int = 0
    weight_version: str = ""  # empty unless an engine has ended it
    is_held: bool = False  # of a suspended sample: its KV cache waits in its room
    dp_rank: int | None = None  # where its pages are, which a migration must know of its pre-copy


class Abort(Struct, frozen=True, tag=True):
    """Ends one sample, or all of them. Each ends with an output, like any other."""

    id: int
    sample: int | None = None
    reason: FinishReason = FinishReason.ABORT  # STOP if the front end has found a stop string


class Suspend(Struct, frozen=True, tag=True):
    """Ends a sample as MOVED within a few steps, and holds its KV cache in a room for the worker that goes on."""

    id: int
    sample: int
    room: int


class Transfer(Struct, frozen=True):
    """One completed hand-off, as one of its two sides saw it."""

    tokens: int
    size_bytes: int
    alloc_s: float  # waiting for blocks
    bootstrap_s: float  # waiting for the other side to offer, or to want, the first piece
    latency_s: float  # from the first offer to the confirmation, which overlaps the later chunks' prefill

    @property
    def gib_per_s(self) -> float:
        return self.size_bytes / 2**30 / max(self.latency_s, 1e-6)


class Source(StrEnum):
    """Where a cached prefix is found."""

    DEVICE = "device"
    HOST = "host"
    STORAGE = "storage"
    PEER = "peer"  # another worker's prefix cache


class Hit(Struct, frozen=True, array_like=True):
    """A run of a prompt's cached tokens that one source gave. It begins where the run before it ends."""

    source: Source
    end: int


def tokens_by_source(hits: Iterable[Hit]) -> dict[Source, int]:
    counts, start = dict.fromkeys(Source, 0), 0
    for hit in hits:
        counts[hit.source] += max(0, hit.end - start)
        start = max(start, hit.end)
    return counts


class Activity(StrEnum):
    """What a request spends time on before its first token."""

    QUEUE = "queue"  # on whichever worker computes the prompt
    PREFETCH = "prefetch"  # waiting for a prefix that is being read, or that another request brings
    PREFILL = "prefill"
    WAIT_FOR_BLOCKS = "wait_for_blocks"  # decode cannot reserve the prompt yet, or has no link to its peer
    TRANSFER = "transfer"
    FAILED_HANDOFF = "failed_handoff"
    FIRST_TOKEN = "first_token"  # from having the prompt's cache


class Period(Struct, frozen=True, array_like=True):
    """One activity, in seconds since the request reached the engine that answers it. Prefill's may begin before 0."""

    activity: Activity
    start_s: float
    end_s: float
    on_peer: bool = False  # on the prefill worker of a hand-off
    worker: str = ""  # its URL, which a gateway adds


class PromptReport(Struct, frozen=True):
    """What became of a prompt, up to its first token."""

    hits: tuple[Hit, ...] = ()  # in the prefix caches of either worker
    queue_s: float = 0.0
    transfer: Transfer | None = None
    timeline: tuple[Period, ...] = ()  # in the order of their starts; they may overlap
    logprobs: bytes = b""  # of the tokens after `score_from`
    weight_version: str = ""

    @property
    def cached_tokens(self) -> int:
        return max((hit.end for hit in self.hits), default=0)


class Output(Struct, frozen=True, array_like=True, gc=False):
    """What one step added to one sample."""

    id: int
    sample: int
    tokens: tuple[int, ...] = ()
    logprobs: bytes = b""  # a row for each token, if asked for; see `logprobs.py`
    finish: Finish | None = None
    report: PromptReport | None = None  # comes with the sample's first token, or its end if it asks for none
    embedding: bytes = b""  # little-endian float32, of unit length; an embedding worker gives it in place of a token


Sink = Callable[[Output], None]


class Load(Struct, frozen=True):
    """An engine's state at one moment."""

    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    used_tokens: int = 0  # held by requests, plans and transfers; evictable cache is not counted
    evictable_tokens: int = 0
    total_tokens: int = 0
    max_running: int = 0
    unwanted: int = 0  # prefill: optimistic prefills that no decode worker has asked for yet
    sending: int = 0  # prefill: wanted, and not yet confirmed
    awaiting_blocks: int = 0  # decode: hand-offs that cannot reserve their prompt yet
    receiving: int = 0  # decode: reserved, and not yet confirmed
    quarantined_tokens: int = 0  # decode: destinations of abandoned reads that may still land
    quarantined: int = 0  # decode: the hand-offs that those reads belonged to
    receiving_tokens: int = 0  # decode: the part of `used_tokens` that those hand-offs have reserved
    retracted: int = 0  # those of the waiting that have run before
    paused: int = 0  # samples that a pause holds up
    prefetching: int = 0  # those of the waiting whose prefix is on its way
    lent_tokens: int = 0  # cache that other workers are reading
    host_used_tokens: int = 0
    host_total_tokens: int = 0
    # The tokens and the time of recent steps with prefill. Their ratio survives a sum over DP ranks.
    timed_tokens: float = 0.0
    timed_s: float = 0.0
    short_tokens: int = 0  # what its streams will lack within a few seconds, unless some leave
    # For a gateway's balancing; see `step_times.py`. Times are sums over the DP ranks, like all else.
    dp_ranks: int = 0
    replies: int = 0  # open samples, of any status
    max_streams: int = 0  # `max_running`, or fewer to keep its streams' target
    room_wait_s: float = 0.0
    ended_replies: int = 0  # since the start
    reply_tokens: int = 0  # likewise, of all replies
    backlog: float = 0.0  # the `prefill_cost` that has yet to be computed
    cost_per_s: float = 0.0
    prefill_busy_s: float = 0.0
    decode_busy_s: float = 0.0
    gap_s: float = 0.0  # 0 without streams that have a target
    least_gap_s: float = 0.0

    @property
    def usage(self) -> float:
        return self.used_tokens / max(1, self.total_tokens)


class RankReport(Struct, frozen=True):
    """One rank's statistics of expert dispatch since it started."""

    rank: int
    # Over the dispatches that were timed: waiting for the slowest rank to arrive, and then moving tokens.
    timed_dispatches: int
    wait_s: float
    move_s: float
    first_expert: int
    expert_tokens: tuple[int, ...]  # for each expert that it holds, over all its layers


class KernelChoice(Struct, frozen=True):
    """The implementation that was chosen for an operation."""

    implementation: str
    rejected: dict[str, str] = {}  # those that were preferred, each with its fault


class Counters(Struct):
    """Totals since an engine started."""

    prefill_tokens: int = 0  # run through the model as known input: prompts, and recomputation after retraction
    decode_tokens: int = 0  # that streams have gained, and so no rejected drafts
    cached_tokens: int = 0
    host_tokens: int = 0  # these three are among the cached, and the rest were on the device
    storage_tokens: int = 0
    peer_tokens: int = 0
    evicted_tokens: int = 0
    retractions: int = 0
    optimistic_drops: int = 0
    steps: int = 0
    verifications: int = 0  # spans with drafts
    verified_drafts: int = 0
    accepted_drafts: int = 0
    non_finite_requests: int = 0
    graph_steps: int = 0  # those that replayed a CUDA graph

    @property
    def cached_by_source(self) -> dict[Source, int]:
        read = {Source.HOST: self.host_tokens, Source.STORAGE: self.storage_tokens, Source.PEER: self.peer_tokens}
        return {Source.DEVICE: self.cached_tokens - sum(read.values())} | read

    def count_hits(self, hits: Sequence[Hit]) -> None:
        counts = tokens_by_source(hits)
        self.cached_tokens += sum(counts.values())
        self.host_tokens += counts[Source.HOST]
        self.storage_tokens += counts[Source.STORAGE]
        self.peer_tokens += counts[Source.PEER]


def total(parts: Sequence[_Totals]) -> _Totals:
    """Adds up the loads, or the counters, of several DP ranks."""
    return parts[0] if len(parts) == 1 else type(parts[0])(*map(sum, zip(*map(astuple, parts), strict=True)))
