"""The calls by which the core has its ranks move pages between the device, the host tier and the store."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from itertools import count

from msgspec import Struct

from baton.core.messages import Source


class CopyBlocks(Struct, frozen=True, tag=True):
    """Copies blocks between the KV pool and the host tier, which has the same layout."""

    to_host: bool
    device_blocks: list[int]
    host_blocks: list[int]


class StoreEntry(Struct, frozen=True, array_like=True, gc=False):
    """One cache group's entry for one page."""

    hash: bytes
    group: int
    blocks: tuple[int, ...] = ()  # in the host tier, if it is to be read or written


class StoreAction(StrEnum):
    """What is asked of a store."""

    FIND = "find"
    GET = "get"
    PUT = "put"
    REMOVE = "remove"


class UseStore(Struct, frozen=True, tag=True):
    """Has each rank find, get, put or remove its part of some entries, which are in the order of their pages."""

    action: StoreAction
    entries: list[StoreEntry]


class Fault(StrEnum):
    """Why a prefix source has failed."""

    DAMAGED = "damaged"  # what it holds is torn, or foreign
    FULL = "full"
    SLOW = "slow"
    UNREACHABLE = "unreachable"


class TierResult(Struct, frozen=True):
    """The answer to a command, which comes only once no byte can land any more."""

    succeeded: bytes = b""  # for FIND and GET, 1 or 0 for each entry; an entry that is absent is no fault
    fault: Fault | None = None
    detail: str = ""


class SourceReport(Struct, frozen=True):
    """One read from a prefix source, or a write to the store that has failed, for the log and the metrics."""

    source: Source
    tokens: int = 0
    seconds: float | None = None  # None for a write
    fault: Fault | None = None
    detail: str = ""


TierCommand = CopyBlocks | UseStore


@dataclass(frozen=True)
class TierCall:
    """The effect that asks all ranks of a DP rank to carry out a command. It is always answered by TierDone."""

    dp_rank: int
    id: int
    command: TierCommand


@dataclass(frozen=True)
class TierDone:
    """Every rank has answered a TierCall."""

    dp_rank: int
    id: int
    result: TierResult


class TierCalls:
    """One DP rank's calls, each with the function that takes its result."""

    def __init__(self, dp_rank: int = 0) -> None:
        self.reports: list[SourceReport] = []
        self.dp_rank = dp_rank
        self._ids = count()
        self._unsent: list[TierCall] = []
        self._open: dict[int, Callable[[TierResult], None]] = {}

    def call(self, command: TierCommand, on_done: Callable[[TierResult], None]) -> None:
        self._unsent.append(call := TierCall(self.dp_rank, next(self._ids), command))
        self._open[call.id] = on_done

    def take(self) -> tuple[list[TierCall], list[SourceReport]]:
        taken = self._unsent, self.reports
        self._unsent, self.reports = [], []
        return taken

    def done(self, done: TierDone) -> None:
        self._open.pop(done.id)(done.result)
