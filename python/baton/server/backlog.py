"""Counts the samples that wait for their first output, for --max-queued-requests."""

import asyncio
from collections.abc import Sequence

from baton.core.messages import Output, Sink
from baton.errors import RequestError
from baton.server.job import Job

MAX_QUEUED = 65_536
_RESERVED_S = 5.0


class Backlog:
    def __init__(self, limit: int) -> None:
        self.samples = 0
        self._limit = limit
        self._reserved: dict[int, tuple[Job, asyncio.TimerHandle]] = {}  # holding the job keeps its id its own

    def check(self) -> None:
        if self.samples >= self._limit:
            message = f"The queue is full: {self.samples} samples wait, and --max-queued-requests is {self._limit}."
            raise RequestError(message, status=503, code="queue_full")

    def reserve(self, job: Job) -> None:
        """Counts a job from its check until it starts. If its client leaves in between, it never does."""
        self._reserved[id(job)] = job, asyncio.get_running_loop().call_later(_RESERVED_S, self.release, job)
        self.samples += job.n

    def release(self, job: Job) -> None:
        if reservation := self._reserved.pop(id(job), None):
            reservation[1].cancel()
            self.samples -= job.n

    def watch(self, samples: Sequence[int], sink: Sink) -> Sink:
        waiting = set(samples)
        self.samples += len(waiting)

        def counted(output: Output) -> None:
            if output.sample in waiting:
                waiting.remove(output.sample)
                self.samples -= 1
            sink(output)

        return counted
