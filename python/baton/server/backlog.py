"""Counts the samples that wait for their first output, for --max-queued-requests."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from baton.core.messages import Output, Sink
from baton.errors import RequestError
from baton.server.job import Job

MAX_QUEUED = 65_536
_RESERVED_S = 5.0


@dataclass
class _Reservation:
    samples: int
    expiry: asyncio.TimerHandle  # it holds the jobs, which keeps their id their own


class Backlog:
    def __init__(self, limit: int) -> None:
        self.samples = 0
        self._limit = limit
        self._reserved: dict[int, _Reservation] = {}

    @property
    def is_full(self) -> bool:
        return self.samples >= self._limit

    def check(self) -> None:
        if self.is_full:
            message = f"The queue is full: {self.samples} samples wait, and --max-queued-requests is {self._limit}."
            raise RequestError(message, status=503, code="queue_full")

    def reserve(self, jobs: Sequence[Job]) -> None:
        """Counts a request from its check until it starts. If its client leaves in between, it never does."""
        samples = sum(job.n for job in jobs)
        expiry = asyncio.get_running_loop().call_later(_RESERVED_S, self.release, jobs, samples)
        self._reserved[id(jobs)] = _Reservation(samples, expiry)
        self.samples += samples

    def release(self, jobs: Sequence[Job], at_most: int) -> None:
        if (reservation := self._reserved.get(id(jobs))) is None:
            return
        released = min(at_most, reservation.samples)
        self.samples -= released
        reservation.samples -= released
        if not reservation.samples:
            self._reserved.pop(id(jobs)).expiry.cancel()

    def watch(self, samples: Sequence[int], sink: Sink) -> Sink:
        waiting = set(samples)
        self.samples += len(waiting)

        def counted(output: Output) -> None:
            if output.sample in waiting:
                waiting.remove(output.sample)
                self.samples -= 1
            sink(output)

        return counted
