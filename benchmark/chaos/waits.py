"""Token latencies of a chaos run, sorted by what the client was waiting for."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from benchmark.chaos.record import RunRecord, Stream

_DELIVERY_S = 0.25  # for a token that left its worker just before the fault


class Wait(NamedTuple):
    """One wait of a client for a token."""

    began_s: float
    length_ms: float


@dataclass(frozen=True)
class Waits:
    """All waits of a run, by their cause."""

    healthy: list[Wait] = field(default_factory=list)  # between tokens, on a worker that was left alone
    victim: list[Wait] = field(default_factory=list)  # the longest of each stream after it lost its worker
    first_token: list[Wait] = field(default_factory=list)


def sort_waits(record: RunRecord) -> Waits:
    waits = Waits()
    for stream in (stream for stream in record.streams if stream.arrivals_s):
        waits.first_token.append(Wait(stream.sent_s, (stream.arrivals_s[0] - stream.sent_s) * 1e3))
        moved_s = _moved_s(stream)
        after_loss: list[Wait] = []
        for began_s, ended_s in pairwise(stream.arrivals_s):
            (after_loss if ended_s > moved_s else waits.healthy).append(Wait(began_s, (ended_s - began_s) * 1e3))
        if after_loss:
            # It moves once, and is from then on held to the same limit as any other.
            *others, longest = sorted(after_loss, key=lambda wait: wait.length_ms)
            waits.victim.append(longest)
            waits.healthy.extend(others)
    return waits


def _moved_s(stream: Stream) -> float:
    """The time at which a stream lost its worker. One with no token by then got them all from a healthy worker."""
    lost_s = stream.lost_worker_s
    return lost_s if lost_s is not None and stream.arrivals_s[0] < lost_s + _DELIVERY_S else math.inf
