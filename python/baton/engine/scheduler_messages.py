"""The messages between the engine's broker and a scheduler, beside those of the core."""

from enum import StrEnum

from msgspec import Raw, Struct

from baton.core.config import SchedulerConfig
from baton.core.engine_core import RankTotals
from baton.core.handoff.events import HangUp, LinkDown, LinkUp, Received, Send
from baton.core.lockstep import Agreement, Proposal, Wake
from baton.core.messages import Abort, Prefill, Submit, Suspend, Weights
from baton.core.shared_params import SharedParams
from baton.disaggregation.identity import Identity
from baton.engine.messages import Drain, EngineFailed
from baton.engine.rank_messages import Ping, RankCommand
from baton.utils.admin_messages import SwitchRole


class InitScheduler(Struct, frozen=True, tag=True):
    """All ranks have loaded. It is answered by the Load of each of the scheduler's DP ranks."""

    identity: Identity
    config: SchedulerConfig
    weights: Weights
    front_ends: int  # the first node's


class Condition(StrEnum):
    """What the engine may wait for in its schedulers, or ask them about."""

    ANY = "any"
    NO_STEPS = "no steps"
    NO_READS = "no reads"
    NO_REPLIES = "no replies"
    NO_REPLIES_OR_PAUSED = "no replies, or paused"
    STILL = "still"  # nothing would fill the prefix cache


class Check(Struct, frozen=True, tag=True):
    """Asks whether a condition holds, once all earlier commands are handled and reported. It may wait until it does."""

    condition: Condition
    waits: bool


class SetPaused(Struct, frozen=True, tag=True):
    """Stops planning and admission, or lets them go on."""

    is_paused: bool


class HoldArrivals(Struct, frozen=True, tag=True):
    """Keeps new requests outside the core for as long as any reason holds."""

    reason: str
    holds: bool


class FlushCache(Struct, frozen=True, tag=True):
    """Empties the prefix cache, and is answered by whether it could."""


class Retract(Struct, frozen=True, tag=True):
    """Preempts every reply."""


class ReleaseCache(Struct, frozen=True, tag=True):
    """Lets go of every block."""


class SetWeights(Struct, frozen=True, tag=True):
    """Says that the ranks now have other weights."""

    weights: Weights
    retracts: bool


class CloseLinks(Struct, frozen=True, tag=True):
    """Hangs up on every worker that the scheduler has dialled."""

    reason: str


class BetweenSteps(Struct, frozen=True, tag=True):
    """Runs a command on the scheduler's ranks, after the steps agreed so far. It is answered by their results."""

    command: RankCommand


class Report(Struct, frozen=True, tag=True):
    """A scheduler's outputs and state after a turn. The broker passes the encoded parts on without reading them."""

    outputs: dict[int, Raw]  # by front end, a list of `Output`
    status: Raw  # a `SchedulerStatus`
    observations: Raw  # `Observations`
    ended: list[int]  # the id of each sample that has
    totals: list[RankTotals]
    arrivals: int
    launched_steps: int  # since the start
    is_stepping: bool
    progressed: bool  # a step has finished, or none is due
    ranks_answer: bool


# Each is answered by a bool.
Control = (
    Check | SetPaused | HoldArrivals | FlushCache | Retract | ReleaseCache | SetWeights | CloseLinks | SwitchRole | Ping
)
Request = Submit | Prefill | Abort | Suspend | SharedParams | Drain
ToScheduler = Request | LinkUp | LinkDown | Received | Wake | Agreement | Control | BetweenSteps | InitScheduler
FromScheduler = Report | Proposal | Send | HangUp | EngineFailed
