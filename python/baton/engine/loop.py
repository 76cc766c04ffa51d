"""The step loop. There is one, for every role."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import NoReturn

from baton.core.handoff.io import Effect, PeerEvent
from baton.core.plan import StepResult
from baton.core.worker import Worker
from baton.engine.wire import Command, Drain, Flush, Update
from baton.executor.executor import Executor

logger = logging.getLogger(__name__)

Inbox = SimpleQueue[Command | PeerEvent | Future[StepResult] | BaseException]


class StepLoop:
    """Blocks on its inbox and on nothing else, so peers are answered while a step runs and idling costs nothing."""

    def __init__(
        self,
        worker: Worker,
        executor: Executor,
        inbox: Inbox,
        to_front_end: Callable[[Update], None],
        to_manager: Callable[[Sequence[Effect]], None],
        heartbeat_s: float,
    ) -> None:
        self._worker = worker
        self._executor = executor
        self._inbox = inbox
        self._to_front_end = to_front_end
        self._to_manager = to_manager
        self._heartbeat_s = heartbeat_s
        self._flushed: list[bool] = []

    def run(self) -> NoReturn:
        while True:
            progressed = self._handle_events()
            plans = list(iter(self._worker.plan, None))
            # Before launching, which can take milliseconds; with overlap the device has work meanwhile.
            self._report(progressed)
            for plan in plans:
                self._executor.submit(plan).add_done_callback(self._inbox.put)

    def _handle_events(self) -> bool:
        """Waits for events and handles all that have come. Returns whether the engine is making progress."""
        try:
            events = [self._inbox.get(timeout=self._patience_s())]
        except Empty:
            events = []
        events += [self._inbox.get() for _ in range(self._inbox.qsize())]
        progressed = not self._worker.scheduler.in_flight
        self._worker.tick(time.monotonic())
        for event in events:
            match event:
                case Future():
                    self._worker.handle(event.result())
                    progressed = True
                case Flush():
                    self._flushed.append(self._worker.flush_cache())
                case Drain():
                    self._worker.drain()
                case BaseException():
                    raise event
                case _:
                    self._worker.handle(event)
        return progressed

    def _patience_s(self) -> float | None:
        """While a request only waits for a peer, the watchdog must hear that the engine is alive."""
        if not self._worker.is_busy:
            return None
        deadline_s = self._worker.deadline_s
        return (
            self._heartbeat_s if deadline_s is None else max(0, min(self._heartbeat_s, deadline_s - time.monotonic()))
        )

    def _report(self, progressed: bool) -> None:
        journal = self._worker.take_journal()
        if journal.effects:
            self._to_manager(journal.effects)
        for failure in journal.failures:
            outcome = "; computing the prompt here" if failure.fell_back else ""
            logger.warning(
                "A hand-off failed (%s, room %s): %r%s", failure.cause, failure.room, failure.detail, outcome
            )
        outputs, counters = self._worker.take_outputs(), self._worker.counters()
        counters.graph_steps = self._executor.graph_steps
        flushed, self._flushed = self._flushed, []
        self._to_front_end(
            Update(outputs, self._worker.load(), counters, journal.transfers, journal.failures, flushed, progressed)
        )
