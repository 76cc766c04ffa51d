"""One run: a few workers, their clients and their bad luck."""

from collections import Counter
from itertools import count
from random import Random

from baton.core.messages import Weights
from simulation import audit, coverage
from simulation.balancing import Balancing
from simulation.clients import Clients
from simulation.clock import Clock
from simulation.faults import Faults
from simulation.node import Node
from simulation.scenario import PEER_TIMEOUT, draw_scenario
from simulation.tiers import Store

_TIME_TO_DRAIN = 100 * PEER_TIMEOUT  # ample for every request to run alone, a token a step


class SimulationError(Exception):
    pass


class World:
    def __init__(self, seed):
        self.seed, self.rng = seed, Random(seed)
        self.scenario = draw_scenario(self.rng)
        self.clock = Clock()
        self.seen = Counter()
        self.rooms_given_up = set()
        self.numbers = count()
        self.rooms_of_lone_aborts = set()  # another sample of the request may ask for them again
        self.weights = Weights()  # the trainer's latest
        self.store = Store()
        self.prefills = [Node(self, is_prefill=True) for _ in range(self.scenario.prefills)]
        self.decodes = [Node(self, is_prefill=False) for _ in range(self.scenario.decodes)]
        self.balancing = Balancing(self, Random(-seed)) if seed % 3 == 2 and not self.scenario.is_calm else None
        self.clients = Clients(self)
        self._faults_stop = self.clients.start() + PEER_TIMEOUT / 2
        self.faults = Faults(self, self._faults_stop)

    @property
    def nodes(self):
        return self.prefills + self.decodes

    def in_role(self, prefill):
        """A restart may leave a role empty, and then any worker will do."""
        return [node for node in self.nodes if node.is_prefill == prefill] or self.nodes

    def run(self):
        while not self._is_quiet():
            assert self.clock.now < self._faults_stop + _TIME_TO_DRAIN, f"it never drains: {self._describe()}"
            self.clock.run_until(self.clock.now + 20)
        for node in self.nodes:
            coverage.note_counters(self.seen, node)
            audit.check_drained(node, self.clock.now)
        self.seen["calm seeds" if self.scenario.is_calm else "faulty seeds"] += 1

    def _is_quiet(self):
        return self.clients.is_done and all(node.is_alive and node.is_idle for node in self.nodes)

    def _describe(self):
        loads = [node.loads() for node in self.nodes]
        return f"samples {list(self.clients.streams)} are open, on {loads}"


def simulate(seed):
    """Returns the counts of what happened."""
    world = World(seed)
    try:
        world.run()
    except Exception as error:
        raise SimulationError(
            f"Seed {seed} failed at time {world.clock.now:.2f}: {error!r}\n"
            f"Replay it with: python test/simulation/run.py --seed {seed} --requests 1"
        ) from error
    return world.seen
