"""The limit of --max-queued-requests, which all front ends of a server keep together."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from baton.core.messages import Output, Sink
from baton.server.checks import MAX_SAMPLES
from baton.server.group import FrontEndGroup
from baton.server.types import Job
from baton.utils.errors import RequestError

_RESERVED_S = 5.0


@dataclass
class _Reservation:
    """The places in the queue that an admitted request holds until it starts."""

    samples: int
    expiry: asyncio.TimerHandle  # it holds the jobs, which keeps their id their own


class Backlog:
    """The count of samples that wait for their first output, which --max-queued-requests limits."""

    def __init__(self, limit: int, group: FrontEndGroup) -> None:
        self._counts, self._own = group.waiting, group.number
        self._limit = limit
        self._reserved: dict[int, _Reservation] = {}

    @property
    def samples(self) -> int:
        """The waiting samples of all front ends."""
        return sum(self._counts)

    @property
    def is_full(self) -> bool:
        return self.samples >= self._limit

    def check(self) -> None:
        if self.is_full:
            message = f"The queue is full: {self.samples} samples wait, and --max-queued-requests is {self._limit}."
            raise RequestError(message, status=503, code="queue_full")

    def reserve(self, jobs: Sequence[Job]) -> None:
        """Counts a request from its check until it starts. If its client leaves in between, it never does."""
        samples = min(sum(job.n for job in jobs), MAX_SAMPLES)
        expiry = asyncio.get_running_loop().call_later(_RESERVED_S, self.release, jobs, samples)
        self._reserved[id(jobs)] = _Reservation(samples, expiry)
        self._counts[self._own] += samples

    def release(self, jobs: Sequence[Job], at_most: int) -> None:
        if (reservation := self._reserved.get(id(jobs))) is None:
            return
        released = min(at_most, reservation.samples)
        self._counts[self._own] -= released
        reservation.samples -= released
        if not reservation.samples:
            self._reserved.pop(id(jobs)).expiry.cancel()

    def watch(self, samples: Sequence[int], sink: Sink) -> Sink:
        """Wraps a sink, so that each sample counts until its first output."""
        waiting = set(samples)
        self._counts[self._own] += len(waiting)

        def counted(output: Output) -> None:
            if output.sample in waiting:
                waiting.remove(output.sample)
                self._counts[self._own] -= 1
            sink(output)

        return counted
