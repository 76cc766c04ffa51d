"""One incarnation of one worker: the real core inside a loop like the engine's."""

from collections import deque

from baton.core.handoff.io import Dial, LinkDown, LinkUp, Read, ReadDone, Send
from baton.core.messages import Abort
from baton.core.plan import StepResult
from baton.core.worker import Worker
from simulation import audit, coverage
from simulation.executor import Executor
from simulation.memory import Memory
from simulation.network import dial
from simulation.scenario import draw_worker
from simulation.transport import Transfer

FLUSH, DRAIN, TICK = "flush", "drain", "tick"


class Node:
    def __init__(self, world, is_prefill):
        self.incarnation = next(world.numbers)
        self.layout, self.config = draw_worker(world.rng, world.scenario, is_prefill)
        self.worker = Worker(self.layout, self.config)
        self.memory = Memory(self.layout, self.worker.scheduler.cache.pool)
        self.is_alive, self.is_frozen = True, False
        self.ends = {}
        # What the core has handed out and not yet been told the end of.
        self.plans = deque()
        self.reads = {}
        self._dials = set()
        self._world = world
        self._executor = Executor(self.layout, self.config, self.memory)
        self._step_time = world.rng.choice([0.5, 2, 2, 4])
        self._device_free_at = 0.0
        self._alarm = None
        self._inbox = []
        self._postponed = []
        self._turns = 0

    @property
    def is_idle(self):
        return not (self.worker.is_busy or self.plans or self.reads or self._dials or self._inbox or self.is_frozen)

    def run(self, call, *args):
        """All that the process does goes through here, so that it stops when the process does."""
        if self.is_frozen:
            self._postponed.append((call, args))
        elif self.is_alive:
            call(*args)

    def post(self, event):
        if not self._inbox:
            self._world.clock.after(self._world.rng.random() * 0.3, self.run, self._turn)
        self._inbox.append(event)

    def thaw(self):
        postponed, self._postponed, self.is_frozen = self._postponed, [], False
        for call, args in postponed:
            self.run(call, *args)

    def crash(self):
        self.is_alive = False
        self.memory.wipe()
        for end in self.ends.values():
            if end.is_open:
                end.close()

    def _turn(self):
        world, worker = self._world, self.worker
        events, self._inbox = self._inbox, []
        coverage.note_tick(world.seen, worker, world.clock.now)
        worker.tick(world.clock.now)
        for event in events:
            self._handle(event)
        for plan in iter(worker.plan, None):
            self._launch(plan)
        self._report()
        self._set_alarm()
        self._turns += 1
        if self._turns % world.scenario.audit_every == 0:
            audit.check_references(self)
            audit.check_windows(self)
            audit.check_at_rest(self)
            coverage.note_state(world.seen, worker)

    def _handle(self, event):
        kind = type(event)
        if kind is StepResult:
            self.plans.popleft()
        elif kind is ReadDone:
            del self.reads[event.id]
        elif kind in (LinkUp, LinkDown):
            self._dials.discard(event.link)
        elif kind is Abort:
            coverage.note_abort(self._world.seen, self.worker, event)
        if kind is not str:
            self.worker.handle(event)
        elif event == DRAIN:
            self.worker.drain()
        elif event == FLUSH and self.worker.flush_cache():
            assert self.worker.scheduler.cache.radix.is_empty, "a flush left prefixes behind"
            self._world.seen["flush"] += 1

    def _launch(self, plan):
        world = self._world
        self.plans.append(plan)
        audit.check_plan(self, plan)
        coverage.note_plan(world.seen, plan, self.layout)
        salts = {request.row: request.salt for request in self.worker.scheduler.running} if plan.joins else None
        self._device_free_at = max(self._device_free_at, world.clock.now) + self._step_time * world.rng.random()
        world.clock.at(self._device_free_at, self.run, self._step, plan, salts, self.memory.allocations)

    def _step(self, plan, salts, since):
        self.post(self._executor.run(plan, salts, since))

    def _report(self):
        world, journal = self._world, self.worker.take_journal()
        for effect in journal.effects:
            self._apply(effect)
        for failure in journal.failures:
            assert not world.scenario.is_calm, f"a hand-off failed with no fault: {failure}"
            coverage.note_failure(world.seen, failure, self in world.decodes)
        for output in self.worker.take_outputs():
            world.clients.receive(output, journal.failures)

    def _apply(self, effect):
        if isinstance(effect, Send):
            coverage.note_message(self._world.seen, effect.message)
            self.ends[effect.link].send(effect.message)
        elif isinstance(effect, Read):
            self.reads[effect.id] = effect
            Transfer(self._world, self.ends[effect.link], effect)
        else:
            assert isinstance(effect, Dial), f"an honest peer was accused: {effect}"
            self._dials.add(effect.link)
            dial(self._world, self, effect)

    def _set_alarm(self):
        """The engine also wakes now and then by itself. That is left out, since it would hide a missed wake-up."""
        if (deadline := self.worker.deadline_s) is not None and deadline != self._alarm:
            self._alarm = deadline
            self._world.clock.at(deadline, self.post, TICK)
