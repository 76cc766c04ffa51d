"""A worker's DP ranks behind one door: which rank gets a request, and which step together."""

from collections.abc import Callable, Sequence

from baton.core.config import CoreConfig
from baton.core.handoff.io import PeerEvent, ReadDone, Received
from baton.core.handoff.journal import Journal
from baton.core.handoff.protocol import Cancel, Message, Want
from baton.core.layout import Layout
from baton.core.messages import Abort, Output, Prefill, Submit, Weights
from baton.core.plan import Plan, StepResult
from baton.core.team import Team
from baton.core.worker import Worker

Step = dict[int, Plan]  # by DP rank


class DataParallel:
    def __init__(self, layout: Layout, config: CoreConfig, in_lockstep: int = 1) -> None:
        """Each run of `in_lockstep` ranks shares experts, so all take every step, if only with an empty plan."""
        self.workers = [Worker(layout, config, dp_rank) for dp_rank in range(config.dp_ranks)]
        self._in_lockstep = in_lockstep
        firsts = range(0, config.dp_ranks, in_lockstep)
        self._teams = {first: Team(self.workers[first : first + in_lockstep], config) for first in firsts}

    @property
    def deadline_s(self) -> float | None:
        return min((s for worker in self.workers if (s := worker.deadline_s) is not None), default=None)

    @property
    def is_busy(self) -> bool:
        return any(worker.is_busy for worker in self.workers)

    @property
    def is_replying(self) -> bool:
        return any(worker.is_replying for worker in self.workers)

    @property
    def weights(self) -> Weights:
        return self.workers[0].scheduler.weights

    @property
    def is_paused(self) -> bool:
        return self.workers[0].is_paused

    @is_paused.setter
    def is_paused(self, is_paused: bool) -> None:
        for worker in self.workers:
            worker.is_paused = is_paused

    def tick(self, now_s: float) -> None:
        for worker in self.workers:
            worker.tick(now_s)

    def handle(self, event: Submit | Prefill | Abort | PeerEvent) -> None:
        for worker in self._addressees(event) if len(self.workers) > 1 else self.workers:
            worker.handle(event)

    def plan(self) -> Step | None:
        """Call it after events until it gives None."""
        for first, team in self._teams.items():
            if plans := team.plan():
                return dict(enumerate(plans, first))
        return None

    def retire(self, results: dict[int, StepResult]) -> None:
        """Takes the results of one step, once every rank has finished it."""
        self._teams[min(results)].retire([results[dp_rank] for dp_rank in sorted(results)])

    def take_outputs(self) -> list[Output]:
        return [output for worker in self.workers for output in worker.take_outputs()]

    def take_journal(self) -> Journal:
        whole = Journal()
        for journal in (worker.take_journal() for worker in self.workers):
            whole.effects += journal.effects
            whole.failures += journal.failures
            whole.transfers += journal.transfers
            whole.quarantines_s += journal.quarantines_s
        return whole

    def drain(self) -> None:
        for worker in self.workers:
            worker.drain()

    def change_weights(self, weights: Weights) -> None:
        for worker in self.workers:
            worker.change_weights(weights)

    def flush_cache(self) -> bool:
        is_still = self.is_paused or not self.is_busy
        return is_still and all(worker.flush_cache() for worker in self.workers)

    def _addressees(self, event: Submit | Prefill | Abort | PeerEvent) -> Sequence[Worker]:
        match event:
            case Submit():
                return [self._choose(event.prompt, event.cache_salt, event.dp_rank)]
            case Prefill():
                return [self._host(event.room) or self._choose(event.prompt, event.cache_salt, event.dp_rank)]
            case Received(link, message):
                return [self._first(lambda worker: worker.importer.has_link(link)) or self._exporter(link, message)]
            case ReadDone(id):
                return [worker for worker in self.workers if worker.importer.has_read(id)]
        return self.workers

    def _exporter(self, link: str, message: Message) -> Worker:
        """One link serves all of a prefill worker's ranks, so its peer need not know which has a prompt."""
        if holder := self._first(lambda worker: worker.exporter.has_lease(link, message.lease)):
            return holder
        if isinstance(message, Want):
            ahead = self._first(lambda worker: worker.exporter.has_room(message.room))
            return ahead or self._choose(message.prompt, message.cache_salt, message.dp_rank)
        if isinstance(message, Cancel):
            return self._host(message.room) or self.workers[0]
        return self._first(lambda worker: worker.exporter.may_have_revoked(link, message.lease)) or self.workers[0]

    def _host(self, room: int) -> Worker | None:
        return self._first(lambda w: w.exporter.has_room(room)) or self._first(lambda w: w.exporter.has_buried(room))

    def _first(self, suits: Callable[[Worker], bool]) -> Worker | None:
        return next(filter(suits, self.workers), None)

    def _choose(self, prompt: list[int], salt: str, dp_rank: int | None) -> Worker:
        """The rank with the least to do, counting what it would have to compute of this prompt."""
        if dp_rank is not None and dp_rank < len(self.workers):
            return self.workers[dp_rank]
        return min(self.workers, key=lambda worker: self._delay(worker) + worker.burden_with(prompt, salt))

    def _delay(self, worker: Worker) -> float:
        """Ranks in lockstep all wait for the steps in flight, whichever of them has the work."""
        return worker.cost_in_flight if self._in_lockstep == 1 else 0
