"""What an operator or a trainer may order a worker to do, beside serving."""

from enum import StrEnum

from msgspec import Struct


class PauseMode(StrEnum):
    ABORT = "abort"
    RETRACT = "retract"
    IN_PLACE = "in_place"


class MemoryTag(StrEnum):
    CACHE = "kv_cache"
    WEIGHTS = "weights"
    GRAPHS = "cuda_graph"


class Flush(Struct, frozen=True, tag=True):
    """Empties the prefix cache."""


class Pause(Struct, frozen=True, tag=True):
    """Done once no step is in flight."""

    mode: PauseMode


class Continue(Struct, frozen=True, tag=True):
    pass


class FromDisk(Struct, frozen=True, tag=True):
    folder: str


class TensorSpec(Struct, frozen=True):
    name: str
    dtype: str  # as torch spells it
    shape: tuple[int, ...]


class FromGroup(Struct, frozen=True, tag=True):
    """Rank 0 of the group broadcasts these, in this order."""

    group: str
    tensors: tuple[TensorSpec, ...]


class ChangeWeights(Struct, frozen=True, tag=True):
    """Unless the worker is paused, replies in progress end first, and new ones wait."""

    source: FromDisk | FromGroup | None  # None only renames them
    version: str | None = None  # None keeps the name
    aborts: bool = False
    keeps_pause: bool = False


class JoinGroup(Struct, frozen=True, tag=True):
    name: str
    master_address: str
    master_port: int
    rank_offset: int  # the group's number for this worker's first rank
    world_size: int
    backend: str
    timeout_s: float  # for joining, and for each tensor


class LeaveGroup(Struct, frozen=True, tag=True):
    name: str


class Release(Struct, frozen=True, tag=True):
    """Nothing runs until all is resumed."""

    memory: frozenset[MemoryTag]


class Resume(Struct, frozen=True, tag=True):
    memory: frozenset[MemoryTag]


class StartProfile(Struct, frozen=True, tag=True):
    stem: str  # of each rank's file, with its folder
    skipped_steps: int = 0
    steps: int | None = None  # None goes on until it is stopped
    on_host: bool = True
    on_device: bool = True
    with_memory: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    pass


AdminRequest = (
    Flush | Pause | Continue | ChangeWeights | JoinGroup | LeaveGroup | Release | Resume | StartProfile | StopProfile
)
