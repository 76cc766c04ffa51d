"""Admin requests: what an operator or an RL trainer may ask of a worker, beside serving."""

from enum import StrEnum

from msgspec import Struct


class PauseMode(StrEnum):
    """What a pause does with running requests: abort them, retract them to the queue, or leave them in place."""

    ABORT = "abort"
    RETRACT = "retract"
    IN_PLACE = "in_place"


class MemoryTag(StrEnum):
    """A kind of device memory that can be released and resumed."""

    CACHE = "kv_cache"
    WEIGHTS = "weights"
    GRAPHS = "cuda_graph"


class Flush(Struct, frozen=True, tag=True):
    """Empties the prefix cache, on the device and in the host tier."""


class ClearStore(Struct, frozen=True, tag=True):
    """Empties the store, for every worker that shares it."""


class Pause(Struct, frozen=True, tag=True):
    """Pauses generation, and is answered once no step is in flight."""

    mode: PauseMode


class Continue(Struct, frozen=True, tag=True):
    """Ends a pause."""


class SwitchRole(Struct, frozen=True, tag=True):
    """Makes a worker a decode worker, or a prefill worker."""

    is_decode: bool


class FromDisk(Struct, frozen=True, tag=True):
    """A source of new weights: a checkpoint's folder."""

    folder: str


class TensorSpec(Struct, frozen=True):
    """The name, dtype and shape of a tensor that a trainer sends."""

    name: str
    dtype: str  # as torch spells it
    shape: tuple[int, ...]


class FromGroup(Struct, frozen=True, tag=True):
    """A source of new weights: rank 0 of a trainer's process group broadcasts these tensors, in this order."""

    group: str
    tensors: tuple[TensorSpec, ...]
    is_flattened: bool = False  # one broadcast holds the bytes of all


class FromBucket(Struct, frozen=True, tag=True):
    """A source of new weights: a file on this host that holds the bytes of these tensors, in this order."""

    path: str
    tensors: tuple[TensorSpec, ...]


WeightSource = FromDisk | FromGroup | FromBucket


class ChangeWeights(Struct, frozen=True, tag=True):
    """Updates the weights. Unless the worker is paused, running requests end first, and new ones wait."""

    source: WeightSource | None  # None changes only the version
    version: str | None = None  # None keeps the present version
    aborts: bool = False
    keeps_pause: bool = False


class JoinGroup(Struct, frozen=True, tag=True):
    """Joins a trainer's process group, for weight updates."""

    name: str
    master_address: str
    master_port: int
    rank_offset: int  # the group's number for this worker's first rank
    world_size: int
    backend: str
    timeout_s: float  # for joining, and for each tensor


class LeaveGroup(Struct, frozen=True, tag=True):
    """Leaves a trainer's process group."""

    name: str


class Release(Struct, frozen=True, tag=True):
    """Releases device memory (sleep). Nothing runs until all of it is resumed."""

    memory: frozenset[MemoryTag]


class Resume(Struct, frozen=True, tag=True):
    """Takes released device memory back (wake)."""

    memory: frozenset[MemoryTag]


class StartProfile(Struct, frozen=True, tag=True):
    """Starts the torch profiler on every rank."""

    stem: str  # the path with which each rank's file name begins
    skipped_steps: int = 0
    steps: int | None = None  # None goes on until it is stopped
    on_host: bool = True
    on_device: bool = True
    with_memory: bool = False
    with_stack: bool = False
    record_shapes: bool = False
    only_checks: bool = False  # that it could start


class StopProfile(Struct, frozen=True, tag=True):
    """Stops the profiler, and writes its traces."""


class RecordExperts(Struct, frozen=True, tag=True):
    """Starts a new record of each expert's tokens, or stops it."""

    is_on: bool


class DumpExperts(Struct, frozen=True, tag=True):
    """Writes that record to a new file, and clears it."""

    path: str


AdminRequest = (
    Flush
    | ClearStore
    | Pause
    | Continue
    | SwitchRole
    | ChangeWeights
    | JoinGroup
    | LeaveGroup
    | Release
    | Resume
    | StartProfile
    | StopProfile
    | RecordExperts
    | DumpExperts
)


def aborts_requests(request: AdminRequest) -> bool:
    return request == Pause(PauseMode.ABORT) or (isinstance(request, ChangeWeights) and request.aborts)
