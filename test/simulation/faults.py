"""Decides what goes wrong, until the time when faults stop."""

from msgspec.structs import replace

from baton.core.kv_cache.tier_calls import Fault
from baton.core.messages import Weights
from simulation import coverage
from simulation.node import DRAIN, PAUSES, UPDATE, Node
from simulation.scenario import PEER_TIMEOUT


class Faults:
    def __init__(self, world, until):
        self._world = world
        self._rng = world.rng
        self._until = until
        self._outage_later()

    def on_message(self):
        kinds = ("dropped", "duplicated", "duplicated", "overtaken", "stalled")
        return self._draw("message", self._world.scenario.message_fault_rate, kinds)

    def on_read(self):
        return self._draw("read", self._world.scenario.read_fault_rate, ("slow", "slow", "failed", "broken"))

    def on_store(self):
        return self._draw("store", self._world.scenario.read_fault_rate, tuple(Fault))

    def on_result(self, flight):
        spans = flight.plan.spans
        if spans and self._draw("step", self._world.scenario.read_fault_rate / 10, ("non-finite",)):
            return replace(flight.carried, non_finite=(self._rng.randrange(len(spans)),))
        return flight.carried

    def _draw(self, subject, rate, kinds):
        if self._rng.random() >= rate or self._world.clock.now > self._until:
            return None
        kind = self._rng.choice(kinds)
        self._world.seen[f"fault: {subject} {kind}"] += 1
        return kind

    def _outage_later(self):
        clock = self._world.clock
        time = clock.now + self._rng.expovariate(1 / self._world.scenario.outage_gap)
        if time < self._until and not self._world.scenario.is_calm:
            clock.at(time, self._outage)

    def _outage(self):
        node = self._rng.choice(self._world.nodes)
        if node.is_alive and not node.is_frozen:
            outages = [self._crash, self._freeze, self._drain, self._cut, self._pause, self._train]
            outages += [Node.switch_role, self._roll_out]
            self._rng.choice(outages + [self._lose_store] * node.config.has_store)(node)
        self._outage_later()

    def _crash(self, node):
        if node.is_alive:
            world = self._world
            world.seen["fault: crash"] += 1
            coverage.note_counters(world.seen, node)
            node.crash()
            world.clients.lose(node)
            world.clock.after(self._rng.choice([0.1, 10, 50]), self._restart, node)

    def _restart(self, node):
        is_prefill = node in self._world.prefills
        nodes = self._world.prefills if is_prefill else self._world.decodes
        nodes[nodes.index(node)] = Node(self._world, is_prefill)

    def _freeze(self, node):
        self._world.seen["fault: freeze"] += 1
        node.is_frozen = True
        self._world.clock.after(self._rng.choice([0.1, 0.9, 1.5]) * PEER_TIMEOUT, node.thaw)

    def _drain(self, node):
        self._world.seen["fault: drain"] += 1
        node.post(DRAIN)
        self._world.clock.after(40, self._crash, node)

    def _pause(self, node):
        node.post(self._rng.choice(PAUSES))

    def _train(self, node):
        """The workers get the new weights at different times, and one that is paused just then never does."""
        self._world.weights = Weights(digest=str(next(self._world.numbers)))
        for each in self._world.nodes:
            self._world.clock.after(self._rng.choice([0, 0, 5, 30]), each.post, UPDATE)

    def _lose_store(self, node):
        self._world.seen["fault: store lost"] += 1
        self._world.store.lose(self._rng)

    def _roll_out(self, node):
        """A rolling update: one worker after another drains, and comes back with new weights."""
        self._world.seen["fault: rolling update"] += 1
        self._world.weights = Weights(digest=str(next(self._world.numbers)))
        for number, each in enumerate(self._world.nodes):
            self._world.clock.after(15 * number, self._drain, each)

    def _cut(self, node):
        if ends := [end for end in node.ends.values() if end.is_open]:
            self._world.seen["fault: connection reset"] += 1
            self._rng.choice(ends).fail("the connection was reset")
