"""The messages between the front ends and their engine process, beside those of the core."""

import msgspec
from msgspec import Raw, Struct

from baton.config.server_args import ServerArgs
from baton.core.handoff.events import HandoffFailure
from baton.core.kv_cache.events import CacheEvent
from baton.core.kv_cache.tier_calls import SourceReport
from baton.core.messages import (
    Abort,
    Counters,
    KernelChoice,
    Load,
    Prefill,
    RankReport,
    Submit,
    Suspend,
    Transfer,
    Weights,
)
from baton.core.shared_params import SharedParams
from baton.disaggregation.identity import Identity
from baton.utils.admin_messages import AdminRequest
from baton.utils.auth import PeerSecrets
from baton.utils.grammar import Vocabulary
from baton.utils.rpc import decoder


class Start(Struct, frozen=True):
    """The settings that each child process gets on its standard input."""

    args: ServerArgs
    model_folder: str
    vocabulary: Vocabulary
    secrets: PeerSecrets


class AdminCall(Struct, frozen=True, tag=True):
    """An admin request, which is answered by an AdminResult."""

    id: int
    request: AdminRequest


class AdminResult(Struct, frozen=True, tag=True):
    """The answer to an AdminCall."""

    id: int
    error: str  # empty if it was carried out


class Drain(Struct, frozen=True, tag=True):
    """The worker is shutting down: take on no more hand-offs."""


class EngineReady(Struct, frozen=True, tag=True):
    """Warm-up and graph capture are done."""

    identity: Identity
    manager_port: int | None
    context_length: int
    attention_tokens: float  # as in `SchedulerConfig`
    choices: dict[str, str | int]
    kernels: dict[str, KernelChoice]  # by operation, of all ranks
    loads: list[Load]  # for each DP rank
    weights: Weights


class EngineFailed(Struct, frozen=True, tag=True):
    """The engine cannot start, or has lost a rank."""

    message: str


class SchedulerStatus(Struct, frozen=True, array_like=True):
    """The state of one scheduler's DP ranks, for every front end."""

    first_dp_rank: int
    loads: list[Load]
    counters: list[Counters]
    cache_events: dict[int, list[CacheEvent]]  # by DP rank


class Observations(Struct, frozen=True, omit_defaults=True):
    """What a scheduler has seen since its last report, for the front end that keeps the engine's metrics."""

    ranks: list[RankReport] = []
    transfers: list[Transfer] = []
    failures: list[HandoffFailure] = []
    quarantines_s: list[float] = []  # the lengths of those that have ended
    prefetches: list[SourceReport] = []
    public_events: dict[int, list[CacheEvent]] = {}  # the cache events as outside routers get them


class Delivery(Struct, frozen=True, tag=True):
    """What the schedulers have reported since the last, as they have encoded it, and the state of the whole engine."""

    outputs: list[Raw]  # lists of this front end's `Output`
    statuses: list[Raw]
    observations: list[Raw]
    progressed: bool  # a step has finished, or none is due
    ranks_answer: bool
    weights: Weights
    is_paused: bool
    is_updating: bool


class Update(Struct, frozen=True):
    """A `Delivery` as the front end's metrics and logs take it."""

    loads: list[Load]  # for each DP rank
    counters: list[Counters]  # likewise
    observations: list[Observations] = []


Command = Submit | Prefill | Abort | Suspend | SharedParams | AdminCall | Drain
Reply = EngineReady | EngineFailed | Delivery | AdminResult

COMMANDS: msgspec.msgpack.Decoder[Command] = decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = decoder(Reply)
