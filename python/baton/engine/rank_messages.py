"""The messages between a rank, on any node, and the engine or its scheduler."""

from enum import StrEnum

from msgspec import Struct

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.tier_calls import CopyBlocks, UseStore
from baton.core.messages import KernelChoice, RankReport
from baton.core.plan import StepResult
from baton.models.loader.digest import Terms
from baton.parallel.moe.balance import Placement
from baton.utils.admin_messages import ClearStore, LeaveGroup, MemoryTag, StartProfile, StopProfile, WeightSource
from baton.utils.flags import public_values
from baton.utils.version import __version__

SOCKET = "ranks"  # in the children's folder, if there is one node
_OF_ONE_NODE = (
    *("node_rank", "dist_init_addr", "host", "port", "log_level", "base_gpu_id", "gpu_id_step"),
    *("model_path", "download_dir", "tokenizer_path", "chat_template", "disaggregation_ib_device"),
    *("disaggregation_bootstrap_port", "speculative_draft_model_path", "hicache_storage_backend_extra_config"),
    *("init_expert_location", "tokenizer_worker_num"),
)


class ConnectionKind(StrEnum):
    """A rank connects twice: for steps, and for the commands that must not wait behind one. A scheduler does once."""

    STEPS = "steps"
    CONTROL = "control"
    SCHEDULER = "scheduler"


RANK_CONNECTIONS = ConnectionKind.STEPS, ConnectionKind.CONTROL


class Register(Struct, frozen=True):
    """The answer to the nonce with which the listening side opens a connection. A refusal follows, or nothing."""

    number: int  # a rank's own, or a scheduler's node's
    kind: ConnectionKind
    proof: bytes
    settings: dict[str, str]
    address: tuple[str, int] | None  # where a scheduler listens for its ranks, or rank 0 for torch.distributed


class InitRank(Struct, frozen=True, tag=True):
    """All ranks have registered, and may load. It is answered by an InitResult."""

    rendezvous_port: int
    scheduler: tuple[str, int] | None = None  # from which its steps come, if not from the engine


class CompileGrammar(Struct, frozen=True, tag=True):
    """A control command, which is answered once a request with this grammar can get a row at no cost."""

    id: int  # the key under which requests share it
    source: str


class DiscardGrammar(Struct, frozen=True, tag=True):
    """The requests for which a grammar was compiled have ended."""

    id: int


class Ping(Struct, frozen=True, tag=True):
    """The heartbeat: a control command that is answered at once, even during a step."""


class OpenStore(Struct, frozen=True, tag=True):
    """A control command that tells a rank its place among those of its DP rank. It is answered by a ControlResult."""

    layouts: tuple[KVCacheLayout, ...]
    index: int


TierRequest = CopyBlocks | UseStore | OpenStore | ClearStore


class StageWeights(Struct, frozen=True, tag=True):
    """Reads new weights, without changing the old ones yet."""

    source: WeightSource


class CommitWeights(Struct, frozen=True, tag=True):
    """Puts the staged weights in place, once every rank has them."""


class DiscardWeights(Struct, frozen=True, tag=True):
    """Drops the staged weights."""


class KeepReleased(Struct, frozen=True, tag=True):
    """Releases this memory, and takes all other memory back."""

    memory: frozenset[MemoryTag]


class RecordGraphs(Struct, frozen=True, tag=True):
    """Captures the CUDA graphs again, once every rank has all its memory back."""


class TakeExpertLoads(Struct, frozen=True, tag=True):
    """Asks for the tokens that each expert has had since the last such command."""


class MoveExperts(Struct, frozen=True, tag=True):
    """Gives a layer's experts a new placement."""

    layer: int
    placement: Placement


# These come between steps, and are answered by a ControlResult. So is a JoinGroup, which is a control command.
RankCommand = (
    StageWeights
    | CommitWeights
    | DiscardWeights
    | KeepReleased
    | RecordGraphs
    | TakeExpertLoads
    | MoveExperts
    | LeaveGroup
    | StartProfile
    | StopProfile
)


class ControlResult(Struct, frozen=True):
    """The answer to a command."""

    error: str = ""
    terms: Terms | None = None  # of the weights that it has staged
    expert_loads: dict[int, bytes] = {}  # by layer, as int64


class RankReady(Struct, frozen=True):
    """What a rank has loaded, and what it has chosen."""

    layout: KVCacheLayout
    config: SchedulerConfig
    choices: dict[str, str | int]
    kernels: dict[str, KernelChoice]  # by operation
    fingerprint: dict[str, str]
    host: str | None  # where peers reach it, if not on the first node
    extras: dict[str, str]  # what a peer may have otherwise, but another node may not: tokenizer and draft
    terms: Terms
    layers: int = 0
    placements: dict[int, Placement] = {}  # of each MoE layer, if the experts have a map


class InitResult(Struct, frozen=True):
    """The answer to InitRank."""

    outcome: RankReady | str  # or why it cannot start


class StepOutput(Struct, frozen=True, array_like=True):
    """The answer to a plan, once the device has finished it."""

    result: StepResult | None  # from the first rank of the last stage
    graph_steps: int
    report: RankReport | None


def shared_settings(args: ServerArgs) -> dict[str, str]:
    """The settings that every node must have alike."""
    values = public_values(args) | {"version": __version__}
    return {name: str(value) for name, value in values.items() if name not in _OF_ONE_NODE}
