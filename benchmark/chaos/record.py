"""The record of a chaos run. Times are seconds since the load began."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from benchmark.common.output import Json


@dataclass(eq=False)
class Stream:
    """One streamed request, as its client saw it."""

    body: Json
    sent_s: float
    arrivals_s: list[float] = field(default_factory=list)  # of each event that brought tokens
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    was_handed_off: bool = False
    version: str = ""  # of the weights, as its last event says
    lost_worker_s: float | None = None  # when its own decode worker was the victim
    error: str | None = None


@dataclass(frozen=True)
class Fault:
    """One injected fault, what it hit, and when the worker was back."""

    at_s: float
    recovered_s: float
    worker: str
    role: str
    kind: str
    handoffs_hit: int
    streams_hit: int
    resumes: int
    fallbacks: int
    migrations: int


@dataclass(frozen=True)
class ProcessInfo:
    """The identity of one process of a server. A restart gives a new one."""

    server: str
    part: str
    pid: int


@dataclass
class RunRecord:
    """All that is recorded during a run."""

    streams: list[Stream] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    memory: dict[ProcessInfo, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))  # (s, MiB)
    counts: dict[str, int] = field(default_factory=dict)
    held: dict[str, int] = field(default_factory=dict)
    duration_s: float = 0.0
    _began_s: float = field(default_factory=time.monotonic)

    def now_s(self) -> float:
        return time.monotonic() - self._began_s
