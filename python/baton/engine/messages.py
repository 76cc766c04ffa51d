"""The messages between a front end and its engine process, beside those of the core."""

import msgspec
from msgspec import Struct

from baton.config.server_args import ServerArgs
from baton.core.handoff.events import HandoffFailure
from baton.core.kv_cache.events import CacheEvent
from baton.core.kv_cache.tier_calls import SourceReport
from baton.core.messages import (
    Abort,
    Counters,
    KernelChoice,
    Load,
    Output,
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


class EngineFailed(Struct, frozen=True, tag=True):
    """The engine cannot start, or has lost a rank."""

    message: str


class Update(Struct, frozen=True, tag=True):
    """The engine's outputs and state after one turn of the step loop."""

    outputs: list[Output]
    loads: list[Load]  # for each DP rank
    counters: list[Counters]  # likewise
    ranks: list[RankReport]  # those that have come since the last update
    transfers: list[Transfer]
    failures: list[HandoffFailure]
    progressed: bool  # a step has finished, or none is due
    ranks_answer: bool = True
    quarantines_s: list[float] = []  # the lengths of those that have ended
    weights: Weights = Weights()
    is_paused: bool = False
    cache_events: dict[int, list[CacheEvent]] = {}  # by DP rank
    prefetches: list[SourceReport] = []
    public_events: dict[int, list[CacheEvent]] = {}  # the cache events as outside routers get them


Command = Submit | Prefill | Abort | Suspend | SharedParams | AdminCall | Drain
Reply = EngineReady | EngineFailed | Update | AdminResult

COMMANDS: msgspec.msgpack.Decoder[Command] = decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = decoder(Reply)
